"""Squared distances in PyTorch, rounded exactly as the kernels round them."""

from collections.abc import Iterator

import torch
from torch import Tensor


def planes(points: Tensor) -> Tensor:
    """(..., 3) -> (3, ...), so that each coordinate is contiguous."""
    return points.movedim(-1, 0).contiguous()


def squared_distances(first: Tensor, second: Tensor) -> Tensor:
    """(3, ...) and (3, ...), broadcast -> (...). No fused multiply-add: ties must stay ties."""
    total = (first[0] - second[0]).square_()
    for axis in (1, 2):
        total += (first[axis] - second[axis]).square_()
    return total


def distance_tiles(queries: Tensor, points: Tensor) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
    """Yield the (batch, q, n) squared distances in pieces: (clouds, rows) and their whole rows."""
    batch, query_count, _ = queries.shape
    budget = 1 << (17 if queries.is_cpu else 25)
    rows = max(1, budget // points.shape[1])
    clouds = max(1, rows // query_count)
    query_planes, point_planes = planes(queries)[..., None], planes(points)[:, :, None]
    for cloud in range(0, batch, clouds):
        for row in range(0, query_count, rows):
            where = slice(cloud, cloud + clouds), slice(row, row + rows)
            tile = squared_distances(query_planes[:, *where], point_planes[:, where[0]])
            yield where, tile


def gather_points(points: Tensor, index: Tensor) -> Tensor:
    """(batch, n, 3) and (batch, q) -> (batch, q, 3)."""
    return torch.gather(points, 1, index[..., None].expand(-1, -1, 3))


def pairwise_squares(first: Tensor, second: Tensor) -> Tensor:
    """(batch, n, 3), (batch, m, 3) -> squared distances (batch, n, m).

    The kernels sum in this order too, with no fused multiply-add: ties must stay ties.
    """
    x, y, z = ((first[:, :, None, axis] - second[:, None, :, axis]).square() for axis in range(3))
    return x + y + z
