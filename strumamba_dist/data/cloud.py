"""The one record of a cloud, from a file to a shard to a model to its output."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

import numpy as np

Axis = Literal["x", "y", "z"]
NO_LABEL = -1
LARGEST_COORDINATE = 1e18  # its square still fits in float32

_ATTRIBUTE = "attributes."


@dataclass(slots=True)
class Cloud:
    """Points (n, 3), what belongs to each of them, and where they came from."""

    points: np.ndarray
    point_labels: np.ndarray | None = None  # (n,)
    label: int | None = None
    label_name: str | None = None
    attributes: dict[str, np.ndarray] = field(default_factory=dict)  # each (n, ...)
    # Each point's row in the source. A mesh's samples have none, and shards do not store them.
    rows: np.ndarray | range | None = None
    dropped: int = 0  # points of the source that were not finite
    up_axis: Axis | None = None  # of `points`, if it is known
    # The file's name, then `#N` for a cloud of a stack and `@N` for a tile.
    name: str = ""
    source: str = ""
    tile: int | None = None
    # `points + origin` are the source's coordinates, turned from `source_up_axis` to z up.
    origin: tuple[float, float, float] = (0, 0, 0)
    source_up_axis: Axis | None = None
    # Longitude and latitude, if the source was in degrees and x and y are metres from there.
    geographic_origin: tuple[float, float] | None = None

    @staticmethod
    def join(chunks: Sequence["Cloud"]) -> "Cloud":
        """One cloud from its consecutive chunks."""
        if len(chunks) == 1:
            return chunks[0]
        rows = None
        if all(isinstance(chunk.rows, range) for chunk in chunks):  # these take no memory
            spans = cast(list[range], [chunk.rows for chunk in chunks])
            if all(one.stop == other.start for one, other in itertools.pairwise(spans)):
                rows = range(spans[0].start, spans[-1].stop)
                chunks = [replace(chunk, rows=None) for chunk in chunks]
        each = [chunk.per_point() for chunk in chunks]
        whole = replace(chunks[-1], rows=rows, dropped=sum(chunk.dropped for chunk in chunks))
        return whole.with_per_point({k: np.concatenate([e[k] for e in each]) for k in each[0]})

    def per_point(self) -> dict[str, np.ndarray]:
        """Every array that has a row for each point."""
        rows = self.rows
        rows = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        arrays = {"points": self.points, "point_labels": self.point_labels, "rows": rows}
        arrays |= {_ATTRIBUTE + name: values for name, values in self.attributes.items()}
        return {key: array for key, array in arrays.items() if array is not None}

    def with_per_point(self, arrays: Mapping[str, np.ndarray]) -> "Cloud":
        """A copy with other points. `arrays` has the keys of `per_point`."""
        own: dict[str, Any] = {k: a for k, a in arrays.items() if not k.startswith(_ATTRIBUTE)}
        attributes = {name: arrays[_ATTRIBUTE + name] for name in self.attributes}
        return replace(self, attributes=attributes, **own)

    def select(self, chosen: np.ndarray) -> "Cloud":
        """The points with these indices, or under this mask, and all that belongs to them."""
        return self.with_per_point({key: array[chosen] for key, array in self.per_point().items()})

    def finite(self) -> "Cloud":
        if (is_finite := np.isfinite(self.points)).all():
            return self
        kept = self.select(is_finite.all(axis=1))
        kept.dropped += len(self.points) - len(kept.points)
        return kept

    def flaw(self) -> str | None:
        """Why no model can take these points as they are."""
        if not len(self.points):
            return "has no finite point"
        if not np.abs(self.points).max() < LARGEST_COORDINATE:  # NaN fails this too
            return f"has coordinates beyond {LARGEST_COORDINATE:g}"
        return None

    def upright(self, up_axis: Axis | None = None) -> "Cloud":
        """Rotated, never mirrored, to z up: from `up_axis`, or else from its own, or else not."""
        stated = up_axis or self.up_axis
        points, source_axis = _to_z_up(self.points, stated), self.source_up_axis or stated
        return replace(self, points=points, up_axis="z", source_up_axis=source_axis)

    def source_points(self) -> np.ndarray:
        """(n, 3) float64 in the source's own coordinates."""
        moved = self.points + np.array(self.origin, float)
        return moved @ _to_z_up(np.eye(3), self.source_up_axis).T


def _to_z_up(points: np.ndarray, up_axis: Axis | None) -> np.ndarray:
    if up_axis == "x":
        return points[:, [1, 2, 0]]
    if up_axis == "y":
        turned = points[:, [0, 2, 1]]
        turned[:, 1] *= -1
        return turned
    return points
