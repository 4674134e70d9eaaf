"""The scan and its gradient on a GPU, as PyTorch operators.

x, delta (batch, tokens, channels); A (directions, states, channels), of which the first runs
backwards if `reverse` and the second the other way; BC (batch, tokens, states, 2); h0 (batch,
states, channels); skip (channels,). A, BC and skip are float32, as is delta for two directions.
All but x are contiguous. `allow_tf32` lets the kernels sum dB and dC in TF32.
"""

from typing import Any

import torch
from torch import Tensor

from strumamba_dist.ops.backend import implementation
from strumamba_dist.ops.registry import operator
from strumamba_dist.ops.scan.plan import entering_shape


@operator
def scan(
    x: Tensor,
    delta: Tensor,
    A: Tensor,
    BC: Tensor,
    h0: Tensor | None,
    skip: Tensor | None,
    reverse: bool,
    allow_tf32: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y + skip x, the last h, and for the backward pass the h entering each piece."""
    return implementation("scan", "triton", x).forward(x, delta, A, BC, h0, skip, reverse)


@torch.library.register_fake(scan)
def _(x: Tensor, delta: Tensor, A: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    h_last = A.new_empty(x.shape[0], *A.shape[1:])
    return x.new_empty(x.shape), h_last, A.new_empty(entering_shape(x, A))


@operator
def scan_backward(
    dy: Tensor,
    dh_last: Tensor,
    entering: Tensor,
    x: Tensor,
    delta: Tensor,
    A: Tensor,
    BC: Tensor,
    h0: Tensor | None,
    skip: Tensor | None,
    reverse: bool,
    allow_tf32: bool,
) -> list[Tensor]:
    """Return the gradients of the tensors that are present; BC's is (batch, tokens, 2, states)."""
    gradients = implementation("scan", "triton", x).backward(
        dy, dh_last.contiguous(), entering, x, delta, A, BC, h0, skip, reverse, allow_tf32
    )
    return [gradient for gradient in gradients if gradient is not None]


@torch.library.register_fake(scan_backward)
def _(dy: Tensor, dh_last: Tensor, entering: Tensor, *inputs: Any) -> list[Tensor]:
    x, delta, A, BC, h0, skip = inputs[:6]
    return [t.new_empty(t.shape) for t in (x, delta, A, BC.mT, h0, skip) if t is not None]


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(output[2], *inputs[:6])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[6:]


def _differentiate(ctx: Any, dy: Tensor | None, dh_last: Tensor | None, _: None) -> tuple:
    entering, *inputs = ctx.saved_tensors
    x, A = inputs[0], inputs[2]
    dy = x.new_zeros(x.shape) if dy is None else dy
    dh_last = A.new_zeros(x.shape[0], *A.shape[1:]) if dh_last is None else dh_last
    dx, d_delta, dA, dBC, *optional = scan_backward(dy, dh_last, entering, *inputs, *ctx.options)
    dh0, d_skip = (None if tensor is None else optional.pop(0) for tensor in inputs[4:])
    return dx, d_delta, dA, dBC.mT, dh0, d_skip, None, None


torch.library.register_autograd(scan, _differentiate, setup_context=_save)
