"""How a scan is cut into tiles and chunks."""

import torch
from torch import Tensor

# Rounding in a product of decays, and in the backward pass's running sums, grows with these.
LONGEST_KERNEL_CHUNK = 512
LONGEST_REFERENCE_CHUNK = 128
# Beyond these, more chunks only lengthen the sequential scan that joins them.
SHORTEST_CHUNK = 16
MOST_CHUNKS_TO_FILL = 256
# The reference saves h this often, so that its backward pass recomputes inside the cache.
SEGMENT = 16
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
    capacity = RESIDENT_WARPS * _multiprocessors(x)
    to_fill = min(capacity // programs, tokens // SHORTEST_CHUNK, MOST_CHUNKS_TO_FILL)
    # Chunks take an extra pass in each of forward and backward, which two do not pay for.
    chunks = max(to_fill if to_fill > 2 else 1, ceil_div(tokens, LONGEST_KERNEL_CHUNK))
    return ceil_div(tokens, chunks)


def entering_shape(x: Tensor, A: Tensor, backend: str) -> tuple[int, ...]:
    """Return the shape of the saved states, (batch, pieces, *A.shape).

    The reference saves one per segment of each chunk, and the kernels one per chunk if several.
    """
    batch, tokens, _ = x.shape
    length = chunk_length(x, A.shape[1], backend)
    chunks = ceil_div(tokens, length)
    if backend == "torch":
        return (batch, chunks * ceil_div(length, SEGMENT), *A.shape)
    return (batch, chunks if chunks > 1 else 0, *A.shape)


def ceil_div(total: int, part: int) -> int:
    return (total + part - 1) // part


def _multiprocessors(x: Tensor) -> int:
    if x.is_cuda and torch.cuda.is_available():
        return torch.cuda.get_device_properties(x.device).multi_processor_count
    return H100_MULTIPROCESSORS
