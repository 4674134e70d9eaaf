"""The `key=value` options of `strumamba shard`."""

from typing import Any

from pydantic import Field

from strumamba_dist.data.readers import ReadOptions
from strumamba_dist.data.readers.contents import Axis


class ShardConfig(ReadOptions):
    recipe: str = "auto"  # a recipe's name, the path of a YAML file, or "none"
    up_axis: Axis | None = None  # of the source; else the recipe's, the format's, or z
    class_folders: bool = True  # whether a user's folders name classes
    tile_size: float | None = Field(
        default=None, gt=0
    )  # the side of a square column, in source units
    tile_points: int | None = Field(default=None, gt=0)  # the most points in a tile
    keep_points: int | None = Field(
        default=None, gt=0
    )  # larger clouds and tiles are thinned to this
    min_points: int = Field(default=1, gt=0)  # smaller ones are left out, and reported
    shard_mb: float = Field(default=64, gt=0, le=1024)
    max_bad_share: float = Field(default=0.2, ge=0, le=1)
    workers: int | None = Field(default=None, gt=0)  # every CPU of the cluster if not given
    overwrite: bool = False

    @property
    def shard_bytes(self) -> int:
        return max(1, int(self.shard_mb * 2**20))

    @property
    def cuts_tiles(self) -> bool:
        return self.tile_size is not None or self.tile_points is not None

    def content_settings(self) -> dict[str, Any]:
        """The settings that decide what is written. The recipe counts by what it says."""
        return self.model_dump(
            mode="json", exclude={"recipe", "max_bad_share", "workers", "overwrite"}
        )
