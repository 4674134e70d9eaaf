"""Points as three planes, x then y then z, for the kernels that measure distances."""

import math

from strumamba_dist.ops.simd.memory import load
from strumamba_dist.ops.simd.vectors import inlined


@inlined
def copy_planes(points, n, planes, padded):
    """(n, 3) -> (3, padded). The padding is NaN, which every comparison passes over."""
    for i in range(n):
        for axis in range(3):
            planes[axis * padded + i] = points[3 * i + axis]
    for i in range(n, padded):
        planes[i] = planes[padded + i] = planes[2 * padded + i] = math.nan


@inlined
def squares_to(planes, padded, i, x, y, z, lanes):
    """From (x, y, z) to the points from i on, rounded exactly as `pairwise_squares` rounds."""
    dx = load(planes, i, lanes) - x
    dy = load(planes, padded + i, lanes) - y
    dz = load(planes, 2 * padded + i, lanes) - z
    return dx * dx + dy * dy + dz * dz
