"""Nearest neighbours in PyTorch."""

import torch
from torch import Tensor

from strumamba_dist.ops.distances import distance_tiles


def nearest_neighbours(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """(batch, q, 3), (batch, n, 3) -> (batch, q, k)."""
    nearest = queries.new_empty((*queries.shape[:2], k), dtype=torch.int64)
    index = torch.arange(points.shape[1], device=points.device)
    for where, distances in distance_tiles(queries, points):
        # Non-negative floats sort as their bits do, and the index below them breaks ties.
        keys = distances.view(torch.int32).long().bitwise_left_shift_(32).bitwise_or_(index)
        nearest[where] = keys.topk(k, largest=False).values
    return nearest.bitwise_and_(0xFFFFFFFF)
