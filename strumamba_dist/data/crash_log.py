"""Find the file that kills a worker, by a crash in a format library or by its memory."""

import json

from strumamba_dist import storage

_DEATHS_TO_BLAME = 2


class CrashLog:
    """A first attempt at a task only marks its start. Later ones record each file they begin."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._is_retry = storage.exists(url)
        self._died_at: list[int] = json.loads(storage.read_bytes(url)) if self._is_retry else []
        if not self._is_retry:
            storage.write_bytes(url, b"[]")

    def begin(self, entry: int) -> bool:
        """False if this entry has killed too many workers to be tried again."""
        if self._died_at.count(entry) >= _DEATHS_TO_BLAME:
            return False
        if self._is_retry:
            storage.write_bytes(self._url, json.dumps([*self._died_at, entry]).encode())
        return True
