"""The scan's definition: a loop over the tokens, under autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Keeps the rescaling finite when every token is padding.
SMALLEST_TOTAL = 1e-12


def structural_scan(
    x: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    h0: Tensor | None,
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    # Unbinding, where indexing would give every token a full-size gradient.
    steps = list(zip(*(_precise(t).unbind(1) for t in (x, delta, B, C)), strict=True))
    order = -1 if reverse else 1
    h, y = 0 if h0 is None else h0, []
    for x_t, delta_t, B_t, C_t in steps[::order]:
        h = torch.exp(delta_t[:, None] * A) * h + B_t[:, :, None] * (delta_t * x_t)[:, None]
        y.append((C_t[:, :, None] * h).sum(1))
    return torch.stack(y[::order], 1).to(x.dtype), h  # type: ignore[return-value]


def step_sizes(delta_logits: Tensor, tau: Tensor | None) -> Tensor:
    delta = F.softplus(_precise(delta_logits))
    if tau is None:
        return delta
    return delta * (_precise(tau) / delta.sum(1, keepdim=True).clamp_min(SMALLEST_TOTAL))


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
    delta = step_sizes(delta_logits, tau)
    scans = [structural_scan(_precise(x), delta, a, B, C, h0, bool(i)) for i, a in enumerate(A)]
    y, h_last = (torch.stack(results).sum(0) for results in zip(*scans, strict=True))
    return ((y + skip * x) * F.silu(gate)).to(x.dtype), h_last


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
