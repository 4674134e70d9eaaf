"""The scan's baseline on a GPU: a parallel scan in plain PyTorch, of logarithmic depth."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# The states of this many entries are held at once. Longer sequences go in recomputed pieces.
PIECE_ENTRIES = 1 << 28


def parallel_scan(x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """The y of `structural_scan` from a zero state, computed in float32."""
    length = max(1, PIECE_ENTRIES // (len(x) * A.numel()))
    h = A.new_zeros(len(x), *A.shape)
    if length >= x.shape[1]:
        return _piece(h, A, x, delta, B, C)[0]
    outputs = []
    for inputs in zip(*(tensor.split(length, 1) for tensor in (x, delta, B, C)), strict=True):
        y, h = checkpoint(_piece, h, A, *inputs, use_reentrant=False, preserve_rng_state=False)
        outputs.append(y)
    return torch.cat(outputs, 1)


def _piece(
    h: Tensor, A: Tensor, x: Tensor, delta: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    delta = delta.float()[:, :, None]
    states = _recurrence(h, (delta * A).exp(), B[..., None] * (delta * x[:, :, None]))
    y = (C.float()[:, :, None] @ states).squeeze(2)
    return y.to(x.dtype), states[:, -1].clone()


def _recurrence(first: Tensor, decay: Tensor, inflow: Tensor) -> Tensor:
    """Every h_t = decay_t h_(t-1) + inflow_t along axis 1. Pairs of steps are one step."""
    tokens = decay.shape[1]
    if tokens == 1:
        return torch.addcmul(inflow, decay, first[:, None])
    if tokens % 2:
        decays, inflows = decay.split([tokens - 1, 1], 1), inflow.split([tokens - 1, 1], 1)
        states = _recurrence(first, decays[0], inflows[0])
        return torch.cat([states, _recurrence(states[:, -1], decays[1], inflows[1])], 1)
    even_decay, odd_decay = decay.unflatten(1, (-1, 2)).unbind(2)
    even_inflow, odd_inflow = inflow.unflatten(1, (-1, 2)).unbind(2)
    paired_inflow = torch.addcmul(odd_inflow, odd_decay, even_inflow)
    odd = _recurrence(first, even_decay * odd_decay, paired_inflow)
    even = torch.addcmul(even_inflow, even_decay, torch.cat([first[:, None], odd[:, :-1]], 1))
    return torch.stack([even, odd], 2).flatten(1, 2)
