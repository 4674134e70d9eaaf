"""A block's whole mixer on a CPU, forward and backward.

A task takes one sequence and a few blocks of 32 channels. For each block it lays the sequence out
in scratch memory, a vector a token, and scans it a chunk and a state at a time, inside the cache.
It computes h += (decay - 1) h + inflow: a decay next to one would round the same way at every
token, and drift. Without a gate, `logits` are the step sizes themselves.
"""

from strumamba_dist.ops.scan.naive import SMALLEST_TOTAL
from strumamba_dist.ops.scan.plan import CPU_CHUNK as CHUNK
from strumamba_dist.ops.scan.plan import CPU_TASK_CHANNELS as TASK_CHANNELS
from strumamba_dist.ops.simd.functions import (
    LOG2_E,
    exp2_minus_one,
    folded,
    sigmoid,
    silu_and_slope,
    sixteen_totals,
    softplus,
)
from strumamba_dist.ops.simd.launch import Kernel
from strumamba_dist.ops.simd.memory import Floats, Rows, load, offset, read, store, write
from strumamba_dist.ops.simd.vectors import at_least, fma, full, inlined, stay_apart, where

# Two AVX-512 registers, whose chains of dependent steps hide each other's latency.
LANES = 32
# Places in the backward pass's trace of a chunk, which starts with products folded to 16 lanes.
_CHANGES, _HISTORY = CHUNK * LANES, 2 * CHUNK * LANES


def forward_scratch(tokens: int, states: int) -> int:
    return LANES * (3 * tokens + states) + 2 * (tokens * states + 16)


def backward_scratch(tokens: int, states: int) -> int:
    return forward_scratch(tokens, states) + LANES * (3 * tokens + states + 3 * CHUNK)


@inlined
def _locate(task, channels):
    """The task's sequence, and the first channel of each of its blocks."""
    groups = -(-channels // TASK_CHANNELS)
    first = task % groups * TASK_CHANNELS
    return task // groups, range(first, min(first + TASK_CHANNELS, channels), LANES)


@inlined
def _copy_terms(terms, b, target):
    """(tokens, states), as float32. Returns the memory that follows."""
    for t in range(terms.rows):
        for m in range(0, terms.columns, 16):
            store(target, t * terms.columns + m, read(terms, b, t, m, 16))
    return offset(target, terms.rows * terms.columns + 16)


@inlined
def _lay_out(x, logits, tau, gated, b, c, steps, inflows, y):
    """Fill the block's unscaled steps and inflows, and clear y. Returns the scale and the total."""
    total = full(0, LANES)
    for start in range(0, x.rows, CHUNK):
        part = full(0, LANES)
        for t in range(start, min(start + CHUNK, x.rows)):
            step = read(logits, b, t, c, LANES)
            if gated:
                step = softplus(step)
            store(steps, t * LANES, step)
            part += step
        total += part
    total = at_least(total, SMALLEST_TOTAL)
    scale = read(tau, 0, 0, c, LANES) / total if tau.columns else full(1, LANES)
    for t in range(x.rows):
        store(inflows, t * LANES, load(steps, t * LANES, LANES) * scale * read(x, b, t, c, LANES))
        store(y, t * LANES, full(0, LANES))
    return scale, total


@inlined
def _chunk(number, tokens, backwards):
    """The first token, the length and the stride of the chunk that is visited `number`th."""
    start = (-(-tokens // CHUNK) - 1 - number if backwards else number) * CHUNK
    length = min(CHUNK, tokens - start)
    return (start + length - 1, length, -1) if backwards else (start, length, 1)


@inlined
def _saved_row(number, direction, state, A):
    return ((number - 1) * A.batch + direction) * A.rows + state


@inlined
def _scan_chunk(h, rate, steps, inflows, y, B, C, states, chunk):
    """One state. `B` and `C` start at that state."""
    stay_apart()
    first, length, stride = chunk
    at, term = first * LANES, first * states
    for _ in range(length):
        change = exp2_minus_one(load(steps, at, LANES) * rate)
        h += fma(change, h, load(inflows, at, LANES) * B[term])
        store(y, at, fma(h, C[term], load(y, at, LANES)))
        at, term = at + stride * LANES, term + stride * states
    return h


@Kernel
def forward(
    task,
    scratch,
    x: Rows,
    gate: Rows,
    logits: Rows,
    A: Rows,
    B: Rows,
    C: Rows,
    h0: Rows,
    skip: Rows,
    tau: Rows,
    reverse: int,
    out: Rows,
    h_last: Rows,
    entering: Rows,
):
    tokens, states, size = x.rows, A.rows, x.rows * LANES
    b, blocks = _locate(task, x.columns)
    steps, inflows, y = scratch, offset(scratch, size), offset(scratch, 2 * size)
    carried = offset(y, size)
    Bs = offset(carried, states * LANES)
    Cs = _copy_terms(B, b, Bs)
    _copy_terms(C, b, Cs)
    for c in blocks:
        scale, _ = _lay_out(x, logits, tau, gate.columns, b, c, steps, inflows, y)
        for direction in range(A.batch):
            for m in range(states):
                store(carried, m * LANES, read(h0, b, m, c, LANES))
            for number in range(-(-tokens // CHUNK)):
                chunk = _chunk(number, tokens, direction != reverse)
                for m in range(states):
                    rate = read(A, direction, m, c, LANES) * (scale * LOG2_E)
                    h = load(carried, m * LANES, LANES)
                    if number and entering.rows:
                        write(entering, b, _saved_row(number, direction, m, A), c, h)
                    Bm, Cm = offset(Bs, m), offset(Cs, m)
                    h = _scan_chunk(h, rate, steps, inflows, y, Bm, Cm, states, chunk)
                    store(carried, m * LANES, h)
            for m in range(states):
                h = load(carried, m * LANES, LANES)
                write(h_last, b, m, c, h + read(h_last, b, m, c, LANES) if direction else h)
        skipped = read(skip, 0, 0, c, LANES)
        for t in range(tokens):
            result = load(y, t * LANES, LANES)
            if gate.columns:
                g = read(gate, b, t, c, LANES)
                result = fma(skipped, read(x, b, t, c, LANES), result) * (g * sigmoid(g))
            write(out, b, t, c, result)


@inlined
def _add_totals(vectors, length, target):
    """Add the total of each vector of 16 lanes to its own float, for `length` rounded up to 16."""
    for i in range(0, length, 16):
        store(target, i, load(target, i, 16) + sixteen_totals(offset(vectors, 16 * i)))


@inlined
def _rescan_chunk(h, rate, steps, inflows, y, dy, B, C, states, chunk, trace):
    """As `_scan_chunk`. `trace` gets each token's change and entering h, and dC's products."""
    stay_apart()
    first, length, stride = chunk
    at, term, slot = first * LANES, first * states, first % CHUNK * 16
    for _ in range(length):
        change = exp2_minus_one(load(steps, at, LANES) * rate)
        store(trace, _CHANGES + 2 * slot, change)
        store(trace, _HISTORY + 2 * slot, h)
        h += fma(change, h, load(inflows, at, LANES) * B[term])
        store(y, at, fma(h, C[term], load(y, at, LANES)))
        store(trace, slot, folded(h * load(dy, at, LANES)))
        at, term, slot = at + stride * LANES, term + stride * states, slot + stride * 16


@inlined
def _unwind_chunk(dh, A, steps, inflows, dy, d_steps, d_inflows, B, C, states, chunk, trace):
    """Carry dh back from the last token, and leave dB's products. Returns dh and dA, unscaled."""
    stay_apart()
    first, length, stride = chunk
    last = first + (length - 1) * stride
    at, term, slot = last * LANES, last * states, last % CHUNK * 16
    dA = full(0, LANES)
    for _ in range(length):
        dh = fma(load(dy, at, LANES), C[term], dh)
        store(trace, slot, folded(dh * load(inflows, at, LANES)))
        store(d_inflows, at, fma(dh, B[term], load(d_inflows, at, LANES)))
        dh = fma(load(trace, _CHANGES + 2 * slot, LANES), dh, dh)
        d_exponent = dh * load(trace, _HISTORY + 2 * slot, LANES)
        dA = fma(d_exponent, load(steps, at, LANES), dA)
        store(d_steps, at, fma(d_exponent, A, load(d_steps, at, LANES)))
        at, term, slot = at - stride * LANES, term - stride * states, slot - stride * 16
    return dh, dA


@Kernel
def backward(
    task,
    scratch,
    x: Rows,
    gate: Rows,
    logits: Rows,
    A: Rows,
    B: Rows,
    C: Rows,
    h0: Rows,
    skip: Rows,
    tau: Rows,
    reverse: int,
    d_out: Rows,
    dh_last: Rows,
    entering: Rows,
    dx: Rows,
    d_gate: Rows,
    d_logits: Rows,
    dh0: Rows,
    d_weights: Rows,
    d_terms: Floats,
):
    """`d_weights` holds each sequence's dA, d_skip and d_tau as rows. `d_terms` starts as zeros,
    and holds each task's dB and dC: (tasks, 2, states, tokens rounded up to chunks).
    """
    tokens, states, size = x.rows, A.rows, x.rows * LANES
    chunks = -(-tokens // CHUNK)
    b, blocks = _locate(task, x.columns)
    steps, inflows, y = scratch, offset(scratch, size), offset(scratch, 2 * size)
    dy, d_steps, d_inflows = offset(y, size), offset(y, 2 * size), offset(y, 3 * size)
    trace = offset(d_inflows, size)
    carried = offset(trace, 3 * CHUNK * LANES)
    dA = offset(carried, states * LANES)
    Bs = offset(dA, states * LANES)
    Cs = _copy_terms(B, b, Bs)
    _copy_terms(C, b, Cs)
    dB = offset(d_terms, task * 2 * states * chunks * CHUNK)
    dC = offset(dB, states * chunks * CHUNK)
    zero = full(0, LANES)
    for c in blocks:
        scale, total = _lay_out(x, logits, tau, gate.columns, b, c, steps, inflows, y)
        for t in range(tokens):
            upstream = read(d_out, b, t, c, LANES)
            if gate.columns:
                g = read(gate, b, t, c, LANES)
                upstream *= g * sigmoid(g)
            store(dy, t * LANES, upstream)
            store(d_steps, t * LANES, zero)
            store(d_inflows, t * LANES, zero)

        for direction in range(A.batch):
            for m in range(states):
                store(carried, m * LANES, read(dh_last, b, m, c, LANES))
                store(dA, m * LANES, zero)
            for number in range(chunks - 1, -1, -1):
                first, length, _ = chunk = _chunk(number, tokens, direction != reverse)
                start = first - first % CHUNK
                for m in range(states):
                    Am = read(A, direction, m, c, LANES)
                    rate = Am * (scale * LOG2_E)
                    if number:
                        h = read(entering, b, _saved_row(number, direction, m, A), c, LANES)
                    else:
                        h = read(h0, b, m, c, LANES)
                    Bm, Cm = offset(Bs, m), offset(Cs, m)
                    _rescan_chunk(h, rate, steps, inflows, y, dy, Bm, Cm, states, chunk, trace)
                    _add_totals(trace, length, offset(dC, m * chunks * CHUNK + start))
                    dh = load(carried, m * LANES, LANES)
                    dh, d_rate = _unwind_chunk(
                        dh, Am, steps, inflows, dy, d_steps, d_inflows, Bm, Cm, states, chunk, trace
                    )
                    _add_totals(trace, length, offset(dB, m * chunks * CHUNK + start))
                    store(carried, m * LANES, dh)
                    store(dA, m * LANES, load(dA, m * LANES, LANES) + d_rate)
            for m in range(states):
                write(d_weights, b, direction * states + m, c, load(dA, m * LANES, LANES) * scale)
                dh = load(carried, m * LANES, LANES)
                write(dh0, b, m, c, dh + read(dh0, b, m, c, LANES) if direction else dh)

        skipped, d_skip, d_scale = read(skip, 0, 0, c, LANES), zero, zero
        for t in range(tokens):
            at = t * LANES
            value, step = read(x, b, t, c, LANES), load(steps, at, LANES)
            d_inflow, upstream = load(d_inflows, at, LANES), load(dy, at, LANES)
            write(dx, b, t, c, fma(d_inflow, step * scale, upstream * skipped))
            d_step = fma(d_inflow, value, load(d_steps, at, LANES))
            store(d_steps, at, d_step)
            d_skip, d_scale = fma(upstream, value, d_skip), fma(d_step, step, d_scale)
            if gate.columns:
                _, slope = silu_and_slope(read(gate, b, t, c, LANES))
                ungated = fma(skipped, value, load(y, at, LANES))
                write(d_gate, b, t, c, read(d_out, b, t, c, LANES) * ungated * slope)
        d_tau = d_scale / total if tau.columns else zero
        write(d_weights, b, A.batch * states, c, d_skip)
        write(d_weights, b, A.batch * states + 1, c, d_tau)
        through_total = where(total > SMALLEST_TOTAL, d_tau, 0)
        for t in range(tokens):
            d_step = (load(d_steps, t * LANES, LANES) - through_total) * scale
            if gate.columns:
                # The sigmoid of a logit is 1 - exp(-softplus).
                d_step *= 0 - exp2_minus_one(load(steps, t * LANES, LANES) * -LOG2_E)
            write(d_logits, b, t, c, d_step)
