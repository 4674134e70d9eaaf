"""Farthest-point sampling in PyTorch."""

import torch
from torch import Tensor

from strumamba_dist.ops.distances import planes, squared_distances

_CACHED_POINTS = 1 << 16


def farthest_points(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """(batch, n, 3) -> the picks and their squared distances to earlier picks, (batch, count)."""
    clouds = max(1, _CACHED_POINTS // points.shape[1]) if points.is_cpu else len(points)
    picks, gaps = zip(*(_sample(planes(some), count) for some in points.split(clouds)), strict=True)
    return torch.cat(picks), torch.cat(gaps)


def _sample(coordinates: Tensor, count: int) -> tuple[Tensor, Tensor]:
    to_nearest_pick = torch.full_like(coordinates[0], torch.inf)
    gaps = [to_nearest_pick[:, :1].clone()]
    picks = [torch.zeros_like(gaps[0], dtype=torch.int64)]
    for _ in range(count - 1):
        latest = coordinates.gather(2, picks[-1].expand(3, -1, -1))
        torch.minimum(to_nearest_pick, squared_distances(coordinates, latest), out=to_nearest_pick)
        gap, pick = to_nearest_pick.max(1, keepdim=True)
        gaps.append(gap)
        picks.append(pick)
    return torch.cat(picks, 1), torch.cat(gaps, 1)
