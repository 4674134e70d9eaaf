"""The scan's Triton kernels: forward, across chunks, and backward.

Two kernels find the state entering each chunk, so that chunks can run in parallel. They serve h,
which flows in scan order, and with ADJOINT its gradient g = dL/dh, which flows against it.

The backward kernel stores no state. Write `kept` for the h that token s inherits (decayed, before
its own inflow) and `later` for the g from the tokens after it. Token t's exponent has the gradient

    w_t = dL/d(delta_t A) = g_end h_end + sum over s >= t of (C dy kept - B delta x later)_s

so d_delta_t = sum_m A w_t + x_t sum_m B g, and dA = sum_t delta_t w_t. One pass in scan order
carries h and adds the terms in `kept`; one against it carries g and adds the rest. A token's
effect on its own output is in neither term, which keeps the cancellation between them small.
"""

import triton
import triton.language as tl

from strumamba_dist.ops.scan.tiles import (
    LN_2,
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


@triton.jit
def _store_channel_sums(pointer, offset, products, STATES: tl.constexpr, PRECISION: tl.constexpr):
    """Sum a (states, channels) tile over its channels, which lie across the lanes."""
    state = tl.arange(0, products.shape[0])[:, None]
    if products.shape[0] <= 32:
        if products.shape[1] == 64:
            even, odd = tl.split(tl.reshape(products, (products.shape[0], 32, 2)))
            per_lane = even + odd
        else:
            per_lane = products
        # One product with ones on the tensor cores replaces five shuffles and sums per state.
        sums = tl.dot(per_lane, tl.full((32, 1), 1.0, tl.float32), input_precision=PRECISION)
    else:
        sums = tl.sum(products, 1, keep_dims=True)
    tl.store(pointer + (offset + state), sums, mask=state < STATES)


@triton.jit(do_not_specialize=["tokens", "chunk_length"])
def scan_backward(
    x_ptr,
    delta_ptr,
    A_ptr,
    BC_ptr,
    skip_ptr,
    h_entering_ptr,
    g_entering_ptr,
    dy_ptr,
    dx_ptr,
    d_delta_ptr,
    d_delta_sums_ptr,
    dh0_ptr,
    dBC_parts_ptr,
    dA_parts_ptr,
    d_skip_parts_ptr,
    tokens,
    chunk_length,
    x_batch_stride,
    dy_batch_stride,
    X_STRIDE: tl.constexpr,
    DY_STRIDE: tl.constexpr,
    PRECISION: tl.constexpr,
    COPIES: tl.constexpr,
    REVERSE: tl.constexpr,
    DIRECTION: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    STATES: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_STATES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """Differentiate one direction of one chunk; the second direction adds to the first.

    Sums across programs are left as parts, which needs no atomics: dBC_parts (batch, tokens,
    blocks * directions, 2, states), dA_parts (rows, *A.shape) and d_skip_parts (rows, channels).
    d_delta_sums is float32, and is d_delta itself unless that has a narrower type.
    """
    row, sequence, first, length = locate(tokens, chunk_length, CHANNELS, BLOCK_CHANNELS)
    channel, has_channel, tile, in_tile = tile_axes(STATES, CHANNELS, BLOCK_STATES, BLOCK_CHANNELS)
    size: tl.constexpr = STATES * CHANNELS
    blocks: tl.constexpr = (CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    parts_stride: tl.constexpr = blocks * DIRECTIONS * 2 * STATES
    origin = sequence * tokens + first
    x_ptr += sequence * x_batch_stride + first * X_STRIDE
    dy_ptr += sequence * dy_batch_stride + first * DY_STRIDE
    delta_ptr += origin * CHANNELS
    dx_ptr += origin * CHANNELS
    d_delta_ptr += origin * CHANNELS
    d_delta_sums_ptr += origin * CHANNELS
    BC_ptr += origin * 2 * STATES
    part = tl.program_id(0) % blocks * DIRECTIONS + DIRECTION
    dB_ptr = dBC_parts_ptr + origin * parts_stride + part * 2 * STATES
    dC_ptr = dB_ptr + STATES

    rate = read(A_ptr + DIRECTION * size + tile, in_tile) * LOG2_E
    h = read_state(h_entering_ptr, row, DIRECTION, tile, in_tile, size, COPIES)
    dA = tl.zeros(tile.shape, tl.float32)
    elapsed = tl.zeros(channel.shape, tl.float32)
    running = tl.zeros(channel.shape, tl.float32)
    d_skip = tl.zeros(channel.shape, tl.float32)
    for step in tl.range(length, num_stages=STAGES):
        t = nth(step, length, DIRECTION != REVERSE)
        here = t * CHANNELS + channel
        x = read(x_ptr + (t * X_STRIDE + channel), has_channel)
        dy = read(dy_ptr + (t * DY_STRIDE + channel), has_channel)
        delta = read(delta_ptr + here, has_channel)
        B, C = read_pairs(BC_ptr, t, STATES, BLOCK_STATES)
        kept = tl.exp2(delta * rate) * h
        h = kept + B * (delta * x)
        # The sum over s >= t is the total, which the next pass adds, less this one over s < t.
        write(d_delta_sums_ptr + here, -running, has_channel, DIRECTION > 0)
        d_skip += x * dy
        term = C * kept
        elapsed += delta
        dA += term * (elapsed * dy)
        running += tl.sum(rate * term, 0, keep_dims=True) * (dy * LN_2)
        _store_channel_sums(dC_ptr, t * parts_stride, h * dy, STATES, PRECISION)
    if skip_ptr is not None:
        tl.store(d_skip_parts_ptr + row * CHANNELS + channel, d_skip, mask=has_channel)
    tl.debug_barrier()

    g = read_state(g_entering_ptr, row, DIRECTION, tile, in_tile, size, COPIES)
    dA += g * h * elapsed
    running += tl.sum(rate * (g * h), 0, keep_dims=True) * LN_2
    if skip_ptr is not None:
        skip = read(skip_ptr + channel, has_channel)
    # Each decay waits for the next step, so that dB is summed last, when registers are free.
    pending = tl.zeros(channel.shape, tl.float32)
    for step in tl.range(length, num_stages=STAGES):
        t = nth(step, length, DIRECTION == REVERSE)
        here = t * CHANNELS + channel
        x = read(x_ptr + (t * X_STRIDE + channel), has_channel)
        dy = read(dy_ptr + (t * DY_STRIDE + channel), has_channel)
        delta = read(delta_ptr + here, has_channel)
        B, C = read_pairs(BC_ptr, t, STATES, BLOCK_STATES)
        d_delta = read(d_delta_sums_ptr + here, has_channel)
        u = delta * x
        g *= tl.exp2(pending * rate)
        term = B * g
        dA -= term * (elapsed * u)
        running -= tl.sum(rate * term, 0, keep_dims=True) * (u * LN_2)
        elapsed -= delta
        g += C * dy
        du = tl.sum(B * g, 0, keep_dims=True)
        pending = delta
        dx = du * delta
        if skip_ptr is not None:
            dx += skip * dy
        write(dx_ptr + here, dx, has_channel, DIRECTION > 0)
        d_delta += running + du * x
        tl.store(d_delta_ptr + here, d_delta, mask=has_channel)
        _store_channel_sums(dB_ptr, t * parts_stride, g * u, STATES, PRECISION)

    tl.store(dA_parts_ptr + (row * DIRECTIONS + DIRECTION) * size + tile, dA, mask=in_tile)
    if dh0_ptr is not None:
        write(dh0_ptr + row * size + tile, g * tl.exp2(pending * rate), in_tile, DIRECTION > 0)
