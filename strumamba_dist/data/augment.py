"""Centring and augmentation, on the device, seeded sample by sample."""

import math

import torch
from torch import Tensor

from strumamba_dist.data.augment_config import AugmentConfig
from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.tokenizer import centre_clouds
from strumamba_dist.ops.noise import stream_id, uniform

_STREAM = stream_id("augmentation")


class Augmentation(FusedRegion):
    def __init__(self, config: AugmentConfig, *, normalize: bool) -> None:
        super().__init__()
        self.config = config
        self.normalize = normalize

    def forward(self, points: Tensor, seeds: Tensor) -> Tensor:
        """Points (batch, n, 3), z up -> the same clouds centred, turned, scaled and shifted."""
        config = self.config
        turn, stretch, shift = uniform(seeds, _STREAM, 1, 7).split([1, 3, 3], -1)
        points = centre_clouds(points, normalize=self.normalize)
        if config.rotate:
            x, y, z = points.split(1, -1)
            cos, sin = (2 * math.pi * turn).cos(), (2 * math.pi * turn).sin()
            points = torch.cat([cos * x - sin * y, sin * x + cos * y, z], -1)
        low, high = config.scale
        scale = low + (high - low) * (stretch if config.scale_each_axis else stretch[..., :1])
        return points * scale + (2 * shift - 1) * config.shift
