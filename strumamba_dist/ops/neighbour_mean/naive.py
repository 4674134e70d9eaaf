"""The neighbour mean's definition."""

from torch import Tensor

from strumamba_dist.ops.tensors import take


def neighbour_mean(features: Tensor, weights: Tensor, neighbours: Tensor) -> Tensor:
    pairs = zip(weights.unbind(-1), neighbours.unbind(-1), strict=True)
    terms = [weight[..., None] * take(features, index) for weight, index in pairs]
    return sum(terms[1:], terms[0])
