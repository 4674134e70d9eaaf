"""The settings that every training job has, and what a job must add to them."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from strumamba_dist.data.augment_config import AugmentConfig
from strumamba_dist.data.samples import Samples, open_samples
from strumamba_dist.data.shard_config import ShardConfig
from strumamba_dist.settings import Settings
from strumamba_dist.tracking.config import TrackingConfig
from strumamba_dist.train.config import TrainingConfig

if TYPE_CHECKING:
    from strumamba_dist.tasks.task import Task


class GeneratedConfig(Settings):
    count: PositiveInt = 600
    points: PositiveInt = 1024
    seed: NonNegativeInt = 0


class JobConfig(TrainingConfig):
    # Shards or raw files, or several of them with weights.
    data: str | dict[str, float] | None = None
    # Simple shapes to train on when there is no `data`.
    generated: GeneratedConfig | None = None
    shard: ShardConfig = ShardConfig()
    out: str = Field(min_length=1)

    workers: PositiveInt = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    # `process` trains in this process, without Ray. Under torchrun it is implied.
    launcher: Literal["ray", "process"] = "ray"

    augment: AugmentConfig = AugmentConfig()
    tracking: TrackingConfig = TrackingConfig()

    # What a resumed job may change. The data is compared by its fingerprint instead.
    free_keys: ClassVar[frozenset[str]] = frozenset(
        {"data", "generated", "shard", "out", "steps", "epochs"}
        | {"workers", "device", "launcher", "zero", "accumulation"}
        | {"bf16", "compile", "cuda_graphs", "kernels", "recompute_activations"}
        | {"checkpoint", "log", "faults", "tracking"}
    )

    @model_validator(mode="after")
    def _check_job(self) -> Self:
        if not self.data and not self.generated:
            raise ValueError("data= is required: a folder of shards or of point files")
        if self.batch % (self.workers * self.accumulation):
            raise ValueError(
                f"batch={self.batch} does not divide by workers={self.workers} "
                f"times accumulation={self.accumulation}"
            )
        return self

    def identity(self) -> dict[str, Any]:
        """The settings that make this run the one it is."""
        return self.model_dump(mode="json", exclude=set(self.free_keys))

    def training_samples(self) -> Samples:
        return open_samples(self.data or {}, "train")

    @abstractmethod
    def build_task(self, samples: Samples) -> "Task":
        """Called on every rank, with PyTorch's generator seeded alike."""
