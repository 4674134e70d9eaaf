"""Which columns of a table hold the coordinates and the labels."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.readers.contents import DEGREE, FOOT, METRE, ReadOptions, Unit, Units

LABEL_NAMES = (
    *("label", "labels", "pid", "part", "partid", "seg", "segment", "labelseg", "pointlabels"),
    *("semantic", "semanticlabel", "class", "classid", "scalarlabel"),
)

_LONGEST_NAME = 100
_HEIGHTS = ("z", "elevation", "elev", "height", "altitude", "alt", "h")
_GEOGRAPHIC = (("lon", "long", "lng", "longitude"), ("lat", "latitude"), _HEIGHTS)
_AXIS_NAMES = (
    (("x",), ("y",), _HEIGHTS),
    *(
        tuple((pattern.format(axis),) for axis in "xyz")
        for pattern in ("pos{}", "position{}", "point{}", "coord{}", "{}coord", "{}pos", "p{}")
    ),
    (("points0",), ("points1",), ("points2",)),  # ParaView
    (("easting", "east", "e"), ("northing", "north", "n"), _HEIGHTS),
    _GEOGRAPHIC,
)
_UNITS = {
    **dict.fromkeys(("m", "metre", "metres", "meter", "meters"), METRE),
    **dict.fromkeys(("deg", "degree", "degrees", "°"), DEGREE),
    **dict.fromkeys(("ft", "foot", "feet"), FOOT),
    "km": Unit("kilometre", 1e3),
    "cm": Unit("centimetre", 1e-2),
    "mm": Unit("millimetre", 1e-3),
}
_UNIT_SUFFIX = re.compile(rf"(?:\s*[(\[](.*)[)\]]|[\s_/]+({'|'.join(_UNITS)}))$")


class Columns(NamedTuple):
    """Positions in a table's row."""

    xyz: tuple[int, ...]
    label: int | None
    units: Units

    @property
    def chosen(self) -> tuple[int, ...]:
        return self.xyz if self.label is None else (*self.xyz, self.label)

    def chunk(self, column: Callable[[int], np.ndarray]) -> Cloud:
        """Gather the chosen columns; `column(i)` gives the i-th."""
        with np.errstate(invalid="ignore"):  # signalling NaNs warn when cast
            points = np.stack([column(index) for index in self.xyz], axis=-1, dtype=np.float64)
        return Cloud(points, None if self.label is None else column(self.label))

    def cloud_of_chosen(self, values: np.ndarray) -> Cloud:
        """From the values of the `chosen` columns only, row after row."""
        rows = values.reshape(-1, len(self.chosen))
        return Cloud(rows[:, :3], None if self.label is None else rows[:, 3])

    def cloud_of_rows(self, rows: np.ndarray) -> Cloud:
        """Gather the chosen columns from records (n,) or from a matrix (n, columns)."""
        if names := rows.dtype.names:
            return self.chunk(lambda index: rows[names[index]])
        points = rows[:, :3] if self.xyz == (0, 1, 2) else rows[:, self.xyz]
        return Cloud(points, None if self.label is None else rows[:, self.label])


XYZ = Columns((0, 1, 2), None, Units())


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`//X [m]` and `"x"` are both `x`."""
    return re.sub(r"[\W_]", "", _UNIT_SUFFIX.sub("", name.strip().lower()[:_LONGEST_NAME]))


def find_axes(names: Sequence[str]) -> tuple[int, ...] | None:
    """The positions of x, y and z among column names, if all three are there."""
    plain = [plain_name(name) for name in names]
    for axes in _AXIS_NAMES:
        found = [next((name for name in known if name in plain), None) for known in axes]
        if None in found:
            continue
        if twice := [name for name in found if name and plain.count(name) > 1]:
            raise UserError(f"two columns are named {twice[0]}; choose with the option xyz_columns")
        return tuple(plain.index(name) for name in found if name)
    return None


def names_an_axis(name: str) -> bool:
    plain = plain_name(name)
    return any(plain in known for axes in _AXIS_NAMES for known in axes)


def choose_columns(names: Sequence[str] | None, width: int, options: ReadOptions) -> Columns:
    """Go by the options, then by the names; a table without names starts with x, y and z."""
    if width < 3:
        raise UserError(f"it has {width} column(s), and points need three")
    xyz: tuple[int, ...] | None = (0, 1, 2)
    if options.xyz_columns:
        xyz = tuple(position(key, names, width, "xyz_columns") for key in options.xyz_columns)
    elif names:
        xyz = find_axes(names)
    if xyz is None:
        raise UserError(
            f"found no x, y and z among the columns {listed(names or ())}; "
            "name them with the option xyz_columns"
        )
    label = choose_label(names, width, options)
    if label in xyz:
        raise UserError(f"label_column={options.label_column} is one of the coordinates")
    return Columns(xyz, label, _stated_units([names[i] for i in xyz]) if names else Units())


def choose_label(names: Sequence[str] | None, width: int, options: ReadOptions) -> int | None:
    if not options.labels:
        return None
    if options.label_column is not None:
        return position(options.label_column, names, width, "label_column")
    plain = [plain_name(name) for name in names or ()]
    return next((plain.index(name) for name in LABEL_NAMES if name in plain), None)


def position(key: int | str, names: Sequence[str] | None, width: int, option: str) -> int:
    if isinstance(key, int):
        if -width <= key < width:
            return key % width
    elif names:
        for spell in (str, plain_name):
            if spell(key) in (spelt := [spell(name) for name in names]):
                return spelt.index(spell(key))
    columns = listed(names) if names else f"0 to {width - 1}"
    raise UserError(f"the option {option} asks for {key!r}, but the columns are {columns}")


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:30]) for name in names[:12]) + (", ..." if names[12:] else "")


def _stated_units(axis_names: list[str]) -> Units:
    suffixes = [_UNIT_SUFFIX.search(name.strip().lower()) for name in axis_names]
    x, y, z = (_UNITS.get(suffix[1] or suffix[2]) if suffix else None for suffix in suffixes)
    if x and y and x != y:
        raise UserError(f"x is in {x.name} but y is in {y.name}")
    return Units(DEGREE if plain_name(axis_names[0]) in _GEOGRAPHIC[0] else x or y, z)
