"""Batches of fixed-size clouds, the same whatever the number of ranks.

A batch of b clouds holds `points` (b, points, 3) float32 and, as int64, `labels` (b,), `ids` (b,)
into the samples, `seeds` (b,) below 2**32 and, if the data has parts, `point_labels` (b, points).
"""

import itertools
from collections.abc import Iterator

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import NO_LABEL
from strumamba_dist.data.hashing import choose_points, hash_key, random_words
from strumamba_dist.data.order import SampleOrder
from strumamba_dist.data.samples import Samples

Batch = dict[str, np.ndarray]

# Clouds are cut down in groups of about this many points, which stay in the processor's cache.
_GROUP_POINTS = 1 << 16


def training_batches(
    samples: Samples,
    *,
    seed: int,
    global_batch: int,
    points: int,
    rank: int = 0,
    world_size: int = 1,
    start_step: int = 0,
) -> Iterator[Batch]:
    """Without end, this rank's contiguous slice of each step's global batch."""
    if not len(samples):
        raise UserError("there are no samples to train on")
    if global_batch % world_size:
        raise UserError(f"a batch of {global_batch} does not divide among {world_size} workers")
    order = SampleOrder(samples.pools(), seed)
    own_slice = np.arange(global_batch).reshape(world_size, -1)[rank]

    def batch_at(step: int) -> Batch:
        positions = step * global_batch + own_slice
        keys = random_words(hash_key(seed, "positions"), positions)
        return _read_batch(samples, order.ids(positions), points, keys)

    return (batch_at(step) for step in itertools.count(start_step))


def _read_batch(samples: Samples, ids: np.ndarray, points: int, keys: np.ndarray) -> Batch:
    batch: Batch = {
        "points": np.empty((len(ids), points, 3), np.float32),
        "labels": np.empty(len(ids), np.int64),
        "ids": ids,
        "seeds": np.empty(len(ids), np.int64),
    }
    if samples.part_names:
        batch["point_labels"] = np.full((len(ids), points), NO_LABEL, np.int64)
    stream, first = samples.read(ids), 0
    for leader in stream:
        group = [leader, *itertools.islice(stream, _GROUP_POINTS // len(leader.points))]
        rows = slice(first, first + len(group))
        own_keys = keys[rows]
        chosen = choose_points(own_keys, np.array([len(s.points) for s in group]), points)
        batch["labels"][rows] = [NO_LABEL if c.label is None else c.label for c in group]
        batch["seeds"][rows] = own_keys >> 32
        for row, (cloud, indices) in enumerate(zip(group, chosen, strict=True), first):
            # The indices are in range; the default mode would copy through a buffer.
            cloud.points.take(indices, axis=0, out=batch["points"][row], mode="clip")
            if cloud.point_labels is not None:
                batch["point_labels"][row] = cloud.point_labels[indices]
        first = rows.stop
    return batch
