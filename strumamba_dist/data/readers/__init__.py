"""The one path from a local file or an fsspec URL to its clouds. See docs/formats.md."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from fsspec.implementations.local import LocalFileSystem

from strumamba_dist.common.errors import UserError
from strumamba_dist.common.storage import Location, StoreError, locate, reaching
from strumamba_dist.data.cloud import Axis, Cloud
from strumamba_dist.data.readers.contents import (
    Contents,
    Mesh,
    ReadOptions,
    Scan,
    Source,
    Stack,
    Units,
    whole_numbers,
)
from strumamba_dist.data.readers.formats import format_of, is_point_file
from strumamba_dist.data.readers.meshes import sample_surface
from strumamba_dist.data.readers.remote import open_remote
from strumamba_dist.data.readers.units import UnitConverter, looks_like_degrees

__all__ = ["Cloud", "ReadOptions", "count_clouds", "describe_file", "is_point_file"]
__all__ += ["read_chunks", "read_clouds", "read_points"]

_DEFAULTS = ReadOptions()


def count_clouds(path: Location, options: ReadOptions = _DEFAULTS) -> int | None:
    """The number of clouds in a stack, from its header; None for a file of one cloud."""
    if not format_of(path).may_stack:
        return None
    with _opened(path, options) as contents:
        return contents.clouds if isinstance(contents, Stack) else None


def read_clouds(
    path: Location, options: ReadOptions = _DEFAULTS, start: int = 0, stop: int | None = None
) -> Iterator[Cloud]:
    """The clouds `[start:stop]` of a stack, or the file's one cloud, with finite float64 points.

    A cloud of a stack may come back without points, so that one bad cloud spares the rest.
    """
    with _opened(path, options) as contents:
        if isinstance(contents, Stack):
            for cloud in contents.read(*slice(start, stop).indices(contents.clouds)[:2]):
                yield _converted(_finite(cloud, 0), UnitConverter(Units(), options))
        elif range(1)[start:stop]:
            yield _whole_cloud(contents, options)


def read_chunks(path: Location, options: ReadOptions = _DEFAULTS) -> Iterator[Cloud]:
    """The file's one cloud in chunks, bounded by `chunk_points` where the format allows."""
    with _opened(path, options) as contents:
        yield from _chunks(_as_scan(contents, options), options)


def read_points(path: Location, options: ReadOptions = _DEFAULTS) -> np.ndarray:
    """The finite points of a file, (n, 3) float64.

    A mesh's surface is sampled by area. Degrees become metres around the first point.
    """
    options = options.model_copy(update={"labels": False})
    with _opened(path, options) as contents:
        return _whole_cloud(contents, options).points


def describe_file(path: Location, options: ReadOptions = _DEFAULTS) -> dict[str, Any]:
    """A summary fit for JSON, in the file's own coordinates. A mesh's points are its vertices."""
    with _opened(path, options) as contents:
        summary: dict[str, Any] = {"format": format_of(path).name, "kind": "points", "clouds": 1}
        if isinstance(contents, Stack):
            summary.update(kind="stack", clouds=contents.clouds)
            contents = Scan(contents.read(0, contents.clouds))
        elif isinstance(contents, Mesh):
            summary.update(kind="mesh", triangles=len(contents.triangles))
            vertices = Cloud(contents.vertices, contents.vertex_labels)
            contents = Scan([vertices], up_axis=contents.up_axis)
        return summary | _describe_scan(contents)


def _describe_scan(scan: Scan) -> dict[str, Any]:
    count = dropped = 0
    low, high = np.full(3, np.inf), np.full(3, -np.inf)
    horizontal, vertical = (unit.name if unit else None for unit in scan.units)
    for cloud in _finite_chunks(scan):
        if not count and not horizontal and looks_like_degrees(cloud.points):
            horizontal = "degree (suspected)"
        count, dropped = count + len(cloud.points), dropped + cloud.dropped
        low = np.minimum(low, [axis.min() for axis in cloud.points.T])
        high = np.maximum(high, [axis.max() for axis in cloud.points.T])
    return {
        "points": count,
        "dropped": dropped,
        "bbox_min": low.tolist(),
        "bbox_max": high.tolist(),
        "units": {"horizontal": horizontal, "vertical": vertical},
        "up_axis": scan.up_axis,
        "has_point_labels": cloud.point_labels is not None,
    }


def _whole_cloud(contents: Contents, options: ReadOptions) -> Cloud:
    scan = _as_scan(contents, options)
    options.check_points(scan.claimed or 0)
    chunks, count = [], 0
    for chunk in _chunks(scan, options):
        options.check_points(count := count + len(chunk.points))
        chunks.append(chunk)
    return Cloud.join(chunks)


def _as_scan(contents: Contents, options: ReadOptions) -> Scan:
    if isinstance(contents, Mesh):
        sampled = sample_surface(contents, options.mesh_points)
        return Scan([sampled], up_axis=contents.up_axis, is_sampled=True)
    if isinstance(contents, Scan):
        return contents
    if contents.clouds != 1:
        raise UserError(
            f"it is a stack of {contents.clouds:,} clouds, not one cloud; "
            "strumamba_dist.data.readers.read_clouds gives them one by one"
        )
    return Scan(contents.read(0, 1))


def _chunks(scan: Scan, options: ReadOptions) -> Iterator[Cloud]:
    converter = UnitConverter(scan.units, options)
    return (_converted(cloud, converter) for cloud in _finite_chunks(scan))


def _converted(cloud: Cloud, converter: UnitConverter) -> Cloud:
    converter.convert(cloud.points)
    if cloud.point_labels is not None:
        cloud.point_labels = whole_numbers(cloud.point_labels)
    cloud.geographic_origin = converter.geographic_origin
    return cloud


def _finite_chunks(scan: Scan) -> Iterator[Cloud]:
    """At least one chunk, and none empty: an empty one's `dropped` goes to its neighbour."""
    held: Cloud | None = None
    row = dropped = 0
    for chunk in scan.chunks:
        cloud = _finite(chunk, None if scan.is_sampled else row, scan.up_axis)
        row += len(chunk.points)
        dropped += cloud.dropped
        if len(cloud.points):
            if held:
                yield held
            held, cloud.dropped, dropped = cloud, dropped, 0
    if not held:
        raise UserError(
            f"none of its {dropped:,} points is finite" if dropped else "it has no points"
        )
    held.dropped += dropped
    yield held


def _finite(stored: Cloud, first_row: int | None, up_axis: Axis | None = None) -> Cloud:
    with np.errstate(invalid="ignore", over="ignore"):  # signalling NaNs warn when cast
        points = np.require(stored.points, np.float64, ["C", "W"])
    rows = None if first_row is None else range(first_row, first_row + len(points))
    return replace(stored, points=points, rows=rows, up_axis=up_axis).finite()


@contextmanager
def _opened(path: Location, options: ReadOptions) -> Iterator[Contents]:
    """The file's contents. Whatever goes wrong while they are read names the file."""
    file_format, name = format_of(path), os.fspath(path)
    try:
        with ExitStack() as cleanup:
            source = _open(name, options, cleanup)
            if not source.size:
                raise UserError("the file is empty")
            yield file_format.read(source)
    except StoreError:
        raise
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
    except FileNotFoundError as error:
        raise UserError(f"{name}: no such file") from error
    except Exception as error:  # format libraries raise every kind of error on damaged input
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise UserError(f"{name}: cannot be read as {file_format.name}: {cause}") from error


def _open(name: str, options: ReadOptions, cleanup: ExitStack) -> Source:
    filesystem, path = locate(name)
    if not isinstance(filesystem, LocalFileSystem):
        file = open_remote(name, cleanup)
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        return Source(file, size, name, None, options, cleanup)
    cleanup.enter_context(reaching(name))
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise UserError("not a regular file")
    file = cleanup.enter_context(open(path, "rb"))  # noqa: SIM115
    return Source(file, status.st_size, name, path, options, cleanup)
