"""How a scan is cut into tiles and chunks."""

import torch
from torch import Tensor

# Rounding in a product of decays, and in the backward pass's running sums, grows with this.
LONGEST_KERNEL_CHUNK = 512
# Beyond these, more chunks only lengthen the sequential scan that joins them.
SHORTEST_CHUNK = 16
MOST_CHUNKS_TO_FILL = 256
# Three warps on each of a multiprocessor's four schedulers fit if each thread keeps to 168.
RESIDENT_WARPS = 12
REGISTERS = 168
H100_MULTIPROCESSORS = 132

# A CPU saves h this often, so that its backward pass recomputes inside the first-level cache.
CPU_CHUNK = 32
CPU_TASK_CHANNELS = 96


def tile_shape(states: int) -> tuple[int, int]:
    """Return the states and the channels that one program holds."""
    return (16, 64) if states <= 16 else (1 << (int(states) - 1).bit_length(), 32)


def chunk_length(x: Tensor, states: int) -> int:
    """Return the tokens in a chunk of x (batch, tokens, channels); the last may have fewer."""
    batch, tokens, channels = x.shape
    programs = batch * ceil_div(channels, tile_shape(states)[1])
    capacity = RESIDENT_WARPS * _multiprocessors(x)
    to_fill = min(capacity // programs, tokens // SHORTEST_CHUNK, MOST_CHUNKS_TO_FILL)
    # Chunks take an extra pass in each of forward and backward, which two do not pay for.
    chunks = max(to_fill if to_fill > 2 else 1, ceil_div(tokens, LONGEST_KERNEL_CHUNK))
    return ceil_div(tokens, chunks)


def entering_shape(x: Tensor, A: Tensor) -> tuple[int, ...]:
    """Return the shape of the saved states, (batch, chunks, *A.shape): none for a single chunk."""
    batch, tokens, _ = x.shape
    chunks = ceil_div(tokens, chunk_length(x, A.shape[1]))
    return (batch, chunks if chunks > 1 else 0, *A.shape)


def ceil_div(total: int, part: int) -> int:
    return (total + part - 1) // part


def _multiprocessors(x: Tensor) -> int:
    if x.is_cuda and torch.cuda.is_available():
        return torch.cuda.get_device_properties(x.device).multi_processor_count
    return H100_MULTIPROCESSORS
