"""Stream a known number of fixed-width records, binary or text, as pieces of a cloud."""

from collections.abc import Iterator

import numpy as np

from strumamba_dist.data.readers.columns import Columns
from strumamba_dist.data.readers.contents import Piece, Source, check_claim, spans
from strumamba_dist.data.readers.lines import batches, number_rows

_MOST_BYTES_A_READ = 64 << 20


def records_a_read(source: Source, record_bytes: int) -> int:
    return max(1, min(source.options.chunk_points, _MOST_BYTES_A_READ // record_bytes))


def binary_pieces(
    source: Source, offset: int, count: int, record: np.dtype, columns: Columns
) -> Iterator[Piece]:
    check_claim(count, (source.size - offset) // record.itemsize, "points")

    def piece(span: slice) -> Piece:
        source.file.seek(offset + span.start * record.itemsize)
        content = source.file.read((span.stop - span.start) * record.itemsize)
        return columns.piece_of_rows(np.frombuffer(content, record, span.stop - span.start))

    return map(piece, spans(0, count, records_a_read(source, record.itemsize)))


def text_pieces(
    source: Source, lines: Iterator[str], count: int, width: int, columns: Columns
) -> Iterator[Piece]:
    check_claim(count, source.size // width, "points")
    # The last column is read too: a row that lacks a value would otherwise shift the rest.
    wanted = columns.chosen if width - 1 in columns.chosen else (*columns.chosen, width - 1)

    def piece(batch: list[str]) -> Piece:
        return columns.piece_of_chosen(number_rows(batch, wanted)[:, : len(columns.chosen)])

    return map(piece, batches(lines, count, "points", source.options.chunk_points))
