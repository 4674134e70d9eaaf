"""Samples to WebDataset tars and their indexes."""

import hashlib
import io
import json
import tarfile
from functools import lru_cache

import numpy as np
import xxhash

from strumamba_dist import storage
from strumamba_dist.data.shard_format import (
    INDEX_ROW,
    NO_LABEL,
    PART_TYPE,
    POINT_TYPE,
    Sample,
    Shard,
)


class ShardWriter:
    """Writes `PREFIX-000.tar`, `PREFIX-001.tar`, ..., starting a new one past `shard_bytes`."""

    def __init__(self, folder: str, prefix: str, shard_bytes: int) -> None:
        self._folder, self._prefix, self._shard_bytes = folder, prefix, shard_bytes
        self._written: list[Shard] = []
        self._tar = io.BytesIO()
        self._rows: list[tuple[int, ...]] = []

    def add(self, sample: Sample) -> None:
        # A counter, since WebDataset would cut a user's name at its first dot.
        key = f"{self._shard_name()}-{len(self._rows):06d}"
        offset = self._tar.tell()
        description = json.dumps(sample.description()).encode()
        json_at = self._add_member(f"{key}.json", b"", description) - offset
        points_at = self._add_array(f"{key}.points.npy", sample.points, POINT_TYPE) - offset
        parts_at = 0
        if sample.point_labels is not None:
            parts_at = self._add_array(f"{key}.parts.npy", sample.point_labels, PART_TYPE) - offset
        with self._tar.getbuffer() as tar:
            size, checksum = len(tar) - offset, xxhash.xxh3_64_intdigest(tar[offset:])
        label = NO_LABEL if sample.label is None else sample.label
        places = (points_at, parts_at, json_at, len(description))
        self._rows.append((offset, size, checksum, len(sample.points), *places, label))
        if offset + size >= self._shard_bytes:
            self._write_shard()

    def finish(self) -> list[Shard]:
        if self._rows:
            self._write_shard()
        return self._written

    def _shard_name(self) -> str:
        return f"{self._prefix}-{len(self._written):03d}"

    def _add_array(self, name: str, array: np.ndarray, dtype: np.dtype) -> int:
        values = np.ascontiguousarray(array, dtype)
        return self._add_member(name, _npy_header(values.shape, dtype), values.data.cast("B"))

    def _add_member(self, name: str, head: bytes, body: bytes | memoryview) -> int:
        """Append a file that holds `head + body`. Returns the place of `body` in the tar."""
        member = tarfile.TarInfo(name)  # no owner and no time, so the bytes are reproducible
        member.size = len(head) + len(body)
        self._tar.write(member.tobuf(tarfile.USTAR_FORMAT) + head)
        place = self._tar.tell()
        self._tar.write(body)
        self._tar.write(bytes(-member.size % tarfile.BLOCKSIZE))
        return place

    def _write_shard(self) -> None:
        self._tar.write(bytes(2 * tarfile.BLOCKSIZE))
        rows = np.array(self._rows, INDEX_ROW)
        tar, index = self._tar.getvalue(), _npy_header(rows.shape, INDEX_ROW) + rows.tobytes()
        shard = Shard(
            name=self._shard_name(),
            samples=len(rows),
            points=int(rows["points"].sum()),
            bytes=len(tar),
            sha256=hashlib.sha256(tar).hexdigest(),
            index_sha256=hashlib.sha256(index).hexdigest(),
        )
        storage.write_bytes(storage.join(self._folder, shard.tar_file), tar)
        storage.write_bytes(storage.join(self._folder, shard.index_file), index)
        self._written.append(shard)
        self._tar, self._rows = io.BytesIO(), []


@lru_cache(maxsize=4096)
def _npy_header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    header = io.BytesIO()
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()
