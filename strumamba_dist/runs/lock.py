"""One job on a folder at a time."""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.common.process import in_daemon_thread
from strumamba_dist.runs.folder import RunFolder

_SECONDS_BETWEEN_RENEWALS = 2.0


def exclusive(folder: RunFolder) -> AbstractContextManager[None]:
    """Refuses while another job holds the folder. A killed job's hold ends by itself."""
    busy = UserError(f"another job is using {folder.url}: wait for it, or choose another out=")
    return (_file_lock if storage.is_local(folder.url) else _lease)(folder.path("lock"), busy)


@contextmanager
def _file_lock(path: str, busy: UserError) -> Iterator[None]:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        yield


@contextmanager
def _lease(url: str, busy: UserError) -> Iterator[None]:
    """Object stores have no locks. The holder keeps changing a file, so no clocks are compared."""

    def read() -> bytes:
        with suppress(FileNotFoundError):
            return storage.read_bytes(url)
        return b""

    def renew() -> None:
        while not released.wait(_SECONDS_BETWEEN_RENEWALS):
            with suppress(Exception):  # a store's hiccup must not end the renewals
                storage.write_bytes(url, uuid.uuid4().bytes)

    if before := read():
        time.sleep(4 * _SECONDS_BETWEEN_RENEWALS)
        if read() not in (before, b""):
            raise busy
    storage.write_bytes(url, mine := uuid.uuid4().bytes)
    time.sleep(_SECONDS_BETWEEN_RENEWALS / 2)  # of two that start together, the later write wins
    if read() != mine:
        raise busy
    released = threading.Event()
    renewing, _ = in_daemon_thread(renew, "lease")
    try:
        yield
    finally:
        released.set()
        renewing.result()
        storage.remove(url)
