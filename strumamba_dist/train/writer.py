"""Rank 0's writing to the run's folder, done beside the training thread."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from strumamba_dist import storage
from strumamba_dist.train.folder import RunFolder
from strumamba_dist.train.journal import Entry, Journal

_SECONDS_BETWEEN_FLUSHES = 1.0


class BackgroundWriter:
    """Work is done in the order given. A failure is raised in the training thread."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._journal = Journal(folder)
        self._thread = ThreadPoolExecutor(1, "writer")
        self._queued: deque[Future] = deque()
        self._entries: list[Entry] = []
        self._last_flush = 0.0
        self.stop_requested = False

    def submit(self, work: Callable[[], object]) -> None:
        self._queued.append(self._thread.submit(work))

    def record(self, entry: Entry) -> None:
        self._entries.append(entry)

    def flush(self) -> None:
        """Queue the recorded entries, and a look for a request to stop."""
        entries, self._entries = self._entries, []
        self._last_flush = time.monotonic()
        self.submit(lambda: self._exchange(entries))

    def poll(self) -> None:
        """Call once a step."""
        while self._queued and self._queued[0].done():
            self._queued.popleft().result()
        if not self._queued and time.monotonic() - self._last_flush > _SECONDS_BETWEEN_FLUSHES:
            self.flush()

    def wait(self) -> None:
        while self._queued:
            self._queued.popleft().result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _exchange(self, entries: list[Entry]) -> None:
        self._journal.append(entries)
        self.stop_requested = storage.exists(self._folder.stop_request)
