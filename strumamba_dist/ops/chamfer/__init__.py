"""Chamfer distance."""

from typing import Any

import torch
from torch import Tensor

from strumamba_dist.ops.backend import Backend, implementation, resolve
from strumamba_dist.ops.chamfer import naive
from strumamba_dist.ops.registry import check_shapes, operator


def chamfer_distance(predicted: Tensor, target: Tensor, backend: Backend = "auto") -> Tensor:
    """Sum both directions' mean squared distance to the other cloud's nearest point.

    predicted (batch, n, 3), target (batch, m, 3) -> (batch,), float32.
    """
    check_shapes(predicted=(predicted, "batch n 3"), target=(target, "batch m 3"))
    predicted, target = predicted.float().contiguous(), target.float().contiguous()
    chosen = resolve(backend, predicted)
    if chosen == "torch":
        return naive.chamfer_distance(predicted, target)
    return _chamfer(predicted, target, chosen)[0]


@operator
def _chamfer(predicted: Tensor, target: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Also returns each point's match in the other cloud: (batch, n + m), predicted first."""
    return implementation("chamfer", backend, predicted).forward(predicted, target)


@torch.library.register_fake(_chamfer)
def _(predicted: Tensor, target: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    batch, n, _ = predicted.shape
    matches = predicted.new_empty((batch, n + target.shape[1]), dtype=torch.int64)
    return predicted.new_empty(batch), matches


@operator
def _chamfer_backward(
    d_distance: Tensor, predicted: Tensor, target: Tensor, matches: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    backward = implementation("chamfer", backend, predicted).backward
    return backward(d_distance, predicted, target, matches)


@torch.library.register_fake(_chamfer_backward)
def _(
    d_distance: Tensor, predicted: Tensor, target: Tensor, matches: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(predicted), torch.empty_like(target)


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    predicted, target, ctx.backend = inputs
    ctx.save_for_backward(predicted, target, output[1])


def _differentiate(ctx: Any, d_distance: Tensor, _: Tensor) -> tuple:
    return *_chamfer_backward(d_distance, *ctx.saved_tensors, ctx.backend), None


torch.library.register_autograd(_chamfer, _differentiate, setup_context=_save)
