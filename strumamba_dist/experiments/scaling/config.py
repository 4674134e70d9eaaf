"""The settings of `strumamba scaling`."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from strumamba_dist.common.presets import merged_keys
from strumamba_dist.common.settings import Settings, validated
from strumamba_dist.tracking.config import TrackingConfig

Experiment = Literal["length", "transfer", "workers"]
Part = Literal["tokenizer", "strumamba", "mamba", "transformer", "pretraining step"]


class LengthConfig(Settings):
    preset: str = "base"
    # 6,554 is there to show what ten times the length costs.
    tokens: list[PositiveInt] = Field(
        default=[64, 256, 1024, 4096, 6554, 16384, 65536], min_length=1
    )
    parts: list[Part] = Field(
        default=["tokenizer", "strumamba", "mamba", "transformer", "pretraining step"], min_length=1
    )
    # Attention is quadratic, and past this length it is not tried.
    longest_attention: PositiveInt = 65536
    # What one measurement may allocate before it counts as out of memory.
    memory_limit_gib: PositiveFloat | None = None


class TransferConfig(Settings):
    preset: str = "base"
    # The pretraining length, and its multiples that are probed.
    tokens: PositiveInt = 32
    multiples: list[PositiveInt] = Field(default=[1, 2, 4, 8], min_length=1)
    steps: PositiveInt = 4000
    seeds: list[NonNegativeInt] = Field(default=[0], min_length=1)
    probe_samples: PositiveInt = 10_000


class WorkersConfig(Settings):
    preset: str = "base"
    # By default, the powers of two up to the cluster's GPUs; without GPUs, 1 and 2.
    counts: list[PositiveInt] | None = None
    stages: list[Literal[0, 1, 2, 3]] = Field(default=[0, 1, 2, 3], min_length=1)
    batch_per_worker: PositiveInt = 128


class ScalingConfig(Settings):
    out: str = Field(default="runs/scaling", min_length=1)
    experiments: list[Experiment] = Field(default=["length", "transfer", "workers"], min_length=1)
    # Labelled shards for the transfer experiment. By default, generated shapes.
    data: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    # Chooses the defaults below. `auto` is `gpu` or `cpu`, by what the cluster has.
    size: Literal["auto", "gpu", "cpu", "smoke"] = "auto"
    length: LengthConfig = LengthConfig()
    transfer: TransferConfig = TransferConfig()
    workers: WorkersConfig = WorkersConfig()
    tracking: TrackingConfig = TrackingConfig()

    def sized(self, size: str) -> Self:
        """With that size's defaults for the keys that were not given."""
        return validated(type(self), merged_keys(_SIZES[size], self.model_dump(exclude_unset=True)))


_SIZES: dict[str, dict[str, Any]] = {
    "gpu": {},
    "cpu": {
        "length": {"preset": "tiny", "longest_attention": 16384},
        "transfer": {"preset": "tiny", "tokens": 16, "steps": 500, "probe_samples": 2000},
        "workers": {"batch_per_worker": 2},
    },
    "smoke": {
        "length": {"preset": "quickstart", "tokens": [64]},
        "transfer": {"preset": "quickstart", "tokens": 8, "multiples": [1, 2], "steps": 2}
        | {"probe_samples": 24},
        "workers": {"preset": "quickstart", "counts": [1], "stages": [1], "batch_per_worker": 2},
    },
}
