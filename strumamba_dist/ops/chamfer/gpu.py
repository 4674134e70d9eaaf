"""Chamfer distance in Triton: a program owns a block of either cloud and streams the other."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from strumamba_dist.ops.distance_keys import (
    LARGEST_INT,
    distance_key,
    first_match,
    load_points,
    squared_distance,
)

_BLOCK = 32
_OPTIONS = {"BLOCK": _BLOCK, "num_warps": 1, "enable_fp_fusion": False}


def forward(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """(batch, n, 3), (batch, m, 3) -> distance (batch,), matches (batch, n + m)."""
    (batch, n, _), m = predicted.shape, target.shape[1]
    parts = predicted.new_empty(batch, _blocks(n, m))
    matches = predicted.new_empty((batch, n + m), dtype=torch.int64)
    chamfer_forward[(parts.numel(),)](predicted, target, parts, matches, n, m, **_OPTIONS)
    return parts.sum(1), matches


def backward(
    d_distance: Tensor, predicted: Tensor, target: Tensor, matches: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `predicted` and `target`."""
    (batch, n, _), m = predicted.shape, target.shape[1]
    gradients = torch.empty_like(predicted), torch.empty_like(target)
    chamfer_backward[(batch * _blocks(n, m),)](
        d_distance.contiguous(), predicted, target, matches, *gradients, n, m, **_OPTIONS
    )
    return gradients


def _blocks(n: int, m: int) -> int:
    return triton.cdiv(n, _BLOCK) + triton.cdiv(m, _BLOCK)


@triton.jit
def _locate(n, m, BLOCK: tl.constexpr):
    """Return the pair of clouds, whether this program owns predicted points, and their indices."""
    predicted_blocks = tl.cdiv(n, BLOCK)
    blocks = predicted_blocks + tl.cdiv(m, BLOCK)
    block = tl.program_id(0) % blocks
    is_predicted = block < predicted_blocks
    index = tl.where(is_predicted, block, block - predicted_blocks) * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), is_predicted, index


@triton.jit
def _own_first(is_predicted, of_predicted, of_target):
    if is_predicted:
        own, other = of_predicted, of_target
    else:
        own, other = of_target, of_predicted
    return own, other


@triton.jit(do_not_specialize=["n", "m"])
def chamfer_forward(predicted_ptr, target_ptr, parts_ptr, matches_ptr, n, m, BLOCK: tl.constexpr):
    pair, is_predicted, index = _locate(n, m, BLOCK)
    count, other_count = _own_first(is_predicted, n, m)
    own_ptr, other_ptr = _own_first(
        is_predicted, predicted_ptr + pair * n * 3, target_ptr + pair * m * 3
    )
    own = load_points(own_ptr, index[None, :], count)
    best = tl.full((BLOCK,), LARGEST_INT, tl.int32)
    match = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, other_count, BLOCK // 2):
        other_index = start + tl.arange(0, BLOCK // 2)[:, None]
        keys = distance_key(own, load_points(other_ptr, other_index, other_count))
        keys = tl.where(other_index < other_count, keys, LARGEST_INT)
        nearest = tl.min(keys, 0)
        match = tl.where(nearest < best, first_match(keys, nearest[None, :], other_index, 0), match)
        best = tl.minimum(best, nearest)
    matches_ptr += pair * (n + m) + tl.where(is_predicted, 0, n)
    tl.store(matches_ptr + index, match, mask=index < count)
    # From the points, not the key, so that a NaN reaches the loss.
    distance = squared_distance(own, load_points(other_ptr, match[None, :], other_count))
    total = tl.sum(tl.sum(tl.where(index[None, :] < count, distance, 0.0), 0), 0)
    tl.store(parts_ptr + tl.program_id(0), total / count)


@triton.jit(do_not_specialize=["n", "m"])
def chamfer_backward(
    d_distance_ptr,
    predicted_ptr,
    target_ptr,
    matches_ptr,
    d_predicted_ptr,
    d_target_ptr,
    n,
    m,
    BLOCK: tl.constexpr,
):
    """A point is pulled by its match and by those that matched it, gathered without atomics."""
    pair, is_predicted, index = _locate(n, m, BLOCK)
    count, other_count = _own_first(is_predicted, n, m)
    own_ptr, other_ptr = _own_first(
        is_predicted, predicted_ptr + pair * n * 3, target_ptr + pair * m * 3
    )
    gradient_ptr = _own_first(
        is_predicted, d_predicted_ptr + pair * n * 3, d_target_ptr + pair * m * 3
    )[0]
    matches_ptr += pair * (n + m)
    own_matches_ptr, other_matches_ptr = _own_first(is_predicted, matches_ptr, matches_ptr + n)
    x, y, z = load_points(own_ptr, index, count)
    match = tl.load(own_matches_ptr + index, mask=index < count, other=0)
    match_x, match_y, match_z = load_points(other_ptr, match, other_count)
    dx, dy, dz = (x - match_x) / count, (y - match_y) / count, (z - match_z) / count
    for start in range(0, other_count, BLOCK // 2):
        other_index = start + tl.arange(0, BLOCK // 2)[:, None]
        other_x, other_y, other_z = load_points(other_ptr, other_index, other_count)
        theirs = tl.load(other_matches_ptr + other_index, mask=other_index < other_count, other=-1)
        pulls = theirs.to(tl.int32) == index[None, :]
        dx += tl.sum(tl.where(pulls, x[None, :] - other_x, 0.0), 0) / other_count
        dy += tl.sum(tl.where(pulls, y[None, :] - other_y, 0.0), 0) / other_count
        dz += tl.sum(tl.where(pulls, z[None, :] - other_z, 0.0), 0) / other_count
    scale = 2 * tl.load(d_distance_ptr + pair)
    pointers = gradient_ptr + index.to(tl.int64) * 3
    tl.store(pointers, scale * dx, mask=index < count)
    tl.store(pointers + 1, scale * dy, mask=index < count)
    tl.store(pointers + 2, scale * dz, mask=index < count)
