"""The noise on a CPU, in one pass."""

import torch
from torch import Tensor

from strumamba_dist.ops.noise.naive import scramble
from strumamba_dist.ops.simd.launch import Kernel
from strumamba_dist.ops.simd.memory import Floats, Indices
from strumamba_dist.ops.simd.vectors import inlined

_TASK_SEEDS = 4096
_scramble = inlined(scramble)


def uniform(seeds: Tensor, stream: int, count: int) -> Tensor:
    numbers, batch = seeds.new_empty(len(seeds), count, dtype=torch.float32), len(seeds)
    _draw(-(-batch // _TASK_SEEDS), seeds.contiguous(), batch, stream, count, numbers)
    return numbers


@Kernel
def _draw(task, scratch, seeds: Indices, batch: int, stream: int, count: int, numbers: Floats):
    for counter in range(count):
        salt = _scramble(counter)
        for b in range(task * _TASK_SEEDS, min((task + 1) * _TASK_SEEDS, batch)):
            bits = _scramble(_scramble(seeds[b] ^ stream) ^ salt)
            numbers[b * count + counter] = (bits >> 8) / 2**24
