"""Local paths and fsspec URLs behind one set of calls."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from strumamba_dist.common.errors import UserError

Location = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# How NFS, SMB, Lustre and FUSE mounts report an outage. None of them is about a file's content.
_DISK_FAILURES = {
    errno.EIO,
    errno.ESTALE,
    errno.ENOTCONN,
    errno.ECONNABORTED,
    errno.ESHUTDOWN,
    errno.ETIMEDOUT,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
}


class StoreError(OSError):
    """A store failed or refused. Not a `UserError`, for which jobs would leave a file out."""


def locate(url: Location) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system and the path in it. Unlike in `fsspec.open`, `*` and `::` stay text."""
    url = os.fspath(url)
    scheme = _SCHEME.match(url)
    if not scheme:
        return LocalFileSystem(auto_mkdir=True), os.path.abspath(os.path.expanduser(url))
    if scheme[1] == "file":
        return locate(url[scheme.end() :])
    try:
        # Jobs watch for files that other processes write, so listings must be fresh.
        filesystem = fsspec.filesystem(scheme[1], use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UserError(f"cannot open {url}: {error}") from error
    return filesystem, filesystem._strip_protocol(url)


def is_local(url: Location) -> bool:
    return isinstance(locate(url)[0], LocalFileSystem)


@contextmanager
def reaching(url: Location) -> Iterator[None]:
    """Give one type to the errors of stores, each of which has its own."""
    try:
        yield
    except Exception as error:
        disk_failed = isinstance(error, OSError) and error.errno in _DISK_FAILURES
        if isinstance(error, FileNotFoundError) or (is_local(url) and not disk_failed):
            raise
        cause = str(error) or type(error).__name__
        raise StoreError(f"cannot reach {os.fspath(url)}: {cause}") from error


def absolute(url: Location) -> str:
    """A form that means the same in another working directory."""
    return locate(url)[1] if is_local(url) else os.fspath(url).rstrip("/")


def join(url: Location, *names: str) -> str:
    return "/".join([os.fspath(url).rstrip("/"), *names])


def exists(url: Location) -> bool:
    filesystem, path = locate(url)
    return filesystem.exists(path)


def list_names(url: Location) -> list[str]:
    """The sorted names directly in a folder; none if it is missing."""
    filesystem, path = locate(url)
    try:  # not `isdir`, which gcsfs answers with False during an outage
        entries = {entry.rstrip("/") for entry in filesystem.ls(path, detail=False)}
    except (FileNotFoundError, NotADirectoryError):
        return []
    # A file lists itself, and so does a folder that was made in a store's console.
    return sorted(entry.rpartition("/")[2] for entry in entries - {path.rstrip("/")})


def read_bytes(url: Location) -> bytes:
    filesystem, path = locate(url)
    return filesystem.cat_file(path)


def write_bytes(url: Location, content: bytes) -> None:
    """Write so that a reader, even after a crash, sees all of the content or none of it."""
    filesystem, path = locate(url)
    if not isinstance(filesystem, LocalFileSystem):
        with filesystem.open(path, "wb") as file:  # an object appears only once it is whole
            file.write(content)
        return
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def copy_from(file: IO[bytes], url: Location) -> None:
    """Write all that an open file holds."""
    filesystem, path = locate(url)
    file.seek(0)
    with reaching(url), filesystem.open(path, "wb") as target:
        shutil.copyfileobj(file, target)


def remove(url: Location) -> None:
    """Delete a file, or a folder with all it holds."""
    filesystem, path = locate(url)
    if isinstance(filesystem, LocalFileSystem):
        filesystem.rm(path, recursive=True)
        return
    for file in filesystem.find(path):  # a remote `rm` would read the name as a pattern
        filesystem.rm_file(file)
