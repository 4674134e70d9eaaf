"""The settings that every training job has, and what a job must add to them."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from strumamba_dist.data.augment_config import AugmentConfig
from strumamba_dist.data.samples import Samples
from strumamba_dist.data.shard_config import ShardConfig
from strumamba_dist.settings import Settings
from strumamba_dist.tasks.splits import train_and_validation
from strumamba_dist.tracking.config import TrackingConfig
from strumamba_dist.train.config import TrainingConfig
from strumamba_dist.train.folder import RunFolder

if TYPE_CHECKING:
    from strumamba_dist.tasks.task import Task

# `auto` is Ray for several workers or a cluster, and else a child process.
# `process` trains in this process. Under torchrun it is implied.
LauncherName = Literal["auto", "ray", "process"]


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
    # The share of the train split to hold out and score, or the name of another split.
    validation: float | str = Field(0.0, union_mode="left_to_right")
    out: str = Field(min_length=1)

    workers: PositiveInt = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    launcher: LauncherName = "auto"

    augment: AugmentConfig = AugmentConfig()
    tracking: TrackingConfig = TrackingConfig()

    # The command that runs it.
    command: ClassVar[str] = "pretrain"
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
        if self.validation in ("train", "test"):
            raise ValueError(f"validation={self.validation}: give a share, or a split such as val")
        if not isinstance(self.validation, str) and not 0 <= self.validation < 1:
            raise ValueError(f"validation={self.validation} must be a share from 0 to below 1")
        if self.batch % (self.workers * self.accumulation):
            raise ValueError(
                f"batch={self.batch} does not divide by workers={self.workers} "
                f"times accumulation={self.accumulation}"
            )
        return self

    def identity(self) -> dict[str, Any]:
        """The settings that make this run the one it is."""
        return self.model_dump(mode="json", exclude=set(self.free_keys))

    def pinned(self, folder: RunFolder) -> Self:
        """These settings with whatever could move, such as an alias, fixed in the job's folder."""
        return self

    def training_samples(self) -> Samples:
        return train_and_validation(self.data or {}, self.validation)[0]

    @abstractmethod
    def build_task(self, samples: Samples) -> "Task":
        """Called on every rank, with PyTorch's generator seeded alike."""
