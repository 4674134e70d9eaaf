"""The norms on a CPU, in one pass over memory.

The kernels see x as (rows, width), with one row of what is added for each `group` of rows. They
take 16 rows at a time, whose statistics then fill one vector.
"""

import math
from typing import Any

import torch
from torch import Tensor

from strumamba_dist.ops.backend import product_type
from strumamba_dist.ops.norm.naive import EPSILON
from strumamba_dist.ops.registry import KernelFunction, as_matrix, as_rows
from strumamba_dist.ops.simd.functions import sixteen_totals
from strumamba_dist.ops.simd.launch import Kernel
from strumamba_dist.ops.simd.memory import Floats, Matrix, Rows, load, offset, read, store, write
from strumamba_dist.ops.simd.vectors import (
    at_least,
    fma,
    full,
    inlined,
    lane_numbers,
    single,
    square_root,
    where,
)

_TASK_ROWS = 128


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _Norm.run(x, None, weight, bias, 1, False, x.dtype)[1]


def add_and_norm(
    x: Tensor, added: Tensor | None, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    summed, normed = _Norm.run(x, added, weight, bias, 1, False, product_type(x))
    return x if added is None else summed, normed


def norm_and_relu(x: Tensor, shared: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
    rows = 1 if shared is None else x.shape[-2]
    return _Norm.run(x, shared, weight, bias, rows, True, product_type(x))[1]


class _Norm(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, added: Any, weight: Any, bias: Any, *options: Any) -> tuple:
        group, relu, dtype = options
        x, added = as_matrix(x), as_matrix(added)
        keeps_sum = added is not None and not relu
        summed = x.new_empty(x.shape, dtype=torch.result_type(x, added)) if keeps_sum else None
        normed = x.new_empty(x.shape, dtype=dtype)
        weights, width = (as_rows(weight), as_rows(bias)), x.shape[-1]
        rows, matrices = x.numel() // width, (x, added, summed, normed)
        each = group * max(1, _TASK_ROWS // group)
        statistics = x.new_empty(2, rows, dtype=torch.float32)
        ctx.tasks, ctx.layout = -(-rows // each), (each, group, relu)
        _forward(ctx.tasks, *ctx.layout, *weights, statistics, *matrices, scratch=_scratch(width))
        ctx.save_for_backward(*((summed, None) if keeps_sum else (x, added)), *weights, statistics)
        ctx.set_materialize_grads(False)
        return summed, normed

    @staticmethod
    def backward(ctx: Any, d_summed: Tensor | None, d_normed: Tensor | None) -> tuple:
        x, shared, *known = ctx.saved_tensors
        dx, width = x.new_empty(x.shape), x.shape[-1]
        d_shared = None if shared is None else shared.new_empty(shared.shape)
        matrices = x, shared, as_matrix(d_summed), as_matrix(d_normed), dx, d_shared
        parts = x.new_empty(ctx.tasks, 2, width, dtype=torch.float32)
        _backward(ctx.tasks, *ctx.layout, *known, *matrices, parts, scratch=_scratch(width))
        gradients = dx, dx if shared is None else d_shared, *parts.sum(0)
        wanted = zip(gradients, ctx.needs_input_grad, strict=False)
        return *(gradient if wants else None for gradient, wants in wanted), None, None, None


def _scratch(width: int) -> int:
    return 38 * (width + 32)


@inlined
def _lay_out(weight, bias, width, scratch):
    """The weights, the biases, ones under the columns that exist, and the memory that follows."""
    pitch = width + -width % 16
    scales, shifts, exists = scratch, offset(scratch, pitch), offset(scratch, 2 * pitch)
    for c in range(0, width, 16):
        ones = where(lane_numbers(16) < width - c, 1, 0)
        store(exists, c, ones)
        store(scales, c, read(weight, 0, 0, c, 16) if weight.columns else ones)
        store(shifts, c, read(bias, 0, 0, c, 16))
    return scales, shifts, exists, offset(scratch, 3 * pitch), pitch


@inlined
def _gather(x, added, group, first, count, values, pitch):
    """x + added, for `count` rows."""
    shared, place = divmod(first, group)
    for i in range(count):
        for c in range(0, pitch, 16):
            value = read(x, 0, first + i, c, 16)
            if added.columns:
                value += read(added, 0, shared, c, 16)
            store(values, i * pitch + c, value)
        shared, place = (shared + 1, 0) if place + 1 == group else (shared, place + 1)


@Kernel
def _forward(
    task,
    scratch,
    each: int,
    group: int,
    relu: int,
    weight: Rows,
    bias: Rows,
    statistics: Floats,
    x: Matrix,
    added: Matrix,
    summed: Matrix,
    normed: Matrix,
):
    scales, shifts, exists, values, pitch = _lay_out(weight, bias, x.columns, scratch)
    sums = offset(values, 16 * pitch)
    means, gains = offset(sums, 256), offset(sums, 272)
    floor, end = single(0 if relu else -math.inf), min((task + 1) * each, x.rows)
    for first in range(task * each, end, 16):
        count = min(16, end - first)
        _gather(x, added, group, first, count, values, pitch)
        for i in range(count):
            lanes = full(0, 16)
            for c in range(0, pitch, 16):
                lanes += load(values, i * pitch + c, 16)
            store(sums, 16 * i, lanes)
            for c in range(0, summed.columns, 16):
                write(summed, 0, first + i, c, load(values, i * pitch + c, 16))
        store(means, 0, sixteen_totals(sums) / x.columns)
        for i in range(count):
            lanes = full(0, 16)
            for c in range(0, pitch, 16):
                centred = fma(load(exists, c, 16), -means[i], load(values, i * pitch + c, 16))
                lanes = fma(centred, centred, lanes)
            store(sums, 16 * i, lanes)
        store(gains, 0, 1 / square_root(sixteen_totals(sums) / x.columns + EPSILON))
        for i in range(count):
            mean, gain = means[i], gains[i]
            statistics[first + i], statistics[x.rows + first + i] = mean, gain
            for c in range(0, pitch, 16):
                standard = (load(values, i * pitch + c, 16) - mean) * gain
                result = fma(standard, load(scales, c, 16), load(shifts, c, 16))
                write(normed, 0, first + i, c, at_least(result, floor))


@Kernel
def _backward(
    task,
    scratch,
    each: int,
    group: int,
    relu: int,
    weight: Rows,
    bias: Rows,
    statistics: Floats,
    x: Matrix,
    shared: Matrix,
    d_summed: Matrix,
    d_normed: Matrix,
    dx: Matrix,
    d_shared: Matrix,
    parts: Rows,
):
    scales, shifts, _, standards, pitch = _lay_out(weight, bias, x.columns, scratch)
    d_standards, d_group = offset(standards, 16 * pitch), offset(standards, 32 * pitch)
    d_scales, d_shifts = offset(d_group, pitch), offset(d_group, 2 * pitch)
    sums = offset(d_shifts, pitch)
    products = offset(sums, 256)
    zero, end = full(0, 16), min((task + 1) * each, x.rows)
    for c in range(0, 3 * pitch, 16):
        store(d_group, c, zero)
    for first in range(task * each, end, 16):
        count = min(16, end - first)
        _gather(x, shared, group, first, count, standards, pitch)
        for i in range(count):
            mean, gain = statistics[first + i], statistics[x.rows + first + i]
            level = slope = zero
            for c in range(0, pitch, 16):
                standard = (load(standards, i * pitch + c, 16) - mean) * gain
                scale, upstream = load(scales, c, 16), read(d_normed, 0, first + i, c, 16)
                if relu:
                    upstream = where(fma(standard, scale, load(shifts, c, 16)) <= 0, 0, upstream)
                store(d_scales, c, fma(upstream, standard, load(d_scales, c, 16)))
                store(d_shifts, c, upstream + load(d_shifts, c, 16))
                d_standard = upstream * scale
                store(standards, i * pitch + c, standard)
                store(d_standards, i * pitch + c, d_standard)
                level, slope = level + d_standard, fma(d_standard, standard, slope)
            store(sums, 16 * i, level)
            store(products, 16 * i, slope)
        store(sums, 0, sixteen_totals(sums) / x.columns)
        store(products, 0, sixteen_totals(products) / x.columns)
        for i in range(count):
            row = first + i
            for c in range(0, pitch, 16):
                fitted = fma(load(standards, i * pitch + c, 16), products[i], sums[i])
                result = (load(d_standards, i * pitch + c, 16) - fitted) * statistics[x.rows + row]
                if d_summed.columns:
                    result += read(d_summed, 0, row, c, 16)
                write(dx, 0, row, c, result)
                if d_shared.columns:
                    store(d_group, c, load(d_group, c, 16) + result)
            if d_shared.columns and (row + 1) % group == 0:
                for c in range(0, pitch, 16):
                    write(d_shared, 0, row // group, c, load(d_group, c, 16))
                    store(d_group, c, zero)
    for c in range(0, pitch, 16):
        write(parts, task, 0, c, load(d_scales, c, 16))
        write(parts, task, 1, c, load(d_shifts, c, 16))
