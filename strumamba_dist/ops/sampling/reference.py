"""Farthest-point sampling in PyTorch."""

import torch
from torch import Tensor

from strumamba_dist.ops.distances import planes, squared_distances


def farthest_points(points: Tensor, count: int) -> Tensor:
    """(batch, n, 3) -> (batch, count)."""
    coordinates = planes(points)
    picks = [points.new_zeros((len(points), 1), dtype=torch.int64)]
    to_nearest_pick = torch.full_like(coordinates[0], torch.inf)
    for _ in range(count - 1):
        latest = coordinates.gather(2, picks[-1].expand(3, -1, -1))
        torch.minimum(to_nearest_pick, squared_distances(coordinates, latest), out=to_nearest_pick)
        picks.append(to_nearest_pick.max(1, keepdim=True).indices)
    return torch.cat(picks, 1)
