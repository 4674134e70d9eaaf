"""An encoder with a head for parts."""

import math

import torch
from torch import Tensor, nn

from strumamba_dist.common.errors import UserError
from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.card import HeadConfig, ModelCard
from strumamba_dist.model.encoder import Encoder, pool_tokens
from strumamba_dist.model.geometry import CoordinateLinear, NeighbourMean, is_dense
from strumamba_dist.model.layers import HeadActivation, Linear
from strumamba_dist.ops import nearest_neighbours
from strumamba_dist.ops.tensors import take

_NEAREST_TOKENS = 3
# The logit of another category's part. Finite, so that no loss or gradient becomes NaN.
_RULED_OUT = -1e4


class PartHead(FusedRegion):
    def __init__(self, features: int, config: HeadConfig, own_parts: Tensor) -> None:
        """`own_parts` (categories, parts) is true where the part belongs to the category."""
        super().__init__()
        width, (categories, parts) = config.width, own_parts.shape
        self.own_parts = nn.Buffer(own_parts, persistent=False)
        # Four slices of one layer. Interpolation is linear, so the tokens' slice comes before it.
        self.from_token = Linear(features, width, bias=False)
        self.from_pooled = Linear(2 * features, width, bias=False)
        self.from_point = CoordinateLinear(3, width)
        self.from_category = nn.Parameter(torch.zeros(categories, width))
        self.first_activation = HeadActivation(width, config.dropout, "head dropout 0")
        self.hidden = Linear(width, width)
        self.second_activation = HeadActivation(width, 0, "head dropout 1")
        self.output = Linear(width, parts)

    def summarise(self, tokens: Tensor, categories: Tensor) -> Tensor:
        """(batch, tokens, features) -> (batch, tokens, width), with the whole shape mixed in."""
        shape = self.from_pooled(pool_tokens(tokens)) + self.from_category[categories]
        return self.from_token(tokens) + shape[:, None]

    def forward(
        self,
        summary: Tensor,
        token_positions: Tensor,
        points: Tensor,
        categories: Tensor,
        seeds: Tensor | None,
    ) -> Tensor:
        """Logits (batch, n, parts), float32, at any points (batch, n, 3)."""
        hidden = interpolation(points, token_positions).of(summary) + self.from_point(points)
        hidden = self.hidden(self.first_activation(hidden, seeds))
        logits = self.output(self.second_activation(hidden, None)).float()
        return torch.where(self.own_parts[categories][:, None], logits, _RULED_OUT)


def interpolation(points: Tensor, token_positions: Tensor) -> NeighbourMean:
    """Each point's nearest tokens, weighted by the inverse of their squared distance."""
    tokens = token_positions.shape[1]
    nearest = nearest_neighbours(points, token_positions, min(_NEAREST_TOKENS, tokens))
    closeness = 1 / ((take(token_positions, nearest) - points[:, :, None]).square().sum(-1) + 1e-8)
    weights = closeness / closeness.sum(-1, keepdim=True)
    if not is_dense(token_positions):
        return NeighbourMean(weights, nearest)
    dense = weights.new_zeros(*points.shape[:2], tokens)
    return NeighbourMean(dense.scatter(-1, nearest, weights), None)


class Segmenter(Encoder):
    def __init__(self, card: ModelCard) -> None:
        super().__init__(card.encoder)
        if not (card.head and card.label_names):
            raise UserError("a segmenter's config.json needs head and label_names")
        if len(card.category_parts) != len(card.label_names) or any(
            part >= len(card.part_names) for own in card.category_parts for part in own
        ):
            raise UserError("category_parts in config.json must be each label's part numbers")
        # Blocks 4, 8 and 12 of twelve.
        self.taps = sorted({math.ceil(card.encoder.depth * third / 3) - 1 for third in (1, 2, 3)})
        own_parts = torch.zeros(len(card.label_names), len(card.part_names), dtype=torch.bool)
        for category, parts in enumerate(card.category_parts):
            own_parts[category, parts] = True
        self.head = PartHead(len(self.taps) * card.encoder.width, card.head, own_parts)

    def summarise(
        self,
        points: Tensor,
        categories: Tensor,
        tokens: int | None = None,
        seeds: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Centred points (batch, n, 3) -> the summary and the token positions that `head` takes."""
        patches = self.tokenize(points, tokens)
        tapped = torch.cat(self(patches, seeds, self.taps).taps, -1)
        return self.head.summarise(tapped, categories), patches.token_positions
