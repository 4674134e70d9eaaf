"""The structural scan: a selective scan with an initial state in and the last state out."""

import torch
import torch.nn.functional as F
from torch import Tensor

from strumamba_dist.ops.backend import Backend, resolve
from strumamba_dist.ops.registry import check_shapes
from strumamba_dist.ops.scan import cpu_operators, naive
from strumamba_dist.ops.scan.operators import scan

_PER_CHANNEL = "batch tokens channels"
_PER_STATE = "batch tokens states"
_STATE = "batch states channels"


def structural_scan(
    x: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    h0: Tensor | None,
    reverse: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Run h = exp(delta A) h + B delta x and y = sum_m C h over the tokens, in float32.

    x, delta (batch, tokens, channels); A (states, channels), negative; B, C (batch, tokens,
    states); h0 (batch, states, channels), or None for zeros. `reverse` starts at the last token.
    Returns y, like x, and the last h (batch, states, channels) in float32.
    """
    check_shapes(
        x=(x, _PER_CHANNEL),
        delta=(delta, _PER_CHANNEL),
        A=(A, "states channels"),
        B=(B, _PER_STATE),
        C=(C, _PER_STATE),
        h0=(h0, _STATE),
    )
    chosen = resolve(backend, x)
    if chosen == "torch":
        return naive.structural_scan(x, delta, A, B, C, h0, reverse)
    if chosen == "numba":
        return cpu_operators.scan(x, None, delta, A[None], B, C, h0, None, None, reverse=reverse)
    return _gpu_scan(x, delta, A[None], B, C, h0, None, reverse)


def gated_scan(
    x: Tensor,
    gate: Tensor,
    delta_logits: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    h0: Tensor | None,
    *,
    skip: Tensor,
    tau: Tensor | None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Run a block's whole mixer: step sizes, the scan in one or two directions, skip and gate.

    x, gate, delta_logits (batch, tokens, channels); A (directions, states, channels), forward
    then reverse; skip, tau (channels,); the rest as in `structural_scan`.
    delta = softplus(delta_logits), rescaled to sum to `tau` over the tokens unless that is None;
    a logit of -inf marks padding. Returns (sum of the scans' y + skip x) silu(gate), like x, and
    the sum of their last h in float32.
    """
    check_shapes(
        x=(x, _PER_CHANNEL),
        gate=(gate, _PER_CHANNEL),
        delta_logits=(delta_logits, _PER_CHANNEL),
        A=(A, "directions states channels"),
        B=(B, _PER_STATE),
        C=(C, _PER_STATE),
        h0=(h0, _STATE),
        skip=(skip, "channels"),
        tau=(tau, "channels"),
    )
    if A.shape[0] > 2:
        raise ValueError(f"A must hold one or two directions, not {A.shape[0]}")
    chosen, inputs = resolve(backend, x), (x, gate, delta_logits, A, B, C, h0, skip, tau)
    if chosen == "torch":
        return naive.gated_scan(*inputs)
    if chosen == "numba":
        return cpu_operators.scan(*inputs, reverse=False)
    # The step sizes and the gate stay outside the GPU's kernels, which are bound by their
    # exponentials; torch.compile fuses each into one pass.
    y, h_last = _gpu_scan(x, naive.step_sizes(delta_logits, tau), A, B, C, h0, skip, False)
    return (y * F.silu(gate)).to(x.dtype), h_last


def _gpu_scan(
    x: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    h0: Tensor | None,
    skip: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    allow_tf32 = x.element_size() == 2 or (x.is_cuda and torch.is_autocast_enabled("cuda"))
    y, h_last, _ = scan(
        x,
        delta.contiguous(),
        A.float().contiguous(),
        torch.stack((B, C), 3).float().contiguous(),
        None if h0 is None else h0.contiguous(),
        None if skip is None else skip.float().contiguous(),
        reverse,
        allow_tf32,
    )
    return y, h_last
