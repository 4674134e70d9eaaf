"""Farthest-point sampling's definition."""

import torch
from torch import Tensor

from strumamba_dist.ops.tensors import pairwise_squares, take


def farthest_points(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """(batch, n, 3) -> the picks and their squared distances to earlier picks, (batch, count)."""
    picks = points.new_zeros((len(points), count), dtype=torch.int64)
    gaps = points.new_full(picks.shape, torch.inf)
    to_nearest_pick = torch.full_like(points[..., 0], torch.inf)
    for step in range(1, count):
        latest = take(points, picks[:, step - 1, None])
        to_nearest_pick = to_nearest_pick.minimum(pairwise_squares(latest, points)[:, 0])
        gaps[:, step], picks[:, step] = to_nearest_pick.max(1)
    return picks, gaps
