"""A cloud's model input, the same in any point order, in any batch and at any offset.

Coordinates are snapped to a grid over the cloud's own box, and from there on all is exact. An
offset's rounding noise would otherwise decide ties between equally distant points, and with them
the tokens.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from strumamba_dist.ops.noise import stream_id, uniform

# The coarser the grid, the rarer a coordinate that noise can push into the next cell.
_FEWEST_GRID_BITS, _MOST_GRID_BITS = 12, 20
# Not one half, which points that already lie on a grid hit exactly.
_ROUNDING_SHIFT = 0.50002
_LARGEST_32_BIT_PRIME = 4_294_967_291
_REPEAT_STRIDE = 2_654_435_761


class Canonical(NamedTuple):
    """Whole-numbered float64 coordinates, and the way from them to the model's frame."""

    chosen_cells: Tensor  # (batch, points, 3)
    all_cells: Tensor  # (batch, n, 3), in the order given
    centre: Tensor  # (batch, 1, 3)
    scale: Tensor  # (batch, 1, 1)

    def placed(self, cells: Tensor) -> Tensor:
        return ((cells - self.centre) * self.scale).float()

    @property
    def points(self) -> Tensor:
        """(batch, points, 3) float32, centred and scaled as in training."""
        return self.placed(self.chosen_cells)


def canonicalise(clouds: Tensor, points: int, *, normalize: bool, view: int = 0) -> Canonical:
    """Draw `points` from each of the finite clouds (batch, n, 3). Each `view` is another draw."""
    # A surface sampled four times as densely needs a grid twice as fine.
    bits = min(_MOST_GRID_BITS, max(_FEWEST_GRID_BITS, 6 + points.bit_length() // 2))
    clouds = clouds.double()
    shifted = clouds - clouds.amin(1, keepdim=True)
    extent = shifted.amax((1, 2), keepdim=True).clamp_min(1e-30)
    cells = _snap_(shifted.div_(extent), bits)
    chosen = cells.gather(1, _draw(cells, points, bits, view)[..., None].expand(-1, -1, 3))
    # Sums of whole numbers are exact, so the centroid does not depend on how they are grouped.
    centre = chosen.sum(1, keepdim=True) / points
    if normalize:
        radius = (chosen - centre).square().sum(-1, keepdim=True).amax(1, keepdim=True).sqrt()
        return Canonical(chosen, cells, centre, 1 / radius.clamp_min(1))
    mantissa = torch.frexp(extent).mantissa
    snapped_extent = extent / mantissa * _snap_(mantissa.clone(), bits) / 2**bits
    return Canonical(chosen, cells, centre, snapped_extent / 2**bits)


def _snap_(fractions: Tensor, bits: int) -> Tensor:
    return fractions.mul_(2**bits).add_(_ROUNDING_SHIFT).floor_()


def _draw(cells: Tensor, points: int, bits: int, view: int) -> Tensor:
    """Indices (batch, points) of a uniform sample in random order, repeated if there are too few.

    A point's lot is a hash of its cell. So a point that changes cell leaves the others' lots alone.
    """
    x, y, z = cells.long().unbind(-1)
    keys, order = ((x << 2 * (bits + 1)) | (y << (bits + 1)) | z).contiguous().sort(1)
    # Points that share a cell are numbered, or they would all be drawn together.
    repeats = torch.arange(keys.shape[1], device=keys.device) - torch.searchsorted(keys, keys)
    seeds = (keys + repeats * _REPEAT_STRIDE) % _LARGEST_32_BIT_PRIME
    lots = uniform(seeds.flatten(), stream_id(f"view {view}"), 1).view_as(keys)
    drawn = order.gather(1, lots.argsort(dim=1, stable=True)[:, :points])
    if drawn.shape[1] == points:
        return drawn
    return drawn.repeat(1, -(-points // drawn.shape[1]))[:, :points]
