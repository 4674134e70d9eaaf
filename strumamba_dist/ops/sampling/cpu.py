"""Farthest-point sampling on a CPU: a cloud a task, its coordinates in the cache."""

import math

import torch
from torch import Tensor

from strumamba_dist.ops.simd.functions import copy_planes, squares_to
from strumamba_dist.ops.simd.launch import Kernel
from strumamba_dist.ops.simd.memory import Floats, Indices, load, offset, store
from strumamba_dist.ops.simd.vectors import as_bits, at_least, at_most, full, largest, lowest_bit

_LANES = 64


def farthest_points(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """(batch, n, 3) -> the picks and their squared distances to earlier picks, (batch, count)."""
    batch, n, _ = points.shape
    picks = points.new_empty((batch, count), dtype=torch.int64)
    gaps = points.new_empty(batch, count)
    padded = n + -n % _LANES
    _sample(batch, points, n, padded, count, picks, gaps, scratch=4 * padded)
    return picks, gaps


@Kernel
def _sample(
    b, planes, points: Floats, n: int, padded: int, count: int, picks: Indices, gaps: Floats
):
    copy_planes(offset(points, b * n * 3), n, planes, padded)
    to_nearest_pick = offset(planes, 3 * padded)
    for i in range(padded):
        to_nearest_pick[i] = math.inf if i < n else -1
    pick = picks[b * count] = 0
    gaps[b * count] = math.inf
    for step in range(b * count + 1, (b + 1) * count):
        x, y, z = planes[pick], planes[padded + pick], planes[2 * padded + pick]
        farthest = full(0, _LANES)
        for i in range(0, padded, _LANES):
            squares = squares_to(planes, padded, i, x, y, z, _LANES)
            nearest = at_most(load(to_nearest_pick, i, _LANES), squares)
            store(to_nearest_pick, i, nearest)
            farthest = at_least(farthest, nearest)
        gap = largest(farthest)
        for i in range(0, padded, _LANES):
            found = as_bits(load(to_nearest_pick, i, _LANES) >= gap)
            if found:
                pick = i + lowest_bit(found)
                break
        picks[step], gaps[step] = pick, gap
