"""Farthest-point sampling."""

import torch
from torch import Tensor

from strumamba_dist.ops.backend import Backend, implementation, resolve
from strumamba_dist.ops.registry import check_shapes, operator
from strumamba_dist.ops.sampling.bucketed import bucketed_picks

MOST_EXACT_PICKS = 512


def farthest_points(points: Tensor, count: int, backend: Backend = "auto") -> Tensor:
    """Pick `count` points, each the farthest from those picked before it.

    points (batch, n, 3) -> indices (batch, count), int64. The first pick is index 0 and ties go
    to the lowest index, so index 0 repeats once every distinct point is taken. More than
    `MOST_EXACT_PICKS` are approximate: they cover the cloud almost as well, in near-linear time.
    """
    check_shapes(points=(points, "batch n 3"))
    if count < 1:
        raise ValueError(f"count must be positive, not {count}")
    return _farthest_points(points.detach().float(), count, resolve(backend, points))


@operator
def _farthest_points(points: Tensor, count: int, backend: str) -> Tensor:
    sample = implementation("sampling", backend, points).farthest_points
    if count > MOST_EXACT_PICKS:
        return bucketed_picks(points, count, sample)
    return sample(points.contiguous(), count)[0]


@torch.library.register_fake(_farthest_points)
def _(points: Tensor, count: int, backend: str) -> Tensor:
    return points.new_empty((points.shape[0], count), dtype=torch.int64)
