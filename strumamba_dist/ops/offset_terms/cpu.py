"""The offset terms on a CPU. A vector holds 16 states, and no hidden value reaches memory.

The kernels see the terms as (blocks * batch, tokens * 2, states), and each hidden unit's weights
as five floats: three for the offset, the bias, and the second layer's.
"""

from typing import Any

import torch
from torch import Tensor

from strumamba_dist.ops.registry import KernelFunction, as_rows
from strumamba_dist.ops.simd.launch import Kernel
from strumamba_dist.ops.simd.memory import Floats, Rows, load, offset, read, store, write
from strumamba_dist.ops.simd.vectors import at_least, fma, full, inlined, total, where

_TASK_TOKENS = 64


class _OffsetTerms(KernelFunction):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, states: Tensor, *weights: Tensor) -> Tensor:
        first, bias, second = weights
        units = torch.cat([first, bias[:, None], second.reshape(-1, 1)], 1).float()
        inputs = tokens.float().contiguous(), as_rows(states.mT), units
        ctx.save_for_backward(*inputs)
        ctx.networks = second.shape
        (batch, length, _), count = tokens.shape, states.shape[1]
        terms = units.new_empty(len(second) // 2, batch, length, 2 * count)
        _forward(_tasks(tokens), *inputs, *second.shape, terms.view(-1, 2 * length, count))
        return terms

    @staticmethod
    def backward(ctx: Any, d_terms: Tensor) -> tuple[Tensor | None, ...]:
        tokens, planes, units = inputs = ctx.saved_tensors
        upstream = as_rows(d_terms.reshape(-1, 2 * tokens.shape[1], planes.shape[2]))
        parts = units.new_zeros(_tasks(tokens), *units.shape)
        _backward(len(parts), *inputs, *ctx.networks, upstream, parts, scratch=64 * _TASK_TOKENS)
        d_units = parts.sum(0)
        return None, None, d_units[:, :3], d_units[:, 3], d_units[:, 4].view(ctx.networks)


offset_terms = _OffsetTerms.run


def _tasks(tokens: Tensor) -> int:
    return len(tokens) * -(-tokens.shape[1] // _TASK_TOKENS)


@inlined
def _locate(task, length):
    tasks = -(-length // _TASK_TOKENS)
    first = task % tasks * _TASK_TOKENS
    return task // tasks, first, min(_TASK_TOKENS, length - first)


@inlined
def _offsets(token, planes, b, m):
    x, y, z = read(planes, b, 0, m, 16), read(planes, b, 1, m, 16), read(planes, b, 2, m, 16)
    return token[0] - x, token[1] - y, token[2] - z


@inlined
def _hidden(x, y, z, unit):
    return fma(x, unit[0], fma(y, unit[1], fma(z, unit[2], unit[3])))


@Kernel
def _forward(
    task, scratch, tokens: Floats, planes: Rows, units: Floats, count: int, width: int, terms: Rows
):
    length = terms.rows // 2
    b, first, some = _locate(task, length)
    for t in range(first, first + some):
        for m in range(0, planes.columns, 16):
            x, y, z = _offsets(offset(tokens, 3 * (b * length + t)), planes, b, m)
            for network in range(count):
                term = full(0, 16)
                for number in range(network * width, (network + 1) * width):
                    unit = offset(units, 5 * number)
                    term = fma(at_least(_hidden(x, y, z, unit), 0), unit[4], term)
                write(terms, network // 2 * planes.batch + b, 2 * t + network % 2, m, term)


@Kernel
def _backward(
    task,
    scratch,
    tokens: Floats,
    planes: Rows,
    units: Floats,
    count: int,
    width: int,
    d_terms: Rows,
    parts: Floats,
):
    length = d_terms.rows // 2
    b, first, some = _locate(task, length)
    for m in range(0, planes.columns, 16):
        for network in range(count):
            sequence = network // 2 * planes.batch + b
            for i in range(some):
                x, y, z = _offsets(offset(tokens, 3 * (b * length + first + i)), planes, b, m)
                upstream = read(d_terms, sequence, 2 * (first + i) + network % 2, m, 16)
                for place, vector in enumerate((x, y, z, upstream)):
                    store(scratch, 64 * i + 16 * place, vector)
            for number in range(network * width, (network + 1) * width):
                unit = offset(units, 5 * number)
                d_unit = offset(parts, 5 * (task * count * width + number))
                dx = dy = dz = d_bias = d_second = full(0, 16)
                for at in range(0, 64 * some, 64):
                    x, y = load(scratch, at, 16), load(scratch, at + 16, 16)
                    z = load(scratch, at + 32, 16)
                    hidden = _hidden(x, y, z, unit)
                    passed = where(hidden > 0, load(scratch, at + 48, 16), 0)
                    dx, dy, dz = fma(passed, x, dx), fma(passed, y, dy), fma(passed, z, dz)
                    d_bias, d_second = d_bias + passed, fma(passed, hidden, d_second)
                for place, vector in enumerate((dx, dy, dz, d_bias)):
                    d_unit[place] += total(vector) * unit[4]
                d_unit[4] += total(d_second)
