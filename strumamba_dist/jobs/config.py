"""A training job's settings: those that every job has, and its task's."""

from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from strumamba_dist.cluster.launchers import LaunchConfig, torchrun_size
from strumamba_dist.common.errors import UserError
from strumamba_dist.common.presets import layered, merged_keys, read_preset
from strumamba_dist.common.settings import Settings, validated
from strumamba_dist.data.sharding.plan import ShardConfig
from strumamba_dist.tasks import tasks_of
from strumamba_dist.tasks.settings import FROM_SCRATCH, TaskSettings
from strumamba_dist.tracking.config import TrackingConfig

# What a resumed job may change. The data is compared by its fingerprint instead.
_FREE_KEYS = frozenset(
    {"data", "generated", "shard", "out", "steps", "epochs"}
    | {"workers", "device", "launcher", "zero", "accumulation"}
    | {"bf16", "compile", "cuda_graphs", "kernels", "recompute_activations"}
    | {"checkpoint", "log", "faults", "tracking"}
)


class GeneratedConfig(Settings):
    count: PositiveInt = 600
    points: PositiveInt = 1024
    seed: NonNegativeInt = 0


class JobConfig(LaunchConfig):
    task: TaskSettings = Field(exclude=True)
    # Shards or raw files, or several of them with weights.
    data: str | dict[str, float] | None = None
    # Simple shapes to train on when there is no `data`.
    generated: GeneratedConfig | None = None
    shard: ShardConfig = ShardConfig()
    out: str = Field(min_length=1)
    tracking: TrackingConfig = Field(default={}, validate_default=True)  # type: ignore[assignment]

    @field_validator("tracking", mode="before")
    @classmethod
    def _named(cls, keys: Any, info: ValidationInfo) -> Any:
        task = info.data.get("task")
        return {"name": task.registered_as} | keys if task and isinstance(keys, dict) else keys

    @model_validator(mode="after")
    def _check_job(self) -> Self:
        if not self.data and not self.generated:
            raise ValueError("data= is required: a folder of shards or of point files")
        if self.task.series() and self.tracking.alias:
            raise ValueError("tracking.alias names one model, and this command trains several")
        return self

    def flat(self, *, exclude_defaults: bool = False) -> dict[str, Any]:
        """As users give them: the task's beside the job's, and `task` where there is a choice."""
        task, dump = self.task, partial(Settings.model_dump, exclude_defaults=exclude_defaults)
        named = {} if task.name == task.command else {"task": task.name}
        return named | dump(self, mode="json") | dump(task, mode="json")

    def changed(self, **keys: Any) -> Self:
        """A copy with other values, already checked, for the job's keys or the task's."""
        tasks = {key: keys.pop(key) for key in type(self.task).model_fields if key in keys}
        return self.model_copy(update=keys | {"task": self.task.model_copy(update=tasks)})

    def identity(self) -> dict[str, Any]:
        """The settings that make this run the one it is."""
        keys = self.flat()
        for free in _FREE_KEYS | self.task.free_keys:
            section, _, name = free.rpartition(".")
            ((keys[section] or {}) if section else keys).pop(name, None)
        return keys


def job_config(command: str, preset: str, given: dict[str, Any]) -> JobConfig:
    """The defaults, then a preset of the command, then the `given` keys."""
    if size := torchrun_size():
        fixed = {"workers": size, "launcher": "process", "faults": {"retries": 0}}
        given = merged_keys(given, fixed)
    elif given.get("launcher") == "process":  # one worker, however many the preset has
        given = {"workers": 1} | given
    values = layered({"out": f"runs/{Path(preset).stem}"} | read_preset(preset, command), given)
    tasks = tasks_of(command)
    name = values.pop("task") if "task" in values and len(tasks) > 1 else next(iter(tasks))
    if not isinstance(name, str) or name not in tasks:
        raise UserError(f"task={name}: the tasks of {command} are {', '.join(tasks)}")
    own = {key: values.pop(key) for key in tasks[name].model_fields if key in values}
    if str(own.get("encoder", "")).lower() == FROM_SCRATCH:
        architecture = read_preset(str(own.get("architecture", "base")), "pretrain")
        own = merged_keys({"model": architecture.get("model", {})}, own)
    if "task" in values:
        raise UserError(f"unknown key 'task': `strumamba {command}` has one task")
    task = validated(tasks[name], own, JobConfig)
    return validated(JobConfig, values | {"task": task}, tasks[name])
