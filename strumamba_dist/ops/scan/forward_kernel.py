"""The scan's forward kernel."""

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
    write,
)


@triton.jit(do_not_specialize=["tokens", "chunk_length"])
def scan_forward(
    x_ptr,
    delta_ptr,
    A_ptr,
    BC_ptr,
    skip_ptr,
    entering_ptr,
    y_ptr,
    h_last_ptr,
    tokens,
    chunk_length,
    x_batch_stride,
    X_STRIDE: tl.constexpr,
    COPIES: tl.constexpr,
    REVERSE: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    STATES: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_STATES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """Scan one chunk in each direction in turn; the second adds to the first one's outputs."""
    row, sequence, first, length = locate(tokens, chunk_length, CHANNELS, BLOCK_CHANNELS)
    channel, has_channel, tile, in_tile = tile_axes(STATES, CHANNELS, BLOCK_STATES, BLOCK_CHANNELS)
    size: tl.constexpr = STATES * CHANNELS
    origin = sequence * tokens + first
    x_ptr += sequence * x_batch_stride + first * X_STRIDE
    delta_ptr += origin * CHANNELS
    y_ptr += origin * CHANNELS
    BC_ptr += origin * 2 * STATES

    for direction in tl.static_range(DIRECTIONS):
        rate = read(A_ptr + direction * size + tile, in_tile) * LOG2_E
        h = read_state(entering_ptr, row, direction, tile, in_tile, size, COPIES)
        if skip_ptr is not None and direction == 0:
            skip = read(skip_ptr + channel, has_channel)
        for step in tl.range(length, num_stages=STAGES):
            t = nth(step, length, direction != REVERSE)
            x = read(x_ptr + (t * X_STRIDE + channel), has_channel)
            delta = read(delta_ptr + (t * CHANNELS + channel), has_channel)
            B, C = read_pairs(BC_ptr, t, STATES, BLOCK_STATES)
            h = tl.exp2(delta * rate) * h + B * (delta * x)
            y = tl.sum(C * h, 0, keep_dims=True)
            if skip_ptr is not None and direction == 0:
                y += skip * x
            write(y_ptr + (t * CHANNELS + channel), y, has_channel, direction > 0)
        if h_last_ptr is not None:
            write(h_last_ptr + row * size + tile, h, in_tile, direction > 0)
        tl.debug_barrier()
