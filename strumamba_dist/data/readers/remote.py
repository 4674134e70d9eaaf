"""A file in a store, whose failures must not pass for damage to the file."""

import io
import os
from contextlib import ExitStack
from typing import Any, BinaryIO

from strumamba_dist.common.storage import StoreError, locate, reaching


def open_remote(url: str, cleanup: ExitStack) -> BinaryIO:
    """If a read fails, `cleanup` raises that failure, whatever a format library made of it."""
    filesystem, path = locate(url)
    with reaching(url):
        file = _WatchedFile(url, cleanup.enter_context(filesystem.open(path, "rb")))
    cleanup.callback(file.raise_failure)
    return io.BufferedReader(file)


class _WatchedFile(io.RawIOBase):
    def __init__(self, url: str, file: BinaryIO) -> None:
        self._url, self._file = url, file
        self._failure: StoreError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        try:
            with reaching(self._url):
                content = self._file.read(len(buffer))
        except StoreError as error:
            self._failure = error
            raise
        buffer[: len(content)] = content
        return len(content)

    def raise_failure(self) -> None:
        # Kept, it would form a cycle through HDF5's C code, which crashes Python as it exits.
        failure, self._failure = self._failure, None
        if failure:
            raise failure
