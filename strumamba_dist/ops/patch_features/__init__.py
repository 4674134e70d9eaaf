"""A small PointNet, from each patch's points to its features."""

import torch
from torch import Tensor

from strumamba_dist.ops.backend import layer
from strumamba_dist.ops.patch_features import naive
from strumamba_dist.ops.patch_features.naive import PointNetWeights

__all__ = ["PointNetWeights", "patch_features"]

# Past this width the kernel is the faster only in float32 and with AVX-512.
_ALWAYS_FASTER_WIDTH = 24


def patch_features(offsets: Tensor, weights: PointNetWeights) -> Tensor:
    """(batch, tokens, points, 3) -> (batch, tokens, width), float32."""
    # The kernel has no backward pass: gradients come through the definition's own ops.
    kernel = None if torch.is_grad_enabled() else layer("patch_features", offsets)
    if kernel and len(weights.first) > _ALWAYS_FASTER_WIDTH:
        kernel = kernel if kernel.IS_WIDE and not torch.is_autocast_enabled("cpu") else None
    return (kernel or naive).patch_features(offsets, weights)
