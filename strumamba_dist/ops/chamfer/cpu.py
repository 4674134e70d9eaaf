"""Chamfer distance on a CPU: a pair of clouds a task."""

import torch
from torch import Tensor

from strumamba_dist.ops.simd.functions import copy_planes, squares_to
from strumamba_dist.ops.simd.launch import Kernel
from strumamba_dist.ops.simd.memory import Floats, Indices, offset, store
from strumamba_dist.ops.simd.vectors import full, inlined, where

_LANES = 32


def forward(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """(batch, n, 3), (batch, m, 3) -> distance (batch,), matches (batch, n + m)."""
    batch, n, m = len(predicted), predicted.shape[1], target.shape[1]
    distance = predicted.new_empty(batch)
    matches = predicted.new_empty((batch, n + m), dtype=torch.int64)
    _match(batch, predicted, n, target, m, distance, matches, scratch=5 * _LANES)
    return distance, matches


def backward(
    d_distance: Tensor, predicted: Tensor, target: Tensor, matches: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `predicted` and `target`."""
    gradients = torch.zeros_like(predicted), torch.zeros_like(target)
    clouds = predicted, predicted.shape[1], target, target.shape[1]
    _pull(len(predicted), *clouds, d_distance.contiguous(), matches, *gradients)
    return gradients


@inlined
def _mean_to_nearest(own, n, other, m, matches, planes):
    found, total = offset(planes, 3 * _LANES), 0.0
    for start in range(0, n, _LANES):
        count = min(_LANES, n - start)
        copy_planes(offset(own, 3 * start), count, planes, _LANES)
        best = squares_to(planes, _LANES, 0, other[0], other[1], other[2], _LANES)
        match = full(0, _LANES)
        for j in range(1, m):
            point = offset(other, 3 * j)
            squares = squares_to(planes, _LANES, 0, point[0], point[1], point[2], _LANES)
            closer = squares < best
            best, match = where(closer, squares, best), where(closer, j, match)
        store(found, 0, best)
        store(found, _LANES, match)
        for i in range(count):
            total += found[i]
            # Past 2**24 points a float's rounding could leave the cloud.
            matches[start + i] = min(int(found[_LANES + i]), m - 1)
    return total / n


@Kernel
def _match(
    b, scratch, first: Floats, n: int, second: Floats, m: int, distance: Floats, matches: Indices
):
    own, other, found = offset(first, 3 * b * n), offset(second, 3 * b * m), b * (n + m)
    there = _mean_to_nearest(own, n, other, m, offset(matches, found), scratch)
    distance[b] = there + _mean_to_nearest(other, m, own, n, offset(matches, found + n), scratch)


@inlined
def _pull_together(own, n, other, matches, upstream, d_own, d_other):
    weight = 2 * upstream / n
    for i in range(n):
        for axis in range(3):
            pull = weight * (own[3 * i + axis] - other[3 * matches[i] + axis])
            d_own[3 * i + axis] += pull
            d_other[3 * matches[i] + axis] -= pull


@Kernel
def _pull(
    b,
    scratch,
    first: Floats,
    n: int,
    second: Floats,
    m: int,
    d_distance: Floats,
    matches: Indices,
    d_first: Floats,
    d_second: Floats,
):
    own, other, found = offset(first, 3 * b * n), offset(second, 3 * b * m), b * (n + m)
    d_own, d_other = offset(d_first, 3 * b * n), offset(d_second, 3 * b * m)
    _pull_together(own, n, other, offset(matches, found), d_distance[b], d_own, d_other)
    _pull_together(other, m, own, offset(matches, found + n), d_distance[b], d_other, d_own)
