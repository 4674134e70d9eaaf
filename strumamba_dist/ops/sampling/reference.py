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
    # Written in place: small tensors kept between the large ones would fragment the heap.
    gaps = coordinates.new_full((count, len(to_nearest_pick), 1), torch.inf)
    picks = torch.zeros_like(gaps, dtype=torch.int64)
    for step in range(1, count):
        latest = coordinates.gather(2, picks[step - 1].expand(3, -1, -1))
        torch.minimum(to_nearest_pick, squared_distances(coordinates, latest), out=to_nearest_pick)
        torch.max(to_nearest_pick, 1, keepdim=True, out=(gaps[step], picks[step]))
    return picks[..., 0].T.contiguous(), gaps[..., 0].T.contiguous()
