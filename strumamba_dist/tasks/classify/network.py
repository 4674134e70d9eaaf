"""An encoder with a head for classes."""

import torch
from torch import Tensor, nn

from strumamba_dist.common.errors import UserError
from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.card import HeadConfig, ModelCard
from strumamba_dist.model.encoder import Encoder, pool_tokens
from strumamba_dist.model.layers import HeadActivation, Linear


class ScaledLinear(Linear):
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
            ScaledLinear(inputs, width, speed) for inputs in (2 * features, width)
        )
        self.activations = nn.ModuleList(
            HeadActivation(width, config.dropout, f"head dropout {layer}") for layer in range(2)
        )
        self.output = ScaledLinear(width, classes, speed)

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


class Classifier(Encoder):
    def __init__(self, card: ModelCard) -> None:
        super().__init__(card.encoder)
        if not (card.head and card.label_names):
            raise UserError("a classifier's config.json needs head and label_names")
        self.head = ClassHead(card.encoder.width, card.head, len(card.label_names))

    def logits(
        self, points: Tensor, tokens: int | None = None, seeds: Tensor | None = None
    ) -> Tensor:
        """Centred points (batch, n, 3) -> (batch, classes). `seeds` turns dropout on."""
        return self.head(self(self.tokenize(points, tokens), seeds).tokens, seeds)
