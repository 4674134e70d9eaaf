"""The channel map on a CPU, in one pass over memory."""

from typing import Any

import torch
from torch import Tensor

from strumamba_dist.ops.registry import KernelFunction, as_matrix, as_rows
from strumamba_dist.ops.simd.functions import sigmoid, silu_and_slope
from strumamba_dist.ops.simd.launch import Kernel
from strumamba_dist.ops.simd.memory import Matrix, Rows, load, offset, read, store, write
from strumamba_dist.ops.simd.vectors import fma, full

_LANES, _TASK_ROWS = 32, 64


class _ChannelMap(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        inputs = as_matrix(x), as_rows(scale), as_rows(bias)
        ctx.save_for_backward(*inputs)
        y = x.new_empty(x.shape)
        _forward(_tasks(x), *inputs, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        x, scale, bias = ctx.saved_tensors
        tasks, channels = _tasks(x), x.shape[-1]
        dx, parts = x.new_empty(dy.shape), x.new_empty(tasks, 2, channels, dtype=torch.float32)
        scratch = 2 * (channels + _LANES)
        _backward(tasks, x, scale, bias, as_matrix(dy), dx, parts, scratch=scratch)
        return dx, *parts.sum(0)


channel_map = _ChannelMap.run


def _tasks(x: Tensor) -> int:
    return -(-x.numel() // (x.shape[-1] * _TASK_ROWS))


@Kernel
def _forward(task, scratch, x: Matrix, scale: Rows, bias: Rows, y: Matrix):
    for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, x.rows)):
        for c in range(0, x.columns, _LANES):
            factor, shift = read(scale, 0, 0, c, _LANES), read(bias, 0, 0, c, _LANES)
            mapped = fma(read(x, 0, row, c, _LANES), factor, shift)
            write(y, 0, row, c, mapped * sigmoid(mapped))


@Kernel
def _backward(
    task, d_scale, x: Matrix, scale: Rows, bias: Rows, dy: Matrix, dx: Matrix, parts: Rows
):
    pitch = x.columns + -x.columns % _LANES
    d_bias = offset(d_scale, pitch)
    for c in range(0, 2 * pitch, _LANES):
        store(d_scale, c, full(0, _LANES))
    for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, x.rows)):
        for c in range(0, x.columns, _LANES):
            value, factor = read(x, 0, row, c, _LANES), read(scale, 0, 0, c, _LANES)
            _, slope = silu_and_slope(fma(value, factor, read(bias, 0, 0, c, _LANES)))
            d_mapped = read(dy, 0, row, c, _LANES) * slope
            write(dx, 0, row, c, d_mapped * factor)
            store(d_scale, c, fma(d_mapped, value, load(d_scale, c, _LANES)))
            store(d_bias, c, d_mapped + load(d_bias, c, _LANES))
    for c in range(0, x.columns, _LANES):
        write(parts, task, 0, c, load(d_scale, c, _LANES))
        write(parts, task, 1, c, load(d_bias, c, _LANES))
