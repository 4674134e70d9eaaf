"""Spatial buckets of equal size: the leaves of a k-d tree."""

import torch
from torch import Tensor

from strumamba_dist.ops.backend import layer
from strumamba_dist.ops.buckets import naive


def kd_buckets(points: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """Halve each cloud of (batch, n, 3) `levels` times, along each part's longest side.

    Returns the members' numbers (batch, 2**levels, size) and their points (..., size, 3).
    The buckets are filled up with repeats: a number of n or more stands for that number less n.
    """
    batch, n, _ = points.shape
    members = torch.arange(n + -n % 2**levels, device=points.device)
    points = points.index_select(1, members % n)
    members = members.expand(batch, -1)
    sort_parts = (layer("buckets", points) or naive).sort_parts
    for level in range(levels):
        parts = (t.reshape(batch << level, -1, *t.shape[2:]) for t in (members, points))
        members, points = sort_parts(*parts)
    return members.reshape(batch, 2**levels, -1), points.reshape(batch, 2**levels, -1, 3)
