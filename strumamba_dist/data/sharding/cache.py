"""A bounded folder of downloaded shards that all the processes of a machine share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from strumamba_dist.common.errors import UserError
from strumamba_dist.common.installation import usual_cache
from strumamba_dist.data.sharding.format import Shard

LIMIT_VARIABLE = "STRUMAMBA_CACHE_GB"
_DEFAULT_LIMIT_GB = "8"


class ShardCache:
    """Files are named by checksum, so sets and runs can share the folder.

    Evicting a shard that another process has open is safe: its descriptor stays readable.
    """

    def __init__(self) -> None:
        self.folder = usual_cache() / "shards"
        limit = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
        try:
            self.limit_bytes = int(float(limit) * 2**30)
        except (ValueError, OverflowError):
            raise UserError(f"{LIMIT_VARIABLE} must be a number, not {limit!r}") from None

    def open(self, shard: Shard, download: Callable[[Shard, BinaryIO], None]) -> BinaryIO:
        """The local copy, which one process downloads while the others wait."""
        path = self._path(shard)
        self.folder.mkdir(parents=True, exist_ok=True)
        # Lock files are never deleted, so shards share 256 of them.
        slot = self.folder / shard.sha256[:2]
        with FileLock(slot.with_suffix(".lock")):
            with self._folder_lock():
                if path.exists() and path.stat().st_size == shard.bytes:
                    path.touch()
                    return path.open("rb", buffering=0)
                self._make_room(shard.bytes)
                partial = slot.with_suffix(".partial")
                copy = partial.open("w+b")
                copy.truncate(shard.bytes)  # reserves the room against other downloads
            try:
                download(shard, copy)
                copy.flush()
                with self._folder_lock():
                    partial.replace(path)
                    self._make_room(0)  # downloads that ran together may have overfilled it
            except BaseException:
                copy.close()
                with self._folder_lock():
                    partial.unlink(missing_ok=True)
                raise
            return copy

    def discard(self, shard: Shard) -> None:
        with self._folder_lock():
            self._path(shard).unlink(missing_ok=True)

    def _path(self, shard: Shard) -> Path:
        return self.folder / f"{shard.sha256}.tar"

    def _folder_lock(self) -> FileLock:
        return FileLock(self.folder / "folder.lock")

    def _make_room(self, wanted: int) -> None:
        self._remove_abandoned_downloads()
        files = {path: path.stat() for path in self.folder.iterdir() if path.suffix != ".lock"}
        excess = sum(status.st_size for status in files.values()) + wanted - self.limit_bytes
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if excess > 0 and path.suffix == ".tar":
                path.unlink()
                excess -= files[path].st_size

    def _remove_abandoned_downloads(self) -> None:
        for partial in self.folder.glob("*.partial"):
            try:
                with FileLock(partial.with_suffix(".lock"), blocking=False):
                    partial.unlink()
            except TimeoutError:
                continue  # its process is still at work
