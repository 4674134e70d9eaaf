"""Pieces shared by the kernels that compare distances.

Launch those with `enable_fp_fusion=False`: distances then round exactly as the reference's do.
"""

import triton
import triton.language as tl

INFINITY_KEY = tl.constexpr(0x7F800000)
LARGEST_INT = tl.constexpr(0x7FFFFFFF)


@triton.jit
def load_points(cloud_ptr, index, count):
    """Return x, y and z of a (count, 3) cloud at `index`, or zeros past its end."""
    pointers, exists = cloud_ptr + index.to(tl.int64) * 3, index < count
    x = tl.load(pointers, mask=exists, other=0.0)
    y = tl.load(pointers + 1, mask=exists, other=0.0)
    z = tl.load(pointers + 2, mask=exists, other=0.0)
    return x, y, z


@triton.jit
def squared_distance(first, second):
    dx, dy, dz = first[0] - second[0], first[1] - second[1], first[2] - second[2]
    return dx * dx + dy * dy + dz * dz


@triton.jit
def distance_key(first, second):
    """Return the squared distance's bits, which sort as it does; NaN counts as infinite.

    A warp reduces integers in one instruction.
    """
    bits = squared_distance(first, second).to(tl.uint32, bitcast=True)
    return tl.minimum(bits, INFINITY_KEY).to(tl.int32)


@triton.jit
def first_match(keys, wanted, index, axis: tl.constexpr):
    """Return the lowest index along `axis` whose key is `wanted`."""
    return tl.min(tl.where(keys == wanted, index, LARGEST_INT), axis)
