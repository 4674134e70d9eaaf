"""All that the blocks derive from positions. Positions never change, so it is computed once."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.card import EncoderConfig
from strumamba_dist.model.layers import Linear
from strumamba_dist.ops import nearest_neighbours
from strumamba_dist.ops.backend import layer
from strumamba_dist.ops.neighbour_mean import neighbour_mean
from strumamba_dist.ops.offset_terms import offset_terms
from strumamba_dist.ops.offset_terms.naive import second_layers
from strumamba_dist.ops.tensors import take

# Without a kernel, a neighbour mean up to this length is quickest as a matrix product.
_DENSE_LIMIT = 256
_POSITION_WIDTH = 128
# Farther than any token, with a square that is still finite.
_FAR = 1e15


class NeighbourMean(NamedTuple):
    """Weights (batch, n, k) of neighbours (batch, n, k), or (batch, n, n) with no neighbours."""

    weights: Tensor
    neighbours: Tensor | None

    def of(self, features: Tensor) -> Tensor:
        """(batch, n, channels) -> the same shape."""
        if self.neighbours is None:
            return self.weights @ features
        return neighbour_mean(features, self.weights, self.neighbours)


def is_dense(positions: Tensor) -> bool:
    """Whether means over (batch, n, 3) are matrix products, whose gradients need no atomics."""
    return positions.shape[1] <= _DENSE_LIMIT and layer("neighbour_mean", positions) is None


class BlockGeometry(NamedTuple):
    position_embedding: Tensor  # (batch, tokens, width)
    offset_terms: Tensor | None  # (batch, tokens, 2 * states): MLP_B(ΔP), then MLP_C(ΔP)
    token_mean: NeighbourMean | None
    state_mean: NeighbourMean | None
    padding: Tensor | None  # (batch, tokens) bool


class CoordinateLinear(nn.Linear):
    """Stays in float32 under autocast: bfloat16 resolves only 256 steps across a cloud."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input)


class PositionEmbedding(nn.Sequential):
    def __init__(self, width: int) -> None:
        hidden = _POSITION_WIDTH
        super().__init__(CoordinateLinear(3, hidden), nn.GELU(), Linear(hidden, width))


class ScalarNetworks(nn.Module):
    """`count` independent two-layer networks with one output each, evaluated together."""

    def __init__(self, count: int, inputs: int, hidden: int) -> None:
        super().__init__()
        self.first = CoordinateLinear(inputs, count * hidden)
        self.weight = nn.Parameter(torch.empty(count, hidden).uniform_(-1, 1) / hidden**0.5)


class OffsetTerms(ScalarNetworks):
    def __init__(self, depth: int, hidden: int) -> None:
        super().__init__(2 * depth, 3, hidden)

    def forward(self, token_positions: Tensor, state_positions: Tensor) -> tuple[Tensor, ...]:
        weights = self.first.weight, self.first.bias, self.weight
        return offset_terms(token_positions, state_positions, *weights).unbind()


class NeighbourWeights(ScalarNetworks):
    def __init__(self, depth: int, hidden: int, neighbours: int) -> None:
        super().__init__(depth, 6, hidden)
        self.neighbours = neighbours

    def forward(self, positions: Tensor, padding: Tensor | None = None) -> list[NeighbourMean]:
        count = positions.shape[1]
        candidates = (
            positions if padding is None else positions.masked_fill(padding[..., None], _FAR)
        )
        neighbours = nearest_neighbours(positions, candidates, min(self.neighbours, count))
        offsets = take(positions, neighbours) - positions[:, :, None]
        inputs = torch.cat([offsets, positions[:, :, None].expand_as(offsets)], -1)
        logits = second_layers(self.first(inputs), self.weight)
        # Along the first axis: a CPU is slow over a short last one.
        logits = logits.permute(2, 3, 0, 1)
        if padding is not None:  # a very short cloud has fewer tokens than neighbours
            is_padding = take(padding, neighbours).permute(2, 0, 1)[:, None]
            logits = logits.masked_fill(is_padding, -torch.inf)
        weights = logits.softmax(0).permute(1, 2, 3, 0)
        if not is_dense(positions):
            return [NeighbourMean(block, neighbours) for block in weights.contiguous().unbind()]
        if torch.is_autocast_enabled(positions.device.type):  # once here, not in every block
            weights = weights.to(torch.get_autocast_dtype(positions.device.type))
        dense = weights.new_zeros(*weights.shape[:-1], count)
        dense = dense.scatter(-1, neighbours.expand_as(weights), weights)
        return [NeighbourMean(block, None) for block in dense.unbind()]


class Geometry(FusedRegion):
    def __init__(self, config: EncoderConfig, depth: int) -> None:
        super().__init__()
        self.depth = depth
        hidden, neighbours = config.geometry_width, config.conv_neighbours
        self.position_embedding = PositionEmbedding(config.width)
        self.offset_terms = OffsetTerms(depth, hidden) if config.uses_offset_terms else None
        self.token_weights = self.state_weights = None
        if config.token_conv == "neighbours":
            self.token_weights = NeighbourWeights(depth, hidden, neighbours)
        if config.uses_state_conv:
            self.state_weights = NeighbourWeights(depth, hidden, neighbours)

    def forward(
        self, token_positions: Tensor, state_positions: Tensor, padding: Tensor | None
    ) -> list[BlockGeometry]:
        """Positions (batch, tokens, 3) and (batch, states, 3) -> one entry for each block."""
        absent = [None] * self.depth
        embedding = self.position_embedding(token_positions)
        parts = zip(
            self.offset_terms(token_positions, state_positions) if self.offset_terms else absent,
            self.token_weights(token_positions, padding) if self.token_weights else absent,
            self.state_weights(state_positions) if self.state_weights else absent,
            strict=True,
        )
        return [BlockGeometry(embedding, *part, padding) for part in parts]
