"""Pieces shared by the scan's kernels.

A program owns one chunk of one sequence and a block of channels. Its (states, channels) tile
stays in registers, with every state of a channel in one thread, so sums over states are local.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Tokens in flight through shared memory: enough to cover a read from device memory.
STAGES = tl.constexpr(4)


@triton.jit
def locate(tokens, chunk_length, CHANNELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    """Return this program's row (sequence * chunks + chunk), sequence, first token and length."""
    row = tl.program_id(0) // ((CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS)
    chunks = tl.cdiv(tokens, chunk_length)
    first = (row % chunks) * chunk_length
    length = tl.minimum(chunk_length, tokens - first)
    return row.to(tl.int64), (row // chunks).to(tl.int64), first.to(tl.int64), length


@triton.jit
def tile_axes(
    STATES: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_STATES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """Return the channels (a row) and the tile's offsets in (states, channels), with masks."""
    block = tl.program_id(0) % ((CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS)
    channel = block * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    # Longer runs would give a thread more channels, and spread the states over lanes.
    run: tl.constexpr = BLOCK_CHANNELS // 32
    channel = tl.max_contiguous(tl.multiple_of(channel, run), run)[None, :]
    state = tl.arange(0, BLOCK_STATES)[:, None]
    has_state = (state < STATES) | (STATES == BLOCK_STATES)
    has_channel = (channel < CHANNELS) | (CHANNELS % BLOCK_CHANNELS == 0)
    return channel, has_channel, state * CHANNELS + channel, has_state & has_channel


@triton.jit
def nth(step, length, BACKWARDS: tl.constexpr):
    """Return the position visited at `step`."""
    return length - 1 - step if BACKWARDS else step


@triton.jit
def read(pointers, mask):
    """Load as float32. Masked entries are zero, which leaves every sum and state unchanged."""
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def read_pairs(pointer, t, STATES: tl.constexpr, BLOCK_STATES: tl.constexpr):
    """Read token t's interleaved B and C, a value per lane, and return them as two columns."""
    offset = tl.arange(0, 2 * BLOCK_STATES)
    pairs = read(pointer + (t * 2 * STATES + offset), offset < 2 * STATES)
    return tl.split(tl.reshape(pairs, (BLOCK_STATES, 1, 2)))


@triton.jit
def read_state(pointer, row, direction, tile, mask, SIZE: tl.constexpr, COPIES: tl.constexpr):
    """Read from (rows, COPIES, SIZE): a state per direction, one for both, or None for zeros."""
    if pointer is None:
        state = tl.zeros(tile.shape, tl.float32)
    else:
        state = read(pointer + (row * COPIES + direction % COPIES) * SIZE + tile, mask)
    return state


@triton.jit
def write(pointers, value, mask, ADD: tl.constexpr):
    """Store `value`, or add it to what was stored before the last barrier."""
    if ADD:
        value += read(pointers, mask)
    tl.store(pointers, value, mask=mask)
