"""The pretraining decoder: rebuilds masked patches from the visible tokens and the states."""

import torch
from torch import Tensor, nn

from strumamba_dist.model.card import EncoderConfig
from strumamba_dist.model.encoder import BlockStack, Features
from strumamba_dist.model.layers import Linear
from strumamba_dist.model.tokenizer import Patches
from strumamba_dist.ops.tensors import take


class Decoder(nn.Module):
    def __init__(self, config: EncoderConfig, depth: int) -> None:
        super().__init__()
        self.patch_radius = config.patch_radius
        self.mask_token = nn.Parameter(0.02 * torch.randn(config.width))
        self.stack = BlockStack(config, depth, "decoder")
        self.head = Linear(config.width, 3 * config.patch_points)

    def forward(
        self,
        encoded: Features,
        patches: Patches,
        visible: Tensor,
        masked: Tensor,
        seeds: Tensor | None = None,
    ) -> Tensor:
        """Offsets (batch, masked, patch_points, 3) of the patches with the indices `masked`.

        Only the positions of `patches` are read. `encoded` holds the tokens at `visible`.
        """
        tokens = self.mask_token.expand(*patches.token_positions.shape[:2], -1)
        tokens = tokens.scatter(1, visible[..., None].expand_as(encoded.tokens), encoded.tokens)
        decoded = self.stack(
            tokens, patches.token_positions, encoded.states, patches.state_positions, seeds
        )
        offsets = self.head(take(decoded.tokens, masked)).float() * self.patch_radius
        return offsets.unflatten(-1, (-1, 3))
