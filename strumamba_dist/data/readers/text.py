"""Tables of text as people and programs save them: XYZ, PTS, CSV and TXT."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.readers.contents import Contents, Scan, Source, spans
from strumamba_dist.data.readers.records import line_blocks
from strumamba_dist.data.readers.text_cells import COMMENT, count_of, split
from strumamba_dist.data.readers.text_table import Table, find_table


def read(source: Source) -> Contents:
    blocks = line_blocks(source)
    first = next(blocks, [])
    table = find_table(first, source.options)
    body = chain([first[table.first_row :]], blocks)
    step = source.options.chunk_points
    batches = (lines[span] for lines in body for span in spans(0, len(lines), step))
    return Scan(_Rows(table).chunks(batches), units=table.columns.units)


class _Rows:
    """Reads the rows in order, and keeps count of lines and of what count lines promise."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._chosen = table.columns.chosen
        self._line = table.first_row
        self._claimed, self._held = table.claimed or 0, 0
        self._width: int | None = table.width
        # Parsing one character of each other cell costs little, and checks every row's length.
        kinds = ["f8" if index in self._chosen else "U1" for index in range(table.cells)]
        self._record = np.dtype([(str(index), kind) for index, kind in enumerate(kinds)])

    def chunks(self, batches: Iterator[list[str]]) -> Iterator[Cloud]:
        for lines in batches:
            chunk = self._parse_plain(lines) or self._parse_each(lines)
            self._line += len(lines)
            yield chunk
        self._check_count()

    def _parse_plain(self, lines: list[str]) -> Cloud | None:
        """One call for lines that hold nothing but rows; None for any others."""
        delimiter, notation = self._table.delimiter, self._table.notation
        text = "\n".join(lines)
        if not text.strip() or any(mark in text for mark in ('"', "#", "%", "//")):
            return None
        if self._width != self._table.width or max(self._chosen) >= self._table.cells:
            return None
        if notation.decimal == ",":
            if "." in text or delimiter == ",":
                return None
            lines = text.replace(",", ".").split("\n")
        with suppress(ValueError):
            rows = np.loadtxt(lines, self._record, comments=None, delimiter=delimiter, ndmin=1)
            self._held += len(rows)
            return self._table.columns.cloud_of_rows(rows)
        return None

    def _parse_each(self, lines: list[str]) -> Cloud:
        rows = []
        for number, line in enumerate(lines, self._line + 1):
            try:
                if row := self._parse_line(line):
                    rows.append(row)
            except ValueError as error:
                raise UserError(f"line {number}: {error}") from error
        return self._table.columns.cloud_of_chosen(np.array(rows))

    def _parse_line(self, line: str) -> list[float] | None:
        """The chosen values; None for a line that is no point."""
        table = self._table
        cells = split(line.strip("\ufeff\x1a"), table.delimiter)  # joined files, DOS's end mark
        if COMMENT.match(line) or not any(cells):
            return None
        if table.claimed is not None and (count := count_of(cells)) is not None:
            self._check_count()  # a PTS file's next scan, which may have other columns
            self._claimed, self._held = count, 0
            if table.columns.label is None:
                self._width = None
            return None
        if table.names and cells[: len(table.names)] == table.names:
            return None
        self._width = width = self._width or len(cells)
        may_be_short = table.names and table.delimiter
        fewest = max(max(self._chosen) + 1, 0 if may_be_short else width)
        if len(cells) < fewest or (any(cells[width:]) and len(cells) != table.cells):
            raise ValueError(f"it has {len(cells)} values where other rows have {width}")
        self._held += 1
        return [table.notation.number(cells[index]) for index in self._chosen]

    def _check_count(self) -> None:
        if self._held < self._claimed:
            raise UserError(
                f"a count line claims {self._claimed:,} points but {self._held:,} follow it; "
                "the file is cut short, or that line is not a count"
            )
