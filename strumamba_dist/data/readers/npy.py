"""NumPy's .npy and .npz, read in ranges of rows and never unpickled."""

import io
import math
from functools import cached_property, lru_cache
from typing import IO

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.readers.arrays import read_arrays
from strumamba_dist.data.readers.contents import Contents, ReadOptions, Source, check_claim

_LONGEST_HEADER = 10_000  # NumPy's own limit


def read(source: Source) -> Contents:
    array = _StoredArray(source.file, source.size, source.size, source.options)
    if array.dtype.hasobject:
        raise UserError("it holds pickled objects, which are never loaded; save plain arrays")
    return read_arrays({"": array}, source.options)


def read_archive(source: Source) -> Contents:
    import zipfile

    archive = zipfile.ZipFile(source.file)
    arrays = {}
    for member in archive.infolist():
        if not member.filename.endswith(".npy"):
            continue
        # zipfile bounds the output of a single read only for these two, which NumPy writes.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UserError("it is compressed by a method that NumPy does not write")
        check_claim(member.compress_size, source.size)
        arrays[member.filename.removesuffix(".npy")] = _StoredArray(
            archive.open(member), member.file_size, member.compress_size, source.options
        )
    return read_arrays(arrays, source.options)


class _StoredArray:
    def __init__(self, file: IO[bytes], size: int, stored: int, options: ReadOptions) -> None:
        self._file, self._stored, self._options = file, stored, options
        major, _ = np.lib.format.read_magic(file)
        length = file.read(2 if major == 1 else 4)
        header = length + file.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER))
        shape, self._column_major, self.dtype = _parse_header(major, header)
        self.shape = shape or (1,)
        self._offset = file.tell()
        self._bytes = math.prod(shape) * self.dtype.itemsize
        if not self.dtype.hasobject:
            check_claim(min(shape, default=0), 1 << 62, "rows")
            check_claim(self._bytes, size - self._offset)

    def rows(self, span: slice) -> np.ndarray:
        # In a compressed array, every seek backwards would decompress from the start again.
        is_tall = len(self.shape) == 2 and self.shape[0] > self.shape[1]
        if self._column_major and is_tall and self._stored > self._bytes:
            size, count = self.dtype.itemsize, span.stop - span.start
            starts = range(span.start * size, self._bytes, self.shape[0] * size)
            return np.stack([self._values(start, count * size) for start in starts], axis=1)
        if self._column_major:
            return self._whole[span]
        row_bytes = self._bytes // self.shape[0]
        values = self._values(span.start * row_bytes, (span.stop - span.start) * row_bytes)
        return values.reshape(-1, *self.shape[1:])

    @cached_property
    def _whole(self) -> np.ndarray:
        return self._values(0, self._bytes).reshape(self.shape, order="F")

    def _values(self, offset: int, size: int) -> np.ndarray:
        self._options.check_expansion(self._bytes, self._stored)
        self._options.check_bytes(size)
        self._file.seek(self._offset + offset)
        content = self._file.read(size)
        check_claim(size, len(content))
        return np.frombuffer(content, self.dtype)


@lru_cache(maxsize=256)  # parsing takes longer than reading a small cloud, and headers repeat
def _parse_header(major: int, header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    formats = np.lib.format
    parse = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
    return parse(io.BytesIO(header))
