"""PLY. trimesh refuses binary files with mixed polygons, and cannot read in chunks."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.readers import records
from strumamba_dist.data.readers.columns import Columns, choose_columns
from strumamba_dist.data.readers.contents import Contents, Scan, Source, check_claim
from strumamba_dist.data.readers.meshes import Polygons, counted_faces, mesh_or_points

_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
# Each code means the same to NumPy and to `struct`.
_TYPE_CODES = {
    "char": "b",
    "uchar": "B",
    "short": "h",
    "ushort": "H",
    "int": "i",
    "uint": "I",
    "int8": "b",
    "uint8": "B",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "half": "e",
    "float": "f",
    "double": "d",
    "float16": "e",
    "float32": "f",
    "float64": "d",
}
_FACE_ELEMENTS = ("face", "tristrips")


class _Property(NamedTuple):
    name: str
    code: str
    length_code: str | None  # for a list


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]

    @property
    def has_lists(self) -> bool:
        return any(prop.length_code for prop in self.properties)


def read(source: Source) -> Contents:
    order, elements = _read_header(source)
    vertex = next((element for element in elements if element.name == "vertex"), None)
    if vertex is None or not vertex.rows:
        raise UserError("it has no vertices")
    names = [prop.name if not prop.length_code else "" for prop in vertex.properties]
    columns = choose_columns(names, len(names), source.options)
    faces = [element for element in elements if element.name in _FACE_ELEMENTS and element.rows]
    if faces:
        source.options.check_bytes(source.size)
    body = _BinaryBody(source, order) if order else _TextBody(source)
    vertices: list[Cloud] = []
    polygons: list[Polygons] = []
    for element in elements[: max(map(elements.index, [vertex, *faces])) + 1]:
        if element is vertex:
            chunks = body.vertices(element, columns)
            if not faces:
                return Scan(chunks, vertex.rows, columns.units)
            vertices = list(chunks)
        elif element in faces:
            lists = body.lists(element, _corner_property(element))
            polygons.extend(map(_unstripped, lists) if element.name == "tristrips" else lists)
        elif element.rows and element.properties:
            body.skip(element)
    return mesh_or_points(vertices, polygons)


def _read_header(source: Source) -> tuple[str, list[_Element]]:
    if b"ply" not in source.file.read(8).lower():
        raise UserError("it does not start with 'ply'")
    source.file.seek(0)
    order = None
    elements: list[_Element] = []
    for words in records.header_words(source.file):
        match words:
            case ["end_header"]:
                break
            case ["format", encoding, *_] if encoding in _BYTE_ORDERS:
                order = _BYTE_ORDERS[encoding]
            case ["element", name, count]:
                elements.append(_Element(name.lower(), records.count_in_header(count), []))
            case ["property", "list", length, kind, name] if elements:
                elements[-1].properties.append(_Property(name, _code(kind), _code(length)))
            case ["property", kind, *name_parts] if elements and name_parts:
                elements[-1].properties.append(_Property(" ".join(name_parts), _code(kind), None))
            case ["format" | "element" | "property", *_]:
                raise UserError(f"cannot understand the header line {' '.join(words)[:60]!r}")
    if order is None:
        raise UserError("the header has no format line")
    return order, elements


def _code(kind: str) -> str:
    if kind not in _TYPE_CODES:
        raise UserError(f"the header names the unknown type {kind[:30]!r}")
    return _TYPE_CODES[kind]


def _corner_property(element: _Element) -> int:
    lists = [i for i, prop in enumerate(element.properties) if prop.length_code]
    named = [i for i in lists if element.properties[i].name.lower().startswith("vertex_ind")]
    if not named and len(lists) != 1:
        raise UserError("its faces have no list named vertex_indices")
    return (named or lists)[0]


def _unstripped(strips: Polygons) -> Polygons:
    """Triangles from strips, in which -1 starts a new strip."""
    run = np.insert(strips.corners, np.cumsum(strips.sizes), -1)
    triples = np.stack([run[:-2], run[1:-1], run[2:]], axis=1)
    return Polygons.of_rows(triples[(triples != -1).all(axis=1)])


def _cloud_of_values(rows: Iterable[list[Sequence]], columns: Columns) -> Cloud:
    values = (float(row[index][0]) for row in rows for index in columns.chosen)
    return columns.cloud_of_chosen(np.fromiter(values, np.float64))


class _TextBody:
    """Reads the elements in their order, one row a line."""

    def __init__(self, source: Source) -> None:
        self._source, self._lines = source, records.content_lines(source)

    def vertices(self, element: _Element, columns: Columns) -> Iterable[Cloud]:
        if not element.has_lists:
            width = len(element.properties)
            return records.text_chunks(self._source, self._lines, element.rows, width, columns)
        return (
            _cloud_of_values(self._values(batch, element), columns)
            for batch in self._batches(element)
        )

    def lists(self, element: _Element, index: int) -> Iterator[Polygons]:
        for batch in self._batches(element):
            if index == 0:
                yield counted_faces(batch)
            else:
                yield Polygons.of_lists(row[index] for row in self._values(batch, element))

    def skip(self, element: _Element) -> None:
        for _ in self._batches(element):
            pass

    def _batches(self, element: _Element) -> Iterator[list[str]]:
        most = self._source.options.chunk_points
        return records.batches(self._lines, element.rows, f"{element.name} rows", most)

    @staticmethod
    def _values(lines: list[str], element: _Element) -> Iterator[list[Sequence]]:
        for line in lines:
            words, at = line.split(), 0
            row: list[Sequence] = []
            for prop in element.properties:
                length = 1
                if prop.length_code and at < len(words):
                    length, at = int(words[at]), at + 1
                if not 0 <= length <= len(words) - at:
                    raise UserError(f"the row {line[:40]!r} lacks its {prop.name}")
                row.append(words[at : at + length])
                at += length
            yield row


class _BinaryBody:
    """Reads the elements in their order; only those with lists are loaded whole."""

    def __init__(self, source: Source, order: str) -> None:
        self._source, self._order, self._offset = source, order, source.file.tell()

    def vertices(self, element: _Element, columns: Columns) -> Iterable[Cloud]:
        if element.has_lists:
            return [_cloud_of_values(self._values(element, self._rest(element)), columns)]
        start, record = self._offset, self._record(element)
        chunks = records.binary_chunks(self._source, start, element.rows, record, columns)
        self.skip(element)
        return chunks

    def lists(self, element: _Element, index: int) -> Iterator[Polygons]:
        content, start = self._rest(element), self._offset
        lengths = [len(values) for values in next(self._values(element, content))]
        record = self._record(element, lengths)
        with suppress(ValueError):  # rows that all look like the first are read in one call
            rows = np.frombuffer(content, record, element.rows)
            listed = (i for i, prop in enumerate(element.properties) if prop.length_code)
            if all((rows[f"length{i}"] == lengths[i]).all() for i in listed):
                self._offset = start + rows.nbytes
                return iter([Polygons.of_rows(rows[f"value{index}"])])
        return iter([Polygons.of_lists(row[index] for row in self._values(element, content))])

    def skip(self, element: _Element) -> None:
        if not element.has_lists:
            self._offset += element.rows * self._record(element).itemsize
            check_claim(self._offset, self._source.size)
            return
        for _ in self._values(element, self._rest(element)):
            pass

    def _rest(self, element: _Element) -> bytes:
        left = self._source.size - self._offset
        check_claim(element.rows, left // len(element.properties), f"{element.name} rows")
        self._source.options.check_bytes(left)
        self._source.file.seek(self._offset)
        return self._source.file.read()

    def _record(self, element: _Element, lengths: Sequence[int] = ()) -> np.dtype:
        fields: list[tuple] = []
        for i, prop in enumerate(element.properties):
            if prop.length_code:
                fields.append((f"length{i}", self._order + prop.length_code))
            shape = (lengths[i],) if prop.length_code else ()
            fields.append((f"value{i}", self._order + prop.code, shape))
        return np.dtype(fields)

    def _values(self, element: _Element, content: bytes) -> Iterator[list[Sequence]]:
        """Row by row; the position moves past the element once all its rows are taken."""
        at = 0

        def take(count: int, code: str) -> tuple:
            nonlocal at
            start, at = at, at + count * struct.calcsize(self._order + code)
            if count < 0 or at > len(content):
                raise UserError(f"its {element.name} rows are cut short or damaged")
            return struct.unpack_from(f"{self._order}{count}{code}", content, start)

        for _ in range(element.rows):
            yield [
                take(int(take(1, prop.length_code)[0]) if prop.length_code else 1, prop.code)
                for prop in element.properties
            ]
        self._offset += at
