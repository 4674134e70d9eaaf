"""What the definitions and the model share: rows by index, distances, and work in pieces."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Without gradients a CPU's piece stays in its cache. With them, pieces cost a second pass.
_CACHED_ELEMENTS = 1 << 19
_BOUNDED_ELEMENTS = 1 << 24


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """Rows (batch, n, *row) at indices (batch, *picks) -> (batch, *picks, *row)."""
    batch, count = rows.shape[:2]
    starts = torch.arange(batch, device=rows.device)[:, None] * count
    picked = rows.flatten(0, 1).index_select(0, (indices.flatten(1) + starts).flatten())
    return picked.view(*indices.shape, *rows.shape[2:])


def pairwise_squares(first: Tensor, second: Tensor) -> Tensor:
    """(batch, n, 3), (batch, m, 3) -> squared distances (batch, n, m).

    The kernels sum in this order too, with no fused multiply-add: ties must stay ties.
    """
    x, y, z = ((first[:, :, None, axis] - second[:, None, :, axis]).square() for axis in range(3))
    return x + y + z


def by_token_pieces(function: Callable[[Tensor], Tensor], tokens: Tensor, width: int) -> Tensor:
    """`function(tokens)`, never holding its (batch, tokens, `width`) intermediate whole.

    Tokens (batch, tokens, ...) must not interact. Compiled code fuses the intermediate away.
    """
    recording = torch.is_grad_enabled()
    budget = _BOUNDED_ELEMENTS if recording or tokens.is_cuda else _CACHED_ELEMENTS
    length = max(1, budget * (16 if tokens.is_cuda else 1) // (len(tokens) * width))
    if torch.compiler.is_compiling() or length >= tokens.shape[1]:
        return function(tokens)

    def recomputed(piece: Tensor) -> Tensor:
        return checkpoint(function, piece, use_reentrant=False, preserve_rng_state=False)

    return torch.cat(
        [(recomputed if recording else function)(p) for p in tokens.split(length, 1)], 1
    )
