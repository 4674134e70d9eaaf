"""Wavefront OBJ geometry. trimesh misreads relative indices, tabs and a byte-order mark."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.readers.contents import Contents, Source, spans
from strumamba_dist.data.readers.meshes import Polygons, mesh_or_points
from strumamba_dist.data.readers.records import line_blocks, number_rows

_VERTEX = re.compile(r"\n[ \t]*v[ \t]([^\n#]*)")
_FACE = re.compile(r"\n[ \t]*f[ \t]([^\n#]*)")
_TEXTURE_AND_NORMAL = re.compile(r"/\S*")


def read(source: Source) -> Contents:
    source.options.check_bytes(source.size)
    vertices: list[Cloud] = []
    faces: list[Polygons] = []
    count = 0
    for text in _statements(source):
        if face_lines := _FACE.findall(text):
            faces.append(_counted_from_zero(_faces(face_lines), text, count))
        if vertex_lines := _VERTEX.findall(text):
            points = number_rows([line or "?" for line in map(str.strip, vertex_lines)], range(3))
            step = source.options.chunk_points
            vertices.extend(Cloud(points[span]) for span in spans(0, len(points), step))
            count += len(points)
    return mesh_or_points(vertices, faces)


def _statements(source: Source) -> Iterator[str]:
    """Blocks of text in which every statement follows a newline and takes one line."""
    continued = ""
    for lines in line_blocks(source):
        text = "\n".join([continued, *lines]).replace("\\\n", " ")
        continued = ""
        if text.endswith("\\"):
            text, newline, last = text.rpartition("\n")
            continued = newline + last
        yield text
    yield continued


def _faces(lines: list[str]) -> Polygons:
    lines = [
        line.strip() or "?" for line in _TEXTURE_AND_NORMAL.sub("", "\n".join(lines)).split("\n")
    ]
    with suppress(ValueError):  # faces of one size are parsed in one call
        return Polygons.of_rows(number_rows(lines, None, np.int64))
    return Polygons.of_lists([line.split() for line in lines])


def _counted_from_zero(faces: Polygons, text: str, earlier_vertices: int) -> Polygons:
    """Indices count from 1, or, if negative, back from the last vertex before their face."""
    relative = faces.corners < 0
    if not relative.any():
        return Polygons(faces.sizes, faces.corners - 1)
    vertex_places, face_places = (
        [match.start() for match in pattern.finditer(text)] for pattern in (_VERTEX, _FACE)
    )
    seen = earlier_vertices + np.searchsorted(vertex_places, face_places)
    return Polygons(faces.sizes, faces.corners + np.where(relative, seen.repeat(faces.sizes), -1))
