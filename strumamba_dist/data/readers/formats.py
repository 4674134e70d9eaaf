"""Which module reads which suffix. A module is imported only when its format is met."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from strumamba_dist.common.errors import UserError
from strumamba_dist.common.storage import Location
from strumamba_dist.data.readers.contents import Contents, Source


class Format(NamedTuple):
    name: str
    module: str
    function: str = "read"
    may_stack: bool = False

    def read(self, source: Source) -> Contents:
        module = import_module(f"{__package__}.{self.module}")
        read: Callable[[Source], Contents] = getattr(module, self.function)
        return read(source)


FORMATS = {
    ".ply": Format("PLY", "ply"),
    ".pcd": Format("PCD", "pcd"),
    ".las": Format("LAS", "las"),
    ".laz": Format("LAZ", "las"),
    ".e57": Format("E57", "e57"),
    ".off": Format("OFF", "off"),
    ".obj": Format("OBJ", "obj"),
    ".stl": Format("STL", "stl"),
    ".glb": Format("GLB", "glb"),
    **dict.fromkeys(
        (".xyz", ".xyzn", ".xyzrgb", ".pts", ".csv", ".tsv", ".txt", ".asc"), Format("text", "text")
    ),
    ".bin": Format("lidar sweep", "sweep"),
    ".npy": Format("NPY", "npy", may_stack=True),
    ".npz": Format("NPZ", "npy", "read_archive", may_stack=True),
    **dict.fromkeys((".h5", ".hdf5"), Format("HDF5", "hdf5", may_stack=True)),
}


def is_point_file(name: Location) -> bool:
    """Whether the suffix, in any case, is one that is read."""
    return _suffix(name) in FORMATS


def format_of(name: Location) -> Format:
    if not is_point_file(name):
        raise UserError(
            f"{os.fspath(name)}: not a point file; the suffixes are {' '.join(FORMATS)}"
        )
    return FORMATS[_suffix(name)]


def _suffix(name: Location) -> str:
    return os.path.splitext(name)[1].lower()
