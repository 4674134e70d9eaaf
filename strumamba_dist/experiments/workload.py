"""A training job as measurements see it."""

import torch
from torch import Tensor

from strumamba_dist.data.loader import training_batches
from strumamba_dist.experiments.baselines import Baseline, replace_stacks
from strumamba_dist.jobs.config import JobConfig
from strumamba_dist.jobs.worker import Job
from strumamba_dist.tasks.task import Task


class Workload:
    def __init__(self, name: str, config: JobConfig) -> None:
        self.name, self.config, self.model = name, config, config.task.model
        self.shape = f"{config.batch} x {self.model.points:,} points, width {self.model.width}"
        self._splits = Job(config).splits()

    def task(self, baseline: Baseline | None = None) -> Task:
        """A baseline has the same tokenizer, depth and loss, but no states and so no teacher."""
        model = self.model.model_copy(update={"spatial_states": False}) if baseline else self.model
        task = Job(self.config.changed(model=model)).build_task(self._splits)
        if baseline:
            replace_stacks(task, baseline)
        return task

    def batch(self, device: torch.device) -> dict[str, Tensor]:
        batches = training_batches(
            self._splits.train, seed=0, global_batch=self.config.batch, points=self.model.points
        )
        return {name: torch.from_numpy(array).to(device) for name, array in next(batches).items()}
