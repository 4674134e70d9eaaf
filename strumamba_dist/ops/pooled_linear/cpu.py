"""The pooled linear layer on a CPU.

Only one point of a patch wins each output, so the backward pass needs no matrix product.
"""

from typing import Any

import torch
from torch import Tensor

from strumamba_dist.ops.linear.cpu import linear
from strumamba_dist.ops.registry import KernelFunction, as_rows
from strumamba_dist.ops.simd.launch import Kernel
from strumamba_dist.ops.simd.memory import Floats, Rows, load, offset, read, store, write
from strumamba_dist.ops.simd.vectors import fma, full, where

_LANES = 32
# The patches are shared out in this many parts, each with its own sum of the weight's gradient.
_PARTS = 8


class _PooledLinear(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        patches = as_rows(x.reshape(-1, *x.shape[-2:]))
        features = as_rows(linear(patches, weight, None))
        pooled = x.new_empty(*x.shape[:-2], len(weight), dtype=torch.float32)
        winners = torch.empty_like(pooled)
        outputs = (t.view(-1, len(weight)) for t in (pooled, winners))
        _pool(len(patches), features, as_rows(bias), *outputs)
        ctx.save_for_backward(patches, as_rows(weight), winners)
        return pooled

    @staticmethod
    def backward(ctx: Any, d_pooled: Tensor) -> tuple[Tensor, ...]:
        patches, weight, winners = ctx.saved_tensors
        (_, points, inputs), d_pooled = patches.shape, d_pooled.contiguous()
        dx, parts = patches.new_empty(patches.shape), winners.new_empty(_PARTS, *weight.shape)
        tasks, scratch = _PARTS * -(-inputs // _LANES), 2 * _LANES * (points + len(weight))
        _backward(tasks, patches, weight, winners, d_pooled, dx, parts, scratch=scratch)
        d_bias = d_pooled.view(-1, len(weight)).sum(0)
        return dx.view(*d_pooled.shape[:-1], points, inputs), parts.sum(0), d_bias


pooled_linear = _PooledLinear.run


@Kernel
def _pool(patch, scratch, features: Rows, bias: Rows, pooled: Rows, winners: Rows):
    for c in range(0, features.columns, _LANES):
        best, winner = read(features, patch, 0, c, _LANES), full(0, _LANES)
        # Zero times a feature is NaN if that is not finite, and must not be lost.
        shift = read(bias, 0, 0, c, _LANES)
        for point in range(1, features.rows):
            value = read(features, patch, point, c, _LANES)
            winner, best = where(value > best, point, winner), where(value > best, value, best)
            shift = fma(value, 0, shift)
        write(pooled, 0, patch, c, best + shift)
        write(winners, 0, patch, c, winner)


@Kernel
def _backward(
    task, scratch, x: Rows, weight: Rows, winners: Floats, d_pooled: Floats, dx: Rows, parts: Rows
):
    part, c = task % _PARTS, task // _PARTS * _LANES
    outputs, zero = weight.rows, full(0, _LANES)
    weights, d_weights = scratch, offset(scratch, outputs * _LANES)
    values = offset(d_weights, outputs * _LANES)
    d_values = offset(values, x.rows * _LANES)
    for output in range(outputs):
        store(weights, output * _LANES, read(weight, 0, output, c, _LANES))
        store(d_weights, output * _LANES, zero)
    for patch in range(part * x.batch // _PARTS, (part + 1) * x.batch // _PARTS):
        for point in range(x.rows):
            store(values, point * _LANES, read(x, patch, point, c, _LANES))
            store(d_values, point * _LANES, zero)
        for output in range(outputs):
            upstream = d_pooled[patch * outputs + output]
            own, won = output * _LANES, int(winners[patch * outputs + output]) * _LANES
            d_weight = fma(load(values, won, _LANES), upstream, load(d_weights, own, _LANES))
            d_value = fma(load(weights, own, _LANES), upstream, load(d_values, won, _LANES))
            store(d_weights, own, d_weight)
            store(d_values, won, d_value)
        for point in range(x.rows):
            write(dx, patch, point, c, load(d_values, point * _LANES, _LANES))
    for output in range(outputs):
        write(parts, part, output, c, load(d_weights, output * _LANES, _LANES))
