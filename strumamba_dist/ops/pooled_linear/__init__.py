"""A linear layer, then each output's largest value over a patch."""

from torch import Tensor

from strumamba_dist.ops.backend import layer
from strumamba_dist.ops.pooled_linear import naive


def pooled_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """x (..., points, inputs), weight (outputs, inputs), bias (outputs,) -> (..., outputs)."""
    return (layer("pooled_linear", x) or naive).pooled_linear(x, weight, bias)
