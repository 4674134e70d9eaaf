"""Kernels that find the state entering each chunk, so that chunks can run in parallel.

They serve h, which flows in scan order, and with ADJOINT its gradient g, which flows against it.
"""

import triton
import triton.language as tl

from strumamba_dist.ops.scan.tiles import (
    LOG2_E,
    STAGES,
    locate,
    nth,
    read,
    read_pairs,
    read_state,
    tile_axes,
)


@triton.jit(do_not_specialize=["tokens", "chunk_length"])
def chunk_inflows(
    values_ptr,
    delta_ptr,
    A_ptr,
    BC_ptr,
    inflows_ptr,
    durations_ptr,
    tokens,
    chunk_length,
    values_batch_stride,
    VALUES_STRIDE: tl.constexpr,
    ADJOINT: tl.constexpr,
    REVERSE: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    STATES: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_STATES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """Store the state that a chunk leaves if it starts from zero, and the sum of its steps.

    The values are x, or dy for the adjoint.
    """
    row, sequence, first, length = locate(tokens, chunk_length, CHANNELS, BLOCK_CHANNELS)
    channel, has_channel, tile, in_tile = tile_axes(STATES, CHANNELS, BLOCK_STATES, BLOCK_CHANNELS)
    size: tl.constexpr = STATES * CHANNELS
    origin = sequence * tokens + first
    values_ptr += sequence * values_batch_stride + first * VALUES_STRIDE
    delta_ptr += origin * CHANNELS
    BC_ptr += origin * 2 * STATES

    for direction in tl.static_range(DIRECTIONS):
        rate = read(A_ptr + direction * size + tile, in_tile) * LOG2_E
        inflow = tl.zeros(tile.shape, tl.float32)
        to_exit = tl.zeros(channel.shape, tl.float32)
        for step in tl.range(length, num_stages=STAGES):
            t = nth(step, length, (direction != REVERSE) == ADJOINT)
            value = read(values_ptr + (t * VALUES_STRIDE + channel), has_channel)
            delta = read(delta_ptr + (t * CHANNELS + channel), has_channel)
            B, C = read_pairs(BC_ptr, t, STATES, BLOCK_STATES)
            if ADJOINT:
                inflow += tl.exp2((to_exit + delta) * rate) * (C * value)
            else:
                inflow += tl.exp2(to_exit * rate) * (B * (delta * value))
            to_exit += delta
        tl.store(inflows_ptr + (row * DIRECTIONS + direction) * size + tile, inflow, mask=in_tile)
        if direction == 0:
            tl.store(durations_ptr + row * CHANNELS + channel, to_exit, mask=has_channel)


@triton.jit(do_not_specialize=["chunks"])
def combine_chunks(
    first_ptr,
    inflows_ptr,
    durations_ptr,
    A_ptr,
    entering_ptr,
    last_ptr,
    chunks,
    ADJOINT: tl.constexpr,
    REVERSE: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    STATES: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Scan over the chunks: store the state entering each, and the directions' summed last state.

    A chunk decays by one exponential of its summed steps, which keeps tiny steps accurate.
    """
    size: tl.constexpr = STATES * CHANNELS
    blocks: tl.constexpr = (size + BLOCK - 1) // BLOCK
    sequence = (tl.program_id(0) // blocks).to(tl.int64)
    entry = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    exists = entry < size
    last = tl.zeros((BLOCK,), tl.float32)
    for direction in tl.static_range(DIRECTIONS):
        rate = read(A_ptr + direction * size + entry, exists) * LOG2_E
        state = read_state(first_ptr, sequence, direction, entry, exists, size, 1)
        for step in tl.range(chunks, num_stages=2 * STAGES):
            row = sequence * chunks + nth(step, chunks, (direction != REVERSE) != ADJOINT)
            here = (row * DIRECTIONS + direction) * size + entry
            duration = read(durations_ptr + row * CHANNELS + entry % CHANNELS, exists)
            inflow = read(inflows_ptr + here, exists)
            tl.store(entering_ptr + here, state, mask=exists)
            state = tl.exp2(duration * rate) * state + inflow
        last += state
    if last_ptr is not None:
        tl.store(last_ptr + sequence * size + entry, last, mask=exists)
