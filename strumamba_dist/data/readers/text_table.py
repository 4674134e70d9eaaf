"""Work out a text table's delimiter, header and columns from its first lines."""

import re
from collections import defaultdict
from itertools import islice, pairwise
from operator import itemgetter
from typing import NamedTuple

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.readers.columns import Columns, choose_columns, find_axes, names_an_axis
from strumamba_dist.data.readers.contents import ReadOptions
from strumamba_dist.data.readers.text_cells import (
    COMMENT,
    Notation,
    count_of,
    find_notation,
    is_number,
    is_text,
    split,
)

_DELIMITERS = (";", "\t", "|", ",", None)
_SAMPLE, _LONG_SAMPLE = 24, 1000  # lines
_DIGITS = re.compile("[0-9]+|nan|NaN")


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
    if _is_numbered_header(top := split(lines[first_row], delimiter), rows):
        numeric = numeric if top[0] else numeric[1:]  # the unnamed column is pandas' index
        rows = [row for row in rows if row != top]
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
    # A PTS file's scans, each after its count line, may differ in their columns.
    counts = [index for index, line in enumerate(lines[:_LONG_SAMPLE]) if line.strip().isdigit()]
    first_scan = lines[counts[0] : counts[1]] if counts[1:] else lines
    # The second try is for a long preamble that is full of digits.
    for candidates, size in ((first_scan, _SAMPLE), (lines, _LONG_SAMPLE)):
        sample = list(islice(filter(_may_hold_three_numbers, candidates), size))
        text = "".join(sample)
        readings = (_reading(sample, mark) for mark in _DELIMITERS if (mark or "") in text)
        _, delimiter, rows = max(readings, key=itemgetter(0))
        if rows:
            return delimiter, rows
    raise UserError("found no rows of three or more numbers")


def _may_hold_three_numbers(line: str) -> bool:
    return len(_DIGITS.findall(line)) >= 3 and not COMMENT.match(line)


def _reading(lines: list[str], delimiter: str | None) -> tuple[float, str | None, list[list[str]]]:
    """How many numbers this delimiter explains in rows of one length, and those rows."""
    scores: defaultdict[int, float] = defaultdict(float)
    rows = defaultdict(list)
    for line in lines:
        cells = split(line, delimiter)
        words = [len(cell.split()) for cell in cells if is_number(cell)]
        if len(words) >= 3:
            rows[len(cells)].append(cells)
            # Between tabs, `1 234` is one number. Between commas, it is likelier the halves
            # of two with decimal commas.
            scores[len(cells)] += sum(n**-2 for n in words) if delimiter == "," else sum(words)
    length = max(scores, key=scores.__getitem__, default=0)
    return scores[length], delimiter, rows[length]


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
    return (len(values) >= 3 and not words and any(map(is_number, values))) or (
        fractions >= 2 and words <= 1
    )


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
        names, is_delimited = _split_names(line, delimiter)
        axes = find_axes(names)
        if not axes:
            if len(names) == width and all(names[1:]) and not comment and unknown is None:
                unknown = names
        elif len(names) == width and (is_delimited or not delimiter or 0 in axes):
            return names
        elif comment or options.xyz_columns:
            continue
        elif len(names) > width and is_delimited:  # the last columns are empty so far
            return names
        elif is_delimited or not _may_be_title(axes, len(names), width, delimiter):
            raise UserError(
                f"line {number} names {len(names)} columns but the rows have {width}; "
                "fix the header, or choose with the option xyz_columns"
            )
    if unknown is None:
        return None
    asked_by_name = any(
        isinstance(key, str) for key in (*(options.xyz_columns or ()), options.label_column)
    )
    # Between blanks, a title can have as many words as the table has columns.
    must_be_header = delimiter is not None and (width > 3 or any(map(names_an_axis, unknown)))
    return unknown if asked_by_name or must_be_header else None


def _may_be_title(axes: tuple[int, ...], words: int, width: int, delimiter: str | None) -> bool:
    """Such as "The x y z of the north wall", which agrees with reading the first three columns."""
    in_order = axes == tuple(range(axes[0], axes[0] + 3))
    return in_order and (delimiter is not None or width == 3 or (words > width and not axes[0]))


def _split_names(line: str, delimiter: str | None) -> tuple[list[str], bool]:
    """The names, and whether more than blanks parts them. It need not be what parts the rows."""
    if delimiter is None or delimiter not in line:
        delimiter = next((mark for mark in ";\t|," if mark in line), None)
    if delimiter is None and '"' not in line:
        line = re.sub(r"(?<!\s)\s++(?=[(\[])", "", line)  # "X [m]" is one name
    names = split(line, delimiter)
    return names[: _trimmed_length(names)], delimiter is not None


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
    rows = (split(line, delimiter) for line in islice(marked, _LONG_SAMPLE))
    cells = (row[index] for row in rows for index in columns.xyz if index < len(row))
    return find_notation(filter(is_number, cells), delimiter)
