"""Farthest-point sampling in Triton: one program per cloud."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from strumamba_dist.ops.distance_keys import INFINITY_KEY, distance_key, first_match, load_points

LARGEST_BLOCK = 8192


def farthest_points(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """(batch, n, 3) -> the picks and their squared distances to earlier picks, (batch, count)."""
    batch, n, _ = points.shape
    picks = points.new_empty((batch, count), dtype=torch.int64)
    gaps = torch.empty_like(picks, dtype=torch.int32)
    block = min(max(triton.next_power_of_2(n), 32), LARGEST_BLOCK)
    options = {
        "BLOCK": block,
        "num_warps": min(max(block // 256, 1), 16),
        "enable_fp_fusion": False,
    }
    if n <= block:
        sample_in_registers[(batch,)](points, picks, gaps, n, count, **options)
    else:
        nearest = points.new_full((batch, n), INFINITY_KEY.value, dtype=torch.int32)
        sample_in_memory[(batch,)](points, nearest, picks, gaps, n, count, **options)
    return picks, gaps.view(torch.float32)


@triton.jit(do_not_specialize=["n", "count"])
def sample_in_registers(points_ptr, picks_ptr, gaps_ptr, n, count, BLOCK: tl.constexpr):
    cloud = tl.program_id(0).to(tl.int64)
    points_ptr += cloud * n * 3
    index = tl.arange(0, BLOCK)
    points = load_points(points_ptr, index, n)
    nearest = tl.where(index < n, INFINITY_KEY, -1)
    pick, gap = tl.zeros((), tl.int32), tl.full((), INFINITY_KEY, tl.int32)
    for step in range(count):
        tl.store(picks_ptr + cloud * count + step, pick)
        tl.store(gaps_ptr + cloud * count + step, gap)
        nearest = tl.minimum(nearest, distance_key(points, load_points(points_ptr, pick, n)))
        gap = tl.max(nearest, 0)
        pick = first_match(nearest, gap, index, 0)


@triton.jit(do_not_specialize=["n", "count"])
def sample_in_memory(points_ptr, nearest_ptr, picks_ptr, gaps_ptr, n, count, BLOCK: tl.constexpr):
    """Stream a larger cloud, and each point's key of its nearest pick, once per pick."""
    cloud = tl.program_id(0).to(tl.int64)
    points_ptr += cloud * n * 3
    nearest_ptr += cloud * n
    pick, gap = tl.zeros((), tl.int32), tl.full((), INFINITY_KEY, tl.int32)
    for step in range(count):
        tl.store(picks_ptr + cloud * count + step, pick)
        tl.store(gaps_ptr + cloud * count + step, gap)
        latest = load_points(points_ptr, pick, n)
        farthest = tl.full((BLOCK,), -1, tl.int32)
        farthest_index = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, n, BLOCK):
            index = start + tl.arange(0, BLOCK)
            nearest = tl.load(nearest_ptr + index, mask=index < n, other=-1)
            nearest = tl.minimum(nearest, distance_key(load_points(points_ptr, index, n), latest))
            tl.store(nearest_ptr + index, nearest, mask=index < n)
            farthest_index = tl.where(nearest > farthest, index, farthest_index)
            farthest = tl.maximum(farthest, nearest)
        gap = tl.max(farthest, 0)
        pick = first_match(farthest, gap, farthest_index, 0)
        tl.debug_barrier()
