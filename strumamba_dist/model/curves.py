"""Token orders along space-filling curves, for the order ablation."""

from typing import Literal

import torch
from torch import Tensor

_BITS = 10


def curve_order(positions: Tensor, curve: Literal["z", "hilbert"]) -> Tensor:
    """Positions (batch, n, 3) -> the indices (batch, n) that sort them along the curve."""
    shifted = positions - positions.amin(1, keepdim=True)
    extent = shifted.amax((1, 2), keepdim=True).clamp_min(1e-12)
    cells = list((shifted / extent * (2**_BITS - 1)).round().long().unbind(-1))
    if curve == "hilbert":
        cells = _hilbert_digits(cells)
    code = torch.zeros_like(cells[0])
    for bit in reversed(range(_BITS)):
        for cell in cells:
            code = code * 2 + ((cell >> bit) & 1)
    return code.argsort(dim=1, stable=True)


def _hilbert_digits(cells: list[Tensor]) -> list[Tensor]:
    """Skilling's transform: interleaving the bits of the result gives the Hilbert index."""
    levels = [1 << bit for bit in range(_BITS - 1, 0, -1)]
    for level in levels:
        for axis in range(3):
            is_set = (cells[axis] & level) != 0
            exchanged = torch.where(is_set, 0, (cells[0] ^ cells[axis]) & (level - 1))
            cells[axis] = cells[axis] ^ exchanged
            cells[0] = cells[0] ^ exchanged ^ (is_set * (level - 1))
    cells[1] = cells[1] ^ cells[0]
    cells[2] = cells[2] ^ cells[1]
    flips = torch.zeros_like(cells[0])
    for level in levels:
        flips = flips ^ (((cells[2] & level) != 0) * (level - 1))
    return [cell ^ flips for cell in cells]
