"""Spatial buckets of equal size: the leaves of a k-d tree, built with sorts and no host waits."""

import torch
from torch import Tensor


def kd_buckets(points: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """Halve each cloud of (batch, n, 3) `levels` times, along each part's longest side.

    Returns the members' numbers (batch, 2**levels, size) and their points (..., size, 3).
    The buckets are filled up with repeats: a number of n or more stands for that number less n.
    """
    batch, n, _ = points.shape
    members = torch.arange(n + -n % 2**levels, device=points.device)
    points = points[:, members % n]
    members = members.expand(batch, -1)
    for level in range(levels):
        points, members = (t.reshape(batch << level, -1, *t.shape[2:]) for t in (points, members))
        planes = points.mT.contiguous()
        longest = (planes.amax(2) - planes.amin(2)).argmax(1)
        along = planes.gather(1, longest[:, None, None].expand(-1, 1, planes.shape[2]))
        order = along[:, 0].argsort(dim=1, stable=True)
        members = members.gather(1, order)
        points = points.gather(1, order[..., None].expand(-1, -1, 3))
    return members.reshape(batch, 2**levels, -1), points.reshape(batch, 2**levels, -1, 3)
