"""The cloud that callers get, and how stored points become one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from strumamba_dist.data.readers.contents import Axis, Piece
from strumamba_dist.data.readers.options import ReadOptions
from strumamba_dist.errors import UserError


@dataclass
class Cloud:
    """Finite float64 `points` (n, 3), with int64 `point_labels` (n,) if the file has them.

    `dropped` counts the points left out as not finite. If the file was in degrees, x and y are
    metres east and north of `geographic_origin` (longitude, latitude).
    """

    points: np.ndarray
    point_labels: np.ndarray | None = None
    label: int | None = None
    dropped: int = 0
    up_axis: Axis | None = None
    geographic_origin: tuple[float, float] | None = None


def finite_cloud(piece: Piece, up_axis: Axis | None = None) -> Cloud:
    with np.errstate(invalid="ignore", over="ignore"):  # signalling NaNs warn when cast
        points = np.require(piece.points, np.float64, ["C", "W"])
    labels = piece.point_labels
    finite = np.isfinite(points)
    if not finite.all():
        kept = finite.all(axis=1)
        points, labels = points[kept], None if labels is None else labels[kept]
    return Cloud(points, labels, piece.label, len(piece.points) - len(points), up_axis)


def whole_numbers(labels: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        whole = labels.astype(np.int64)
        wrong = labels[whole != labels]
    if wrong.size:
        raise UserError(
            f"labels must be whole numbers, but one is {wrong[0]}; choose other labels with the "
            "option label_column, or none with labels=false"
        )
    return whole


def joined(pieces: Iterable[Cloud], options: ReadOptions) -> Cloud:
    """One cloud from its pieces, of which there is at least one."""
    clouds, count = [], 0
    for cloud in pieces:
        count += len(cloud.points)
        options.check_points(count)
        clouds.append(cloud)
    if len(clouds) == 1:
        return clouds[0]
    labels = [cloud.point_labels for cloud in clouds if cloud.point_labels is not None]
    return replace(
        clouds[-1],
        points=np.concatenate([cloud.points for cloud in clouds]),
        point_labels=np.concatenate(labels) if labels else None,
        dropped=sum(cloud.dropped for cloud in clouds),
    )
