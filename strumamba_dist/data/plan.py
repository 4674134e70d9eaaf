"""Deal a source's files into tasks. The worker count plays no part, so it cannot change a byte."""

import marshal
from collections.abc import Iterable, Iterator
from contextlib import closing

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


def plan_tasks(
    listing: Listing, entries: Iterable[Entry], config: ShardConfig
) -> Iterator[list[Entry]]:
    """Each task is of one split. Train is shuffled, so that every shard holds every class."""
    pieces = (piece for entry in entries for piece in _pieces(listing, entry, config))
    with closing(scratch_database()) as database:
        database.execute("CREATE TABLE work (split TEXT, place INTEGER, size INTEGER, entry BLOB)")
        database.executemany(
            "INSERT INTO work VALUES (?, ?, ?, ?)",
            ((p.split, _place(p), p.size + _FILE_WORK, marshal.dumps(tuple(p))) for p in pieces),
        )
        (total,) = database.execute("SELECT total(size) FROM work").fetchone()
        budget = min(config.shard_bytes, max(_LEAST_TASK_WORK, total / _WANTED_TASKS))
        task: list[Entry] = []
        work = 0
        ordered = "SELECT size, entry FROM work ORDER BY split != 'train', split, place, rowid"
        for size, fields in database.execute(ordered):
            entry = Entry(*marshal.loads(fields))
            if task and (work + size > budget or entry.split != task[0].split):
                yield task
                task, work = [], 0
            task.append(entry)
            work += size
        if task:
            yield task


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
