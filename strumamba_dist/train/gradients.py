"""A task's forward and backward pass as one function, which a CUDA graph can replay."""

from collections.abc import Sequence

import torch
from torch import Tensor

from strumamba_dist.model.acceleration import Tensors
from strumamba_dist.tasks.task import Task
from strumamba_dist.train.flat import FlatParameters


class GradientPass:
    def __init__(self, task: Task, groups: Sequence[FlatParameters], *, bf16: bool) -> None:
        self._task, self._groups, self._bf16 = task, groups, bf16
        self._parameters = [p for group in groups for p in group.parameters.values()]
        self._slots = [view for group in groups for view in group.split(group.gradients).values()]
        self.metric_names: list[str] = []

    def __call__(self, batch: Tensors) -> Tensor:
        """Overwrite the groups' gradients with those of the batch's mean loss.

        Returns (metrics + 1, batch): a row for each of `metric_names`, then a row that is one for
        the samples to blame for a non-finite loss or gradient.
        """
        device = self._groups[0].values.device
        # Autocast's cache of cast weights would outlive a graph capture.
        with torch.autocast(device.type, torch.bfloat16, self._bf16, cache_enabled=False):
            metrics = self._task(batch)
        gradients = torch.autograd.grad(
            metrics["loss"].mean(), self._parameters, materialize_grads=True
        )
        torch._foreach_copy_(self._slots, gradients)

        bad_loss = ~metrics["loss"].isfinite()
        bad_gradient = ~torch.stack([group.gradients.sum() for group in self._groups]).isfinite()
        blamed = bad_loss | (bad_gradient.any() & ~bad_loss.any())
        self.metric_names = list(metrics)
        return torch.stack([row.detach().float() for row in (*metrics.values(), blamed)])
