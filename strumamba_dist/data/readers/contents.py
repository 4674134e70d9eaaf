"""What a format's module is given, the user's options among it, and what it gives back."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
from pydantic import Field

from strumamba_dist.common.errors import UserError
from strumamba_dist.common.settings import Settings
from strumamba_dist.data.cloud import Axis, Cloud

# Below this size, no degree of compression is a threat to memory.
_HARMLESS_BYTES = 64 << 20


class ReadOptions(Settings):
    """How to read point files. docs/formats.md explains each field."""

    mesh_points: int = Field(default=8192, gt=0)
    xyz_columns: tuple[int | str, int | str, int | str] | None = None
    labels: bool = True
    label_column: int | str | None = None
    array_key: str | None = None
    bin_columns: int | None = Field(default=None, ge=3)
    decimal: Literal[".", ","] | None = None
    coordinates: Literal["auto", "degrees", "lengths"] = "auto"

    chunk_points: int = Field(default=1_000_000, gt=0)
    max_points: int = Field(default=50_000_000, gt=0)
    max_bytes: int = Field(default=1 << 30, gt=0)
    max_expansion: int = Field(default=200, gt=0)

    def check_points(self, count: int, what: str = "points") -> None:
        """Call before holding `count` points in memory at once."""
        if count > self.max_points:
            raise UserError(
                f"{count:,} {what} are past the limit of {self.max_points:,} in memory at once "
                "(option max_points)"
            )

    def check_bytes(self, size: int) -> None:
        """Call before loading `size` bytes that cannot be read in chunks."""
        if size > self.max_bytes:
            raise UserError(
                f"{size:,} bytes are past the limit of {self.max_bytes:,} for data that is read "
                "whole (option max_bytes)"
            )

    def check_expansion(self, decoded: int, stored: int) -> None:
        """Call before decompressing `stored` bytes into `decoded` bytes."""
        if decoded > max(_HARMLESS_BYTES, stored * self.max_expansion):
            raise UserError(
                f"{stored:,} stored bytes claim to expand to {decoded:,}, past the limit of "
                f"{self.max_expansion} times (option max_expansion)"
            )


@dataclass(frozen=True)
class Source:
    """An open file. Format libraries get its bytes, never a way to its neighbours."""

    file: BinaryIO
    size: int
    name: str
    local_path: str | None
    options: ReadOptions
    cleanup: ExitStack  # closes what a format module opens, once reading ends

    def read_whole(self) -> bytes:
        self.options.check_bytes(self.size)
        self.file.seek(0)
        return self.file.read()


class Unit(NamedTuple):
    name: str
    metres: float | None  # None for an angle


DEGREE = Unit("degree", None)
METRE = Unit("metre", 1.0)
FOOT = Unit("foot", 0.3048)


class Units(NamedTuple):
    """The units that a file states; None where it does not say."""

    horizontal: Unit | None = None
    vertical: Unit | None = None


class Scan(NamedTuple):
    """One cloud, in chunks of points as stored: of any number type, and perhaps not finite."""

    chunks: Iterable[Cloud]
    claimed: int | None = None  # the header's number of points
    units: Units = Units()
    up_axis: Axis | None = None
    is_sampled: bool = False  # drawn from a surface, so the points are not rows of the file


class Stack(NamedTuple):
    """Many clouds; `read(start, stop)` gives those in that range, as stored."""

    clouds: int
    read: Callable[[int, int], Iterator[Cloud]]


class Mesh(NamedTuple):
    """Vertices (v, 3) and triangles (t, 3) that index them."""

    vertices: np.ndarray
    triangles: np.ndarray
    vertex_labels: np.ndarray | None = None
    up_axis: Axis | None = None


Contents = Scan | Stack | Mesh


def check_claim(claimed: int, held: int, what: str = "bytes") -> None:
    if not 0 <= claimed <= held:
        raise UserError(
            f"the header claims {claimed:,} {what} but the file holds at most {max(held, 0):,}; "
            "it is cut short or damaged"
        )


def spans(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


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
