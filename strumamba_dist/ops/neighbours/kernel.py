"""Nearest neighbours in Triton: a warp streams the points past a few queries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from strumamba_dist.ops.distance_keys import LARGEST_INT, distance_key, first_match, load_points


def nearest_neighbours(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """(batch, q, 3), (batch, n, 3) -> (batch, q, k)."""
    batch, query_count, _ = queries.shape
    n = points.shape[1]
    nearest = queries.new_empty((batch, query_count, k), dtype=torch.int64)
    slots = max(triton.next_power_of_2(k), 32)
    rows = max(128 // slots, 1)
    select_neighbours[(batch * triton.cdiv(query_count, rows),)](
        *(queries, points, nearest, query_count, n, k),
        ROWS=rows,
        SLOTS=slots,
        BLOCK=min(max(triton.next_power_of_2(n), 32), 256),
        num_warps=min(max(slots // 512, 1), 16),
        enable_fp_fusion=False,
    )
    return nearest


@triton.jit(do_not_specialize=["query_count", "n", "k"])
def select_neighbours(
    queries_ptr,
    points_ptr,
    nearest_ptr,
    query_count,
    n,
    k,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Keep each query's k best in slots that carry their rank, so that nothing is ever moved.

    A block gives up its points nearest first, for as long as they beat the slot ranked last.
    """
    programs = tl.cdiv(query_count, ROWS)
    cloud = (tl.program_id(0) // programs).to(tl.int64)
    query = tl.program_id(0) % programs * ROWS + tl.arange(0, ROWS)[:, None]
    # Rows past the end repeat the last query, so that they add no turns to the loop.
    queries_ptr += cloud * query_count * 3
    queries = load_points(queries_ptr, tl.minimum(query, query_count - 1), query_count)
    points_ptr += cloud * n * 3

    best = tl.full((ROWS, SLOTS), LARGEST_INT, tl.int32)
    best_index = tl.zeros((ROWS, SLOTS), tl.int32)
    rank = best_index + tl.arange(0, SLOTS)[None, :]
    worst = tl.full((ROWS,), LARGEST_INT, tl.int32)
    for start in range(0, n, BLOCK):
        index = start + tl.arange(0, BLOCK)[None, :]
        keys = distance_key(queries, load_points(points_ptr, index, n))
        keys = tl.where(index < n, keys, LARGEST_INT)
        candidate = tl.min(keys, 1)
        while tl.min(candidate - worst, 0) < 0:
            chosen = first_match(keys, candidate[:, None], index, 1)[:, None]
            keys = tl.where(index == chosen, LARGEST_INT, keys)
            # Equal keys came earlier and have lower indices, so they stay ahead.
            behind = (best > candidate[:, None]) & (rank < k)
            place = k - tl.sum(behind.to(tl.int32), 1)[:, None]
            evicted = behind & (rank == k - 1)
            rank = tl.where(evicted, place, rank + behind.to(tl.int32))
            best = tl.where(evicted, candidate[:, None], best)
            best_index = tl.where(evicted, chosen, best_index)
            worst = tl.max(tl.where(rank < k, best, 0), 1)
            candidate = tl.min(keys, 1)
    nearest_ptr += (cloud * query_count + query) * k
    tl.store(nearest_ptr + rank, best_index, mask=(query < query_count) & (rank < k))
