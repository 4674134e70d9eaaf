"""Functions of vectors for the kernels: exponentials, activations, and distances between points."""

import math
import operator

from strumamba_dist.ops.simd.memory import load
from strumamba_dist.ops.simd.vectors import (
    at_least,
    at_most,
    fma,
    halves,
    inlined,
    shifted_to_exponent,
    unzipped,
    where,
)

LOG2_E = math.log2(math.e)
# Adding this rounds to a whole number, and leaves its exponent field in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127


@inlined
def _power_of_two(z):
    """(s, f, p) with 2**z = s + s f p. The polynomial is Chebyshev's fit on [-0.5, 0.5]."""
    rounded = z + _ROUNDER
    f = z - (rounded - _ROUNDER)
    p = fma(fma(f, 0.00133813025, 0.00966636852), f, 0.0555038101)
    return shifted_to_exponent(rounded), f, fma(fma(p, f, 0.240223490), f, 0.693147181)


@inlined
def exp2_minus_one(z):
    """Accurate however small z is. It must be under 127."""
    s, f, p = _power_of_two(at_least(z, -60))
    return fma(s * f, p, s - 1)


@inlined
def exp(x):
    """Zero below about -87."""
    s, f, p = _power_of_two(at_most(at_least(x * LOG2_E, -127), 126))
    return fma(s * f, p, s)


@inlined
def sigmoid(x):
    # Not a denormal, which is slow, and exactly zero for padding.
    return where(x < -80, 0, 1 / (1 + exp(0 - x)))


@inlined
def silu_and_slope(x):
    s = sigmoid(x)
    value = x * s
    return value, fma(value, 1 - s, s)


@inlined
def softplus(x):
    w = exp(at_most(x, 0 - x))
    # log(1 + w) = 2 atanh(s), with s at most a third.
    s = w / (2 + w)
    q = s * s
    p = fma(fma(fma(q, 0.342036194, 0.395931857), q, 0.666758487), q, 1.99999968)
    return fma(s, p, at_least(x, 0))


@inlined
def folded(vector):
    """The sum of the two halves: half as many lanes."""
    low, high = halves(vector)
    return low + high


def _across_sixteen(combine):
    """Lane i of the result combines the ith vector of 16 lanes in memory, and no other."""

    @inlined
    def pair(first, second):
        even, odd = unzipped(first, second)
        return combine(even, odd)

    @inlined
    def four(vectors, at):
        low = pair(load(vectors, at, 16), load(vectors, at + 16, 16))
        return pair(low, pair(load(vectors, at + 32, 16), load(vectors, at + 48, 16)))

    @inlined
    def sixteen(vectors):
        low = pair(four(vectors, 0), four(vectors, 64))
        return pair(low, pair(four(vectors, 128), four(vectors, 192)))

    return sixteen


sixteen_totals, sixteen_maxima = _across_sixteen(operator.add), _across_sixteen(at_least)


@inlined
def copy_planes(points, n, planes, padded):
    """(n, 3) -> x, y and z as (3, padded). The padding is NaN, which comparisons pass over."""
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
