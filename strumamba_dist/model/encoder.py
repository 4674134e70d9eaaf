"""The StruMamba3D encoder, and the stack of blocks that it shares with the decoder."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.block import StructuralBlock
from strumamba_dist.model.card import EncoderConfig
from strumamba_dist.model.geometry import CoordinateLinear, Geometry
from strumamba_dist.model.layers import LayerNorm
from strumamba_dist.model.tokenizer import PatchEmbedder, Patches, Tokenizer
from strumamba_dist.ops.noise import stream_id, uniform


class Features(NamedTuple):
    tokens: Tensor  # (batch, tokens, width), normed
    states: Tensor | None  # (batch, states, width), normed; None without spatial states
    taps: list[Tensor]  # the normed tokens after each block that was asked for


class DropPath(FusedRegion):
    """Each sample's scale for each block's update. The rate rises from zero over the blocks."""

    def __init__(self, depth: int, rate: float, stream: str) -> None:
        super().__init__()
        self.stream = stream_id(stream)
        self.rates = nn.Buffer(torch.linspace(0, rate, depth), persistent=False)

    def forward(self, seeds: Tensor) -> tuple[Tensor, ...]:
        kept = uniform(seeds, self.stream, len(self.rates)) >= self.rates
        return (kept / (1 - self.rates)).T.contiguous()[:, :, None, None].unbind()


class BlockStack(nn.Module):
    def __init__(self, config: EncoderConfig, depth: int, name: str) -> None:
        super().__init__()
        self.geometry = Geometry(config, depth)
        self.blocks = nn.ModuleList(StructuralBlock(config) for _ in range(depth))
        self.drop_path = DropPath(depth, config.drop_path, f"{name} drop path")
        self.token_norm = LayerNorm(config.width)
        # With a learned scale, student and teacher could agree by shrinking the states.
        self.state_norm = LayerNorm(config.width, elementwise_affine=False)
        # Trades a second forward pass for keeping only each block's input.
        self.recompute_activations = False

    def forward(
        self,
        tokens: Tensor,
        token_positions: Tensor,
        states: Tensor | None,
        state_positions: Tensor,
        seeds: Tensor | None = None,
        taps: Sequence[int] = (),
        padding: Tensor | None = None,
    ) -> Features:
        """`seeds` (batch,) turns drop path on. `taps` are block indices, from zero."""
        geometries = self.geometry(token_positions, state_positions, padding)
        keeps = [None] * len(self.blocks) if seeds is None else self.drop_path(seeds)
        tapped = []
        for index, block in enumerate(self.blocks):
            inputs = (tokens, states, geometries[index], keeps[index])
            if self.recompute_activations and torch.is_grad_enabled():
                tokens, states = checkpoint(
                    block, *inputs, use_reentrant=False, preserve_rng_state=False
                )
            else:
                tokens, states = block(*inputs)
            if index in taps:
                tapped.append(self.token_norm(tokens))
        states = None if states is None else self.state_norm(states)
        return Features(self.token_norm(tokens), states, tapped)


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = Tokenizer(config)
        self.embedder = PatchEmbedder(config)
        self.state_embedding = CoordinateLinear(3, config.width) if config.spatial_states else None
        self.stack = BlockStack(config, config.depth, "encoder")

    def tokenize(self, points: Tensor, tokens: int | None = None) -> Patches:
        """Cut centred points (batch, n, 3) into patches."""
        return self.tokenizer(points, tokens or self.config.tokens)

    def forward(
        self, patches: Patches, seeds: Tensor | None = None, taps: Sequence[int] = ()
    ) -> Features:
        """`seeds` (batch,) turns drop path on. `taps` are block indices, from zero."""
        states = self.state_embedding(patches.state_positions) if self.state_embedding else None
        tokens = self.embedder(patches.offsets)
        token_positions, _, state_positions, padding = patches
        return self.stack(tokens, token_positions, states, state_positions, seeds, taps, padding)


def pool_tokens(tokens: Tensor, padding: Tensor | None = None) -> Tensor:
    """(batch, tokens, width) -> a cloud's embedding (batch, 2 * width): max, then mean."""
    if padding is None:
        return torch.cat([tokens.amax(1), tokens.mean(1)], -1)
    hidden = padding[..., None]
    mean = tokens.masked_fill(hidden, 0).sum(1) / (~hidden).sum(1)
    return torch.cat([tokens.masked_fill(hidden, -torch.inf).amax(1), mean], -1)
