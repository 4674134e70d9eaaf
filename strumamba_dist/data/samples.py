"""One split of one or more shard sets, as a numbered list of clouds."""

import copy
import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.common.settings import digest
from strumamba_dist.common.storage import Location
from strumamba_dist.data.cloud import NO_LABEL, Cloud
from strumamba_dist.data.order import Pool
from strumamba_dist.data.sharding.reader import SplitReader
from strumamba_dist.data.sharding.shard_set import ShardSet


def open_samples(data: Location | Mapping[str, float], split: str) -> "Samples":
    """`data` is a shard set, or shard sets with the share of each in the training stream."""
    weights = dict(data) if isinstance(data, Mapping) else {os.fspath(data): 1.0}
    if not weights:
        raise UserError("data names no shard set")
    for url, weight in weights.items():
        if not 0 < weight < math.inf:
            raise UserError(f"the weight of {url} must be a positive number, not {weight}")
    total = sum(weights.values())
    readers = [SplitReader(ShardSet(url), split) for url in weights]
    return Samples(readers, [weight / total for weight in weights.values()])


class Samples:
    """Sets are numbered one after the other. Labels and parts of the same name are merged."""

    def __init__(self, readers: Sequence[SplitReader], weights: Sequence[float]) -> None:
        self._readers, self._weights = readers, weights
        self._starts = np.cumsum([0, *map(len, readers)])
        self._members: np.ndarray | None = None  # of a subset, as numbers in the whole
        sets = [reader.shard_set for reader in readers]
        self.fingerprint = digest([[s.fingerprint for s in sets], readers[0].split, weights])
        self.label_names, self._label_maps = _merge_names([s.label_names for s in sets])
        self.part_names, self._part_maps = _merge_names([s.part_names for s in sets])
        self.category_parts = self._merge_category_parts(sets) if self.part_names else None

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._members is None else len(self._members)

    @cached_property
    def labels(self) -> np.ndarray:
        """int64, and -1 where a sample has none."""
        pairs = zip(self._label_maps, self._readers, strict=True)
        labels = np.concatenate([label_map[reader.labels()] for label_map, reader in pairs])
        return labels if self._members is None else labels[self._members]

    def subset(self, indices: Sequence[int] | np.ndarray) -> "Samples":
        """The given samples, numbered in the given order."""
        chosen = np.asarray(indices)
        if chosen.size and chosen.dtype.kind not in "iu":
            raise TypeError(f"indices must be integers, not {chosen.dtype}")
        subset = copy.copy(self)
        subset._members = self._numbers(chosen.astype(np.int64))
        members = hashlib.sha256(subset._members.astype("<i8").tobytes()).hexdigest()
        subset.fingerprint = digest([self.fingerprint, members])
        if "labels" in vars(self):
            subset.labels = self.labels[chosen.astype(np.int64)]
        return subset

    def sample(self, index: int) -> Cloud:
        (cloud,) = self.read(np.array([index]), described=True)
        return replace(cloud, points=cloud.points.copy())

    def key(self, index: int) -> str:
        """The path in the source, then `#N` for a cloud of a stack and `@N` for a tile."""
        return self.sample(index).name

    def cloud(self, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        """All the points (n, 3) float32, and their labels (n,) int64 if there are any."""
        sample = self.sample(index)
        return sample.points, sample.point_labels

    def read(self, indices: np.ndarray, *, described: bool = False) -> Iterator[Cloud]:
        numbers = self._numbers(indices)
        owners = np.searchsorted(self._starts, numbers, side="right") - 1
        shards, rows = np.empty_like(numbers), numbers - self._starts[owners]
        for owner, reader in enumerate(self._readers):
            own = owners == owner
            shards[own] = reader.shard_of(rows[own])
            rows[own] -= reader.shard_starts[shards[own]]
        for owner, shard, row in zip(owners.tolist(), shards.tolist(), rows.tolist(), strict=True):
            cloud = self._readers[owner].read(shard, row, described=described)
            if cloud.label is not None:
                cloud.label = self._label_maps[owner].item(cloud.label)
            if cloud.point_labels is not None:
                cloud.point_labels = self._part_maps[owner][cloud.point_labels]
            yield cloud

    def pools(self) -> list[Pool]:
        """What the training order needs to know of each set that has samples here."""
        pools = []
        for reader, weight, start in zip(self._readers, self._weights, self._starts, strict=False):
            if self._members is None:
                counts, ids = np.diff(reader.shard_starts), partial(np.add, start)
            else:
                own = np.flatnonzero(
                    (start <= self._members) & (self._members < start + len(reader))
                )
                shards = reader.shard_of(self._members[own] - start)
                counts = np.bincount(shards, minlength=len(reader.shards))
                ids = partial(np.take, own[np.argsort(shards, kind="stable")])
            if counts.any():
                sizes = np.array([shard.bytes for shard in reader.shards])
                pools.append(Pool(weight, counts, sizes, ids, reader.expect))
        return pools

    def _numbers(self, indices: np.ndarray) -> np.ndarray:
        if indices.size and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"sample indices must be from 0 to {len(self) - 1}")
        return indices.astype(np.int64) if self._members is None else self._members[indices]

    def _merge_category_parts(self, sets: Sequence[ShardSet]) -> list[list[int]]:
        merged: list[set[int]] = [set() for _ in self.label_names]
        for shard_set, labels, parts in zip(sets, self._label_maps, self._part_maps, strict=True):
            for label, own_parts in enumerate(shard_set.category_parts or []):
                merged[labels[label]].update(parts[own_parts].tolist())
        return [sorted(parts) for parts in merged]


def _merge_names(lists: Sequence[Sequence[str]]) -> tuple[list[str], list[np.ndarray]]:
    """All the names, and each list's numbers among them. The last entry maps -1 to itself."""
    numbers: dict[str, int] = {}
    maps = [
        np.array([*(numbers.setdefault(name, len(numbers)) for name in names), NO_LABEL], np.int64)
        for names in lists
    ]
    return list(numbers), maps
