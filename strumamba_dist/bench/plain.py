"""The ops as one would first write them in PyTorch: baselines, and definitions in float64."""

import torch
from torch import Tensor


def plain_scan(
    x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, h0: Tensor, reverse: bool = False
) -> tuple[Tensor, Tensor]:
    """`structural_scan` as a loop under autograd."""
    # Unbinding, where indexing would give every token a full-size gradient.
    steps = list(zip(*(t.unbind(1) for t in (delta * x, delta, B, C)), strict=True))
    order = -1 if reverse else 1
    h, y = h0, []
    for u_t, delta_t, B_t, C_t in steps[::order]:
        h = torch.exp(delta_t[:, None] * A) * h + B_t[:, :, None] * u_t[:, None]
        y.append((C_t[:, :, None] * h).sum(1))
    return torch.stack(y[::order], 1), h


def pairwise_squares(first: Tensor, second: Tensor) -> Tensor:
    """(batch, n, 3), (batch, m, 3) -> squared distances (batch, n, m)."""
    return (first[:, :, None] - second[:, None]).square().sum(3)


def plain_farthest_points(points: Tensor, count: int) -> Tensor:
    """`farthest_points`."""
    picks = [points.new_zeros((len(points), 1), dtype=torch.int64)]
    nearest = torch.full_like(points[:, None, :, 0], torch.inf)
    for _ in range(count - 1):
        latest = points.take_along_dim(picks[-1][..., None], 1)
        nearest = torch.minimum(nearest, pairwise_squares(latest, points))
        picks.append(nearest.argmax(2))
    return torch.cat(picks, 1)


def plain_neighbours(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """`nearest_neighbours`, with ties in any order."""
    return pairwise_squares(queries, points).topk(k, largest=False).indices


def plain_chamfer(predicted: Tensor, target: Tensor) -> Tensor:
    """`chamfer_distance`."""
    squares = pairwise_squares(predicted, target)
    return squares.min(2).values.mean(1) + squares.min(1).values.mean(1)
