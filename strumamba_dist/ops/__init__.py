"""The scan and the point operations: each has a definition, a CPU and a GPU kernel."""

from strumamba_dist.ops.backend import Backend, use_backend
from strumamba_dist.ops.chamfer import chamfer_distance
from strumamba_dist.ops.neighbours import nearest_neighbours
from strumamba_dist.ops.sampling import farthest_points
from strumamba_dist.ops.scan import gated_scan, structural_scan

__all__ = [
    "Backend",
    "chamfer_distance",
    "farthest_points",
    "gated_scan",
    "nearest_neighbours",
    "structural_scan",
    "use_backend",
]
