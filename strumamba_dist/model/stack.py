"""A stack of structural blocks: the body of both the encoder and the decoder."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.block import StructuralBlock
from strumamba_dist.model.config import EncoderConfig
from strumamba_dist.model.geometry import Geometry
from strumamba_dist.model.layers import LayerNorm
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


class Stack(nn.Module):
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
        return Features(
            self.token_norm(tokens), None if states is None else self.state_norm(states), tapped
        )
