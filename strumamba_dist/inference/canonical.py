"""A cloud's model input, the same in any point order, in any batch and at any offset.

Coordinates are snapped to a grid over the cloud's own box, and from there on all is exact. An
offset's rounding noise would otherwise decide ties between equally distant points, and with them
the tokens.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from strumamba_dist.ops.noise import stream_id, uniform

# The coarser the grid, the rarer a coordinate that noise can push into the next cell.
_FEWEST_GRID_BITS, _MOST_GRID_BITS = 12, 20
# Not one half, which points that already lie on a grid hit exactly.
_ROUNDING_SHIFT = 0.50002
_LARGEST_32_BIT_PRIME = 4_294_967_291
_REPEAT_STRIDE = 2_654_435_761


class Draw(NamedTuple):
    """Whole-numbered float64 coordinates, and the way from them to the model's frame."""

    chosen_cells: Tensor  # (batch, points, 3)
    all_cells: Tensor  # (batch, n, 3), in the order given
    centre: Tensor  # (batch, 1, 3)
    scale: Tensor  # (batch, 1, 1)
    places: Tensor  # (batch, points): of the chosen points, among all in the order of their cells

    def placed(self, cells: Tensor) -> Tensor:
        moved = (cells - self.centre).mul_(self.scale)
        return moved.to(torch.float32, memory_format=torch.contiguous_format)

    @property
    def points(self) -> Tensor:
        """(batch, points, 3) float32, centred and scaled as in training."""
        return self.placed(self.chosen_cells)

    @property
    def indices(self) -> Tensor:
        """(batch, points): the chosen points' rows. This sorts again, so only on request."""
        order = _keys(self.all_cells.mT, _MOST_GRID_BITS).argsort(dim=1, stable=True)
        return order.gather(1, self.places)


class Grid:
    """Finite clouds (batch, n, 3), snapped and sorted once for any number of draws of `points`."""

    def __init__(self, clouds: Tensor, points: int, *, normalize: bool) -> None:
        self._points, self._normalize = points, normalize
        # A surface sampled four times as densely needs a grid twice as fine.
        self._bits = min(_MOST_GRID_BITS, max(_FEWEST_GRID_BITS, 6 + points.bit_length() // 2))
        # By axis, as reductions along rows of three are slow.
        axes = clouds.mT.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        axes -= axes.amin(2, keepdim=True)
        self._extent = axes.amax((1, 2), keepdim=True).clamp_min(1e-30)
        self._cells = _snap_(axes.div_(self._extent), self._bits).mT
        self._keys = _sorted(_keys(axes, self._bits))
        self._places = torch.arange(clouds.shape[1], device=clouds.device)
        # Points that share a cell are numbered, or they would all be drawn together.
        cell_starts = (self._places * (self._keys != self._keys.roll(1, 1))).cummax(1).values
        repeats = self._places - cell_starts
        self._seeds = (self._keys + repeats * _REPEAT_STRIDE) % _LARGEST_32_BIT_PRIME

    def draw(self, view: int = 0) -> Draw:
        """Each `view` is another draw."""
        bits, places = self._bits, self._drawn_places(view)
        keys = self._keys.gather(1, places)
        axes = [keys >> axis * (bits + 1) & 2 ** (bits + 1) - 1 for axis in (2, 1, 0)]
        chosen = torch.stack(axes, 1).double().mT
        # Sums of whole numbers are exact, so the centroid does not depend on how they are grouped.
        centre = chosen.sum(1, keepdim=True) / self._points
        if self._normalize:
            radius = (chosen - centre).square().sum(-1, keepdim=True).amax(1, keepdim=True).sqrt()
            return Draw(chosen, self._cells, centre, 1 / radius.clamp_min(1), places)
        mantissa = torch.frexp(self._extent).mantissa
        snapped_extent = self._extent / mantissa * _snap_(mantissa.clone(), bits) / 2**bits
        return Draw(chosen, self._cells, centre, snapped_extent / 2**bits, places)

    def _drawn_places(self, view: int) -> Tensor:
        """(batch, points): a uniform sample in random order, repeated if there are too few.

        A point's lot is a hash of its cell, so one that changes cell leaves the others' lots alone.
        """
        lots = uniform(self._seeds.flatten(), stream_id(f"view {view}"), 1)
        # Non-negative floats sort as their bits do, and the place below them breaks ties.
        tickets = lots.view_as(self._keys).view(torch.int32).long() << 32 | self._places
        count = min(self._points, len(self._places))
        drawn = _smallest(tickets, count) & 0xFFFFFFFF
        return drawn.repeat(1, -(-self._points // count))[:, : self._points]


def _keys(axes: Tensor, bits: int) -> Tensor:
    x, y, z = axes.long().unbind(1)
    return x << 2 * (bits + 1) | y << (bits + 1) | z


def _snap_(fractions: Tensor, bits: int) -> Tensor:
    return fractions.mul_(2**bits).add_(_ROUNDING_SHIFT).floor_()


def _sorted(rows: Tensor) -> Tensor:
    # On a CPU, NumPy's vectorised sort is several times as fast.
    return torch.from_numpy(np.sort(rows.numpy())) if rows.is_cpu else rows.sort().values


def _smallest(rows: Tensor, count: int) -> Tensor:
    """The `count` smallest of each row, in order."""
    if not rows.is_cpu:
        return rows.topk(count, largest=False).values
    return _sorted(torch.from_numpy(np.partition(rows.numpy(), count - 1)[:, :count]))
