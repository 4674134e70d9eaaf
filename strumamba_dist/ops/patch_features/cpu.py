"""The patch features on a CPU, a patch at a time inside the cache.

A vector holds one feature of 32 points, so that norms need no sums across lanes.
"""

import math

import torch
from torch import Tensor

from strumamba_dist.ops.norm.naive import EPSILON
from strumamba_dist.ops.patch_features.naive import PointNetWeights
from strumamba_dist.ops.simd.functions import sixteen_maxima
from strumamba_dist.ops.simd.launch import Kernel
from strumamba_dist.ops.simd.machine_code import has_wide_registers
from strumamba_dist.ops.simd.memory import Floats, Rows, load, offset, read, store, write
from strumamba_dist.ops.simd.vectors import (
    at_least,
    fma,
    full,
    halves,
    inlined,
    square_root,
    stay_apart,
    total,
)

_LANES, _TASK_PATCHES = 32, 4
IS_WIDE = has_wide_registers()
# Of a product's eight sums, which must all fit in registers.
_SUM_LANES = _LANES if IS_WIDE else 8


def patch_features(offsets: Tensor, w: PointNetWeights) -> Tensor:
    (batch, tokens, points, _), narrow = offsets.shape, len(w.first)
    features = offsets.new_empty(batch * tokens, len(w.last), dtype=torch.float32)
    weights = (t.float().contiguous() for t in w._replace(from_pooled=w.from_pooled.T))
    widest = max(len(w.own), len(w.last)) + _LANES
    scratch = _LANES * (narrow * -(-points // _LANES) + widest + 32) + 4 * widest
    tasks, sizes = -(-len(features) // _TASK_PATCHES), (points, narrow)
    _embed(tasks, offsets.float().contiguous(), *sizes, features, *weights, scratch=scratch)
    return features.view(batch, tokens, -1)


@inlined
def _eight_outputs(matrix, first, outputs, values, inputs, results):
    """Rows of the matrix times the values. Rows past the last repeat it."""
    stay_apart()
    w0, w1 = _row(matrix, first, outputs, inputs), _row(matrix, first + 1, outputs, inputs)
    w2, w3 = _row(matrix, first + 2, outputs, inputs), _row(matrix, first + 3, outputs, inputs)
    w4, w5 = _row(matrix, first + 4, outputs, inputs), _row(matrix, first + 5, outputs, inputs)
    w6, w7 = _row(matrix, first + 6, outputs, inputs), _row(matrix, first + 7, outputs, inputs)
    for lane in range(0, _LANES, _SUM_LANES):
        # Eight sums by name, since only so do they stay in registers.
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = full(0, _SUM_LANES)
        for i in range(inputs):
            x = load(values, i * _LANES + lane, _SUM_LANES)
            s0, s1, s2 = fma(x, w0[i], s0), fma(x, w1[i], s1), fma(x, w2[i], s2)
            s3, s4, s5 = fma(x, w3[i], s3), fma(x, w4[i], s4), fma(x, w5[i], s5)
            s6, s7 = fma(x, w6[i], s6), fma(x, w7[i], s7)
        for place, vector in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
            store(results, place * _LANES + lane, vector)


@inlined
def _row(matrix, row, rows, columns):
    return offset(matrix, min(row, rows - 1) * columns)


@inlined
def _pool_product(matrix, outputs, values, inputs, maxima, tile):
    """Raise `maxima` to each output's largest value over the lanes."""
    for first in range(0, outputs, 16):
        _eight_outputs(matrix, first, outputs, values, inputs, tile)
        _eight_outputs(matrix, first + 8, outputs, values, inputs, offset(tile, 8 * _LANES))
        for i in range(16):
            low, high = halves(load(tile, i * _LANES, _LANES))
            store(tile, 16 * i, at_least(low, high))
        store(maxima, first, at_least(sixteen_maxima(tile), load(maxima, first, 16)))


@inlined
def _norm_and_relu(values, count, bias, scale, shift):
    """Of values + bias, in place. Returns zero, or NaN if a point's features are not finite."""
    sums = squares = full(0, _LANES)
    for i in range(count):
        value = load(values, i * _LANES, _LANES) + bias[i]
        store(values, i * _LANES, value)
        sums += value
    mean = sums / count
    for i in range(count):
        centred = load(values, i * _LANES, _LANES) - mean
        squares = fma(centred, centred, squares)
    gain = 1 / square_root(squares / count + EPSILON)
    for i in range(count):
        standard = (load(values, i * _LANES, _LANES) - mean) * gain
        store(values, i * _LANES, at_least(fma(standard, scale[i], shift[i]), 0))
    return total(squares * 0)


@inlined
def _fill(target, count, value):
    for i in range(0, count, 16):
        store(target, i, full(value, 16))


@Kernel
def _embed(
    task,
    scratch,
    offsets: Floats,
    points: int,
    n: int,
    features: Rows,
    first: Floats,
    first_bias: Floats,
    narrow_scale: Floats,
    narrow_shift: Floats,
    to_pooled: Floats,
    to_pooled_bias: Floats,
    from_pooled: Rows,
    wide_bias: Rows,
    own: Floats,
    wide_scale: Floats,
    wide_shift: Floats,
    last: Floats,
    last_bias: Rows,
):
    """`n` is the narrow width, and `from_pooled` is transposed."""
    pooled_width, wide_width, width = from_pooled.rows, from_pooled.columns, features.columns
    widest = max(wide_width, width) + _LANES
    tile, narrow = scratch, offset(scratch, 16 * _LANES)
    wide = offset(narrow, n * (points + -points % _LANES))
    maxima = offset(wide, widest * _LANES)
    shared = offset(maxima, widest)
    for patch in range(task * _TASK_PATCHES, min((task + 1) * _TASK_PATCHES, features.rows)):
        poison = full(0, 16)
        _fill(maxima, pooled_width, -math.inf)
        for start in range(0, points, _LANES):
            for lane in range(_LANES):  # the last point again changes no maximum
                point = offset(offsets, 3 * (patch * points + min(start + lane, points - 1)))
                for axis in range(3):
                    tile[axis * _LANES + lane] = point[axis]
            x, y = load(tile, 0, _LANES), load(tile, _LANES, _LANES)
            z, some = load(tile, 2 * _LANES, _LANES), offset(narrow, start * n)
            for i in range(n):
                row = offset(first, 3 * i)
                store(some, i * _LANES, fma(x, row[0], fma(y, row[1], z * row[2])))
            poison += _norm_and_relu(some, n, first_bias, narrow_scale, narrow_shift)
            _pool_product(to_pooled, pooled_width, some, n, maxima, tile)

        for c in range(0, wide_width, 64):
            store(shared, c, read(wide_bias, 0, 0, c, 64))
        for i in range(pooled_width):
            pooled = maxima[i] + to_pooled_bias[i]
            for c in range(0, wide_width, 64):
                store(shared, c, fma(read(from_pooled, 0, i, c, 64), pooled, load(shared, c, 64)))

        _fill(maxima, width, -math.inf)
        for start in range(0, points, _LANES):
            for i in range(0, wide_width, 8):
                _eight_outputs(
                    own, i, wide_width, offset(narrow, start * n), n, offset(wide, i * _LANES)
                )
            poison += _norm_and_relu(wide, wide_width, shared, wide_scale, wide_shift)
            _pool_product(last, width, wide, wide_width, maxima, tile)
        for c in range(0, width, 16):
            result = load(maxima, c, 16) + read(last_bias, 0, 0, c, 16)
            write(features, 0, patch, c, result + poison)
