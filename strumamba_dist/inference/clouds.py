"""Checking a user's arrays. Nothing here imports PyTorch."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from strumamba_dist.data.axes import to_z_up
from strumamba_dist.errors import UserError

Axis = Literal["x", "y", "z"]

_LARGEST_COORDINATE = 1e18


class InputCloud(NamedTuple):
    points: np.ndarray  # (finite, 3), z up
    finite: np.ndarray | None  # which of the given rows these are; None if all


def checked_clouds(clouds: Iterable[ArrayLike], up_axis: Axis) -> Iterator[InputCloud]:
    if up_axis not in ("x", "y", "z"):
        raise UserError(f"up_axis={up_axis} must be x, y or z")
    if isinstance(clouds, str) or not isinstance(clouds, Iterable):
        raise UserError("pass a list of (n, 3) arrays; strumamba_dist.read_points reads a file")
    return (checked_cloud(cloud, up_axis, f"cloud {n}") for n, cloud in enumerate(clouds))


def checked_cloud(cloud: Any, up_axis: Axis, name: str) -> InputCloud:
    if hasattr(cloud, "detach"):  # a tensor, on any device and of any type
        cloud = cloud.detach().cpu().double().numpy()
    try:
        points = np.asarray(cloud)
    except ValueError:
        raise UserError(f"{name} has rows of unequal length") from None
    if points.dtype.kind not in "fiu":
        raise UserError(
            f"{name} is not an array of numbers; strumamba_dist.read_points reads a file"
        )
    if points.ndim != 2 or points.shape[1] != 3:
        raise UserError(f"{name} has the shape {points.shape}: pass a list of (n, 3) arrays")
    # A copy, since a generator may fill one buffer again and again.
    points = points.astype(np.float32 if points.dtype == np.float32 else np.float64)
    finite = None
    if not (len(points) and np.abs(points).max() < _LARGEST_COORDINATE):  # also false for NaN
        finite = np.isfinite(points).all(1)
        points = points[finite]
        if not len(points):
            raise UserError(f"{name} has no finite point")
        if np.abs(points).max() >= _LARGEST_COORDINATE:
            raise UserError(f"{name} has coordinates beyond {_LARGEST_COORDINATE:g}")
    return InputCloud(to_z_up(points, up_axis), finite)
