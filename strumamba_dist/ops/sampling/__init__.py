"""Farthest-point sampling."""

from collections.abc import Callable

import torch
from torch import Tensor

from strumamba_dist.ops.backend import Backend, implementation, resolve
from strumamba_dist.ops.buckets import kd_buckets
from strumamba_dist.ops.registry import check_shapes, operator

MOST_EXACT_PICKS = 512
# Both sides of a border between buckets get picks, and with fewer than this the waste shows.
_FEWEST_PICKS_A_BUCKET = 128
_DEEPENING = 4


def farthest_points(points: Tensor, count: int, backend: Backend = "auto") -> Tensor:
    """Pick `count` points, each the farthest from those picked before it.

    points (batch, n, 3) -> indices (batch, count), int64. The first pick is index 0 and ties go
    to the lowest index, so index 0 repeats once every distinct point is taken. More than
    `MOST_EXACT_PICKS` are approximate: they cover the cloud almost as well, in near-linear time.
    """
    check_shapes(points=(points, "batch n 3"))
    if count < 1:
        raise ValueError(f"count must be positive, not {count}")
    return _farthest_points(points.detach().float(), count, resolve(backend, points))


@operator
def _farthest_points(points: Tensor, count: int, backend: str) -> Tensor:
    sample = implementation("sampling", backend, points).farthest_points
    if count > MOST_EXACT_PICKS:
        return bucketed_picks(points, count, sample)
    return sample(points.contiguous(), count)[0]


@torch.library.register_fake(_farthest_points)
def _(points: Tensor, count: int, backend: str) -> Tensor:
    return points.new_empty((points.shape[0], count), dtype=torch.int64)


def bucketed_picks(
    points: Tensor, count: int, sample: Callable[[Tensor, int], tuple[Tensor, Tensor]]
) -> Tensor:
    """(batch, n, 3) -> (batch, count), coarse to fine. `sample` gives exact picks and gaps.

    Each bucket is sampled by itself, and the picks with the largest gaps to their bucket's earlier
    picks are kept. So every point is within the smallest kept gap of a pick.
    """
    batch, n, _ = points.shape
    levels = max(0, (min(count, n) // _FEWEST_PICKS_A_BUCKET).bit_length() - 1)
    members, buckets = kd_buckets(points, levels)
    clouds = torch.arange(batch, device=points.device)[:, None]
    deepest = min(count, max(members.shape[2], -(-count // 2**levels)))
    done, depth = 0, -(-count // 2**levels)
    candidates, candidate_gaps = [], []
    while done < deepest:
        depth = min(_DEEPENING * depth, deepest)
        picks, gaps = (t.view(batch, -1, depth) for t in sample(buckets.flatten(0, 1), depth))
        candidates.append(members.gather(2, picks[..., done:]).flatten(1))
        candidate_gaps.append(gaps[..., done:].flatten(1))
        # At most one bucket in four can be due four times the mean. Only those go on.
        ranked = gaps[..., -1].argsort(dim=1, descending=True, stable=True)
        unfinished = ranked[:, : max(1, ranked.shape[1] // _DEEPENING)]
        members, buckets, done = members[clouds, unfinished], buckets[clouds, unfinished], depth
    order = torch.cat(candidate_gaps, 1).argsort(dim=1, descending=True, stable=True)
    return torch.cat(candidates, 1).gather(1, order[:, :count]) % n
