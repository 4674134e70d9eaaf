"""The Chamfer distance's definition."""

from torch import Tensor

from strumamba_dist.ops.tensors import pairwise_squares


def chamfer_distance(predicted: Tensor, target: Tensor) -> Tensor:
    """(batch, n, 3), (batch, m, 3) -> (batch,)."""
    squares = pairwise_squares(predicted, target)
    return squares.min(2).values.mean(1) + squares.min(1).values.mean(1)
