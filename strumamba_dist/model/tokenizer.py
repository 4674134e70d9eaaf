"""From points to patches, and from patches to token features."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.config import EncoderConfig
from strumamba_dist.model.curves import curve_order
from strumamba_dist.model.pieces import by_token_pieces
from strumamba_dist.ops import farthest_points, nearest_neighbours


class Patches(NamedTuple):
    token_positions: Tensor  # (batch, tokens, 3)
    offsets: Tensor  # (batch, tokens, patch_points, 3), from the token's position
    state_positions: Tensor  # (batch, states, 3)
    padding: Tensor | None = None  # (batch, tokens), true after a shorter cloud's last token

    @classmethod
    def join(cls, batches: Sequence["Patches"]) -> "Patches":
        """One batch from unpadded ones of different lengths. The padding changes no result."""
        longest = max(batch.offsets.shape[1] for batch in batches)

        def padded(rows: Tensor, value: int = 0) -> Tensor:
            missing = (len(rows), longest - rows.shape[1], *rows.shape[2:])
            return torch.cat([rows, rows.new_full(missing, value)], 1)

        real = [b.offsets.new_zeros(b.offsets.shape[:2], dtype=torch.bool) for b in batches]
        return cls(
            torch.cat([padded(batch.token_positions) for batch in batches]),
            torch.cat([padded(batch.offsets) for batch in batches]),
            torch.cat([batch.state_positions for batch in batches]),
            torch.cat([padded(rows, True) for rows in real]),
        )

    def select(self, tokens: Tensor) -> "Patches":
        """Only the tokens with these indices (batch, kept)."""
        return Patches(
            take(self.token_positions, tokens),
            take(self.offsets, tokens),
            self.state_positions,
            None if self.padding is None else take(self.padding, tokens),
        )


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """Rows (batch, n, *row) at indices (batch, *picks) -> (batch, *picks, *row)."""
    batch, count = rows.shape[:2]
    starts = torch.arange(batch, device=rows.device)[:, None] * count
    picked = rows.flatten(0, 1).index_select(0, (indices.flatten(1) + starts).flatten())
    return picked.view(*indices.shape, *rows.shape[2:])


def centre_clouds(points: Tensor, *, normalize: bool) -> Tensor:
    """Move each cloud of (batch, n, 3) to its centroid, and scale it into the unit ball."""
    points = points - points.mean(1, keepdim=True)
    if not normalize:
        return points
    radius = points.square().sum(-1, keepdim=True).amax(1, keepdim=True).sqrt()
    return points / radius.clamp_min(1e-12)


class Tokenizer(FusedRegion):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, points: Tensor, tokens: int) -> Patches:
        """Cut points (batch, n, 3) into `tokens` patches."""
        config = self.config
        centres = take(points, farthest_points(points, tokens))
        members = take(points, nearest_neighbours(centres, points, config.patch_points))
        # The states' groups are the patches at a farthest-point sample of the centres.
        state_positions = take(members, farthest_points(centres, config.states)).mean(2)
        patches = Patches(centres, members - centres[:, :, None], state_positions)
        if config.token_order == "sampled":
            return patches
        return patches.select(curve_order(centres, config.token_order))


class PatchEmbedder(FusedRegion):
    """A small PointNet. Its norms see one point at a time, so no result depends on the batch."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        narrow = config.embedder_width
        self.patch_radius = config.patch_radius
        self.local = nn.Sequential(
            nn.Linear(3, narrow),
            nn.LayerNorm(narrow),
            nn.ReLU(inplace=True),
            nn.Linear(narrow, 2 * narrow),
        )
        # Two halves of one layer: the pooled half is applied once a patch, not once a point.
        self.from_point = nn.Linear(2 * narrow, 4 * narrow, bias=False)
        self.from_pooled = nn.Linear(2 * narrow, 4 * narrow)
        self.output = nn.Sequential(
            nn.LayerNorm(4 * narrow), nn.ReLU(inplace=True), nn.Linear(4 * narrow, config.width)
        )

    def forward(self, offsets: Tensor) -> Tensor:
        """(batch, tokens, patch_points, 3) -> (batch, tokens, width), float32."""
        return by_token_pieces(
            self._embed, offsets, offsets.shape[2] * self.from_point.out_features
        )

    def _embed(self, offsets: Tensor) -> Tensor:
        first, norm, activation, widen = self.local
        narrow = activation(norm(first(offsets / self.patch_radius)))
        shared = self.from_pooled(_pool(widen(narrow))) + self.from_point(widen.bias)
        # `widen` and `from_point` are both linear, and as one matrix they do half the arithmetic.
        own = functional.linear(narrow, self.from_point.weight @ cast(Tensor, widen.weight))
        joined = own + shared[:, :, None]
        return _pool(self.output(joined)).float()


def _pool(features: Tensor) -> Tensor:
    # `amax` is quicker forward; `max` keeps only indices for the backward pass.
    return features.max(2).values if features.requires_grad else features.amax(2)
