"""A cloud's model input, the same in any point order and at any offset."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from strumamba_dist.model.tokenizer import centre_clouds

# Coordinates are snapped to this many steps across the cloud. Without it, rounding noise from an
# offset would decide ties between equally distant points, and with them the tokens.
_GRID_BITS = 16


def canonical_points(clouds: Tensor, points: int, *, normalize: bool) -> Tensor:
    """Clouds (batch, n, 3) float64 -> (batch, points, 3) float32, centred as in training."""
    shifted = clouds - clouds.amin(1, keepdim=True)
    step = shifted.amax((1, 2), keepdim=True).clamp_min(1e-30) / 2**_GRID_BITS
    cells = (shifted / step).round().long()
    shifts = torch.arange(2, -1, -1, device=clouds.device) * (_GRID_BITS + 1)
    keys = (cells << shifts).sum(-1).sort(1).values
    chosen = keys[:, _ranks(clouds.shape[1], points, clouds.device)]
    # Sums of whole numbers are exact in float64, so the centroid is the same in any batch.
    snapped = ((chosen[..., None] >> shifts) & (2 ** (_GRID_BITS + 1) - 1)).double()
    centred = centre_clouds(snapped, normalize=normalize)
    return (centred if normalize else centred * step).float()


@lru_cache(maxsize=64)
def _ranks(available: int, wanted: int, device: torch.device) -> Tensor:
    """A fixed random choice of sorted positions, repeated if there are too few."""
    # NumPy promises that this generator's stream never changes, so embeddings will not either.
    shuffled = np.random.RandomState(0).permutation(available)
    return torch.from_numpy(np.resize(shuffled[:wanted], wanted)).to(device)
