"""The scan in PyTorch, with a hand-written backward pass.

Sequences are cut into chunks, which become the rows of a batch. A few rows at a time then step
through their tokens in place, so the (rows, states, channels) tiles stay in the cache.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strumamba_dist.ops.registry import operator

LONGEST_CHUNK = 128
# Keeps the rescaling finite when every token is padding.
SMALLEST_TOTAL = 1e-12
_CPU_TILE = 1 << 15
_GPU_TILE = 1 << 20


def gated_scan(
    x: Tensor,
    gate: Tensor,
    delta_logits: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    h0: Tensor | None,
    skip: Tensor,
    tau: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """See `strumamba_dist.ops.gated_scan`."""
    delta = F.softplus(delta_logits.float())
    if tau is not None:
        delta = delta * (tau / delta.sum(1, keepdim=True).clamp_min(SMALLEST_TOTAL))
    y, h_last = scan(x, delta, A, B, C, h0, reverse=False)
    return (torch.addcmul(y, skip, x) * F.silu(gate.float())).to(x.dtype), h_last


def scan(
    x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, h0: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensor]:
    """Sum the scans of A's directions, the first of which runs backwards if `reverse`."""
    delta = delta.float()
    h0 = delta.new_zeros(x.shape[0], *A.shape[1:]) if h0 is None else h0.float()
    return _reference_scan(delta * x.float(), delta, A.float(), B.float(), C.float(), h0, reverse)


@operator
def _reference_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, h0: Tensor, reverse: bool
) -> tuple[Tensor, Tensor]:
    """Scan with the inflow B u, where u = delta x."""
    batch, tokens, _ = u.shape
    u, delta, B, C = map(_fold, (u, delta, B, C))
    y, h_last = torch.zeros_like(u), h0.new_zeros(h0.shape)
    for direction, rates in enumerate(A):
        backwards = reverse != bool(direction)
        h = _entering_states(h0, u, delta, rates, B, backwards, inclusive=False)
        for rows in _tiles(h):
            tensors = (t[:, rows] for t in (u, delta, B, C, y))
            _forward_tile(h[rows], rates, backwards, *tensors)
        h_last += h.unflatten(0, (batch, -1))[:, 0 if backwards else -1]
    return _unfold(y, batch, tokens), h_last


@torch.library.register_fake(_reference_scan)
def _(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, h0: Tensor, reverse: bool) -> Any:
    return u.new_empty(u.shape), h0.new_empty(h0.shape)


@operator
def _reference_scan_backward(
    dy: Tensor,
    dh_last: Tensor,
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    h0: Tensor,
    reverse: bool,
) -> list[Tensor]:
    batch, tokens, _ = u.shape
    inputs = u, delta, B, C, dy = tuple(map(_fold, (u, delta, B, C, dy)))
    gradients = [torch.zeros_like(t) for t in (u, delta, B, C)]
    dA, dh0 = A.new_zeros(A.shape), h0.new_zeros(h0.shape)
    workspace = None
    for direction, rates in enumerate(A):
        backwards = reverse != bool(direction)
        h = _entering_states(h0, u, delta, rates, B, backwards, inclusive=False)
        g = _entering_states(dh_last, dy, delta, rates, C, not backwards, inclusive=True)
        for rows in _tiles(h):
            if workspace is None:
                workspace = h.new_empty(2, len(u), *h[rows].shape)
            tensors = (t[:, rows] for t in (*inputs, *gradients))
            space = workspace[:, :, : len(h[rows])]
            dA[direction] += _backward_tile(h[rows], g[rows], rates, backwards, space, *tensors)
        dh0 += g.unflatten(0, (batch, -1))[:, -1 if backwards else 0]
    du, d_delta, dB, dC = (_unfold(t, batch, tokens) for t in gradients)
    return [du, d_delta, dA, dB, dC, dh0]


@torch.library.register_fake(_reference_scan_backward)
def _(dy: Tensor, dh_last: Tensor, *inputs: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in inputs[:-1]]


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.reverse = inputs[-1]


def _differentiate(ctx: Any, dy: Tensor, dh_last: Tensor) -> tuple:
    return *_reference_scan_backward(dy, dh_last, *ctx.saved_tensors, ctx.reverse), None


torch.library.register_autograd(_reference_scan, _differentiate, setup_context=_save)


def _forward_tile(h: Tensor, A: Tensor, backwards: bool, *sequences: Tensor) -> None:
    """Advance h (rows, states, channels) through a chunk, and add its outputs to y."""
    decay = torch.empty_like(h)
    u, delta, B, C, y = sequences
    steps = zip(*map(_rows, (u, delta, C, y)), _columns(B), strict=True)
    for u_t, delta_t, C_t, y_t, B_t in _ordered(steps, backwards):
        h.mul_(torch.mul(delta_t, A, out=decay).exp_()).addcmul_(B_t, u_t)
        y_t.baddbmm_(C_t, h)


def _backward_tile(
    h: Tensor, g: Tensor, A: Tensor, backwards: bool, workspace: Tensor, *sequences: Tensor
) -> Tensor:
    """Take g = dL/dh back through a chunk entered with h, add to the gradients, and return dA."""
    u, delta, B, C, dy, du, d_delta, dB, dC = sequences
    decays, kept = workspace[0].unbind(), workspace[1].unbind()
    u_rows, delta_rows, dy_rows = map(_rows, (u, delta, dy))
    steps = zip(decays, kept, u_rows, delta_rows, dy_rows, _columns(B), _rows(dC), strict=True)
    h_transposed, g_transposed = h.mT, g.mT
    for decay, kept_t, u_t, delta_t, dy_t, B_t, dC_t in _ordered(steps, backwards):
        torch.mul(h, torch.mul(delta_t, A, out=decay).exp_(), out=kept_t)
        torch.addcmul(kept_t, B_t, u_t, out=h)
        dC_t.baddbmm_(dy_t, h_transposed)

    dA, ones = torch.zeros_like(h), h.new_ones(len(h), 1, len(A))
    rest = map(_rows, (B, du, d_delta, dB))
    steps = zip(decays, kept, u_rows, delta_rows, dy_rows, _columns(C), *rest, strict=True)
    for decay, kept_t, u_t, delta_t, dy_t, C_t, B_t, du_t, d_delta_t, dB_t in _ordered(
        steps, not backwards
    ):
        g.addcmul_(C_t, dy_t)
        du_t.baddbmm_(B_t, g)
        dB_t.baddbmm_(u_t, g_transposed)
        d_exponent = kept_t.mul_(g)
        dA.addcmul_(d_exponent, delta_t)
        d_delta_t.baddbmm_(ones, d_exponent.mul_(A))
        g.mul_(decay)
    return dA.sum(0)


def _entering_states(
    first: Tensor,
    values: Tensor,
    delta: Tensor,
    A: Tensor,
    weights: Tensor,
    backwards: bool,
    inclusive: bool,
) -> Tensor:
    """Return the state that enters each chunk, (batch * chunks, states, channels).

    A token adds weights * values, which its own step decays only if `inclusive`. A whole chunk
    decays by one exponential of its summed steps, which keeps tiny steps accurate.
    """
    chunks = delta.shape[1] // len(first)
    states = first.new_zeros(len(first), chunks, *A.shape)
    order = _ordered(range(chunks), backwards)
    if chunks > 1:
        inflows, elapsed = states.flatten(0, 1), torch.zeros_like(delta[0, :, None])
        for rows in _tiles(inflows):
            inflow, time, decay = inflows[rows], elapsed[rows], torch.empty_like(inflows[rows])
            steps = zip(
                _rows(values[:, rows]),
                _rows(delta[:, rows]),
                _columns(weights[:, rows]),
                strict=True,
            )
            for value, delta_t, weight in _ordered(steps, not backwards):
                torch.mul(time + delta_t if inclusive else time, A, out=decay)
                inflow.addcmul_(decay.exp_().mul_(value), weight)
                time += delta_t
        elapsed = elapsed.unflatten(0, (-1, chunks))
        for chunk in order[:-1]:
            leaving = torch.addcmul(states[:, chunk], (elapsed[:, chunk] * A).exp_(), first)
            states[:, chunk], first = first, leaving
    states[:, order[-1]] = first
    return states.flatten(0, 1)


def _fold(sequence: Tensor) -> Tensor:
    """(batch, tokens, width) -> (chunk length, batch * chunks, width); zero steps pad it."""
    batch, tokens, width = sequence.shape
    chunks = -(-tokens // LONGEST_CHUNK)
    length = -(-tokens // chunks)
    if chunks * length > tokens:
        sequence = F.pad(sequence, (0, 0, 0, chunks * length - tokens))
    return sequence.reshape(batch * chunks, length, width).transpose(0, 1).contiguous()


def _unfold(folded: Tensor, batch: int, tokens: int) -> Tensor:
    return folded.transpose(0, 1).reshape(batch, -1, folded.shape[2])[:, :tokens].contiguous()


def _tiles(states: Tensor) -> Iterator[slice]:
    budget = _CPU_TILE if states.is_cpu else _GPU_TILE
    tiles = min(len(states), -(-states.numel() // budget))
    rows = -(-len(states) // tiles)
    return (slice(row, row + rows) for row in range(0, len(states), rows))


def _rows(sequence: Tensor) -> tuple[Tensor, ...]:
    return sequence.unsqueeze(2).unbind()


def _columns(sequence: Tensor) -> tuple[Tensor, ...]:
    return sequence.unsqueeze(3).unbind()


def _ordered(steps: Any, backwards: bool) -> list:
    return list(steps)[:: -1 if backwards else 1]
