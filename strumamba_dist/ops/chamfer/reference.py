"""Chamfer distance in PyTorch."""

import torch
from torch import Tensor

from strumamba_dist.ops.distances import distance_tiles, gather_points


def forward(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """(batch, n, 3), (batch, m, 3) -> distance (batch,), matches (batch, n + m)."""
    to_target, target_matches = _nearest(predicted, target)
    to_predicted, predicted_matches = _nearest(target, predicted)
    distance = to_target.mean(1) + to_predicted.mean(1)
    return distance, torch.cat([target_matches, predicted_matches], 1)


def backward(
    d_distance: Tensor, predicted: Tensor, target: Tensor, matches: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `predicted` and `target`."""
    clouds = predicted, target
    gradients = torch.zeros_like(predicted), torch.zeros_like(target)
    for own, match in enumerate(matches.split([predicted.shape[1], target.shape[1]], 1)):
        pull = clouds[own] - gather_points(clouds[1 - own], match)
        pull *= d_distance[:, None, None] * (2 / match.shape[1])
        gradients[own].add_(pull)
        gradients[1 - own].scatter_add_(1, match[..., None].expand_as(pull), -pull)
    return gradients


def _nearest(queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    distance = queries.new_empty(queries.shape[:2])
    index = torch.empty_like(distance, dtype=torch.int64)
    for where, tile in distance_tiles(queries, points):
        distance[where], index[where] = tile.min(2)
    return distance, index
