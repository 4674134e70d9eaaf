"""From a mesh file's faces to checked triangles, and from those to points."""

from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.readers.contents import Mesh, Scan
from strumamba_dist.data.readers.records import number_rows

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


def mesh_or_points(vertices: Iterable[Cloud], faces: Iterable[Polygons]) -> Mesh | Scan:
    """A mesh; or, if there are no faces, the vertices as a cloud."""
    chunks, polygons = list(vertices), list(faces)
    if not chunks or not any((part.sizes >= 3).any() for part in polygons):
        return Scan(chunks)
    cloud = Cloud.join(chunks)
    sizes, corners = (np.concatenate(arrays) for arrays in zip(*polygons, strict=True))
    check_corners(corners, len(cloud.points))
    return Mesh(cloud.points, _triangulate(cloud.points, sizes, corners), cloud.point_labels)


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


@np.errstate(invalid="ignore", over="ignore")  # faces that are not finite are left out
def sample_surface(mesh: Mesh, count: int) -> Cloud:
    """`count` points, uniform by area and the same on every call."""
    # Axis-major (3, t) arrays make every step below a pass over contiguous memory.
    vertices = np.ascontiguousarray(mesh.vertices.T, dtype=np.float64)
    origins, seconds, thirds = (vertices.take(mesh.triangles[:, i], axis=1) for i in range(3))
    first, second = seconds - origins, thirds - origins
    x, y, z = (first[i] * second[j] - first[j] * second[i] for i, j in ((1, 2), (2, 0), (0, 1)))
    areas = np.sqrt(x * x + y * y + z * z)
    with_area = np.flatnonzero(np.isfinite(areas) & (areas > 0))
    if not len(with_area):
        raise UserError("its faces have no area")
    cumulative = np.cumsum(areas[with_area])
    random = np.random.default_rng(0)
    # Evenly spaced draws give each face its exact share; the shuffle makes any prefix fair too.
    draws = (np.arange(count) + random.random()) * (cumulative[-1] / count)
    faces = with_area.take(np.searchsorted(cumulative, draws), mode="clip")
    random.shuffle(faces)
    u, v = random.random((2, count))
    outside = u + v > 1
    u, v = np.abs(outside - u), np.abs(outside - v)
    points = origins.take(faces, 1) + u * first.take(faces, 1) + v * second.take(faces, 1)
    if mesh.vertex_labels is None:
        return Cloud(points.T)
    nearest_corner = np.argmax([1 - u - v, u, v], axis=0)
    return Cloud(points.T, mesh.vertex_labels[mesh.triangles[faces, nearest_corner]])
