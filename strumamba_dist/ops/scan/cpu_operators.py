"""The CPU's mixer as PyTorch operators. The arguments are those of `gated_scan`."""

from typing import Any

import torch
from torch import Tensor

from strumamba_dist.ops.backend import implementation, is_traced
from strumamba_dist.ops.registry import KernelFunction, as_rows, operator
from strumamba_dist.ops.scan.plan import CPU_CHUNK, CPU_TASK_CHANNELS, ceil_div


def scan(*tensors: Any, reverse: bool) -> tuple[Tensor, Tensor]:
    """Without a gate there is no skip, and the logits are the step sizes."""
    # The registered operators cost a tenth of a millisecond a call, which only a tracer needs.
    mix = mixer if is_traced() or not tensors[0].is_cpu else _Mixer.run
    y, h_last, _ = mix(*map(as_rows, tensors), reverse, torch.is_grad_enabled())
    return y.to(tensors[0].dtype), h_last


def _mixer(
    x: Tensor,
    gate: Tensor | None,
    logits: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    h0: Tensor | None,
    skip: Tensor | None,
    tau: Tensor | None,
    reverse: bool,
    for_gradients: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns, if asked, the h that enters each chunk after the first."""
    inputs = x, gate, logits, A, B, C, h0, skip, tau, reverse
    outputs = _outputs(*inputs, for_gradients)
    kernels = implementation("scan", "numba", x)
    scratch = kernels.forward_scratch(x.shape[1], A.shape[1])
    kernels.forward(len(x) * _groups(x), *inputs, *outputs, scratch=scratch)
    return outputs


def _outputs(x: Tensor, gate: Any, logits: Any, A: Tensor, *rest: Any) -> tuple:
    (batch, tokens, channels), (directions, states, _) = x.shape, A.shape
    saved = (ceil_div(tokens, CPU_CHUNK) - 1) * directions * states if rest[-1] else 0
    h_last, entering = (
        x.new_empty(batch, rows, channels, dtype=torch.float32) for rows in (states, saved)
    )
    return x.new_empty(x.shape), h_last, entering


def _mixer_backward(
    x: Tensor,
    gate: Tensor | None,
    logits: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    h0: Tensor | None,
    skip: Tensor | None,
    tau: Tensor | None,
    reverse: bool,
    dy: Tensor | None,
    dh_last: Tensor | None,
    entering: Tensor,
) -> list[Tensor]:
    """The gradients of x, gate, logits and h0, empty if absent, and the parts of the others."""
    inputs = x, gate, logits, A, B, C, h0, skip, tau, reverse
    gradients = _gradients(*inputs)
    kernels = implementation("scan", "numba", x)
    scratch = kernels.backward_scratch(x.shape[1], A.shape[1])
    upstream = as_rows(dy), as_rows(dh_last), entering
    kernels.backward(len(x) * _groups(x), *inputs, *upstream, *gradients, scratch=scratch)
    return gradients


def _gradients(x: Tensor, gate: Any, logits: Any, A: Tensor, *rest: Any) -> list[Tensor]:
    (batch, tokens, channels), (directions, states, _), h0 = x.shape, A.shape, rest[2]
    padded = tokens + -tokens % CPU_CHUNK
    return [
        *(x.new_empty(0) if t is None else t.new_empty(t.shape) for t in (x, gate, logits, h0)),
        x.new_empty(batch, directions * states + 2, channels, dtype=torch.float32),
        x.new_zeros(batch, _groups(x), 2, states, padded, dtype=torch.float32),
    ]


def _groups(x: Tensor) -> int:
    return ceil_div(x.shape[2], CPU_TASK_CHANNELS)


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    *tensors, ctx.reverse, _ = inputs
    ctx.save_for_backward(output[2], *tensors)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Tensor | None, dh_last: Tensor | None, _: None) -> tuple:
    entering, *inputs = ctx.saved_tensors
    x, A = inputs[0], inputs[3]
    backward: Any = mixer_backward if is_traced() or not x.is_cpu else _mixer_backward
    dx, d_gate, d_logits, dh0, d_weights, d_terms = backward(
        *inputs, ctx.reverse, dy, dh_last, entering
    )
    d_weights = d_weights.sum(0)
    dB, dC = d_terms[..., : x.shape[1]].sum(1).mT.unbind(1)
    dA, d_skip, d_tau = d_weights[:-2].view(A.shape), d_weights[-2], d_weights[-1]
    gradients = dx, d_gate, d_logits, dA, dB, dC, dh0, d_skip, d_tau
    return *(None if t is None else g for t, g in zip(inputs, gradients, strict=True)), None, None


class _Mixer(KernelFunction):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        _save(ctx, inputs, outputs := _mixer(*inputs))
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple:
        return _differentiate(ctx, *upstream)


mixer, mixer_backward = operator(_mixer), operator(_mixer_backward)
torch.library.register_fake(mixer, _outputs)
torch.library.register_fake(mixer_backward, _gradients)
torch.library.register_autograd(mixer, _differentiate, setup_context=_save)
