"""The files of a source, kept in SQLite on disk so that memory does not grow with their number."""

import os
import sqlite3
from collections.abc import Iterator
from typing import Any

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError

# A name, a size, and a stamp that changes when the file does.
_Found = tuple[str, int, str]

_STAMP_KEYS = ("ETag", "crc32c", "md5Hash", "mtime", "LastModified", "created")


def scratch_database() -> sqlite3.Connection:
    """A private database in the temporary folder, which vanishes when it is closed."""
    database = sqlite3.connect("")
    database.execute("PRAGMA journal_mode = OFF")
    return database


def to_blob(name: str) -> bytes:
    """SQLite's text must be UTF-8, and a file's name need not be."""
    return name.encode(errors="surrogateescape")


def from_blob(blob: bytes) -> str:
    return blob.decode(errors="surrogateescape")


class Listing:
    """Names are relative to `root`, with `/` between folders. Hidden files are not listed."""

    def __init__(self, source: storage.Location, *, leave_out: storage.Location) -> None:
        filesystem, path = storage.locate(source)
        self.root = storage.absolute(source)
        skipped = storage.locate(leave_out)[1]
        if filesystem.isdir(path):
            found = (
                _walk_local(os.path.realpath(path), "", os.path.realpath(skipped), ())
                if storage.is_local(source)
                else _walk_remote(filesystem, path.rstrip("/"), "", skipped.rstrip("/"))
            )
        elif filesystem.isfile(path):
            self.root, _, name = self.root.rpartition("/")
            found = iter([_from_details(name, filesystem.info(path))])
        else:
            raise UserError(f"{os.fspath(source)} does not exist")
        self._database = scratch_database()
        self._database.execute("CREATE TABLE files (name BLOB, size INTEGER, stamp TEXT)")
        self._database.executemany(
            "INSERT INTO files VALUES (?, ?, ?)",
            ((to_blob(name), size, stamp) for name, size, stamp in found),
        )
        self._database.execute("CREATE INDEX by_name ON files (name, size, stamp)")

    def close(self) -> None:
        self._database.close()

    def url(self, name: str) -> str:
        return storage.join(self.root, name)

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
        query = "SELECT size FROM files WHERE name = ?"
        row = self._database.execute(query, (to_blob(name),)).fetchone()
        return row[0] if row else None

    def __contains__(self, name: str) -> bool:
        return self.size(name) is not None

    def files(self, folder: str = "") -> Iterator[tuple[str, int]]:
        """Sorted names and sizes under `folder`, which is empty or ends in `/`."""
        query = "SELECT name, size FROM files WHERE name >= ? AND name < ? ORDER BY name"
        end = to_blob(folder[:-1]) + b"0" if folder else b"\xff" * 256  # `0` follows `/`
        for name, size in self._database.execute(query, (to_blob(folder), end)):
            yield from_blob(name), size

    def folders_holding(self, path: str) -> list[str]:
        """Every folder, as a prefix of names, under which `path` is a file."""
        query = "SELECT name FROM files WHERE substr(name, ?) = ? ORDER BY name"
        rows = self._database.execute(query, (-len(to_blob(path)), to_blob(path)))
        folders = (from_blob(name).removesuffix(path) for (name,) in rows)
        return [folder for folder in folders if folder[-1:] in ("", "/")]

    def read_text(self, name: str) -> str:
        try:
            return storage.read_bytes(self.url(name)).decode("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"cannot read {self.url(name)}: {error}") from None

    def stamp(self, name: str) -> str | None:
        """Changes when the file is rewritten."""
        query = "SELECT size || ' ' || stamp FROM files WHERE name = ?"
        row = self._database.execute(query, (to_blob(name),)).fetchone()
        return row[0] if row else None


def listed_lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "")


def _walk_local(folder: str, prefix: str, skipped: str, above: tuple[str, ...]) -> Iterator[_Found]:
    if folder == skipped or folder in above:  # a link may lead back to a folder above it
        return
    entered = (*above, folder)
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if _is_hidden(entry.name):
                    continue
                if entry.is_dir():
                    inner = os.path.realpath(entry.path)
                    yield from _walk_local(inner, f"{prefix}{entry.name}/", skipped, entered)
                elif entry.is_file():
                    status = entry.stat()
                    yield prefix + entry.name, status.st_size, str(status.st_mtime_ns)
                elif entry.is_symlink() and not os.path.exists(entry.path):
                    yield prefix + entry.name, 0, "broken link"  # listed, to be reported
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}") from None


def _walk_remote(filesystem: Any, folder: str, prefix: str, skipped: str) -> Iterator[_Found]:
    if folder == skipped:
        return
    for details in filesystem.ls(folder, detail=True):
        name = details["name"].removeprefix(folder).strip("/")
        if _is_hidden(name):
            continue
        if details["type"] == "directory":
            yield from _walk_remote(filesystem, f"{folder}/{name}", f"{prefix}{name}/", skipped)
        else:
            yield _from_details(prefix + name, details)


def _from_details(name: str, details: dict[str, Any]) -> _Found:
    stamp = next((details[key] for key in _STAMP_KEYS if key in details), "")
    return name, details["size"], str(stamp)
