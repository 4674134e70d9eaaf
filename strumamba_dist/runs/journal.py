"""The run's metrics, stored in its folder.

Rank 0 writes them. The progress bar and MLflow read them, so training never waits for either.
"""

import json
from typing import NamedTuple

from strumamba_dist.common import storage
from strumamba_dist.runs.folder import RunFolder

# Object stores cannot append, so the newest segment is rewritten until it has this many entries.
_SEGMENT_ENTRIES = 200


class JournalEntry(NamedTuple):
    step: int
    time: float
    metrics: dict[str, float]
    files: list[str]  # paths inside the run's folder
    notes: list[str]


class Journal:
    """Segments of JSON lines, each named after its first step."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._open_segment: list[JournalEntry] = []

    def append(self, entries: list[JournalEntry]) -> None:
        if not entries:
            return
        if len(self._open_segment) >= _SEGMENT_ENTRIES:
            self._open_segment = []
        self._open_segment += entries
        self._write(self._open_segment)

    def after(self, step: int) -> list[JournalEntry]:
        starts = self._starts()
        first = max((start for start in starts if start <= step), default=0)
        entries = (entry for start in starts if start >= first for entry in self._read(start))
        return [entry for entry in entries if entry.step > step]

    def rewind(self, step: int) -> None:
        """Forget what came after `step`: a resumed run takes those steps again."""
        for start in reversed(self._starts()):
            if start <= step:
                self._write([entry for entry in self._read(start) if entry.step <= step])
                return
            storage.remove(self._url(start))

    def _url(self, start: int) -> str:
        return self._folder.path("journal", f"{start:09d}.jsonl")

    def _starts(self) -> list[int]:
        names = storage.list_names(self._folder.path("journal"))
        return [int(name.removesuffix(".jsonl")) for name in names if name.endswith(".jsonl")]

    def _read(self, start: int) -> list[JournalEntry]:
        try:
            lines = storage.read_bytes(self._url(start)).splitlines()
        except FileNotFoundError:  # rewound since it was listed
            return []
        return [JournalEntry(**json.loads(line)) for line in lines]

    def _write(self, entries: list[JournalEntry]) -> None:
        lines = "".join(json.dumps(entry._asdict()) + "\n" for entry in entries)
        storage.write_bytes(self._url(entries[0].step), lines.encode())
