"""A linear layer, through the library that is fastest on the processor."""

from torch import Tensor
from torch.nn import functional

from strumamba_dist.ops.backend import layer


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`, which is its definition."""
    return (layer("linear", x) or functional).linear(x, weight, bias)
