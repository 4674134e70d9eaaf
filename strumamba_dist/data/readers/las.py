"""LAS and LAZ through laspy and lazrs, which both trust a header's sizes."""

import os
import struct
from collections.abc import Iterator
from typing import Any

import laspy
import lazrs
import numpy as np
from laspy.vlrs.vlrlist import VLRList

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.readers.columns import choose_label
from strumamba_dist.data.readers.contents import Contents, Scan, Source, check_claim, spans
from strumamba_dist.data.readers.las_units import stated_units
from strumamba_dist.data.readers.records import records_a_read

_SIZES = struct.Struct("<96xII")
_RECORD_HEADER_BYTES = 54
_EXTENDED_RECORD_HEADER = struct.Struct("<2x16s2xQ32x")
_UNCHUNKED = 1
_LAYERS_BY_POINT_FORMAT = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}
_THREAD_POOL_OWNER = os.getpid()  # lazrs's pool has no threads in a forked child


def read(source: Source) -> Contents:
    start = source.file.read(_SIZES.size)
    if len(start) < _SIZES.size or not start.startswith(b"LASF"):
        raise UserError("it does not start as a LAS or LAZ file does")
    points_offset, records = _SIZES.unpack(start)
    check_claim(points_offset, source.size)
    check_claim(records, points_offset // _RECORD_HEADER_BYTES, "header records")
    source.file.seek(0)
    reader = laspy.LasReader(source.file, closefd=False, read_evlrs=False)
    header = reader.header
    if not header.point_count:
        return Scan([])
    if not (np.isfinite(header.scales).all() and header.scales.all()):
        raise UserError("the header's scale factors are zero or not finite")
    units = stated_units([*header.vlrs, *_extended_projection_records(source, header)])
    names = list(header.point_format.dimension_names)
    label = choose_label(names, len(names), source.options)
    if header.are_points_compressed:
        parallel = _check_compressed(source, header) > 1 and os.getpid() == _THREAD_POOL_OWNER
        reader.laz_backend = laspy.LazBackend.LazrsParallel if parallel else laspy.LazBackend.Lazrs
        if label is None:
            reader.decompression_selection = laspy.DecompressionSelection.base().decompress_z()
    else:
        end = header.start_of_first_evlr if header.number_of_evlrs else source.size
        check_claim(header.point_count, (end - points_offset) // header.point_format.size, "points")
    source.file.seek(points_offset)
    chunks = _chunks(source, reader, None if label is None else names[label])
    return Scan(chunks, header.point_count, units, "z")


def _chunks(source: Source, reader: Any, label: str | None) -> Iterator[Cloud]:
    header = reader.header
    for span in spans(0, header.point_count, records_a_read(source, header.point_format.size)):
        try:
            records = reader.read_points(span.stop - span.start)
        except BaseException as error:
            if type(error).__name__ == "PanicException":  # Rust's, which has no importable class
                raise UserError("its compressed points are damaged") from error
            raise
        points = np.empty((span.stop - span.start, 3))
        with np.errstate(invalid="ignore", over="ignore"):
            for axis, name in enumerate("XYZ"):
                points[:, axis] = records.array[name] * header.scales[axis] + header.offsets[axis]
        yield Cloud(points, None if label is None else np.asarray(records[label]))


def _extended_projection_records(source: Source, header: Any) -> Iterator[Any]:
    """Only these: the other records after the points can be gigabytes of waveforms."""
    offset = header.start_of_first_evlr
    for _ in range(header.number_of_evlrs):
        owner, length = _unpack_at(source, offset, _EXTENDED_RECORD_HEADER.format)
        end = offset + _EXTENDED_RECORD_HEADER.size + length
        check_claim(end, source.size)
        if owner.startswith(b"LASF_Projection"):
            source.file.seek(offset)
            yield from VLRList.read_from(source.file, 1, extended=True)
        offset = end


def _check_compressed(source: Source, header: Any) -> int:
    """Check each size that lazrs allocates, as it aborts the process if that fails.

    Returns the number of chunks.
    """
    point_bytes, start = header.point_format.size, header.offset_to_point_data
    settings = header.vlrs.get("LasZipVlr")
    layout = lazrs.LazVlr(settings[0].record_data) if settings else None
    if layout is None or layout.item_size() != point_bytes:
        raise UserError("its LASzip record is missing or does not match its points")
    source.options.check_expansion(12 * header.point_count, source.size)
    compressor = settings[0].record_data[0]
    if compressor == _UNCHUNKED and header.point_format.id not in _LAYERS_BY_POINT_FORMAT:
        return 1
    (table_offset,) = _unpack_at(source, start, "<q")
    if table_offset <= start:  # a writer that could not seek back put it last
        (table_offset,) = _unpack_at(source, source.size - 8, "<q")
    (chunk_count,) = _unpack_at(source, table_offset, "<4xI")
    check_claim(chunk_count, (table_offset - start) // point_bytes + 1, "chunks")
    source.file.seek(start)
    chunks = lazrs.read_chunk_table(source.file, layout)
    check_claim(header.point_count, sum(points for points, _ in chunks), "points")
    check_claim(sum(size for _, size in chunks), table_offset - start)
    if len(chunks) > 1:
        source.options.check_expansion(max(chunks)[0] * point_bytes, source.size)
    if layers := _LAYERS_BY_POINT_FORMAT.get(header.point_format.id):
        layers += header.point_format.num_extra_bytes
        offset = start + 8
        for _, size in chunks:
            if size:  # a chunk opens with one plain point, its count and its layers' sizes
                check_claim(sum(_unpack_at(source, offset + point_bytes + 4, f"<{layers}I")), size)
            offset += size
    return len(chunks)


def _unpack_at(source: Source, offset: int, layout: str) -> tuple:
    size = struct.calcsize(layout)
    check_claim(offset + size if offset >= 0 else offset, source.size)
    source.file.seek(offset)
    return struct.unpack(layout, source.file.read(size))
