"""The nearest neighbours' definition."""

import torch
from torch import Tensor

from strumamba_dist.ops.tensors import pairwise_squares

_PAIRS_AT_ONCE = 1 << 24


def nearest_neighbours(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """(batch, q, 3), (batch, n, 3) -> (batch, q, k)."""
    pieces = queries.split(max(1, _PAIRS_AT_ONCE // points[..., 0].numel()), 1)
    orders = (pairwise_squares(piece, points).argsort(stable=True) for piece in pieces)
    return torch.cat([order[..., :k].clone() for order in orders], 1)
