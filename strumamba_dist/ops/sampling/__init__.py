"""Farthest-point sampling."""

import torch
from torch import Tensor

from strumamba_dist.ops.backend import Backend, implementation, resolve
from strumamba_dist.ops.registry import check_shapes, operator


def farthest_points(points: Tensor, count: int, backend: Backend = "auto") -> Tensor:
    """Pick `count` points, each the farthest from those picked before it.

    points (batch, n, 3) -> indices (batch, count), int64. The first pick is index 0 and ties go
    to the lowest index, so index 0 repeats once every distinct point is taken.
    """
    check_shapes(points=(points, "batch n 3"))
    if count < 1:
        raise ValueError(f"count must be positive, not {count}")
    return _farthest_points(points.detach().float(), count, resolve(backend, points))


@operator
def _farthest_points(points: Tensor, count: int, backend: str) -> Tensor:
    return implementation("sampling", backend, points).farthest_points(points.contiguous(), count)


@torch.library.register_fake(_farthest_points)
def _(points: Tensor, count: int, backend: str) -> Tensor:
    return points.new_empty((points.shape[0], count), dtype=torch.int64)
