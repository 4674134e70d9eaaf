"""One run in a folder, and one job on it at a time."""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Literal

from strumamba_dist import storage
from strumamba_dist.background import in_daemon_thread
from strumamba_dist.errors import UserError
from strumamba_dist.stored import StoredDocument
from strumamba_dist.train.folder import RunFolder

_RUN_FILE = "run.json"
_OUTPUTS = ("checkpoints", "journal", "model", "result.json", "reviews", "stop")
_SECONDS_BETWEEN_RENEWALS = 2.0


class RunRecord(StoredDocument):
    format: Literal["strumamba-run"] = "strumamba-run"
    version: Literal[1] = 1
    id: str
    data_fingerprint: str
    identity: dict[str, Any]


def read_run(folder: RunFolder) -> RunRecord | None:
    url = folder.path(_RUN_FILE)
    return RunRecord.read(url) if storage.exists(url) else None


def claim(folder: RunFolder, identity: dict[str, Any], data_fingerprint: str) -> RunRecord:
    """The folder's run if it is this one, or a new one if the folder holds no work."""
    earlier = read_run(folder)
    if earlier is None:
        if taken := set(storage.list_names(folder.url)).intersection(_OUTPUTS):
            raise UserError(f"{folder.url} already holds {min(taken)}: choose another out=")
    else:
        changes = list(_differences(earlier.identity, identity))
        if earlier.data_fingerprint != data_fingerprint:
            changes.append("the data is another set")
        if not changes:
            return earlier
        if folder.checkpoint_steps() or storage.exists(folder.model):
            raise UserError(
                f"{folder.url} holds another run: {'; '.join(changes)}. Choose another out=."
            )
    record = RunRecord(id=uuid.uuid4().hex, data_fingerprint=data_fingerprint, identity=identity)
    record.write(folder.path(_RUN_FILE))
    return record


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    # Settings that a later release added are not in the stored run, and do not count.
    for key, was in old.items():
        if isinstance(was, dict) and isinstance(new.get(key), dict):
            yield from _differences(was, new[key], f"{prefix}{key}.")
        elif key not in new:
            yield f"it was another kind of job, with {prefix}{key} settings"
        elif was != new[key]:
            yield f"{prefix}{key} was {was}, not {new[key]}"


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
