"""The scan in PyTorch, with a hand-written backward pass. `operators` describes the arguments.

Sequences are cut into chunks, which become the rows of a batch. A few rows at a time then step
through their tokens in place, so the (rows, states, channels) tiles stay in the cache. The
backward pass recomputes h a segment at a time, from states that the forward pass saved.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strumamba_dist.ops.scan import plan

# Decays are powers of two: on a CPU, exp2 takes about half as long as exp.
_LOG2_E = math.log2(math.e)
_CPU_TILE = 1 << 17
_GPU_TILE = 1 << 20


def forward(
    x: Tensor,
    delta: Tensor,
    A: Tensor,
    BC: Tensor,
    h0: Tensor | None,
    skip: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    length = plan.chunk_length(x, A.shape[1], "torch")
    values, delta, B, C = (_fold(t, length) for t in (x, delta, *BC.unbind(3)))
    u = delta * values
    y = torch.zeros_like(u) if skip is None else skip * values
    h_last = A.new_zeros(len(x), *A.shape[1:])
    first = torch.zeros_like(h_last) if h0 is None else h0.float()
    entering = A.new_empty(plan.entering_shape(x, A, "torch"))
    for direction, rate in enumerate(A * _LOG2_E):
        backwards = reverse != bool(direction)
        h = _entering_states(first, u, delta, rate, B, backwards, adjoint=False)
        saved = entering.view(len(h), -1, *A.shape)[:, :, direction]
        for rows in _tiles(h):
            for index, tokens in _segments(length, backwards):
                saved[rows, index] = h[rows]
                sequences = (t[tokens, rows] for t in (u, delta, B, C, y))
                _forward_tile(h[rows], rate, backwards, *sequences)
        h_last += h.unflatten(0, (len(x), -1))[:, 0 if backwards else -1]
    return _unfold(y, like=x), h_last, entering


def backward(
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
) -> tuple[Tensor | None, ...]:
    length = plan.chunk_length(x, A.shape[1], "torch")
    values, steps, B, C, dy = (_fold(t, length) for t in (x, delta, *BC.unbind(3), dy))
    u = steps * values
    gradients = du, d_delta, dB, dC = [torch.zeros_like(t) for t in (u, steps, B, C)]
    dA, dh0 = torch.zeros_like(A), torch.zeros_like(dh_last)
    saved = entering.view(u.shape[1], -1, *A.shape)
    tiles = _tiles(saved[:, 0, 0])
    workspace = A.new_empty(2, plan.SEGMENT, tiles[0].stop, *A.shape[1:])
    for direction, rate in enumerate(A * _LOG2_E):
        backwards = reverse != bool(direction)
        g = _entering_states(dh_last, dy, steps, rate, C, not backwards, adjoint=True)
        for rows in tiles:
            dA_rows = torch.zeros_like(g[rows])
            for index, tokens in _segments(length, not backwards):
                h = saved[rows, index, direction].clone()
                sequences = (t[tokens, rows] for t in (u, steps, B, C, dy, *gradients))
                _backward_tile(h, g[rows], dA_rows, rate, backwards, workspace, *sequences)
            dA[direction] += dA_rows.sum(0)
        dh0 += g.unflatten(0, (len(x), -1))[:, -1 if backwards else 0]
    d_delta.addcmul_(du, values)
    dx = du.mul_(steps) if skip is None else du.mul_(steps).addcmul_(dy, skip)
    return (
        _unfold(dx, like=x),
        _unfold(d_delta, like=delta),
        dA,
        _unfold(torch.stack((dB, dC), 2), like=BC.mT),
        None if h0 is None else dh0.to(h0.dtype),
        None if skip is None else (dy * values).sum((0, 1)),
    )


def _forward_tile(h: Tensor, rate: Tensor, backwards: bool, *sequences: Tensor) -> None:
    """Advance h (rows, states, channels) through a segment, and add its outputs to y."""
    u, delta, B, C, y = sequences
    decay = torch.empty_like(h)
    for u_t, delta_t, C_t, y_t, B_t in _steps(
        backwards, *map(_rows, (u, delta, C, y)), _columns(B)
    ):
        h.mul_(torch.mul(delta_t, rate, out=decay).exp2_()).addcmul_(B_t, u_t)
        y_t.baddbmm_(C_t, h)


def _backward_tile(
    h: Tensor,
    g: Tensor,
    dA: Tensor,
    rate: Tensor,
    backwards: bool,
    workspace: Tensor,
    *sequences: Tensor,
) -> None:
    """Take g = dL/dh back through a segment entered with h, and add to the gradients."""
    u, delta, B, C, dy, du, d_delta, dB, dC = sequences
    shared = [*(t.unbind() for t in workspace[:, : len(u), : len(h)]), *map(_rows, (u, delta, dy))]
    h_transposed, g_transposed = h.mT, g.mT
    steps = _steps(backwards, *shared, _columns(B), _rows(dC))
    for decay, kept, u_t, delta_t, dy_t, B_t, dC_t in steps:
        torch.mul(h, torch.mul(delta_t, rate, out=decay).exp2_(), out=kept)
        torch.addcmul(kept, B_t, u_t, out=h)
        dC_t.baddbmm_(dy_t, h_transposed)

    ln_2 = h.new_full((len(h), 1, len(rate)), 1 / _LOG2_E)
    steps = _steps(not backwards, *shared, _columns(C), *map(_rows, (B, du, d_delta, dB)))
    for decay, kept, u_t, delta_t, dy_t, C_t, B_t, du_t, d_delta_t, dB_t in steps:
        g.addcmul_(C_t, dy_t)
        du_t.baddbmm_(B_t, g)
        dB_t.baddbmm_(u_t, g_transposed)
        d_exponent = kept.mul_(g)
        dA.addcmul_(d_exponent, delta_t)
        d_delta_t.baddbmm_(ln_2, d_exponent.mul_(rate))
        g.mul_(decay)


def _entering_states(
    first: Tensor,
    values: Tensor,
    delta: Tensor,
    rate: Tensor,
    weights: Tensor,
    backwards: bool,
    adjoint: bool,
) -> Tensor:
    """Return the state that enters each chunk, (batch * chunks, states, channels).

    A token adds weights * values, which its own step decays only in the adjoint. A chunk decays
    by one exponential of its summed steps, which keeps tiny steps accurate.
    """
    chunks = delta.shape[1] // len(first)
    if chunks == 1:
        return first.clone()
    states = first.new_zeros(delta.shape[1], *rate.shape)
    durations = torch.zeros_like(delta[0, :, None])
    for rows in _tiles(states):
        inflow, to_exit, decay = states[rows], durations[rows], torch.empty_like(states[rows])
        sequences = _rows(values[:, rows]), _rows(delta[:, rows]), _columns(weights[:, rows])
        for value, delta_t, weight in _steps(not backwards, *sequences):
            torch.mul(to_exit + delta_t if adjoint else to_exit, rate, out=decay)
            inflow.addcmul_(decay.exp2_().mul_(value), weight)
            to_exit += delta_t
    by_chunk = (t.unflatten(0, (-1, chunks)).unbind(1) for t in (states, durations))
    for state, duration in _steps(backwards, *by_chunk):
        leaving = torch.addcmul(state, (duration * rate).exp2_(), first)
        state.copy_(first)
        first = leaving
    return states


def _fold(sequence: Tensor, length: int) -> Tensor:
    """(batch, tokens, width) -> (length, batch * chunks, width) in float32; zero steps pad it."""
    if padding := -sequence.shape[1] % length:
        sequence = F.pad(sequence, (0, 0, 0, padding))
    return sequence.reshape(-1, length, sequence.shape[2]).transpose(0, 1).contiguous().float()


def _unfold(folded: Tensor, like: Tensor) -> Tensor:
    sequence = folded.transpose(0, 1).reshape(len(like), -1, *like.shape[2:])
    return sequence[:, : like.shape[1]].to(like.dtype).contiguous()


def _segments(length: int, backwards: bool) -> list[tuple[int, slice]]:
    """Return the index and the tokens of each segment of a chunk."""
    spans = [slice(start, start + plan.SEGMENT) for start in range(0, length, plan.SEGMENT)]
    return _steps(backwards, range(len(spans)), spans)


def _tiles(states: Tensor) -> list[slice]:
    """Split the rows of (rows, states, channels) evenly."""
    budget = _CPU_TILE if states.is_cpu else _GPU_TILE
    rows = plan.ceil_div(len(states), plan.ceil_div(states.numel(), budget))
    return [slice(row, row + rows) for row in range(0, len(states), rows)]


def _rows(sequence: Tensor) -> tuple[Tensor, ...]:
    return sequence.unsqueeze(2).unbind()


def _columns(sequence: Tensor) -> tuple[Tensor, ...]:
    return sequence.unsqueeze(3).unbind()


def _steps(backwards: bool, *sequences: Iterable[Any]) -> list[Any]:
    return list(zip(*sequences, strict=True))[:: -1 if backwards else 1]
