"""The neighbour mean on a CPU. The indices must be valid: they are not checked."""

from typing import Any

import torch
from torch import Tensor

from strumamba_dist.ops.registry import KernelFunction, as_rows
from strumamba_dist.ops.simd.launch import Kernel
from strumamba_dist.ops.simd.memory import Floats, Indices, Rows, load, read, store, write
from strumamba_dist.ops.simd.vectors import fma, full, total

_LANES, _TASK_ROWS = 32, 128


class _NeighbourMean(KernelFunction):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weights: Tensor, neighbours: Tensor) -> Tensor:
        inputs = as_rows(features), weights.float().contiguous(), neighbours.contiguous()
        ctx.save_for_backward(*inputs)
        batch, queries, k = neighbours.shape
        means = features.new_empty(batch, queries, features.shape[2])
        _forward(batch * -(-queries // _TASK_ROWS), *inputs, k, means)
        return means

    @staticmethod
    def backward(ctx: Any, d_means: Tensor) -> tuple[Tensor | None, ...]:
        features, weights, _ = inputs = ctx.saved_tensors
        batch, n, channels = features.shape
        gradients = features.new_empty(features.shape), torch.empty_like(weights)
        scratch = n * (channels + -channels % _LANES)
        _backward(batch, *inputs, weights.shape[2], as_rows(d_means), *gradients, scratch=scratch)
        return *gradients, None


neighbour_mean = _NeighbourMean.run


@Kernel
def _forward(task, scratch, features: Rows, weights: Floats, index: Indices, k: int, means: Rows):
    tasks = -(-means.rows // _TASK_ROWS)
    b, first = task // tasks, task % tasks * _TASK_ROWS
    for row in range(first, min(first + _TASK_ROWS, means.rows)):
        start = (b * means.rows + row) * k
        for c in range(0, means.columns, _LANES):
            mean = full(0, _LANES)
            for i in range(start, start + k):
                mean = fma(read(features, b, index[i], c, _LANES), weights[i], mean)
            write(means, b, row, c, mean)


@Kernel
def _backward(
    b,
    sums,
    features: Rows,
    weights: Floats,
    index: Indices,
    k: int,
    d_means: Rows,
    d_features: Rows,
    d_weights: Floats,
):
    pitch = features.columns + -features.columns % _LANES
    for at in range(0, features.rows * pitch, _LANES):
        store(sums, at, full(0, _LANES))
    for row in range(d_means.rows):
        start = (b * d_means.rows + row) * k
        for i in range(start, start + k):
            source, weight, products = index[i], weights[i], full(0, _LANES)
            for c in range(0, pitch, _LANES):
                upstream, at = read(d_means, b, row, c, _LANES), source * pitch + c
                products = fma(upstream, read(features, b, source, c, _LANES), products)
                store(sums, at, fma(upstream, weight, load(sums, at, _LANES)))
            d_weights[i] = total(products)
    for row in range(features.rows):
        for c in range(0, pitch, _LANES):
            write(d_features, b, row, c, load(sums, row * pitch + c, _LANES))
