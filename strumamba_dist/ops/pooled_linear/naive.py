"""The pooled linear layer's definition."""

from torch import Tensor
from torch.nn import functional


def pooled_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    features = functional.linear(x, weight, bias)
    # `amax` is quicker forward; `max` keeps only indices for the backward pass.
    return features.max(-2).values if features.requires_grad else features.amax(-2)
