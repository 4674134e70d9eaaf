"""Lines of text and fixed-width records, for every format that has them."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import BinaryIO

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.readers.columns import Columns
from strumamba_dist.data.readers.contents import Source, check_claim, spans

_BLOCK_CHARACTERS = 1 << 20
_USUAL_HEADER, _LONGEST_HEADER = 1 << 11, 1 << 20
_BATCH_LINES = 1 << 16
_MOST_BYTES_A_READ = 64 << 20


def line_blocks(source: Source) -> Iterator[list[str]]:
    """The lines from the file's position on, without their ends, about a megabyte at a time."""
    # Numbers are ASCII, so a stray byte in a comment is harmless and one in a number is an error.
    text = io.TextIOWrapper(source.file, encoding="utf-8-sig", errors="replace")
    source.cleanup.enter_context(text)
    unfinished = ""
    while block := text.read(_BLOCK_CHARACTERS):
        if "\0" in block:
            raise UserError("it is not UTF-8 text (it has NUL bytes); save it as UTF-8")
        *lines, unfinished = (unfinished + block).split("\n")
        if len(unfinished) > _BLOCK_CHARACTERS:
            raise UserError(f"a line is longer than {_BLOCK_CHARACTERS:,} characters")
        if len(block) < _BLOCK_CHARACTERS:
            lines.append(unfinished)
            unfinished = ""
        yield lines
    if unfinished:
        yield [unfinished]


def content_lines(source: Source) -> Iterator[str]:
    """The lines that are left once `#` comments and surrounding blanks are removed."""

    def cleaned(lines: list[str]) -> Iterable[str]:
        if "#" in "".join(lines):
            # Old Windows programs print NaN as 1.#QNAN, which must not be read as 1.
            lines = [line if ".#" in line else line.partition("#")[0] for line in lines]
        return filter(None, map(str.strip, lines))

    return chain.from_iterable(map(cleaned, line_blocks(source)))


def header_words(file: BinaryIO) -> Iterator[list[str]]:
    """The words of each line of a file's header. The position stays just after the last given."""
    for size in (_USUAL_HEADER, _LONGEST_HEADER):
        start = file.tell()
        block = file.read(size)
        lines = block.splitlines(keepends=True)
        for line in lines[:-1] if len(block) == size else lines:
            start += len(line)
            if words := line.decode("utf-8-sig", errors="replace").split():
                file.seek(start)
                yield words
        file.seek(start)
    raise UserError("the header has no end")


def batches(lines: Iterator[str], count: int, what: str, most: int) -> Iterator[list[str]]:
    """Exactly the next `count` lines, in lists of at most `most`."""
    for span in spans(0, count, min(most, _BATCH_LINES)):
        batch = list(islice(lines, span.stop - span.start))
        if span.start + len(batch) < span.stop:
            check_claim(count, span.start + len(batch), what)
        yield batch


def number_rows(
    lines: list[str], columns: Sequence[int] | None, dtype: type = np.float64
) -> np.ndarray:
    """(lines, columns) from lines of numbers with blanks between them."""
    return np.loadtxt(lines, dtype, comments=None, usecols=columns, ndmin=2)


def count_in_header(word: str) -> int:
    if not (word.isascii() and word.isdigit()):
        raise UserError(f"the header has {word[:30]!r} where a count belongs")
    return int(word)


def records_a_read(source: Source, record_bytes: int) -> int:
    return max(1, min(source.options.chunk_points, _MOST_BYTES_A_READ // record_bytes))


def binary_chunks(
    source: Source, offset: int, count: int, record: np.dtype, columns: Columns
) -> Iterator[Cloud]:
    check_claim(count, (source.size - offset) // record.itemsize, "points")

    def chunk(span: slice) -> Cloud:
        source.file.seek(offset + span.start * record.itemsize)
        content = source.file.read((span.stop - span.start) * record.itemsize)
        return columns.cloud_of_rows(np.frombuffer(content, record, span.stop - span.start))

    return map(chunk, spans(0, count, records_a_read(source, record.itemsize)))


def text_chunks(
    source: Source, lines: Iterator[str], count: int, width: int, columns: Columns
) -> Iterator[Cloud]:
    check_claim(count, source.size // width, "points")
    # The last column is read too: a row that lacks a value would otherwise shift the rest.
    wanted = columns.chosen if width - 1 in columns.chosen else (*columns.chosen, width - 1)

    def chunk(batch: list[str]) -> Cloud:
        return columns.cloud_of_chosen(number_rows(batch, wanted)[:, : len(columns.chosen)])

    return map(chunk, batches(lines, count, "points", source.options.chunk_points))
