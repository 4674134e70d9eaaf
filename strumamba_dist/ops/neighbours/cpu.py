"""Nearest neighbours on a CPU.

A query visits buckets of points: the whole cloud as one, or the leaves of a k-d tree, nearest
first. The first bucket gives a bound on the k-th distance, and only the few points within the
bound are kept and ranked.
"""

import math

import torch
from torch import Tensor

from strumamba_dist.ops.buckets import kd_buckets
from strumamba_dist.ops.simd.functions import squares_to
from strumamba_dist.ops.simd.launch import Kernel
from strumamba_dist.ops.simd.memory import Floats, Indices, as_integers, load, offset, store
from strumamba_dist.ops.simd.vectors import (
    as_bits,
    at_most,
    bits_of_float,
    count_bits,
    float_of_bits,
    full,
    inlined,
    lowest_bit,
)

# With fewer queries or points than these, building a tree costs more than it saves.
FEWEST_TREE_QUERIES, FEWEST_TREE_POINTS = 512, 4096
BUCKET_POINTS = 512
_LANES = 64
_TASK_QUERIES = 64
_INFINITY_BITS = 0x7F800000
# Room for the nodes that wait in a tree of any depth.
_STACK = 64


def nearest_neighbours(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """(batch, q, 3), (batch, n, 3) -> (batch, q, k)."""
    (batch, n, _), q = points.shape, queries.shape[1]
    # Non-finite points must reach the loss, where the step is skipped. Here NaN marks padding.
    queries, points = queries.nan_to_num(), points.nan_to_num()
    has_tree = q >= FEWEST_TREE_QUERIES and n >= FEWEST_TREE_POINTS
    levels = ((n - 1) // BUCKET_POINTS).bit_length() if has_tree else 0
    members, buckets = kd_buckets(points, levels) if levels else (None, points[:, None])
    size = buckets.shape[2]
    padded = size + -size % _LANES
    planes = points.new_full((batch, 2**levels, 3, padded), torch.nan)
    planes[..., :size] = buckets.mT
    boxes = planes
    if members is not None:
        boxes = _boxes(planes[..., :size])
        planes[..., :size].masked_fill_(members[:, :, None] >= n, torch.nan)
    nearest = queries.new_empty((batch, q, k), dtype=torch.int64)
    room = 2 * (k + -k % _LANES + _LANES)
    _search(
        batch * -(-q // _TASK_QUERIES),
        *(queries, q, planes, boxes, levels, size, padded, k, room, nearest),
        scratch=padded + 5 * room + _STACK,
    )
    if members is None:
        return nearest
    return members.flatten(1).gather(1, nearest.flatten(1)).view_as(nearest)


def _boxes(planes: Tensor) -> Tensor:
    """(batch, leaves, 3, size) -> (batch, 2 leaves, 6): node i has the children 2i and 2i + 1."""
    levels = [torch.cat([planes.amin(3), -planes.amax(3)], 2)]
    while levels[0].shape[1] > 1:
        levels.insert(0, levels[0].unflatten(1, (-1, 2)).amin(2))
    return torch.cat([levels[0], *levels], 1)


@inlined
def _square_to_box(box, query):
    """No more than the square to any point inside, as that is rounded."""
    zero = float_of_bits(0)
    x = max(box[0] - query[0], query[0] + box[3], zero)
    y = max(box[1] - query[1], query[1] + box[4], zero)
    z = max(box[2] - query[2], query[2] + box[5], zero)
    return x * x + y * y + z * z


@inlined
def _bound_of(minima, k):
    """A little more than the k-th smallest lane, or infinity. Such floats sort as their bits do."""
    too_small = 0
    for bit in range(30, 18, -1):
        trial = too_small | 1 << bit
        enough = count_bits(as_bits(minima <= float_of_bits(min(trial, _INFINITY_BITS)))) >= k
        too_small = too_small if enough else trial
    return float_of_bits(min(too_small + (1 << 19), _INFINITY_BITS))


@inlined
def _keep_nearest(kept, count, k, room):
    """Sort the `count` squares and their places, the earlier first in a tie, and keep k of them."""
    places, sorted_squares = as_integers(offset(kept, room)), offset(kept, 2 * room)
    sorted_places, ties = as_integers(offset(kept, 3 * room)), as_integers(offset(kept, 4 * room))
    store(kept, count, full(math.nan, _LANES))
    for i in range(count):
        ties[i] = 0
    for i in range(count):
        rank = 0
        for j in range(0, count, _LANES):
            rank += count_bits(as_bits(load(kept, j, _LANES) < kept[i]))
        slot = rank + ties[rank]
        ties[rank] += 1
        sorted_squares[slot], sorted_places[slot] = kept[i], places[i]
    for i in range(k):
        kept[i], places[i] = sorted_squares[i], sorted_places[i]
    # From here on, only a point that is strictly nearer can enter.
    return float_of_bits(bits_of_float(kept[k - 1]) - 1) if kept[k - 1] > 0 else float_of_bits(-1)


@Kernel
def _search(
    task,
    squares,
    queries: Floats,
    q: int,
    planes: Floats,
    boxes: Floats,
    levels: int,
    size: int,
    padded: int,
    k: int,
    room: int,
    nearest: Indices,
):
    tasks, leaves = -(-q // _TASK_QUERIES), 1 << levels
    b, first = task // tasks, task % tasks * _TASK_QUERIES
    kept = offset(squares, padded)
    places, stack = as_integers(offset(kept, room)), as_integers(offset(kept, 5 * room))
    nodes = offset(boxes, b * leaves * 12)
    for row in range(b * q + first, b * q + min(first + _TASK_QUERIES, q)):
        query = offset(queries, 3 * row)
        bound, count, waiting = float_of_bits(_INFINITY_BITS), 0, 1
        stack[0] = 1
        while waiting:
            waiting -= 1
            node = int(stack[waiting])
            if node > 1 and not _square_to_box(offset(nodes, 6 * node), query) <= bound:
                continue
            while node < leaves:
                left = offset(nodes, 12 * node)
                nearer = _square_to_box(offset(left, 6), query) < _square_to_box(left, query)
                node = 2 * node + nearer
                stack[waiting] = node ^ 1
                waiting += 1
            leaf = node - leaves
            bucket = offset(planes, (b * leaves + leaf) * 3 * padded)
            minima = full(math.inf, _LANES)
            for i in range(0, padded, _LANES):
                some = squares_to(bucket, padded, i, query[0], query[1], query[2], _LANES)
                store(squares, i, some)
                minima = at_most(minima, some)
            if not count:
                bound = _bound_of(minima, k)
            for i in range(0, padded, _LANES):
                within = as_bits(load(squares, i, _LANES) <= bound)
                while within:
                    j = i + lowest_bit(within)
                    kept[count], places[count] = squares[j], leaf * size + j
                    count += 1
                    within &= within - 1
                if count > room - 2 * _LANES:
                    bound, count = _keep_nearest(kept, count, k, room), k
        _keep_nearest(kept, count, k, room)
        for i in range(k):
            nearest[row * k + i] = places[i]
