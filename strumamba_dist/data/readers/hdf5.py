"""HDF5, limited to the data inside the file itself."""

import math

import h5py
import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.readers.arrays import read_arrays
from strumamba_dist.data.readers.contents import Contents, Source, check_claim


def read(source: Source) -> Contents:
    file = source.cleanup.enter_context(h5py.File(source.file, "r"))
    arrays = {}

    def collect(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset):
            arrays[name] = _StoredArray(item, source)

    file.visititems(collect)  # follows no soft or external link
    if not arrays:
        raise UserError("it holds no arrays (links to other files are not followed)")
    return read_arrays(arrays, source.options)


class _StoredArray:
    def __init__(self, dataset: h5py.Dataset, source: Source) -> None:
        # Even asking a virtual data set for its shape can open the files behind it.
        if dataset.is_virtual or dataset.external:
            raise UserError(f"{dataset.name} keeps its data in other files, which are never opened")
        self._dataset, self._source = dataset, source
        self._checked = False
        self.shape, self.dtype = dataset.shape or (1,), dataset.dtype

    def rows(self, span: slice) -> np.ndarray:
        if not self._checked:
            self._check_storage()
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._source.options.check_bytes((span.stop - span.start) * row_bytes)
        return self._dataset[span] if self._dataset.shape else np.reshape(self._dataset[()], 1)

    def _check_storage(self) -> None:
        """HDF5 makes up zeros for whatever was never written."""
        dataset, options = self._dataset, self._source.options
        if self.dtype.hasobject:
            raise UserError(f"{dataset.name} has fields of variable length")
        stored = dataset.id.get_storage_size()
        check_claim(stored, self._source.size)
        if dataset.chunks:
            grid = zip(self.shape, dataset.chunks, strict=True)
            chunks = math.prod(-(-length // step) for length, step in grid)
            check_claim(chunks, dataset.id.get_num_chunks(), f"chunks of {dataset.name}")
            chunk_bytes = math.prod(dataset.chunks) * self.dtype.itemsize
            options.check_bytes(chunk_bytes)
            options.check_expansion(chunks * chunk_bytes, stored)
        else:
            check_claim(dataset.nbytes, stored)
        self._checked = True
