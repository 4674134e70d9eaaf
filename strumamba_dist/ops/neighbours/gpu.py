"""Nearest neighbours in Triton: a warp streams points past its queries.

In a small cloud it streams them all. In a large one, only the buckets that can hold a neighbour.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from strumamba_dist.ops.buckets import kd_buckets
from strumamba_dist.ops.distance_keys import LARGEST_INT, distance_key, first_match, load_points

MOST_PAIRS = 1 << 28
BUCKET_POINTS = 256


def nearest_neighbours(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """(batch, q, 3), (batch, n, 3) -> (batch, q, k)."""
    batch, query_count, _ = queries.shape
    n = points.shape[1]
    nearest = queries.new_empty((batch, query_count, k), dtype=torch.int64)
    slots = max(triton.next_power_of_2(k), 32)
    options = {
        "SLOTS": slots,
        "num_warps": min(max(slots // 512, 1), 16),
        "enable_fp_fusion": False,
    }
    if query_count * n > MOST_PAIRS:
        levels = ((n - 1) // BUCKET_POINTS).bit_length()
        members, buckets = kd_buckets(points, levels)
        corners = torch.stack([buckets.amin(2), buckets.amax(2)], 1)
        # Neighbouring buckets are grouped, so that a query tests two short lists of boxes.
        grouped = corners.unflatten(2, (2 ** (levels // 2), -1))
        group_corners = torch.stack([grouped[:, 0].amin(2), grouped[:, 1].amax(2)], 1)
        search_buckets[(batch * query_count,)](
            *(queries, buckets.contiguous(), members.int().contiguous(), corners, group_corners),
            *(nearest, query_count, n, k, members.shape[2]),
            GROUPS=grouped.shape[2],
            BUCKETS=grouped.shape[3],
            BLOCK=BUCKET_POINTS,
            **options,
        )
        return nearest
    rows = max(128 // slots, 1)
    select_neighbours[(batch * triton.cdiv(query_count, rows),)](
        *(queries, points, nearest, query_count, n, k),
        ROWS=rows,
        BLOCK=min(max(triton.next_power_of_2(n), 32), 256),
        **options,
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
    programs = tl.cdiv(query_count, ROWS)
    cloud = (tl.program_id(0) // programs).to(tl.int64)
    query = tl.program_id(0) % programs * ROWS + tl.arange(0, ROWS)[:, None]
    # Rows past the end repeat the last query, so that they add no turns to the loop.
    queries_ptr += cloud * query_count * 3
    queries = load_points(queries_ptr, tl.minimum(query, query_count - 1), query_count)
    points_ptr += cloud * n * 3

    best, best_index, rank, worst = empty_slots(ROWS, SLOTS)
    for start in range(0, n, BLOCK):
        index = start + tl.arange(0, BLOCK)[None, :]
        keys = distance_key(queries, load_points(points_ptr, index, n))
        keys = tl.where(index < n, keys, LARGEST_INT)
        best, best_index, rank, worst = offer(keys, index, best, best_index, rank, worst, k)
    nearest_ptr += (cloud * query_count + query) * k
    tl.store(nearest_ptr + rank, best_index, mask=(query < query_count) & (rank < k))


@triton.jit(do_not_specialize=["query_count", "n", "k", "size"])
def search_buckets(
    queries_ptr,
    buckets_ptr,
    members_ptr,
    corners_ptr,
    group_corners_ptr,
    nearest_ptr,
    query_count,
    n,
    k,
    size,
    GROUPS: tl.constexpr,
    BUCKETS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A query opens groups, and their buckets, nearest first, while one can beat its worst."""
    row = tl.program_id(0).to(tl.int64)
    cloud = row // query_count
    query = load_points(queries_ptr + row * 3, tl.zeros((1, 1), tl.int32), 1)
    group_index, bucket_index = tl.arange(0, GROUPS)[None, :], tl.arange(0, BUCKETS)[None, :]
    slot = tl.arange(0, BLOCK)[None, :]
    corners_ptr += cloud * GROUPS * BUCKETS * 6

    best, best_index, rank, worst = empty_slots(1, SLOTS)
    group_keys = box_keys(query, group_corners_ptr + cloud * GROUPS * 6, group_index, GROUPS)
    while tl.min(group_keys) < tl.min(worst):
        group = tl.min(first_match(group_keys, tl.min(group_keys), group_index, 1))
        group_keys = tl.where(group_index == group, LARGEST_INT, group_keys)
        bucket_keys = box_keys(query, corners_ptr, group * BUCKETS + bucket_index, GROUPS * BUCKETS)
        while tl.min(bucket_keys) < tl.min(worst):
            bucket = tl.min(first_match(bucket_keys, tl.min(bucket_keys), bucket_index, 1))
            bucket_keys = tl.where(bucket_index == bucket, LARGEST_INT, bucket_keys)
            first = ((cloud * GROUPS + group) * BUCKETS + bucket) * size
            index = tl.load(members_ptr + first + slot, mask=slot < size, other=LARGEST_INT)
            keys = distance_key(query, load_points(buckets_ptr + first * 3, slot, size))
            keys = tl.where(index < n, keys, LARGEST_INT)  # the rest are repeats, or past the end
            best, best_index, rank, worst = offer(keys, index, best, best_index, rank, worst, k)
    tl.store(nearest_ptr + row * k + rank, best_index, mask=rank < k)


@triton.jit
def box_keys(query, corners_ptr, index, count):
    """No point in a box has a lower key. The corners are (2, count, 3): lowest, then highest."""
    low = load_points(corners_ptr, index, count)
    high = load_points(corners_ptr + count * 3, index, count)
    x = tl.minimum(tl.maximum(query[0], low[0]), high[0])
    y = tl.minimum(tl.maximum(query[1], low[1]), high[1])
    z = tl.minimum(tl.maximum(query[2], low[2]), high[2])
    return distance_key(query, (x, y, z))


@triton.jit
def empty_slots(ROWS: tl.constexpr, SLOTS: tl.constexpr):
    """Each query's best keys and their indices, each slot's rank, and the k-th best key."""
    best_index = tl.zeros((ROWS, SLOTS), tl.int32)
    rank = best_index + tl.arange(0, SLOTS)[None, :]
    return best_index + LARGEST_INT, best_index, rank, tl.full((ROWS,), LARGEST_INT, tl.int32)


@triton.jit
def offer(keys, index, best, best_index, rank, worst, k):
    """A block gives up its points nearest first, for as long as they beat the slot ranked last.

    The slots carry their rank, so nothing is ever moved.
    """
    candidate = tl.min(keys, 1)
    while tl.min(candidate - worst, 0) < 0:
        chosen = first_match(keys, candidate[:, None], index, 1)[:, None]
        keys = tl.where(index == chosen, LARGEST_INT, keys)
        # Equal keys came earlier, so they stay ahead.
        behind = (best > candidate[:, None]) & (rank < k)
        place = k - tl.sum(behind.to(tl.int32), 1)[:, None]
        evicted = behind & (rank == k - 1)
        rank = tl.where(evicted, place, rank + behind.to(tl.int32))
        best = tl.where(evicted, candidate[:, None], best)
        best_index = tl.where(evicted, chosen, best_index)
        worst = tl.max(tl.where(rank < k, best, 0), 1)
        candidate = tl.min(keys, 1)
    return best, best_index, rank, worst
