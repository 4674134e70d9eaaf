"""Random access to the samples of one split, checked as they are read."""

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
import xxhash

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import NO_LABEL, Cloud
from strumamba_dist.data.sharding.cache import ShardCache
from strumamba_dist.data.sharding.format import INDEX_ROW, PART_TYPE, POINT_TYPE, read_description
from strumamba_dist.data.sharding.shard_set import DamagedShardError, ShardSet, must_exist

MAX_OPEN_SHARDS = 96
_DOWNLOAD_THREADS = 4


@dataclass
class _OpenShard:
    file: BinaryIO
    index: np.ndarray

    def __del__(self) -> None:
        # Closing with the last reference keeps a file open for a thread that is still reading it.
        self.file.close()


class SplitReader:
    """Safe to share between threads, and to pickle."""

    def __init__(self, shard_set: ShardSet, split: str) -> None:
        if split not in shard_set.splits:
            raise UserError(
                f"{shard_set.url} has no {split} split, only {', '.join(shard_set.splits)}"
            )
        self.shard_set, self.split = shard_set, split
        self.shards = shard_set.manifest.shards[split]
        self.shard_starts = np.cumsum([0, *(shard.samples for shard in self.shards)])
        self._cache = None if shard_set.is_local else ShardCache()
        self._open: OrderedDict[int, _OpenShard] = OrderedDict()
        self._current: set[int] = set()
        self._lock = threading.Lock()
        if shard_set.is_local:
            for shard in self.shards:
                shard_set.check_size(shard)

    def __reduce__(self) -> tuple[type, tuple[ShardSet, str]]:
        return SplitReader, (self.shard_set, self.split)

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    def labels(self) -> np.ndarray:
        return np.concatenate([self.shard_set.read_index(s)["label"].copy() for s in self.shards])

    def shard_of(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.shard_starts, numbers, side="right") - 1

    def read(self, shard: int, row: int, *, described: bool = False) -> Cloud:
        """Read-only float32 points and their labels; if `described`, also name and origin."""
        opened = self._open_shard(shard)
        offset, size, checksum, count, points_at, parts_at, json_at, json_size, label = (
            opened.index.item(row)
        )
        content = os.pread(opened.file.fileno(), size, offset)
        if xxhash.xxh3_64_intdigest(content) != checksum:
            raise self._damage(shard, row)
        cloud = Cloud(
            np.ndarray((count, 3), POINT_TYPE, content, points_at),
            np.ndarray(count, PART_TYPE, content, parts_at) if parts_at else None,
            None if label == NO_LABEL else label,
            up_axis="z",
        )
        if described:
            return replace(cloud, **read_description(content[json_at : json_at + json_size]))
        return cloud

    def expect(self, current: Sequence[int], upcoming: Sequence[int]) -> None:
        """Close all but the `current` shards, and download ahead as far as the cache allows."""
        with self._lock:
            self._current = set(current)
            for shard in set(self._open) - self._current:
                del self._open[shard]
            wanted = [s for s in dict.fromkeys([*current, *upcoming]) if s not in self._open]
            held = sum(self.shards[shard].bytes for shard in self._open)
        if self._cache is None:
            return
        # Half, to leave room for the shards that slower ranks are still reading.
        room = self._cache.limit_bytes // 2 - held
        fitting = int((np.cumsum([self.shards[s].bytes for s in wanted]) <= room).sum())
        for first in range(min(_DOWNLOAD_THREADS, fitting)):
            share = wanted[first:fitting:_DOWNLOAD_THREADS]
            threading.Thread(target=self._download, args=(share,), daemon=True).start()

    def _download(self, shards: Sequence[int]) -> None:
        for shard in shards:
            with suppress(Exception):  # the read that needs this shard tries again, and reports
                self._open_tar(shard).close()

    def _open_shard(self, shard: int) -> _OpenShard:
        with self._lock:
            if shard not in self._open:
                self._close_idle_shards()
                index = self.shard_set.read_index(self.shards[shard])[list(INDEX_ROW.names or ())]
                self._open[shard] = _OpenShard(self._open_tar(shard), index)
            self._open.move_to_end(shard)
            return self._open[shard]

    def _close_idle_shards(self) -> None:
        if self._cache:  # a shard that the cache has evicted takes up disk until it is closed
            for shard in set(self._open) - self._current:
                if not os.fstat(self._open[shard].file.fileno()).st_nlink:
                    del self._open[shard]
        if len(self._open) == MAX_OPEN_SHARDS:
            self._open.popitem(last=False)

    def _open_tar(self, shard: int) -> BinaryIO:
        if self._cache:
            return self._cache.open(self.shards[shard], self.shard_set.check_content)
        url = self.shard_set.tar_url(self.shards[shard])
        with must_exist(url):
            return open(url, "rb", buffering=0)

    def _damage(self, shard: int, row: int) -> UserError:
        url = self.shard_set.tar_url(self.shards[shard])
        if self._cache is None:
            return DamagedShardError(url, f"does not match its checksum at sample {row}")
        self._cache.discard(self.shards[shard])
        return UserError(
            f"the copy of {url} in {self._cache.folder} was damaged, and has been removed: "
            "run the command again"
        )
