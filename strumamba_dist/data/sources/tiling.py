"""Cut a scan into tiles, holding only a bounded part of it in memory."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.sources.files import SourceOptions

POINTS_IN_MEMORY = 1 << 20
_MAX_CELL = 2**52
_SPOOLED_BYTES = 4 << 20  # a small scan never touches the disk


def cut_tiles(chunks: Iterable[Cloud], options: SourceOptions) -> Iterator[Cloud]:
    """Columns on a grid of side `tile_size`, each halved until none passes `tile_points`.

    Every point lands in one tile. All the upright chunks are read before the first tile comes.
    """
    size, most = options.tile_size, options.tile_points
    with _Region() as scan:
        for chunk in chunks:
            if size is not None and np.abs(chunk.points).max(initial=0) >= _MAX_CELL * size:
                raise UserError(f"tile_size={size} is too small for its coordinates")
            scan.append(_records(chunk))
        columns = (c for part in _fitting_parts(scan, options) for c in _columns(part, size))
        for number, records in enumerate(tile for c in columns for tile in _halves(c, most)):
            tile = chunk.with_per_point({key: records[key] for key in records.dtype.names or ()})
            tile.name, tile.tile, tile.dropped = f"{chunk.name}@{number}", number, 0
            yield tile


def _records(chunk: Cloud) -> np.ndarray:
    arrays = chunk.per_point()
    fields = [(key, array.dtype, array.shape[1:]) for key, array in arrays.items()]
    records = np.zeros(len(chunk.points), np.dtype(fields, align=True))
    for key, array in arrays.items():
        records[key] = array
    return records


class _Region(ExitStack):
    """Points in a temporary file, with their box."""

    def __init__(self) -> None:
        super().__init__()
        self._file = self.enter_context(tempfile.SpooledTemporaryFile(_SPOOLED_BYTES))  # noqa: SIM115
        self.count = 0
        self.low, self.high = np.full(3, np.inf), np.full(3, -np.inf)

    def append(self, records: np.ndarray) -> None:
        if len(records):
            self._file.write(records.tobytes())
            self.count, self._record = self.count + len(records), records.dtype
            low, high = _box(records)
            self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)

    def blocks(self, points: int) -> Iterator[np.ndarray]:
        self._file.seek(0)
        while content := self._file.read(points * self._record.itemsize):
            yield np.frombuffer(content, self._record)


def _fitting_parts(region: _Region, options: SourceOptions) -> Iterator[np.ndarray]:
    """Halve a region on disk until each part fits in memory, or is one tile."""
    size, most = options.tile_size, options.tile_points
    cells = np.floor(np.array([region.low, region.high])[:, :2] / (size or np.inf))
    spans_cells = size is not None and region.count > 0 and (cells[0] != cells[1]).any()
    if region.count <= POINTS_IN_MEMORY or not (spans_cells or (most and region.count > most)):
        options.check_points(region.count, "points in one tile")
        yield from region.blocks(region.count)
        return
    if (region.low == region.high).all():
        yield from region.blocks(most or region.count)
        return
    axis = np.argmax(cells[1] - cells[0] if spans_cells else region.high - region.low)

    def values(records: np.ndarray) -> np.ndarray:
        along = records["points"][:, axis]
        return np.floor(along / size) if spans_cells else along

    stride = region.count // 4096 + 1
    drawn = np.concatenate([values(b[::stride]).copy() for b in region.blocks(POINTS_IN_MEMORY)])
    median = np.partition(drawn, len(drawn) // 2)[len(drawn) // 2]
    lowest = cells[0, axis] if spans_cells else region.low[axis]
    with _Region() as lower, _Region() as upper:
        for block in region.blocks(POINTS_IN_MEMORY):
            below = values(block) <= median if median == lowest else values(block) < median
            lower.append(block[below])
            upper.append(block[~below])
        del block, below
        region.close()
        yield from _fitting_parts(lower, options)
        yield from _fitting_parts(upper, options)


def _columns(records: np.ndarray, size: float | None) -> list[np.ndarray]:
    if size is None:
        return [records]
    x, y = (np.floor(records["points"][:, axis] / size) for axis in (0, 1))
    order = np.lexsort((y, x))
    starts = np.flatnonzero((np.diff(x[order]) != 0) | (np.diff(y[order]) != 0)) + 1
    return np.split(records.take(order), starts)


def _halves(records: np.ndarray, most: int | None) -> Iterator[np.ndarray]:
    """Cut across the longest side, into parts of nearly equal counts."""
    if most is None or len(records) <= most:
        yield records
        return
    tiles = -(-len(records) // most)
    count = len(records) * (tiles // 2) // tiles
    low, high = _box(records)
    values = records["points"][:, np.argmax(high - low)]
    # Not argpartition: its order depends on the processor, and so would the shards.
    cut = np.partition(values, count)[count]
    below = values < cut
    below[np.flatnonzero(values == cut)[: count - np.count_nonzero(below)]] = True
    yield from _halves(records.compress(below), most)
    yield from _halves(records.compress(~below), most)


def _box(records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    columns = records["points"].T
    return np.array([c.min() for c in columns]), np.array([c.max() for c in columns])
