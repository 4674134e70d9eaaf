"""Matrix products through oneDNN."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from strumamba_dist.ops.backend import has_bfloat16, prefers_onednn, product_type
from strumamba_dist.ops.registry import KernelFunction


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = product_type(x)
    if not (
        prefers_onednn() if dtype is torch.float32 else dtype is torch.bfloat16 and has_bfloat16()
    ):
        return functional.linear(x, weight, bias)
    operands = [t if t is None or t.dtype is dtype else t.to(dtype) for t in (x, weight, bias)]
    return _Linear.run(*operands)


def _product(x: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _Linear(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        rows = dy.reshape(-1, len(weight))
        return (
            _product(dy, weight.T) if wants_x else None,
            _weight_gradient(rows, x.reshape(len(rows), -1)) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )


def _weight_gradient(dy: Tensor, x: Tensor) -> Tensor:
    if x.dtype is torch.bfloat16:
        return dy.T @ x
    # The first operand is copied to transpose it, so it is the narrower.
    return _product(dy.T, x.T) if dy.shape[1] <= x.shape[1] else _product(x.T, dy.T).T
