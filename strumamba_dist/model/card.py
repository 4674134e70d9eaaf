"""A model's settings, and an exported one's `config.json`. Reading them needs no PyTorch."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from strumamba_dist.common import storage
from strumamba_dist.common.settings import Settings, StoredDocument

CARD_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
# The encoder's tensors have the same names in every model, and a head's start with this.
HEAD_PREFIX = "head."


class EncoderConfig(Settings):
    """Each of the paper's ablations is one of these."""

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


def model_folder(url: str) -> str:
    """A job's folder stands for the model in it."""
    inner = storage.join(url, "model")
    is_own = storage.exists(storage.join(url, WEIGHTS_FILE))
    return inner if not is_own and storage.exists(storage.join(inner, CARD_FILE)) else url


class HeadConfig(Settings):
    width: PositiveInt = 256
    dropout: float = Field(default=0.5, ge=0, lt=1)
    # A classifier's head learns this many times as fast as its encoder.
    speed: PositiveFloat = 1


class ModelCard(StoredDocument):
    format: Literal["strumamba-model"] = "strumamba-model"
    version: Literal[1] = 1
    task: str
    encoder: EncoderConfig
    head: HeadConfig | None = None
    # A classifier's classes, or a segmenter's categories.
    label_names: list[str] = Field(default_factory=list)
    part_names: list[str] = Field(default_factory=list)
    # For each category, the numbers of its own parts.
    category_parts: list[list[NonNegativeInt]] = Field(default_factory=list)
    # Where the weights came from: the run, its step count, its data and its encoder.
    lineage: dict[str, Any] = Field(default_factory=dict)
    weights_sha256: str = ""
