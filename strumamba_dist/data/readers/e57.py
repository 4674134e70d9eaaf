"""E57 through libE57Format: all scans, each moved by its pose."""

import shutil
import struct
import tempfile
from collections.abc import Iterator
from typing import Any, NoReturn
from xml.parsers import expat

import numpy as np
from pye57 import E57, libe57
from pye57.utils import convert_spherical_to_cartesian

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.readers.contents import METRE, Contents, Scan, Source, Units, check_claim

_HEADER = struct.Struct("<8s8xQQQ8x")
_PAGE_BYTES, _PAGE_CONTENT_BYTES = 1024, 1020
_FIELDS = {"cartesian": ("X", "Y", "Z"), "spherical": ("Range", "Azimuth", "Elevation")}


def read(source: Source) -> Contents:
    _check_xml(source)
    file = libe57.ImageFile(source.local_path or _local_copy(source), "r")
    source.cleanup.callback(file.close)
    listed = file.root()["data3D"]
    scans = [listed[index] for index in range(len(listed))]
    count = sum(scan["points"].childCount() for scan in scans)
    source.options.check_expansion(12 * count, source.size)
    chunks = (chunk for scan in scans for chunk in _chunks(file, scan, source))
    source.cleanup.callback(chunks.close)
    return Scan(chunks, count, Units(METRE, METRE), "z")


def _check_xml(source: Source) -> None:
    """The library's XML parser would fetch a document type or schema that the file names."""
    header = source.file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(b"ASTM-E57"):
        raise UserError("it does not start as an E57 file does")
    _, length, xml_start, xml_length = _HEADER.unpack(header)
    check_claim(max(length, xml_start + xml_length), source.size)
    source.options.check_bytes(xml_length)
    skipped = xml_start % _PAGE_BYTES
    source.file.seek(xml_start - skipped)
    pages = range(0, skipped + xml_length, _PAGE_CONTENT_BYTES)
    xml = b"".join(source.file.read(_PAGE_BYTES)[:_PAGE_CONTENT_BYTES] for _ in pages)

    def refuse(*_: object) -> NoReturn:
        raise UserError("its XML refers to other files, which are never opened")

    def check_element(_name: str, attributes: dict[str, str]) -> None:
        if any(name.lower().endswith("schemalocation") for name in attributes):
            refuse()

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler, parser.StartElementHandler = refuse, check_element
    parser.Parse(xml[skipped : skipped + xml_length], True)


def _local_copy(source: Source) -> str:
    """The library opens only paths."""
    copy = source.cleanup.enter_context(tempfile.NamedTemporaryFile(suffix=".e57"))  # noqa: SIM115
    source.file.seek(0)
    shutil.copyfileobj(source.file, copy)
    copy.flush()
    return copy.name


def _chunks(file: Any, scan: Any, source: Source) -> Iterator[Cloud]:
    records = scan["points"]
    count = records.childCount()
    if not count:
        return
    prototype = libe57.StructureNode(records.prototype())
    system = "cartesian" if prototype.isDefined("cartesianX") else "spherical"
    capacity = min(count, source.options.chunk_points)
    coordinates, invalid = np.empty((3, capacity)), np.zeros(capacity, np.int8)
    targets = {system + field: coordinates[i] for i, field in enumerate(_FIELDS[system])}
    if prototype.isDefined(f"{system}InvalidState"):
        targets[f"{system}InvalidState"] = invalid
    buffers = libe57.VectorSourceDestBuffer()
    for name, target in targets.items():
        buffers.append(libe57.SourceDestBuffer(file, name, target, capacity, True, True))
    rotation, translation = _pose(scan, "rotation", "wxyz"), _pose(scan, "translation", "xyz")
    if not rotation.any():
        rotation[0] = 1

    reader, held = records.reader(buffers), 0
    try:
        while size := reader.read():
            held += size
            points = coordinates[:, :size].T
            with np.errstate(invalid="ignore", over="ignore"):
                if system == "spherical":
                    points = convert_spherical_to_cartesian(points)
                points = E57.to_global(points, rotation, translation)
            points[invalid[:size] != 0] = np.nan
            yield Cloud(points)
    finally:
        reader.close()
    check_claim(count, held, "points")


def _pose(scan: Any, part: str, components: str) -> np.ndarray:
    """By name, as writers order the components differently; zero where one is left out."""
    paths = [f"pose/{part}/{component}" for component in components]
    return np.array([scan[path].value() if scan.isDefined(path) else 0 for path in paths], float)
