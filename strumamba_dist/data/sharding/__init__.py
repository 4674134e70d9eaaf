"""Shard sets: their format, and writing, reading and caching them. See docs/shard-format.md."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    # Imported on first use: a job that only reads shards would wait a tenth of a second for them.
    if name not in ("ShardConfig", "write_shard_set"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.build"), name)
