"""Exact nearest neighbours."""

import torch
from torch import Tensor

from strumamba_dist.ops.backend import Backend, implementation, resolve
from strumamba_dist.ops.registry import check_shapes, operator


def nearest_neighbours(
    queries: Tensor, points: Tensor, k: int, backend: Backend = "auto"
) -> Tensor:
    """Find each query's `k` nearest points, nearest first.

    Ties go to the lowest index. Large searches use a k-d tree, whose ties follow its own order.
    queries (batch, q, 3), points (batch, n, 3) -> indices (batch, q, k), int64.
    """
    check_shapes(queries=(queries, "batch q 3"), points=(points, "batch n 3"))
    if not 1 <= k <= points.shape[1]:
        raise ValueError(f"k must be between 1 and the {points.shape[1]} points, not {k}")
    queries, points = queries.detach().float(), points.detach().float()
    return _nearest_neighbours(queries, points, k, resolve(backend, points))


@operator
def _nearest_neighbours(queries: Tensor, points: Tensor, k: int, backend: str) -> Tensor:
    search = implementation("neighbours", backend, points).nearest_neighbours
    return search(queries.contiguous(), points.contiguous(), k)


@torch.library.register_fake(_nearest_neighbours)
def _(queries: Tensor, points: Tensor, k: int, backend: str) -> Tensor:
    return queries.new_empty((*queries.shape[:2], k), dtype=torch.int64)
