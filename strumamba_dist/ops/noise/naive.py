"""The noise's definition."""

import torch
from torch import Tensor

_LOW_BITS = 0xFFFFFFFF


def uniform(seeds: Tensor, stream: int, count: int) -> Tensor:
    """(batch,) -> (batch, count)."""
    counters = torch.arange(count, device=seeds.device)
    bits = scramble(scramble(seeds ^ stream)[:, None] ^ scramble(counters))
    return (bits >> 8).float() / 2**24


def scramble(bits: Tensor) -> Tensor:
    # A 32-bit xorshift-multiply hash. Both factors are under 2**31, so int64 never overflows.
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD & _LOW_BITS
    bits = (bits ^ (bits >> 15)) * 0x735A2D97 & _LOW_BITS
    return bits ^ (bits >> 15)
