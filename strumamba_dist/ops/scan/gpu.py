"""Launch the scan's Triton kernels. `operators` describes the arguments."""

from typing import Any

import torch
from torch import Tensor

from strumamba_dist.ops.scan import plan
from strumamba_dist.ops.scan.gpu_kernels import (
    chunk_inflows,
    combine_chunks,
    scan_backward,
    scan_forward,
)

_COMBINE_BLOCK = 128


def forward(
    x: Tensor,
    delta: Tensor,
    A: Tensor,
    BC: Tensor,
    h0: Tensor | None,
    skip: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    x = _with_dense_channels(x)
    launch = _Launch(x, A, reverse)
    y, h_last = x.new_empty(x.shape), A.new_empty(len(x), *A.shape[1:])
    entering = A.new_empty(plan.entering_shape(x, A))
    if launch.chunked:
        launch.fill_entering(entering, h0, h_last, x, delta, A, BC, adjoint=False)
    scan_forward[launch.grid](
        *(x, delta, A, BC, skip),
        entering if launch.chunked else h0,
        y,
        None if launch.chunked else h_last,
        x_batch_stride=x.stride(0),
        X_STRIDE=x.stride(1),
        COPIES=len(A) if launch.chunked else 1,
        **launch.arguments,
    )
    return y, h_last, entering


def backward(
    dy: Tensor,
    dh_last: Tensor,
    entering: Tensor,
    x: Tensor,
    delta: Tensor,
    A: Tensor,
    BC: Tensor,
    h0: Tensor | None,
    skip: Tensor | None,
    reverse: bool,
    allow_tf32: bool,
) -> tuple[Tensor | None, ...]:
    x, dy = _with_dense_channels(x), _with_dense_channels(dy)
    launch = _Launch(x, A, reverse)
    directions, states, channels = A.shape
    dx, d_delta = x.new_empty(x.shape), delta.new_empty(x.shape)
    d_delta_sums = d_delta if delta.dtype == torch.float32 else A.new_empty(x.shape)
    dh0 = None if h0 is None else torch.empty_like(h0)
    dBC_parts = A.new_empty(*x.shape[:2], launch.blocks * directions, 2, states)
    dA_parts = A.new_empty(launch.rows, *A.shape)
    d_skip_parts = None if skip is None else A.new_empty(launch.rows, channels)
    h_entering, g_entering = h0, dh_last
    if launch.chunked:
        h_entering, g_entering = entering, torch.empty_like(entering)
        launch.fill_entering(g_entering, dh_last, dh0, dy, delta, A, BC, adjoint=True)
    # One launch per direction: together in one kernel they spill registers.
    for direction in range(directions):
        scan_backward[launch.grid](
            *(x, delta, A, BC, None if direction else skip, h_entering, g_entering),
            *(dy, dx, d_delta, d_delta_sums, None if launch.chunked else dh0),
            *(dBC_parts, dA_parts, d_skip_parts),
            x_batch_stride=x.stride(0),
            dy_batch_stride=dy.stride(0),
            X_STRIDE=x.stride(1),
            DY_STRIDE=dy.stride(1),
            PRECISION="tf32" if allow_tf32 else "tf32x3",
            COPIES=directions if launch.chunked else 1,
            DIRECTION=direction,
            **launch.arguments,
        )
    d_skip = None if d_skip_parts is None else d_skip_parts.sum(0)
    return dx, d_delta, dA_parts.sum(0), dBC_parts.sum(2), dh0, d_skip


class _Launch:
    """The grid and the arguments that the kernels of one scan share."""

    def __init__(self, x: Tensor, A: Tensor, reverse: bool) -> None:
        batch, tokens, channels = x.shape
        directions, states, _ = A.shape
        block_states, block_channels = plan.tile_shape(states)
        length = plan.chunk_length(x, states)
        self.chunks = plan.ceil_div(tokens, length)
        self.chunked = self.chunks > 1
        self.rows = batch * self.chunks
        self.blocks = plan.ceil_div(channels, block_channels)
        self.grid = (self.rows * self.blocks,)
        self.problem: dict[str, Any] = {
            "REVERSE": int(reverse),
            "DIRECTIONS": directions,
            "STATES": states,
            "CHANNELS": channels,
            "enable_fp_fusion": True,
        }
        self.arguments = self.problem | {
            "tokens": tokens,
            "chunk_length": length,
            "BLOCK_STATES": block_states,
            "BLOCK_CHANNELS": block_channels,
            "num_warps": min(max(block_states // 32, 1), 8),
            "maxnreg": plan.REGISTERS,
        }

    def fill_entering(
        self,
        entering: Tensor,
        first: Tensor | None,
        last: Tensor | None,
        values: Tensor,
        delta: Tensor,
        A: Tensor,
        BC: Tensor,
        adjoint: bool,
    ) -> None:
        """Carry `first` across the chunks, into `entering` and finally into `last`."""
        inflows, durations = torch.empty_like(entering), A.new_empty(self.rows, A.shape[2])
        chunk_inflows[self.grid](
            *(values, delta, A, BC, inflows, durations),
            values_batch_stride=values.stride(0),
            VALUES_STRIDE=values.stride(1),
            ADJOINT=adjoint,
            **self.arguments,
        )
        combine_chunks[(len(values) * plan.ceil_div(A[0].numel(), _COMBINE_BLOCK),)](
            *(first, inflows, durations, A, entering, last, self.chunks),
            ADJOINT=adjoint,
            BLOCK=_COMBINE_BLOCK,
            num_warps=1,
            **self.problem,
        )


def _with_dense_channels(sequence: Tensor) -> Tensor:
    """Keep slices of a wider tensor as they are; offsets within a chunk must fit in 32 bits."""
    usable = sequence.stride(2) == 1 and 0 < sequence.stride(1) <= 16 * sequence.shape[2]
    return sequence if usable else sequence.clone(memory_format=torch.contiguous_format)
