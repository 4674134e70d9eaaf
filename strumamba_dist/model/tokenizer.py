"""From points to patches in their order, and from patches to token features."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.card import EncoderConfig
from strumamba_dist.model.layers import LayerNorm, Linear
from strumamba_dist.ops import farthest_points, nearest_neighbours
from strumamba_dist.ops.linear import linear
from strumamba_dist.ops.patch_features import PointNetWeights, patch_features
from strumamba_dist.ops.tensors import take

_CURVE_BITS = 10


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
            Linear(3, narrow), LayerNorm(narrow), nn.ReLU(inplace=True), Linear(narrow, 2 * narrow)
        )
        # Two halves of one layer: the pooled half is applied once a patch, not once a point.
        self.from_point = Linear(2 * narrow, 4 * narrow, bias=False)
        self.from_pooled = Linear(2 * narrow, 4 * narrow)
        self.output = nn.Sequential(
            LayerNorm(4 * narrow), nn.ReLU(inplace=True), Linear(4 * narrow, config.width)
        )

    def forward(self, offsets: Tensor) -> Tensor:
        """(batch, tokens, patch_points, 3) -> (batch, tokens, width), float32."""
        first, first_norm, _, widen = cast(Any, self.local)
        second_norm, _, last = cast(Any, self.output)
        weights = PointNetWeights(
            *(first.weight, first.bias, first_norm.weight, first_norm.bias),
            *(widen.weight, widen.bias, self.from_pooled.weight),
            self.from_pooled.bias + self.from_point(widen.bias),
            # `widen` and `from_point` are both linear, and as one matrix do half the arithmetic.
            linear(self.from_point.weight, widen.weight.T),
            *(second_norm.weight, second_norm.bias, last.weight, last.bias),
        )
        return patch_features(offsets / self.patch_radius, weights)


def curve_order(positions: Tensor, curve: Literal["z", "hilbert"]) -> Tensor:
    """Positions (batch, n, 3) -> the indices (batch, n) that sort them along the curve."""
    shifted = positions - positions.amin(1, keepdim=True)
    extent = shifted.amax((1, 2), keepdim=True).clamp_min(1e-12)
    cells = list((shifted / extent * (2**_CURVE_BITS - 1)).round().long().unbind(-1))
    if curve == "hilbert":
        cells = _hilbert_digits(cells)
    code = torch.zeros_like(cells[0])
    for bit in reversed(range(_CURVE_BITS)):
        for cell in cells:
            code = code * 2 + ((cell >> bit) & 1)
    return code.argsort(dim=1, stable=True)


def _hilbert_digits(cells: list[Tensor]) -> list[Tensor]:
    """Skilling's transform: interleaving the bits of the result gives the Hilbert index."""
    levels = [1 << bit for bit in range(_CURVE_BITS - 1, 0, -1)]
    for level in levels:
        for axis in range(3):
            is_set = (cells[axis] & level) != 0
            exchanged = torch.where(is_set, 0, (cells[0] ^ cells[axis]) & (level - 1))
            cells[axis] = cells[axis] ^ exchanged
            cells[0] = cells[0] ^ exchanged ^ (is_set * (level - 1))
    cells[1] = cells[1] ^ cells[0]
    cells[2] = cells[2] ^ cells[1]
    flips = torch.zeros_like(cells[0])
    for level in levels:
        flips = flips ^ (((cells[2] & level) != 0) * (level - 1))
    return [cell ^ flips for cell in cells]
