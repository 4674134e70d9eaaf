"""Find the points and labels among the arrays of an NPY, NPZ or HDF5 file."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.readers.columns import (
    LABEL_NAMES,
    choose_columns,
    find_axes,
    listed,
    plain_name,
)
from strumamba_dist.data.readers.contents import ReadOptions, Scan, Stack, spans, whole_numbers

_POINT_KEYS = (
    *("points", "xyz", "data", "pointcloud", "pointclouds", "pc", "pts", "cloud", "clouds"),
    *("coord", "coords", "pos", "positions", "vertices"),
)
_MOST_COLUMNS = 64


class Array(Protocol):
    """An array still in its file."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def rows(self, span: slice) -> np.ndarray:
        """A range of the first axis."""


def read_arrays(arrays: Mapping[str, Array], options: ReadOptions) -> Scan | Stack:
    key = _points_key(arrays, options)
    if key is None:
        return _scan_of_columns(arrays, options)
    points = arrays[key]
    folder = key.rpartition("/")[0]
    beside = {
        plain_name(name.rpartition("/")[2]): array
        for name, array in arrays.items()
        if name != key and name.rpartition("/")[0] == folder and array.dtype.kind in "biuf"
    }
    label_names: tuple[str, ...] = LABEL_NAMES
    if isinstance(options.label_column, str) and plain_name(options.label_column) in beside:
        label_names = (plain_name(options.label_column), "label", "labels")
        options = options.model_copy(update={"label_column": None})
    labels = [beside[name] for name in label_names if name in beside and options.labels]
    return _Clouds(points, labels, options).contents()


class _Clouds:
    """An array of points, with the label arrays whose shapes fit it."""

    def __init__(self, points: Array, labels: list[Array], options: ReadOptions) -> None:
        if not _could_be_points(points):
            raise UserError(
                f"an array of {points.dtype} with shape {points.shape} is not points; expected "
                "numbers of shape (points, 3 or more) or (clouds, points, 3 or more)"
            )
        self.points, self.options = points, options
        names = points.dtype.names
        shape = (*points.shape, len(names)) if names else points.shape
        self.transposed = not names and _is_transposed(*shape[-2:])
        self.size, width = shape[-2:][:: -1 if self.transposed else 1]
        self.columns = choose_columns(names, width, options)
        self.stack_shape = shape[:-2]
        self.point_labels = _with_shape(labels, (*self.stack_shape, self.size))
        others = [array for array in labels if array is not self.point_labels]
        self.cloud_labels = _with_shape(others, self.stack_shape)
        if labels and self.point_labels is None and self.cloud_labels is None:
            raise UserError(
                f"labels of shape {labels[0].shape} do not fit points of shape {points.shape}; "
                "the option labels=false leaves them out"
            )

    def contents(self) -> Scan | Stack:
        if self.stack_shape:
            return Stack(self.stack_shape[0], self._stacked)
        return Scan(self._chunks(), self.size, self.columns.units)

    def _stacked(self, start: int, stop: int) -> Iterator[Cloud]:
        self.options.check_points(self.size)
        if not self.size:
            raise UserError("its clouds have no points")
        for span in spans(start, stop, max(1, self.options.chunk_points // self.size)):
            point_labels, labels = (
                None if array is None else array.rows(span)
                for array in (self.point_labels, self.cloud_labels)
            )
            for index, rows in enumerate(self.points.rows(span)):
                yield self._cloud(
                    rows,
                    None if point_labels is None else point_labels[index],
                    None if labels is None else labels[index : index + 1],
                )

    def _chunks(self) -> Iterator[Cloud]:
        label = None if self.cloud_labels is None else self.cloud_labels.rows(slice(0, 1))
        step = self.options.chunk_points
        if self.transposed:
            self.options.check_points(step := self.size)
        for span in spans(0, self.size, step):
            rows = self.points.rows(slice(0, self.points.shape[0]) if self.transposed else span)
            point_labels = None if self.point_labels is None else self.point_labels.rows(span)
            yield self._cloud(rows, point_labels, label)

    def _cloud(
        self, rows: np.ndarray, point_labels: np.ndarray | None, label: np.ndarray | None
    ) -> Cloud:
        cloud = self.columns.cloud_of_rows(rows.T if self.transposed else rows)
        if cloud.point_labels is None and point_labels is not None:
            cloud.point_labels = point_labels.reshape(-1)
        cloud.label = None if label is None else whole_numbers(label).item()
        return cloud


def _scan_of_columns(arrays: Mapping[str, Array], options: ReadOptions) -> Scan:
    """One array for each of x, y and z."""
    vectors = _vectors(arrays)
    table = list(vectors.values())
    columns = choose_columns(list(vectors), len(table), options)
    (size,) = table[columns.xyz[0]].shape
    if columns.label is not None and table[columns.label].shape == (1,) != (size,):
        columns = columns._replace(label=None)
    if any(table[i].shape != (size,) for i in columns.chosen):
        raise UserError("its arrays of coordinates and labels differ in length")

    def column_reader(span: slice) -> Callable[[int], np.ndarray]:
        return lambda index: table[index].rows(span)

    chunks = (columns.chunk(column_reader(span)) for span in spans(0, size, options.chunk_points))
    return Scan(chunks, size, columns.units)


def _vectors(arrays: Mapping[str, Array]) -> dict[str, Array]:
    vectors = {name: array for name, array in arrays.items() if len(array.shape) == 1}
    short = {name.rpartition("/")[2]: array for name, array in vectors.items()}
    return short if len(short) == len(vectors) else vectors


def _points_key(arrays: Mapping[str, Array], options: ReadOptions) -> str | None:
    """The array of points; None if x, y and z are arrays of their own."""
    if len(arrays) == 1 and (options.array_key is None or "" in arrays):
        return next(iter(arrays))
    if options.array_key is not None:
        if options.array_key.strip("/") not in arrays:
            raise UserError(f"no array_key {options.array_key!r} among {listed(list(arrays))}")
        return options.array_key.strip("/")
    candidates = [name for name, array in arrays.items() if _could_be_points(array)]
    for key in _POINT_KEYS:
        if named := [name for name in candidates if plain_name(name.rpartition("/")[2]) == key]:
            candidates = named
            break
    else:
        if find_axes(list(_vectors(arrays))) or (options.xyz_columns and not candidates):
            return None
    if len(candidates) != 1:
        raise UserError(
            f"cannot tell which array holds the points among [{listed(list(arrays))}]; "
            "choose one with the option array_key"
        )
    return candidates[0]


def _could_be_points(array: Array) -> bool:
    if array.dtype.names:
        return len(array.shape) in (1, 2)
    return (
        array.dtype.kind in "iuf"
        and len(array.shape) in (2, 3)
        and (3 <= array.shape[-1] <= _MOST_COLUMNS or _is_transposed(*array.shape[-2:]))
    )


def _is_transposed(rows: int, columns: int) -> bool:
    """Up to nine columns (position, normal, colour) are usual; three points are not."""
    return columns > 9 if rows == 3 else 3 < rows <= 9 and columns > _MOST_COLUMNS


def _with_shape(arrays: list[Array], shape: tuple[int, ...]) -> Array | None:
    """The first array of that shape, give or take trailing axes of length one."""
    for array in arrays:
        if array.shape[: len(shape)] == shape and math.prod(array.shape[len(shape) :]) == 1:
            return array
    return None
