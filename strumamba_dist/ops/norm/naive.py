"""The norms' definitions."""

import torch
from torch import Tensor
from torch.nn import functional

EPSILON = 1e-5


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    # Given bfloat16, PyTorch's CPU kernel sums the weights' gradients in bfloat16 too.
    x = x.float() if x.dtype is torch.bfloat16 else x
    return functional.layer_norm(x, x.shape[-1:], weight, bias, EPSILON)


def add_and_norm(
    x: Tensor, added: Tensor | None, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    total = x if added is None else x + added
    return total, layer_norm(total, weight, bias)


def norm_and_relu(x: Tensor, shared: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
    return add_and_norm(x, shared, weight, bias)[1].relu_()
