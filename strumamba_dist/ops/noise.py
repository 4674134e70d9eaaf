"""Random numbers as a pure function of each sample's seed.

A sample gets the same mask, augmentation and dropout on any device, in any batch and on any
rank. There is no generator state to save in a checkpoint or to replay in a CUDA graph.
"""

import math
import zlib

import torch
from torch import Tensor

_LOW_BITS = 0xFFFFFFFF


def stream_id(name: str) -> int:
    """Each use of randomness draws from a stream of its own."""
    return zlib.crc32(name.encode())


def uniform(seeds: Tensor, stream: int, *shape: int) -> Tensor:
    """Seeds (batch,), int64 in [0, 2**32) -> (batch, *shape), float32 in [0, 1)."""
    counters = torch.arange(math.prod(shape), device=seeds.device)
    bits = _scramble(_scramble(seeds ^ stream)[:, None] ^ _scramble(counters))
    return ((bits >> 8).float() / 2**24).view(-1, *shape)


def _scramble(bits: Tensor) -> Tensor:
    # A 32-bit xorshift-multiply hash. Both factors are under 2**31, so int64 never overflows.
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD & _LOW_BITS
    bits = (bits ^ (bits >> 15)) * 0x735A2D97 & _LOW_BITS
    return bits ^ (bits >> 15)
