"""Rows by their indices."""

import torch
from torch import Tensor


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """Rows (batch, n, *row) at indices (batch, *picks) -> (batch, *picks, *row)."""
    batch, count = rows.shape[:2]
    starts = torch.arange(batch, device=rows.device)[:, None] * count
    picked = rows.flatten(0, 1).index_select(0, (indices.flatten(1) + starts).flatten())
    return picked.view(*indices.shape, *rows.shape[2:])
