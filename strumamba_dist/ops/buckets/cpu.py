"""A level of the tree on a CPU, by NumPy's vectorised sort of keys that carry their places."""

import torch
from torch import Tensor

from strumamba_dist.ops.simd.launch import Kernel
from strumamba_dist.ops.simd.memory import Floats, Indices, offset
from strumamba_dist.ops.simd.vectors import bits_of_float, single


def sort_parts(members: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    parts, size = members.shape
    members, points = members.contiguous(), points.float().contiguous()
    keys, sorted_points = torch.empty_like(members), torch.empty_like(points)
    _make_keys(parts, points, size, keys)
    keys.numpy().sort()
    _follow_keys(parts, members, points, size, keys, sorted_points)
    return keys, sorted_points


@Kernel
def _make_keys(part, scratch, points: Floats, size: int, keys: Indices):
    own = offset(points, 3 * part * size)
    low = high = own[0], own[1], own[2]
    for i in range(3, 3 * size, 3):
        low = min(low[0], own[i]), min(low[1], own[i + 1]), min(low[2], own[i + 2])
        high = max(high[0], own[i]), max(high[1], own[i + 1]), max(high[2], own[i + 2])
    x, y, z = high[0] - low[0], high[1] - low[1], high[2] - low[2]
    longest = 2 if z > max(x, y) else 1 if y > x else 0
    for i in range(size):
        # Adding zero joins -0 to 0. With a negative one's bits flipped, floats sort as integers.
        bits = bits_of_float(own[3 * i + longest] + single(0))
        keys[part * size + i] = (bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32 | i


@Kernel
def _follow_keys(
    part, scratch, members: Indices, points: Floats, size: int, keys: Indices, sorted_points: Floats
):
    """Each key is replaced by its member."""
    for place in range(part * size, (part + 1) * size):
        source = part * size + (keys[place] & 0xFFFFFFFF)
        keys[place] = members[source]
        for axis in range(3):
            sorted_points[3 * place + axis] = points[3 * source + axis]
