"""Samples to WebDataset tars and their indexes."""

import hashlib
import io
import os
import tarfile
import tempfile
from functools import lru_cache

import numpy as np
import xxhash

from strumamba_dist.common import storage
from strumamba_dist.data.cloud import NO_LABEL, Cloud
from strumamba_dist.data.sharding.format import INDEX_ROW, PART_TYPE, POINT_TYPE, Shard, description

_FLUSH_BYTES = 4 << 20
_CHECKSUM_FIELD = slice(148, 154)  # of a tar header, in octal


class ShardWriter:
    """Writes `PREFIX-000.tar`, `PREFIX-001.tar`, ..., starting a new one past `shard_bytes`."""

    def __init__(self, folder: str, prefix: str, shard_bytes: int) -> None:
        self._folder, self._prefix, self._shard_bytes = folder, prefix, shard_bytes
        self._written: list[Shard] = []
        self._tar: _Tar | None = None

    def add(self, sample: Cloud) -> None:
        self._tar = self._tar or _Tar(self._folder, f"{self._prefix}-{len(self._written):03d}")
        self._tar.add(sample)
        if self._tar.size >= self._shard_bytes:
            self.finish()

    def finish(self) -> list[Shard]:
        if self._tar:
            self._written.append(self._tar.finish())
            self._tar = None
        return self._written


class _Tar:
    """On a disk it is written in place, since nothing names a tar until it is whole.

    A store gets it only when whole: fsspec uploads an abandoned file once it is garbage collected,
    which can be after a later attempt has written the same tar.
    """

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name = folder, name
        self._url, self._is_local = storage.join(folder, f"{name}.tar"), storage.is_local(folder)
        filesystem, path = storage.locate(self._url)
        self._file = filesystem.open(path, "wb") if self._is_local else tempfile.TemporaryFile()  # noqa: SIM115
        self._checksum = hashlib.sha256()
        self._rows: list[tuple[int, ...]] = []
        self.size = self._flushed = 0

    def add(self, sample: Cloud) -> None:
        # A counter, since WebDataset would cut a user's name at its first dot.
        key = f"{self._name}-{len(self._rows):06d}"
        about = description(sample)
        record = bytearray()
        json_at = _add_member(record, f"{key}.json", b"", about)
        points_at = _add_array(record, f"{key}.points.npy", sample.points, POINT_TYPE)
        parts_at = 0
        if sample.point_labels is not None:
            parts_at = _add_array(record, f"{key}.parts.npy", sample.point_labels, PART_TYPE)
        span = (self.size, len(record), xxhash.xxh3_64_intdigest(record))
        places = (points_at, parts_at, json_at, len(about))
        label = NO_LABEL if sample.label is None else sample.label
        self._rows.append((*span, len(sample.points), *places, label))
        self._write(record)

    def finish(self) -> Shard:
        self._write(bytearray(2 * tarfile.BLOCKSIZE))
        if self._is_local:
            self._file.flush()
            os.fsync(self._file.fileno())
        else:
            storage.copy_from(self._file, self._url)
        self._file.close()
        rows = np.array(self._rows, INDEX_ROW)
        index = _npy_header(rows.shape, INDEX_ROW) + rows.tobytes()
        shard = Shard(
            name=self._name,
            samples=len(rows),
            points=int(rows["points"].sum()),
            bytes=self.size,
            sha256=self._checksum.hexdigest(),
            index_sha256=hashlib.sha256(index).hexdigest(),
        )
        storage.write_bytes(storage.join(self._folder, shard.index_file), index)
        return shard

    def _write(self, content: bytearray) -> None:
        self._file.write(content)
        self._checksum.update(content)
        self.size += len(content)
        unflushed = self.size - self._flushed
        if unflushed >= _FLUSH_BYTES and self._is_local and hasattr(os, "posix_fadvise"):
            # This sets the disk to work now, so that the final fsync has little to wait for.
            os.posix_fadvise(self._file.fileno(), self._flushed, unflushed, os.POSIX_FADV_DONTNEED)
            self._flushed = self.size


def _add_array(record: bytearray, name: str, array: np.ndarray, dtype: np.dtype) -> int:
    values = np.ascontiguousarray(array, dtype)
    return _add_member(record, name, _npy_header(values.shape, dtype), values.data.cast("B"))


def _add_member(record: bytearray, name: str, head: bytes, body: bytes | memoryview) -> int:
    """Append a file that holds `head + body`. Returns the place of `body` in the record."""
    header = bytearray(_nameless_header(len(head) + len(body)))
    encoded = name.encode("ascii")
    header[: len(encoded)] = encoded
    header[_CHECKSUM_FIELD] = b"%06o" % (int(header[_CHECKSUM_FIELD], 8) + sum(encoded))
    record += header + head
    place = len(record)
    record += body
    record += bytes(-len(record) % tarfile.BLOCKSIZE)
    return place


@lru_cache(maxsize=4096)  # building a header takes as long as centring a cloud
def _nameless_header(size: int) -> bytes:
    member = tarfile.TarInfo()  # no owner and no time, so the bytes are reproducible
    member.size = size
    return member.tobuf(tarfile.USTAR_FORMAT)


@lru_cache(maxsize=4096)
def _npy_header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    header = io.BytesIO()
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()
