"""The StruMamba3D encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from strumamba_dist.model.config import EncoderConfig
from strumamba_dist.model.geometry import CoordinateLinear
from strumamba_dist.model.stack import Features, Stack
from strumamba_dist.model.tokenizer import PatchEmbedder, Patches, Tokenizer


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = Tokenizer(config)
        self.embedder = PatchEmbedder(config)
        self.state_embedding = CoordinateLinear(3, config.width) if config.spatial_states else None
        self.stack = Stack(config, config.depth, "encoder")

    def tokenize(self, points: Tensor, tokens: int | None = None) -> Patches:
        """Cut centred points (batch, n, 3) into patches."""
        return self.tokenizer(points, tokens or self.config.tokens)

    def forward(
        self, patches: Patches, seeds: Tensor | None = None, taps: Sequence[int] = ()
    ) -> Features:
        """`seeds` (batch,) turns drop path on. `taps` are block indices, from zero."""
        states = self.state_embedding(patches.state_positions) if self.state_embedding else None
        tokens = self.embedder(patches.offsets)
        return self.stack(
            tokens,
            patches.token_positions,
            states,
            patches.state_positions,
            seeds,
            taps,
            patches.padding,
        )


def pool_tokens(tokens: Tensor, padding: Tensor | None = None) -> Tensor:
    """(batch, tokens, width) -> a cloud's embedding (batch, 2 * width): max, then mean."""
    if padding is None:
        return torch.cat([tokens.amax(1), tokens.mean(1)], -1)
    hidden = padding[..., None]
    mean = tokens.masked_fill(hidden, 0).sum(1) / (~hidden).sum(1)
    return torch.cat([tokens.masked_fill(hidden, -torch.inf).amax(1), mean], -1)
