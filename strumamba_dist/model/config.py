"""The encoder's settings. Each of the paper's ablations is one of them."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from strumamba_dist.settings import Settings


class EncoderConfig(Settings):
    width: PositiveInt = 384
    depth: PositiveInt = 12
    states: PositiveInt = 16

    points: PositiveInt = 1024
    tokens: PositiveInt = 64
    patch_points: PositiveInt = 32
    # Offsets inside a patch are divided by this, so that the embedder sees numbers near one.
    patch_radius: PositiveFloat = 0.1
    # Whether each cloud is scaled into the unit ball. It is always centred.
    normalize: bool = True

    embedder_width: PositiveInt = 128
    geometry_width: PositiveInt = 16
    conv_neighbours: PositiveInt = 4
    drop_path: float = Field(default=0.1, ge=0, lt=1)

    spatial_states: bool = True
    offset_terms: bool = True
    input_terms: bool = True
    token_conv: Literal["neighbours", "causal", "none"] = "neighbours"
    state_conv: bool = True
    bidirectional: bool = True
    adaptive_update: bool = True
    token_order: Literal["sampled", "z", "hilbert"] = "sampled"

    @property
    def channels(self) -> int:
        return 2 * self.width

    @property
    def uses_offset_terms(self) -> bool:
        return self.spatial_states and self.offset_terms

    @property
    def uses_state_conv(self) -> bool:
        return self.spatial_states and self.state_conv

    @model_validator(mode="after")
    def _check(self) -> Self:
        for small, large in (
            ("tokens", "points"),
            ("patch_points", "points"),
            ("states", "tokens"),
        ):
            if getattr(self, small) > getattr(self, large):
                raise ValueError(
                    f"{small}={getattr(self, small)} is more than {large}={getattr(self, large)}"
                )
        if not (self.input_terms or self.uses_offset_terms):
            raise ValueError("input_terms=false needs offset_terms and spatial_states")
        return self
