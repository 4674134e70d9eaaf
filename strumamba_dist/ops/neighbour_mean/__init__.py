"""A weighted sum of each query's neighbours."""

from torch import Tensor

from strumamba_dist.ops.backend import layer
from strumamba_dist.ops.neighbour_mean import naive


def neighbour_mean(features: Tensor, weights: Tensor, neighbours: Tensor) -> Tensor:
    """features (batch, n, channels); weights, neighbours (batch, q, k) -> (batch, q, channels)."""
    chosen = layer("neighbour_mean", features) or naive
    return chosen.neighbour_mean(features, weights, neighbours)
