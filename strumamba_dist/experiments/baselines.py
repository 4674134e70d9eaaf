"""For comparisons: a Transformer and a Mamba in place of the blocks, and a plain parallel scan."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.encoder import BlockStack, Features
from strumamba_dist.model.geometry import PositionEmbedding

Baseline = Literal["transformer", "mamba-ssm"]

_HEAD_WIDTH = 64
# The states of this many entries are held at once. Longer sequences go in recomputed pieces.
PIECE_ENTRIES = 1 << 28


class TransformerBlock(FusedRegion):
    """Pre-norm, with fused attention and a fourfold MLP, as in Point-MAE."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // _HEAD_WIDTH if width % _HEAD_WIDTH == 0 else 1
        self.attention_input = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width, False)
        )
        self.attention_output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        heads = self.attention_input(tokens).unflatten(-1, (3, self.heads, -1))
        attended = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        tokens = tokens + self.attention_output(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class MambaBlock(nn.Module):
    """mamba-ssm's own block, which needs the `mamba` extra and a GPU."""

    def __init__(self, width: int) -> None:
        from mamba_ssm import Mamba

        super().__init__()
        self.mixer = nn.Sequential(nn.LayerNorm(width), Mamba(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.mixer(tokens)


class BaselineStack(nn.Module):
    """Called like a `BlockStack`. It has no states and no drop path."""

    def __init__(self, block: Callable[[int], nn.Module], width: int, depth: int) -> None:
        super().__init__()
        self.position_embedding = PositionEmbedding(width)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(
        self, tokens: Tensor, token_positions: Tensor, *unused: object, **more: object
    ) -> Features:
        embedding = self.position_embedding(token_positions)
        for block in self.blocks:
            tokens = block(tokens + embedding)
        return Features(self.norm(tokens), None, [])


def replace_stacks(module: nn.Module, baseline: Baseline) -> None:
    """In a module built with `spatial_states=false`, swap in as many of the baseline's blocks."""
    block = TransformerBlock if baseline == "transformer" else MambaBlock
    for name, stack in list(module.named_modules()):
        if isinstance(stack, BlockStack):
            (width,) = stack.token_norm.normalized_shape
            module.set_submodule(name, BaselineStack(block, width, len(stack.blocks)))


def parallel_scan(x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """The y of `structural_scan` from a zero state, computed in float32."""
    length = max(1, PIECE_ENTRIES // (len(x) * A.numel()))
    h = A.new_zeros(len(x), *A.shape)
    if length >= x.shape[1]:
        return _piece(h, A, x, delta, B, C)[0]
    outputs = []
    for inputs in zip(*(tensor.split(length, 1) for tensor in (x, delta, B, C)), strict=True):
        y, h = checkpoint(_piece, h, A, *inputs, use_reentrant=False, preserve_rng_state=False)
        outputs.append(y)
    return torch.cat(outputs, 1)


def _piece(
    h: Tensor, A: Tensor, x: Tensor, delta: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    delta = delta.float()[:, :, None]
    states = _recurrence(h, (delta * A).exp(), B[..., None] * (delta * x[:, :, None]))
    y = (C.float()[:, :, None] @ states).squeeze(2)
    return y.to(x.dtype), states[:, -1].clone()


def _recurrence(first: Tensor, decay: Tensor, inflow: Tensor) -> Tensor:
    """Every h_t = decay_t h_(t-1) + inflow_t along axis 1. Pairs of steps are one step."""
    tokens = decay.shape[1]
    if tokens == 1:
        return torch.addcmul(inflow, decay, first[:, None])
    if tokens % 2:
        decays, inflows = decay.split([tokens - 1, 1], 1), inflow.split([tokens - 1, 1], 1)
        states = _recurrence(first, decays[0], inflows[0])
        return torch.cat([states, _recurrence(states[:, -1], decays[1], inflows[1])], 1)
    even_decay, odd_decay = decay.unflatten(1, (-1, 2)).unbind(2)
    even_inflow, odd_inflow = inflow.unflatten(1, (-1, 2)).unbind(2)
    paired_inflow = torch.addcmul(odd_inflow, odd_decay, even_inflow)
    odd = _recurrence(first, even_decay * odd_decay, paired_inflow)
    even = torch.addcmul(even_inflow, even_decay, torch.cat([first[:, None], odd[:, :-1]], 1))
    return torch.stack([even, odd], 2).flatten(1, 2)
