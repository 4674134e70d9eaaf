"""Distributed pretraining of the StruMamba3D encoder on point clouds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from strumamba_dist.common.errors import UserError
    from strumamba_dist.data.readers import read_points
    from strumamba_dist.jobs.load import load

__all__ = ["UserError", "load", "read_points"]

_HOMES = {"UserError": "common.errors", "load": "jobs.load", "read_points": "data.readers"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without PyTorch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
