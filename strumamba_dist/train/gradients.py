"""A task's parameters in flat buffers, and its whole pass as one function that fills them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from strumamba_dist.model.acceleration import Tensors
from strumamba_dist.model.layers import lowerable_parameters
from strumamba_dist.tasks.task import Task

# Every parameter starts on a 256-byte boundary, which the GPU's widest loads need.
_ALIGNMENT = 64


class FlatParameters:
    """Views into one buffer whose address never changes, so a CUDA graph can use them."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], partitions: int) -> None:
        self.parameters = dict(parameters)
        self._offsets, end = {}, 0
        for name, parameter in parameters.items():
            self._offsets[name] = end
            end += _round_up(parameter.numel(), _ALIGNMENT)
        device = next(iter(parameters.values())).device
        self.values = torch.zeros(_round_up(end, _ALIGNMENT * partitions), device=device)
        self.gradients = torch.zeros_like(self.values)
        for name, view in self.split(self.values).items():
            parameters[name].data = view.copy_(parameters[name].detach())

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a tensor shaped like `values`, by parameter name."""
        return {
            name: flat.narrow(0, self._offsets[name], parameter.numel()).view(parameter.shape)
            for name, parameter in self.parameters.items()
        }

    def join(self, tensors: Mapping[str, Tensor]) -> Tensor:
        flat = torch.zeros_like(self.values)
        for name, view in self.split(flat).items():
            view.copy_(tensors[name])
        return flat


def group_by_decay(module: nn.Module, partitions: int) -> dict[bool, FlatParameters]:
    """Weight decay is for matrices: not for norms, biases, tokens or the scan's decay rates."""
    groups: dict[bool, dict[str, nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            decays = name.endswith("weight") and parameter.ndim > 1
            groups.setdefault(decays, {})[name] = parameter
    return {decays: FlatParameters(group, partitions) for decays, group in groups.items()}


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class GradientPass:
    def __init__(self, task: Task, groups: Sequence[FlatParameters], *, bf16: bool) -> None:
        self._both, self._groups = _ForwardAndBackward(task, bf16), groups
        # Autocast would cast each linear layer's weights, and their gradients, in a launch apiece.
        self._originals = lowerable_parameters(self._both) if bf16 else {}
        self._lowered: dict[str, Tensor] = {
            name: nn.Parameter(original.detach().bfloat16(), original.requires_grad)
            for name, original in self._originals.items()
        }
        self._leaves, self._slots = [], []
        for group in groups:
            for name, slot in group.split(group.gradients).items():
                self._leaves.append(self._lowered.get(f"task.{name}", group.parameters[name]))
                self._slots.append(slot)
        self.metric_names: list[str] = []

    def __call__(self, batch: Tensors) -> Tensor:
        """Overwrite the groups' gradients with those of the batch's mean loss.

        Returns (metrics + 1, batch): a row for each of `metric_names`, then a row that is one for
        the samples to blame for a non-finite loss or gradient.
        """
        _copy_all(list(self._lowered.values()), list(self._originals.values()))
        metrics, gradients = torch.func.functional_call(
            self._both, self._lowered, (batch, self._leaves)
        )
        _copy_all(self._slots, gradients)

        bad_loss = ~metrics["loss"].isfinite()
        bad_gradient = ~torch.stack([group.gradients.sum() for group in self._groups]).isfinite()
        blamed = bad_loss | (bad_gradient.any() & ~bad_loss.any())
        self.metric_names = list(metrics)
        return torch.stack([row.detach().float() for row in (*metrics.values(), blamed)])


class _ForwardAndBackward(nn.Module):
    """One call for both, because recomputed activations read the swapped-in weights again."""

    def __init__(self, task: Task, bf16: bool) -> None:
        super().__init__()
        self.task, self.bf16 = task, bf16

    def forward(self, batch: Tensors, leaves: list[Tensor]) -> tuple[Tensors, Sequence[Tensor]]:
        # Autocast's cache of cast weights would outlive a graph capture.
        with torch.autocast(leaves[0].device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            metrics = self.task(batch)
        return metrics, torch.autograd.grad(metrics["loss"].mean(), leaves, materialize_grads=True)


@torch.no_grad()
def _copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    # Mixed types or strides in one call would fall back to a launch for each tensor.
    for dtype in {source.dtype for source in sources}:
        own = [index for index, source in enumerate(sources) if source.dtype == dtype]
        torch._foreach_copy_([targets[i] for i in own], [sources[i].contiguous() for i in own])
