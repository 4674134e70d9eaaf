"""Work out a text table's delimiter, header and columns from its first lines."""

import re
from collections import Counter
from itertools import islice, pairwise
from typing import NamedTuple

from strumamba_dist.data.readers.columns import Columns, choose_columns, find_axes, names_an_axis
from strumamba_dist.data.readers.options import ReadOptions
from strumamba_dist.data.readers.text_cells import (
    COMMENT,
    Notation,
    count_of,
    find_notation,
    is_number,
    is_text,
    split,
)
from strumamba_dist.errors import UserError

_DELIMITERS = (";", "\t", "|", ",", None)
_SAMPLE_ROWS = 24
_NOTATION_ROWS = 2000
_THREE_NUMBERS = re.compile(r"(?:[^0-9]*+[0-9]++){3}")


class Table(NamedTuple):
    delimiter: str | None
    notation: Notation
    first_row: int  # index of the line where the points start
    cells: int  # in a row, counting empty ones at its end
    width: int  # without those
    names: list[str] | None
    columns: Columns
    claimed: int | None  # by a count line


def find_table(lines: list[str], options: ReadOptions) -> Table:
    delimiter, rows = _typical_rows(lines)
    numeric = sorted({i for row in rows for i, cell in enumerate(row) if is_number(cell)})
    width = max(_trimmed_length(row) for row in rows)
    first_row = next(
        index for index, line in enumerate(lines) if _is_data(line, delimiter, numeric)
    )
    if _is_numbered_header(split(lines[first_row], delimiter), rows):
        numeric = numeric[1:] if lines[first_row].startswith(delimiter or "0") else numeric
        rows = [row for row in rows if row != split(lines[first_row], delimiter)]
        names, first_row = None, first_row + 1
    else:
        names = _find_names(lines[:first_row], delimiter, width, options)
    width = max(width, len(names or ()))
    if not names and not options.xyz_columns:
        _refuse_row_numbers(rows, numeric)
        options = options.model_copy(update={"xyz_columns": tuple(numeric[:3])})
    columns = choose_columns(names, width, options)
    if options.label_column is None and columns.label not in numeric:
        columns = columns._replace(label=None)
    counts = (count_of(split(line, delimiter)) for line in reversed(lines[:first_row]))
    claimed = next((count for count in counts if count is not None), None)
    notation = _notation(lines[first_row:], delimiter, columns, options)
    return Table(delimiter, notation, first_row, len(rows[0]), width, names, columns, claimed)


def _typical_rows(lines: list[str]) -> tuple[str | None, list[list[str]]]:
    """The delimiter that finds the most numbers in rows of one length, and those rows."""
    likely = (line for line in lines if _THREE_NUMBERS.match(line) and not COMMENT.match(line))
    for sample_size in (_SAMPLE_ROWS, 40 * _SAMPLE_ROWS):  # a long preamble may be full of digits
        sample = list(islice(likely, sample_size))
        text = "".join(sample)
        best: tuple[int, str | None, list[list[str]]] = (0, None, [])
        for delimiter in _DELIMITERS:
            if delimiter and delimiter not in text:
                continue
            rows = [split(line, delimiter) for line in sample]
            numbers: Counter[int] = Counter()
            counted = [(row, sum(map(is_number, row))) for row in rows]
            for row, count in counted:
                numbers[len(row)] += count if count >= 3 else 0
            for length, total in numbers.items():
                if total > best[0]:
                    best = total, delimiter, [r for r, n in counted if len(r) == length and n >= 3]
        if best[0]:
            return best[1:]
    raise UserError("found no rows of three or more numbers")


def _trimmed_length(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _is_data(line: str, delimiter: str | None, numeric: list[int]) -> bool:
    """Whether this is a row of points, even a damaged one, which must not pass for a title."""
    cells = split(line, delimiter)
    if COMMENT.match(line) or count_of(cells) is not None:
        return False
    values = [cells[index] for index in numeric if index < len(cells)]
    words = sum(map(is_text, values))
    fractions = sum(is_number(cell) and not cell.isdigit() for cell in values)
    if len(values) >= 3 and words <= 1 and sum(map(is_number, values)) >= 2:
        return not is_text(values[0]) or fractions >= 2
    return (len(values) >= 3 and not words and any(values)) or (fractions >= 2 and words <= 1)


def _is_numbered_header(cells: list[str], rows: list[list[str]]) -> bool:
    """pandas names columns 0, 1, 2, and writes its floats with a mark even if they are whole."""
    names = cells[1:] if cells[0] == "" else cells
    others = [row[-len(names) :][:3] for row in rows if row != cells]
    return (
        names == [str(index) for index in range(len(names))]
        and bool(others)
        and not any(cell.lstrip("-").isdigit() for row in others for cell in row)
    )


def _find_names(
    preamble: list[str], delimiter: str | None, width: int, options: ReadOptions
) -> list[str] | None:
    """The last line above the points that names the axes, or else one that names something."""
    unknown = None
    for number, line in reversed(list(enumerate(preamble, 1))):
        comment = COMMENT.match(line)
        if comment and '"' not in comment[0]:
            line = line[comment.end() :].rpartition(":")[2]
        names = _split_names(line, delimiter)
        if not find_axes(names):
            if len(names) == width and all(names[1:]) and not comment and unknown is None:
                unknown = names
            continue
        if len(names) == width or (len(names) > width and delimiter and not comment):
            return names
        if not comment and not options.xyz_columns and all(map(_is_name, names)):
            raise UserError(
                f"line {number} names {len(names)} columns but the rows have {width}; "
                "mend the header, or choose with the option xyz_columns"
            )
    if unknown is None:
        return None
    asked_by_name = any(
        isinstance(key, str) for key in (*(options.xyz_columns or ()), options.label_column)
    )
    # Between blanks, a title can have as many words as the table has columns.
    must_be_header = delimiter is not None and (width > 3 or any(map(names_an_axis, unknown)))
    return unknown if asked_by_name or must_be_header else None


def _is_name(word: str) -> bool:
    return not word.endswith((":", ",", "."))


def _split_names(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None or delimiter not in line:
        delimiter = next((mark for mark in ";\t|," if mark in line), None)
    if delimiter is None and '"' not in line:
        line = re.sub(r"\s+(?=[(\[])", "", line)  # "X [m]" is one name
    names = split(line, delimiter)
    return names[: _trimmed_length(names)]


def _refuse_row_numbers(rows: list[list[str]], numeric: list[int]) -> None:
    """Surveys often start each row with the point's number."""
    if len(numeric) < 4 or len(rows) < 3:
        return
    firsts = [row[numeric[0]] for row in rows]
    is_grid_line = len({row[numeric[1]] for row in rows}) == 1
    if is_grid_line or not all(first.isdigit() for first in firsts):
        return
    if all(int(after) - int(before) == 1 for before, after in pairwise(firsts)):
        raise UserError(
            f"the first column counts {', '.join(firsts[:3])}, so it may be a row number and not "
            f"x; add a header, or set the option xyz_columns to {numeric[1:4]} or {numeric[:3]}"
        )


def _notation(
    lines: list[str], delimiter: str | None, columns: Columns, options: ReadOptions
) -> Notation:
    if options.decimal:
        return Notation(options.decimal, grouped=True)
    text = "".join(lines)
    if "," not in text or (delimiter == "," and '"' not in text):
        return Notation()
    marked = (line for line in lines if ("," in line or "." in line) and not COMMENT.match(line))
    rows = (split(line, delimiter) for line in islice(marked, _NOTATION_ROWS))
    cells = (row[index] for row in rows for index in columns.xyz if index < len(row))
    return find_notation(filter(is_number, cells), delimiter)
