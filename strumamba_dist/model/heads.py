"""Encoders with a head. The encoder's tensors keep their names; the head's start with `head.`."""

import math

import torch
from torch import Tensor, nn

from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.card import HeadConfig, ModelCard
from strumamba_dist.model.encoder import Encoder, pool_tokens
from strumamba_dist.model.geometry import CoordinateLinear, NeighbourMean, is_dense
from strumamba_dist.model.layers import LayerNorm, Linear
from strumamba_dist.ops import nearest_neighbours
from strumamba_dist.ops.gather import take
from strumamba_dist.ops.noise import stream_id, uniform
from strumamba_dist.ops.norm import norm_and_relu

HEAD_PREFIX = "head."

_NEAREST_TOKENS = 3
# The logit of another category's part. Finite, so that no loss or gradient becomes NaN.
_RULED_OUT = -1e4


class Activation(nn.Module):
    """Norm, ReLU and dropout. All the points of a cloud lose the same channels."""

    def __init__(self, width: int, dropout: float, stream: str) -> None:
        super().__init__()
        self.norm = LayerNorm(width)
        self.dropout, self.stream = dropout, stream_id(stream)

    def forward(self, features: Tensor, seeds: Tensor | None) -> Tensor:
        features = norm_and_relu(features, None, self.norm.weight, self.norm.bias)
        if seeds is None or not self.dropout:
            return features
        shape = (*[1] * (features.ndim - 2), features.shape[-1])
        return features * (
            (uniform(seeds, self.stream, *shape) >= self.dropout) / (1 - self.dropout)
        )


class QuickLinear(Linear):
    """Stores its weights divided by `speed`, so each of Adam's steps moves it that much further."""

    def __init__(self, inputs: int, outputs: int, speed: float) -> None:
        super().__init__(inputs, outputs)
        self.speed = speed
        for parameter in self.parameters():
            parameter.data /= speed

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.speed


class ClassHead(FusedRegion):
    def __init__(self, features: int, config: HeadConfig, classes: int) -> None:
        super().__init__()
        width, speed = config.width, config.speed
        self.centre = nn.Buffer(torch.zeros(2 * features))
        self.spread = nn.Buffer(torch.ones(2 * features))
        self.layers = nn.ModuleList(
            QuickLinear(inputs, width, speed) for inputs in (2 * features, width)
        )
        self.activations = nn.ModuleList(
            Activation(width, config.dropout, f"head dropout {layer}") for layer in range(2)
        )
        self.output = QuickLinear(width, classes, speed)

    def standardise_for(self, embeddings: Tensor) -> None:
        """Fix the input's statistics to those of (clouds, 2 * features), in BatchNorm's place.

        Embeddings differ by a small part of their size, and a head learns slowly from them raw.
        """
        spread = embeddings.std(0)
        self.centre.copy_(embeddings.mean(0))
        self.spread.copy_(spread.clamp_min(0.25 * spread.mean()).clamp_min(0.01))

    def forward(self, tokens: Tensor, seeds: Tensor | None) -> Tensor:
        """(batch, tokens, features) -> logits (batch, classes), float32."""
        hidden = (pool_tokens(tokens) - self.centre) / self.spread
        for layer, activation in zip(self.layers, self.activations, strict=True):
            hidden = activation(layer(hidden), seeds)
        return self.output(hidden).float()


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
        self.first_activation = Activation(width, config.dropout, "head dropout 0")
        self.hidden = Linear(width, width)
        self.second_activation = Activation(width, 0, "head dropout 1")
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


class Classifier(Encoder):
    def __init__(self, card: ModelCard) -> None:
        super().__init__(card.encoder)
        assert card.head
        self.head = ClassHead(card.encoder.width, card.head, len(card.label_names))

    def logits(
        self, points: Tensor, tokens: int | None = None, seeds: Tensor | None = None
    ) -> Tensor:
        """Centred points (batch, n, 3) -> (batch, classes). `seeds` turns dropout on."""
        return self.head(self(self.tokenize(points, tokens), seeds).tokens, seeds)


class Segmenter(Encoder):
    def __init__(self, card: ModelCard) -> None:
        super().__init__(card.encoder)
        assert card.head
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


def build_network(card: ModelCard) -> Encoder:
    """The network that the card describes, with fresh weights."""
    if card.task == "pretrain":
        return Encoder(card.encoder)
    return Classifier(card) if card.task == "classify" else Segmenter(card)
