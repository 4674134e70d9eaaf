"""A training job as the benchmarks see it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from strumamba_dist.data.loader import training_batches
from strumamba_dist.data.samples import Samples
from strumamba_dist.model.baselines import Baseline, replace_stacks
from strumamba_dist.model.config import EncoderConfig
from strumamba_dist.tasks.task import Task
from strumamba_dist.train.config import TrainingConfig


@dataclass(frozen=True)
class Workload:
    name: str
    config: TrainingConfig
    model: EncoderConfig
    samples: Samples
    build_task: Callable[[EncoderConfig], Task]

    @property
    def shape(self) -> str:
        model = self.model
        return f"{self.config.batch} x {model.points:,} points, width {model.width}"

    def task(self, baseline: Baseline | None = None) -> Task:
        """A baseline has the same tokenizer, depth and loss, but no states and so no teacher."""
        torch.manual_seed(0)
        if baseline is None:
            return self.build_task(self.model)
        task = self.build_task(self.model.model_copy(update={"spatial_states": False}))
        replace_stacks(task, baseline)
        return task

    def batch(self, device: torch.device) -> dict[str, Tensor]:
        batches = training_batches(
            self.samples, seed=0, global_batch=self.config.batch, points=self.model.points
        )
        return {name: torch.from_numpy(array).to(device) for name, array in next(batches).items()}
