"""The Point Cloud Library's PCD. pypcd4 refuses old headers and cannot read in chunks."""

import struct
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.readers import records
from strumamba_dist.data.readers.columns import Columns, choose_columns
from strumamba_dist.data.readers.contents import Contents, Scan, Source, check_claim, spans

_TYPES = {"f4", "f8", *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8))}
_LZF_MOST_EXPANSION = 88  # three bytes can stand for 264


def read(source: Source) -> Contents:
    header = _read_header(source)
    names = header.get("FIELDS") or header.get("COLUMNS") or []
    sizes, kinds, repeats = (
        header.get(key, [default] * len(names))
        for key, default in (("SIZE", "4"), ("TYPE", "F"), ("COUNT", "1"))
    )
    if not len(names) == len(sizes) == len(kinds) == len(repeats):
        raise UserError("FIELDS, SIZE, TYPE and COUNT differ in length")
    types = [kind.lower() + size for kind, size in zip(kinds, sizes, strict=True)]
    if unknown := set(types) - _TYPES:
        raise UserError(f"the header names the unknown type {min(unknown)[:30]!r}")
    counts = [records.count_in_header(repeat) for repeat in repeats]
    columns = choose_columns(names, len(names), source.options)
    if any(counts[index] != 1 for index in columns.chosen):
        raise UserError("a coordinate or label field has a COUNT other than 1")
    points = _point_count(header)
    if not points:
        return Scan([])
    check_claim(sum(counts), source.size * _LZF_MOST_EXPANSION, "values a point")
    shapes = [() if count == 1 else (count,) for count in counts]
    record = np.dtype([(f"f{i}", f"<{types[i]}", shapes[i]) for i in range(len(names))])

    match [word.lower() for word in header["DATA"]]:
        case ["ascii"]:
            starts = list(accumulate(counts, initial=0))
            label = None if columns.label is None else starts[columns.label]
            spread = Columns(tuple(starts[index] for index in columns.xyz), label, columns.units)
            lines = records.content_lines(source)
            chunks = records.text_chunks(source, lines, points, starts[-1], spread)
        case ["binary"]:
            chunks = records.binary_chunks(source, source.file.tell(), points, record, columns)
        case ["binary_compressed"]:
            chunks = _compressed_chunks(source, points, record, columns)
        case _:
            raise UserError("DATA is not one of ascii, binary and binary_compressed")
    return Scan(chunks, points, columns.units)


def _read_header(source: Source) -> dict[str, list[str]]:
    header: dict[str, list[str]] = {}
    lines = records.header_words(source.file)
    while "DATA" not in header:
        key, *values = next(lines)
        header[key.upper()] = values
    return header


def _point_count(header: dict[str, list[str]]) -> int:
    points, width, height = (
        records.count_in_header(header[key][0]) if header.get(key) else None
        for key in ("POINTS", "WIDTH", "HEIGHT")
    )
    grid = width and width * (height or 1)
    if points is None and grid is None:
        raise UserError("the header has neither POINTS nor WIDTH")
    if points and grid and points != grid:
        raise UserError(f"POINTS is {points:,} but WIDTH times HEIGHT is {grid:,}")
    return points or grid or 0


def _compressed_chunks(
    source: Source, points: int, record: np.dtype, columns: Columns
) -> Iterator[Cloud]:
    """One LZF block that holds field after field, not point after point."""
    import lzf

    check_claim(source.file.tell() + 8, source.size)
    stored, size = struct.unpack("<II", source.file.read(8))
    check_claim(stored, source.size - source.file.tell())
    check_claim(size, stored * _LZF_MOST_EXPANSION)
    if size != points * record.itemsize:
        raise UserError(f"the header claims {points:,} points but the data has {size:,} bytes")
    source.options.check_bytes(size)
    content = lzf.decompress(source.file.read(stored), size) or b""
    check_claim(size, len(content))
    starts = list(accumulate((record[i].itemsize for i in range(len(record.descr))), initial=0))
    fields = {
        i: np.frombuffer(content, record[i], points, starts[i] * points) for i in columns.chosen
    }
    for span in spans(0, points, source.options.chunk_points):
        yield columns.chunk({i: values[span] for i, values in fields.items()}.__getitem__)
