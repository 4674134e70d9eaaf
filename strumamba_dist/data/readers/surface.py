"""Sample points on a mesh."""

import numpy as np

from strumamba_dist.data.readers.contents import Mesh, Piece
from strumamba_dist.errors import UserError


@np.errstate(invalid="ignore", over="ignore")  # faces that are not finite are left out
def sample_surface(mesh: Mesh, count: int) -> Piece:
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
        return Piece(points.T)
    nearest_corner = np.argmax([1 - u - v, u, v], axis=0)
    return Piece(points.T, mesh.vertex_labels[mesh.triangles[faces, nearest_corner]])
