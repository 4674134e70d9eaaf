"""How a scan is cut into tiles and chunks."""

import torch
from torch import Tensor

# Rounding in a product of decays, and in the backward pass's running sums, grows with these.
LONGEST_KERNEL_CHUNK = 512
LONGEST_REFERENCE_CHUNK = 128
SHORTEST_CHUNK = 16
# Three warps on each of a multiprocessor's four schedulers fit if each thread keeps to 168.
RESIDENT_WARPS = 12
REGISTERS = 168
H100_MULTIPROCESSORS = 132


def tile_shape(states: int) -> tuple[int, int]:
    """Return the states and the channels that one program holds."""
    return (16, 64) if states <= 16 else (1 << (int(states) - 1).bit_length(), 32)


def chunk_length(x: Tensor, states: int, backend: str) -> int:
    """Return the tokens in a chunk of x (batch, tokens, channels); the last may have fewer."""
    batch, tokens, channels = x.shape
    if backend == "torch":
        return ceil_div(tokens, ceil_div(tokens, LONGEST_REFERENCE_CHUNK))
    programs = batch * ceil_div(channels, tile_shape(states)[1])
    to_fill = min(RESIDENT_WARPS * _multiprocessors(x) // programs, tokens // SHORTEST_CHUNK)
    # Chunks take an extra pass in each of forward and backward, which two do not pay for.
    chunks = max(to_fill if to_fill > 2 else 1, ceil_div(tokens, LONGEST_KERNEL_CHUNK))
    return ceil_div(tokens, chunks)


def entering_shape(x: Tensor, A: Tensor, backend: str) -> tuple[int, ...]:
    """Return (batch, chunks, *A.shape), with no chunks if h0 enters the only one."""
    chunks = ceil_div(x.shape[1], chunk_length(x, A.shape[1], backend))
    return (x.shape[0], chunks if chunks > 1 else 0, *A.shape)


def ceil_div(total: int, part: int) -> int:
    return (total + part - 1) // part


def _multiprocessors(x: Tensor) -> int:
    if x.is_cuda and torch.cuda.is_available():
        return torch.cuda.get_device_properties(x.device).multi_processor_count
    return H100_MULTIPROCESSORS
