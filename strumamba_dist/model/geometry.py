"""All that the blocks derive from positions. Positions never change, so it is computed once."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.config import EncoderConfig
from strumamba_dist.model.tokenizer import take
from strumamba_dist.ops import nearest_neighbours

# Up to this length a neighbour mean is quickest as a matrix product, in both passes.
_DENSE_LIMIT = 256
_POSITION_WIDTH = 128


class NeighbourMean(NamedTuple):
    """Weights (batch, n, k) of neighbours (batch, n, k), or (batch, n, n) with no neighbours."""

    weights: Tensor
    neighbours: Tensor | None

    def of(self, features: Tensor) -> Tensor:
        """(batch, n, channels) -> the same shape."""
        if self.neighbours is None:
            return self.weights @ features
        pairs = zip(self.weights.unbind(-1), self.neighbours.unbind(-1), strict=True)
        terms = [weight[..., None] * take(features, index) for weight, index in pairs]
        return sum(terms[1:], terms[0])


class BlockGeometry(NamedTuple):
    position_embedding: Tensor  # (batch, tokens, width)
    offset_terms: Tensor | None  # (batch, tokens, 2 * states): MLP_B(ΔP), then MLP_C(ΔP)
    token_mean: NeighbourMean | None
    state_mean: NeighbourMean | None


class CoordinateLinear(nn.Linear):
    """Stays in float32 under autocast: bfloat16 resolves only 256 steps across a cloud."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input)


class ScalarNetworks(nn.Module):
    """`count` independent two-layer networks with one output each, evaluated together."""

    def __init__(self, count: int, inputs: int, hidden: int) -> None:
        super().__init__()
        self.first = CoordinateLinear(inputs, count * hidden)
        self.weight = nn.Parameter(torch.empty(count, hidden).uniform_(-1, 1) / hidden**0.5)

    def finish(self, hidden: Tensor) -> Tensor:
        """The first layer's output (..., count * hidden) -> (..., count)."""
        return (hidden.relu().unflatten(-1, self.weight.shape) * self.weight).sum(-1)


class OffsetTerms(ScalarNetworks):
    def __init__(self, depth: int, hidden: int) -> None:
        super().__init__(2 * depth, 3, hidden)

    def forward(self, token_positions: Tensor, state_positions: Tensor) -> tuple[Tensor, ...]:
        # The first layer is linear in ΔP, so it is applied to each side before they are paired.
        from_tokens = self.first(token_positions) + self.first.bias
        terms = self.finish(from_tokens[:, :, None] - self.first(state_positions)[:, None])
        by_block = terms.unflatten(-1, (-1, 2)).permute(3, 0, 1, 4, 2).flatten(3)
        return by_block.contiguous().unbind()


class NeighbourWeights(ScalarNetworks):
    def __init__(self, depth: int, hidden: int, neighbours: int) -> None:
        super().__init__(depth, 6, hidden)
        self.neighbours = neighbours

    def forward(self, positions: Tensor) -> list[NeighbourMean]:
        count = positions.shape[1]
        neighbours = nearest_neighbours(positions, positions, min(self.neighbours, count))
        offsets = take(positions, neighbours) - positions[:, :, None]
        inputs = torch.cat([offsets, positions[:, :, None].expand_as(offsets)], -1)
        weights = self.finish(self.first(inputs)).permute(3, 0, 1, 2).softmax(-1)
        if count > _DENSE_LIMIT:
            return [NeighbourMean(block, neighbours) for block in weights.unbind()]
        dense = weights.new_zeros(*weights.shape[:-1], count)
        dense = dense.scatter(-1, neighbours.expand_as(weights), weights)
        return [NeighbourMean(block, None) for block in dense.unbind()]


class Geometry(FusedRegion):
    def __init__(self, config: EncoderConfig, depth: int) -> None:
        super().__init__()
        self.depth = depth
        hidden, neighbours = config.geometry_width, config.conv_neighbours
        self.position_embedding = nn.Sequential(
            CoordinateLinear(3, _POSITION_WIDTH),
            nn.GELU(),
            nn.Linear(_POSITION_WIDTH, config.width),
        )
        self.offset_terms = OffsetTerms(depth, hidden) if config.uses_offset_terms else None
        self.token_weights = self.state_weights = None
        if config.token_conv == "neighbours":
            self.token_weights = NeighbourWeights(depth, hidden, neighbours)
        if config.uses_state_conv:
            self.state_weights = NeighbourWeights(depth, hidden, neighbours)

    def forward(self, token_positions: Tensor, state_positions: Tensor) -> list[BlockGeometry]:
        """Positions (batch, tokens, 3) and (batch, states, 3) -> one entry for each block."""
        absent = [None] * self.depth
        embedding = self.position_embedding(token_positions)
        parts = zip(
            self.offset_terms(token_positions, state_positions) if self.offset_terms else absent,
            self.token_weights(token_positions) if self.token_weights else absent,
            self.state_weights(state_positions) if self.state_weights else absent,
            strict=True,
        )
        return [BlockGeometry(embedding, *part) for part in parts]
