"""Farthest-point sampling of many picks in near-linear time.

Each bucket is sampled exactly, by itself. A pick's gap is its distance to the bucket's earlier
picks, and the picks with the largest gaps of all are kept. So sparse buckets give more than dense
ones, and every point is within the smallest kept gap of a pick.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from strumamba_dist.ops.buckets import kd_buckets

# Both sides of a border between buckets get picks, and with fewer than this the waste shows.
_FEWEST_PICKS_A_BUCKET = 128
_DEEPENING = 4


def bucketed_picks(
    points: Tensor, count: int, sample: Callable[[Tensor, int], tuple[Tensor, Tensor]]
) -> Tensor:
    """(batch, n, 3) -> (batch, count), coarse to fine. `sample` gives exact picks and gaps."""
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
