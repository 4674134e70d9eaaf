"""What a user can say about how files are read, and the size limits."""

from typing import Literal

from pydantic import Field

from strumamba_dist.errors import UserError
from strumamba_dist.settings import Settings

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
        """Call before loading `size` bytes that cannot be read in pieces."""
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
