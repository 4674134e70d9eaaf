"""Augmentation settings, apart from the code so that checking them needs no PyTorch."""

from typing import Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from strumamba_dist.common.settings import Settings


class AugmentConfig(Settings):
    scale: tuple[PositiveFloat, PositiveFloat] = (2 / 3, 3 / 2)
    scale_each_axis: bool = True
    shift: NonNegativeFloat = 0.2
    # About the up axis.
    rotate: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scale[0] > self.scale[1]:
            raise ValueError("scale is [lowest, highest]")
        return self
