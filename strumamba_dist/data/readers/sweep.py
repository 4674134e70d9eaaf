"""Headerless float32 lidar sweeps: KITTI's .bin and nuScenes' .pcd.bin."""

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.readers.columns import choose_columns
from strumamba_dist.data.readers.contents import METRE, Contents, Scan, Source, Units
from strumamba_dist.data.readers.records import binary_chunks

_SAMPLE_VALUES = 4096
_FEWEST_VALUES_TO_JUDGE = 200
_OTHER_WIDTHS = range(3, 12)


def read(source: Source) -> Contents:
    stated = source.options.bin_columns
    width = stated or (5 if source.name.lower().endswith(".pcd.bin") else 4)
    count, left_over = divmod(source.size, 4 * width)
    if left_over:
        raise UserError(
            f"{source.size:,} bytes are not whole points of {width} float32 values; it is cut "
            "short, or needs the option bin_columns"
        )
    if not stated:
        _check_width(source, width)
    record = np.dtype([("", "<f4")] * width)
    chunks = binary_chunks(source, 0, count, record, choose_columns(None, width, source.options))
    return Scan(chunks, count, Units(METRE, METRE), "z")


def _check_width(source: Source, width: int) -> None:
    """Values one point apart are the same quantity, so they differ least at the true width."""
    with np.errstate(invalid="ignore"):
        values = np.frombuffer(source.file.read(4 * _SAMPLE_VALUES), "<f4").astype(np.float64)
    values[~np.isfinite(values)] = 0
    if np.abs(values).max() > 1e20:
        raise UserError("its values are too large for a lidar sweep of float32 values")
    if len(values) < _FEWEST_VALUES_TO_JUDGE:
        return

    def difference(lag: int) -> float:
        return float(np.abs(values[lag:] - values[:-lag]).mean())

    others = [n for n in _OTHER_WIDTHS if n % width and source.size % (4 * n) == 0]
    convincing = 0.7 * difference(width)
    if likelier := [n for n in others if difference(n) < convincing]:
        raise UserError(
            f"its name says {width} values a point, but they repeat as if there were "
            f"{likelier[0]}; settle it with the option bin_columns"
        )
