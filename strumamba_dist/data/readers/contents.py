"""What passes between the format modules and the shared reading path."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import BinaryIO, Literal, NamedTuple

import numpy as np

from strumamba_dist.data.readers.options import ReadOptions
from strumamba_dist.errors import UserError

Axis = Literal["x", "y", "z"]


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


class Piece(NamedTuple):
    """Points as stored: (n, 3) of any number type, perhaps not finite."""

    points: np.ndarray
    point_labels: np.ndarray | None = None
    label: int | None = None


class Scan(NamedTuple):
    """One cloud, in pieces. `claimed` is the header's number of points, if it has one."""

    pieces: Iterable[Piece]
    claimed: int | None = None
    units: Units = Units()
    up_axis: Axis | None = None


class Stack(NamedTuple):
    """Many clouds; `read(start, stop)` gives one piece for each in that range."""

    clouds: int
    read: Callable[[int, int], Iterator[Piece]]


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
