"""A sharding job's settings, and its tasks. The worker count plays no part in what they write."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import Field, PositiveInt

from strumamba_dist.data.hashing import hash_key
from strumamba_dist.data.sources.files import SourceFile, SourceOptions, stack_size
from strumamba_dist.data.sources.listing import Listing, scratch_database

# Sets are known by a digest of these settings, so a later one may count only where it is used.
_ALWAYS_COUNTED = frozenset(
    {"mesh_points", "xyz_columns", "labels", "label_column", "array_key", "bin_columns", "decimal"}
    | {"coordinates", "chunk_points", "max_points", "max_bytes", "max_expansion", "up_axis"}
    | {"class_folders", "tile_size", "tile_points", "keep_points", "min_points", "shard_mb"}
)
# The recipe counts by what it says.
_NEVER_COUNTED = frozenset({"recipe", "max_bad_share", "workers", "overwrite"})
# Work is measured in source bytes, and opening a file counts as this many.
_FILE_WORK = 16 << 10
_LEAST_TASK_WORK = 4 << 20
_WANTED_TASKS = 32

# Stacks are dealt in parts: to share out the work, and to mix one that is sorted by class.
# A compressed .npz cannot be entered in the middle.
_DIVISIBLE = (".h5", ".hdf5", ".npy")
_PART_BYTES = 1 << 20
_PART_CLOUDS = 64


class ShardConfig(SourceOptions):
    shard_mb: float = Field(default=64, gt=0, le=1024)
    max_bad_share: float = Field(default=0.2, ge=0, le=1)
    workers: PositiveInt | None = None  # every CPU of the cluster if not given
    overwrite: bool = False

    @property
    def shard_bytes(self) -> int:
        return max(1, int(self.shard_mb * 2**20))

    def content_settings(self) -> dict[str, Any]:
        """The settings that decide what is written."""
        counted = _ALWAYS_COUNTED.union(self.model_dump(exclude_defaults=True)) - _NEVER_COUNTED
        return self.model_dump(mode="json", include=set(counted))


class TaskPlan:
    """Each task is of one split. Train is shuffled, so that every shard holds every class."""

    def __init__(self, listing: Listing, files: Iterable[SourceFile], config: ShardConfig) -> None:
        stamps = hashlib.sha256()

        def rows() -> Iterator[tuple[str, int, int, str]]:
            for file in files:
                parts_stamp = file.parts_file and listing.stamp(file.parts_file)
                stamps.update(repr((*file, listing.stamp(file.name), parts_stamp)).encode())
                for part in _parts(listing, file, config):
                    yield part.split, _place(part), part.size + _FILE_WORK, json.dumps(part)

        self._database = scratch_database()
        self._database.execute("CREATE TABLE work (split TEXT, place INT, size INT, file TEXT)")
        self._database.executemany("INSERT INTO work VALUES (?, ?, ?, ?)", rows())
        (total,) = self._database.execute("SELECT total(size) FROM work").fetchone()
        self._budget = min(config.shard_bytes, max(_LEAST_TASK_WORK, total / _WANTED_TASKS))
        self.source_stamp = stamps.hexdigest()  # changes with any file that is used

    def close(self) -> None:
        self._database.close()

    def tasks(self) -> Iterator[bytes]:
        """Each task in the form that `read_task` reads."""
        query = "SELECT split, size, file FROM work ORDER BY split != 'train', split, place, rowid"
        for _, rows in itertools.groupby(self._database.execute(query), lambda row: row[0]):
            task: list[str] = []
            work = 0
            for _, size, file in rows:
                if task and work + size > self._budget:
                    yield "\n".join(task).encode()
                    task, work = [], 0
                task.append(file)
                work += size
            yield "\n".join(task).encode()


def read_task(content: bytes) -> list[SourceFile]:
    return [SourceFile(*json.loads(line)) for line in content.decode().splitlines()]


def _place(file: SourceFile) -> int:
    return hash_key(file.name, file.start) >> 1 if file.split == "train" else 0


def _parts(listing: Listing, file: SourceFile, config: ShardConfig) -> list[SourceFile]:
    if file.size <= 2 * _PART_BYTES or not file.name.lower().endswith(_DIVISIBLE):
        return [file]
    if not (count := stack_size(listing.url(file.name), config)):
        return [file]
    step = _PART_CLOUDS * max(1, count * _PART_BYTES // file.size // _PART_CLOUDS)
    return file.divided(count, step)
