"""Turn a mesh file's faces into checked triangles."""

from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from strumamba_dist.data.readers.contents import Mesh, Piece, Scan
from strumamba_dist.data.readers.lines import number_rows
from strumamba_dist.errors import UserError

_MOST_CONCAVE_CORNERS = 10_000  # cutting ears takes quadratic time at worst


class Polygons(NamedTuple):
    """Each face's number of corners, and the vertex indices of all faces end to end."""

    sizes: np.ndarray
    corners: np.ndarray

    @classmethod
    def of_rows(cls, rows: np.ndarray) -> "Polygons":
        return cls(np.full(len(rows), rows.shape[1]), rows.astype(np.int64).reshape(-1))

    @classmethod
    def of_lists(cls, faces: Iterable[Sequence]) -> "Polygons":
        sizes, corners = array("q"), array("q")
        for face in faces:
            sizes.append(len(face))
            corners.extend(map(int, face))
        return cls(np.array(sizes), np.array(corners))


def counted_faces(lines: list[str]) -> Polygons:
    """From lines that give the number of corners, then the corners, then anything."""
    with suppress(ValueError):  # faces of one size are parsed in one call
        size = int(lines[0].split()[0])
        if 0 < size < len(lines[0]):
            rows = number_rows(lines, range(size + 1), np.int64)
            if (rows[:, 0] == size).all():
                return Polygons.of_rows(rows[:, 1:])
    faces = []
    for line in lines:
        count, *words = line.split()
        if not 0 <= int(count) <= len(words):
            raise UserError(f"the face {line[:40]!r} does not have {count} corners")
        faces.append(words[: int(count)])
    return Polygons.of_lists(faces)


def mesh_or_points(vertices: Iterable[Piece], faces: Iterable[Polygons]) -> Mesh | Scan:
    """A mesh; or, if there are no faces, the vertices as a cloud."""
    pieces, polygons = list(vertices), list(faces)
    if not pieces or not any((part.sizes >= 3).any() for part in polygons):
        return Scan(pieces)
    points = np.concatenate([piece.points for piece in pieces])
    labels = [piece.point_labels for piece in pieces if piece.point_labels is not None]
    sizes, corners = (np.concatenate(arrays) for arrays in zip(*polygons, strict=True))
    check_corners(corners, len(points))
    triangles = _triangulate(points, sizes, corners)
    return Mesh(points, triangles, np.concatenate(labels) if labels else None)


def check_corners(corners: np.ndarray, vertices: int) -> None:
    if corners.size and not 0 <= corners.min() <= corners.max() < vertices:
        raise UserError(f"a face names a vertex that is not among the {vertices:,} in the file")


def _triangulate(points: np.ndarray, sizes: np.ndarray, corners: np.ndarray) -> np.ndarray:
    if (sizes == 3).all():
        return corners.reshape(-1, 3)
    starts = (np.cumsum(sizes) - sizes)[sizes >= 3]
    sizes = sizes[sizes >= 3]
    face = np.repeat(np.arange(len(sizes)), sizes - 2)
    firsts = np.cumsum(sizes - 2) - (sizes - 2)
    second = starts[face] + np.arange(len(face)) - firsts[face] + 1
    fans = corners[np.stack([starts[face], second, second + 1], axis=1)]

    # A fan over a concave face spills outside it, and one of its triangles then faces backwards.
    with np.errstate(invalid="ignore", over="ignore"):
        a, b, c = points[fans.T]
        normals = np.cross(b - a, c - a)
        face_normals = np.add.reduceat(normals, firsts)
        along = face_normals[face]
        backwards = (normals * along).sum(axis=1) < -1e-6 * (along * along).sum(axis=1)
    if not backwards.any():
        return fans
    concave = np.unique(face[backwards])
    cut = [
        _cut_ears(points, corners[starts[i] : starts[i] + sizes[i]], face_normals[i])
        for i in concave
    ]
    return np.concatenate([fans[~np.isin(face, concave)], *cut])


def _cut_ears(points: np.ndarray, ring: np.ndarray, normal: np.ndarray) -> np.ndarray:
    from mapbox_earcut import triangulate_float64

    if len(ring) > _MOST_CONCAVE_CORNERS:
        raise UserError(f"a concave face has more than {_MOST_CONCAVE_CORNERS:,} corners")
    flat = np.delete(points[ring], np.abs(normal).argmax(), axis=1)
    ears = triangulate_float64(np.ascontiguousarray(flat), np.array([len(ring)], np.uint32))
    return ring[ears].reshape(-1, 3)
