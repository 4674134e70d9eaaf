"""Nearest neighbours in PyTorch, or for large clouds on a CPU, in SciPy."""

import torch
from torch import Tensor

from strumamba_dist.ops.distances import distance_tiles

_MOST_PAIRS = 1 << 20


def nearest_neighbours(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """(batch, q, 3), (batch, n, 3) -> (batch, q, k)."""
    if queries.is_cpu and queries.shape[1] * points.shape[1] > _MOST_PAIRS:
        return torch.stack([_search_tree(*pair, k) for pair in zip(queries, points, strict=True)])
    nearest = queries.new_empty((*queries.shape[:2], k), dtype=torch.int64)
    index = torch.arange(points.shape[1], device=points.device)
    for where, distances in distance_tiles(queries, points):
        # Non-negative floats sort as their bits do, and the index below them breaks ties.
        keys = distances.view(torch.int32).long().bitwise_left_shift_(32).bitwise_or_(index)
        nearest[where] = keys.topk(k, largest=False).values
    return nearest.bitwise_and_(0xFFFFFFFF)


def _search_tree(queries: Tensor, points: Tensor, k: int) -> Tensor:
    from scipy.spatial import KDTree

    # SciPy refuses non-finite points. They must reach the loss, where the step is skipped.
    tree = KDTree(points.nan_to_num().numpy(), balanced_tree=False)
    _, nearest = tree.query(queries.nan_to_num().numpy(), k, workers=torch.get_num_threads())
    return torch.from_numpy(nearest).long().view(len(queries), k)
