"""A finished shard set: its manifest, its indexes, and the check of its files."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from pydantic import ValidationError

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.data.sharding.format import (
    FORMAT_NAME,
    FORMAT_VERSION,
    JOB_FILE,
    MANIFEST_FILE,
    REPORT_FILE,
    Manifest,
    Shard,
)

_READ_BYTES = 16 << 20


class DamagedShardError(UserError):
    def __init__(self, url: str, fault: str) -> None:
        super().__init__(
            f"{url} {fault}: restore it from a copy, or shard the source again with overwrite=true"
        )

    def __reduce__(self) -> tuple[type[UserError], tuple[str]]:
        """Errors travel from workers by pickle, which would pass only the message."""
        return UserError, (str(self),)


def is_shard_set(url: storage.Location) -> bool:
    """Also true of a half-written set, so that opening it fails with the right message."""
    for name in (MANIFEST_FILE, JOB_FILE):
        filesystem, path = storage.locate(storage.join(url, name))
        try:
            # Other tools use these names too. Ours start with the name of the format.
            if FORMAT_NAME.encode() in filesystem.cat_file(path, start=0, end=100):
                return True
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            continue
        except Exception as error:  # each store has its own errors for keys and connections
            raise UserError(f"cannot reach {os.fspath(url)}: {error}") from error
    return False


class ShardSet:
    def __init__(self, url: storage.Location) -> None:
        self.url = storage.absolute(url)
        self.is_local = storage.is_local(url)
        self.manifest = _read_manifest(self.url)
        self.fingerprint = self.manifest.fingerprint
        self.label_names = self.manifest.label_names
        self.part_names = self.manifest.part_names
        self.category_parts = self.manifest.category_parts
        self.splits = {
            split: sum(shard.samples for shard in shards)
            for split, shards in self.manifest.shards.items()
        }

    @property
    def shards(self) -> list[Shard]:
        return [shard for shards in self.manifest.shards.values() for shard in shards]

    def remarks(self) -> Iterator[str]:
        """What sharding left out or assumed."""
        yield from (f"Note: {note}" for note in self.manifest.notes)
        filesystem, path = storage.locate(report := storage.join(self.url, REPORT_FILE))
        if filesystem.exists(path) and filesystem.size(path):
            yield f"Each file is listed in {report}"

    def tar_url(self, shard: Shard) -> str:
        return storage.join(self.url, shard.tar_file)

    def read_index(self, shard: Shard) -> np.ndarray:
        url = storage.join(self.url, shard.index_file)
        with must_exist(url):
            content = storage.read_bytes(url)
        if hashlib.sha256(content).hexdigest() != shard.index_sha256:
            raise DamagedShardError(url, "does not match its checksum")
        return np.load(io.BytesIO(content), allow_pickle=False)

    def check_size(self, shard: Shard) -> None:
        filesystem, path = storage.locate(self.tar_url(shard))
        with must_exist(self.tar_url(shard)):
            self._compare_size(shard, filesystem.size(path))

    def check_content(self, shard: Shard, copy_to: BinaryIO | None = None) -> None:
        """Read a whole tar against its checksum."""
        url = self.tar_url(shard)
        filesystem, path = storage.locate(url)
        checksum, size = hashlib.sha256(), 0
        with must_exist(url), filesystem.open(path, "rb") as file:
            while block := file.read(_READ_BYTES):
                checksum.update(block)
                size += len(block)
                if copy_to:
                    copy_to.write(block)
        self._compare_size(shard, size)
        if checksum.hexdigest() != shard.sha256:
            raise DamagedShardError(url, "does not match its checksum")

    def verify(self) -> None:
        """Read every file, and name each one that is missing, truncated or altered."""
        faults = []
        for shard in self.shards:
            for check in (self.check_content, self.read_index):
                try:
                    check(shard)
                except DamagedShardError as error:
                    faults.append(str(error))
        if faults:
            raise UserError("\n".join(faults))

    def _compare_size(self, shard: Shard, size: int) -> None:
        if size != shard.bytes:
            fault = "is truncated" if size < shard.bytes else "has grown"
            raise DamagedShardError(
                self.tar_url(shard), f"{fault} ({size:,} bytes, not {shard.bytes:,})"
            )


@contextmanager
def must_exist(url: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DamagedShardError(url, "is missing") from None


def _read_manifest(folder: str) -> Manifest:
    url = storage.join(folder, MANIFEST_FILE)
    if not is_shard_set(folder):
        raise UserError(f"{folder} is not a shard set: make one with `strumamba shard`")
    try:
        fields = json.loads(storage.read_bytes(url))
    except FileNotFoundError:
        raise UserError(
            f"{folder} is an unfinished shard set: rerun its `strumamba shard` command"
        ) from None
    except ValueError as error:
        raise DamagedShardError(url, f"is not valid JSON ({error})") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT_NAME:
        raise UserError(f"{url} is not the manifest of a shard set")
    if fields.get("version") != FORMAT_VERSION:
        raise UserError(
            f"{folder} has shard format version {fields.get('version')}, and this release reads "
            f"version {FORMAT_VERSION}: upgrade strumamba-dist"
        )
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise DamagedShardError(url, f"has a bad value at {place}") from None
    if manifest.fingerprint != manifest.content_digest():
        raise DamagedShardError(url, "does not match its fingerprint")
    return manifest
