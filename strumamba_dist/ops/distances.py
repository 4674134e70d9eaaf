"""Squared distances in PyTorch, rounded exactly as the kernels round them."""

import torch
from torch import Tensor


def gather_points(points: Tensor, index: Tensor) -> Tensor:
    """(batch, n, 3) and (batch, q) -> (batch, q, 3)."""
    return torch.gather(points, 1, index[..., None].expand(-1, -1, 3))


def pairwise_squares(first: Tensor, second: Tensor) -> Tensor:
    """(batch, n, 3), (batch, m, 3) -> squared distances (batch, n, m).

    The kernels sum in this order too, with no fused multiply-add: ties must stay ties.
    """
    x, y, z = ((first[:, :, None, axis] - second[:, None, :, axis]).square() for axis in range(3))
    return x + y + z
