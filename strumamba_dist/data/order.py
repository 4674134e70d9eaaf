"""Which sample stands at each position of the endless training stream.

This is the sample-order contract of docs/shard-format.md: a change here changes what a resumed
run reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from strumamba_dist.data.hashing import hash_key, permutation

WINDOW_BYTES = 1 << 30
WINDOW_SHARDS = 64
MIX_PERIOD = 10_000


@dataclass(frozen=True)
class Pool:
    """The samples that one shard set gives to the stream, listed shard by shard."""

    weight: float
    shard_samples: np.ndarray
    shard_bytes: np.ndarray
    ids: Callable[[np.ndarray], np.ndarray]  # from places in that list
    expect: Callable[[Sequence[int], Sequence[int]], None]  # told the current and next shards


class SampleOrder:
    def __init__(self, pools: Sequence[Pool], seed: int) -> None:
        self._epochs = [_Epochs(pool, hash_key(seed, number)) for number, pool in enumerate(pools)]
        weights = np.array([pool.weight for pool in pools])
        self._turns = np.maximum(1, np.rint(weights / weights.sum() * MIX_PERIOD)).astype(np.int64)
        # Each pool's turns are spread evenly over the period, so every batch has the right mix.
        times = np.concatenate([(np.arange(turns) + 0.5) / turns for turns in self._turns])
        schedule = np.argsort(times, kind="stable")
        self._pool_at = np.repeat(np.arange(len(pools)), self._turns)[schedule]
        self._turn_at = np.concatenate([np.arange(turns) for turns in self._turns])[schedule]

    def ids(self, positions: np.ndarray) -> np.ndarray:
        periods, slots = np.divmod(positions, len(self._pool_at))
        pools = self._pool_at[slots]
        own_positions = periods * self._turns[pools] + self._turn_at[slots]
        ids = np.empty(len(positions), np.int64)
        for pool in np.unique(pools):
            ids[pools == pool] = self._epochs[pool].ids(own_positions[pools == pool])
        return ids


class _Epochs:
    """An epoch deals the shards into windows, and shuffles all the samples of each window."""

    def __init__(self, pool: Pool, key: int) -> None:
        self._pool, self._key = pool, key
        self._shards = np.flatnonzero(pool.shard_samples)
        self._shard_starts = np.cumsum([0, *pool.shard_samples])
        by_bytes = -(-int(pool.shard_bytes[self._shards].sum()) // WINDOW_BYTES)
        by_count = -(-len(self._shards) // WINDOW_SHARDS)
        self._window_count = min(max(by_bytes, by_count), len(self._shards))
        self._windows = lru_cache(maxsize=2)(self._deal_windows)
        self._window_ids = lru_cache(maxsize=1)(self._enter_window)

    def ids(self, positions: np.ndarray) -> np.ndarray:
        epochs, places = np.divmod(positions, self._shard_starts[-1])
        ids = np.empty(len(positions), np.int64)
        for epoch in np.unique(epochs).tolist():
            _, starts = self._windows(epoch)
            windows = np.where(epochs == epoch, np.searchsorted(starts, places, "right") - 1, -1)
            for window in np.unique(windows[windows >= 0]).tolist():
                inside = windows == window
                ids[inside] = self._window_ids(epoch, window)[places[inside] - starts[window]]
        return ids

    def _deal_windows(self, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        """The shards of each window, and the place in the epoch where each window starts."""
        shuffled = self._shards[permutation(hash_key(self._key, epoch), len(self._shards))]
        windows = np.array_split(shuffled, self._window_count)
        sizes = [self._pool.shard_samples[shards].sum() for shards in windows]
        return windows, np.cumsum([0, *sizes])

    def _enter_window(self, epoch: int, window: int) -> np.ndarray:
        shards = (windows := self._windows(epoch)[0])[window]
        next_epoch, next_window = divmod(epoch * len(windows) + window + 1, len(windows))
        self._pool.expect(shards.tolist(), self._windows(next_epoch)[0][next_window].tolist())
        places = np.concatenate([np.arange(*self._shard_starts[s : s + 2]) for s in shards])
        return self._pool.ids(places[permutation(hash_key(self._key, epoch, window), len(places))])
