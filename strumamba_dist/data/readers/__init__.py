"""Read point clouds and meshes from local paths and fsspec URLs. See docs/formats.md."""

from strumamba_dist.data.readers.cloud import Cloud
from strumamba_dist.data.readers.formats import is_point_file
from strumamba_dist.data.readers.options import ReadOptions
from strumamba_dist.data.readers.reading import (
    count_clouds,
    describe_file,
    read_chunks,
    read_clouds,
    read_points,
)

__all__ = [
    "Cloud",
    "ReadOptions",
    "count_clouds",
    "describe_file",
    "is_point_file",
    "read_chunks",
    "read_clouds",
    "read_points",
]
