"""Deal a source's files into tasks. The worker count plays no part, so it cannot change a byte."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator

from strumamba_dist.data.hashing import hash_key
from strumamba_dist.data.layouts import Entry
from strumamba_dist.data.listing import Listing, scratch_database
from strumamba_dist.data.readers import count_clouds
from strumamba_dist.data.shard_config import ShardConfig
from strumamba_dist.errors import UserError

# Work is measured in source bytes, and opening a file counts as this many.
_FILE_WORK = 16 << 10
_LEAST_TASK_WORK = 4 << 20
_WANTED_TASKS = 32

# Stacks are dealt in pieces: to share out the work, and to mix one that is sorted by class.
# A compressed .npz cannot be entered in the middle.
_DIVISIBLE = (".h5", ".hdf5", ".npy")
_PIECE_BYTES = 1 << 20
_PIECE_CLOUDS = 64


class Plan:
    """Each task is of one split. Train is shuffled, so that every shard holds every class."""

    def __init__(self, listing: Listing, entries: Iterable[Entry], config: ShardConfig) -> None:
        stamps = hashlib.sha256()

        def rows() -> Iterator[tuple[str, int, int, str]]:
            for entry in entries:
                parts_stamp = entry.parts_file and listing.stamp(entry.parts_file)
                stamps.update(repr((*entry, listing.stamp(entry.file), parts_stamp)).encode())
                for piece in _pieces(listing, entry, config):
                    yield piece.split, _place(piece), piece.size + _FILE_WORK, json.dumps(piece)

        self._database = scratch_database()
        self._database.execute("CREATE TABLE work (split TEXT, place INT, size INT, entry TEXT)")
        self._database.executemany("INSERT INTO work VALUES (?, ?, ?, ?)", rows())
        (total,) = self._database.execute("SELECT total(size) FROM work").fetchone()
        self._budget = min(config.shard_bytes, max(_LEAST_TASK_WORK, total / _WANTED_TASKS))
        self.source_stamp = stamps.hexdigest()  # changes with any file that is used

    def close(self) -> None:
        self._database.close()

    def tasks(self) -> Iterator[bytes]:
        """Each task in the form that `read_task` reads."""
        ordered = (
            "SELECT split, size, entry FROM work ORDER BY split != 'train', split, place, rowid"
        )
        for _, rows in itertools.groupby(self._database.execute(ordered), lambda row: row[0]):
            task: list[str] = []
            work = 0
            for _, size, entry in rows:
                if task and work + size > self._budget:
                    yield "\n".join(task).encode()
                    task, work = [], 0
                task.append(entry)
                work += size
            yield "\n".join(task).encode()


def read_task(content: bytes) -> list[Entry]:
    return [Entry(*json.loads(line)) for line in content.decode().splitlines()]


def _place(entry: Entry) -> int:
    return hash_key(entry.file, entry.start) >> 1 if entry.split == "train" else 0


def _pieces(listing: Listing, entry: Entry, config: ShardConfig) -> list[Entry]:
    if entry.size <= 2 * _PIECE_BYTES or not entry.file.lower().endswith(_DIVISIBLE):
        return [entry]
    try:
        count = count_clouds(listing.url(entry.file), config)
    except UserError:
        return [entry]  # its task meets the same fault, and reports it
    if not count:
        return [entry]
    step = _PIECE_CLOUDS * max(1, count * _PIECE_BYTES // entry.size // _PIECE_CLOUDS)
    ranges = [(start, min(start + step, count)) for start in range(0, count, step)]
    return [
        entry._replace(size=entry.size * (stop - start) // count, start=start, stop=stop)
        for start, stop in ranges
    ]
