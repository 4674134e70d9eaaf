"""LayerNorm, with the sum before it and the ReLU after it."""

from torch import Tensor

from strumamba_dist.ops.backend import layer
from strumamba_dist.ops.norm import naive


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Over the last axis of (batch, rows, width)."""
    return (layer("norm", x) or naive).layer_norm(x, weight, bias)


def add_and_norm(
    x: Tensor, added: Tensor | None, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """x + added, both (batch, rows, width), and its norm in the type that a product will take."""
    return (layer("norm", x) or naive).add_and_norm(x, added, weight, bias)


def norm_and_relu(x: Tensor, shared: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
    """Of x (..., rows, width) + shared (..., 1, width), in the type that a product will take."""
    return (layer("norm", x) or naive).norm_and_relu(x, shared, weight, bias)
