"""A task's parameters as views into one buffer, with a matching buffer of gradients."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

# Every parameter starts on a 256-byte boundary, which the GPU's widest loads need.
_ALIGNMENT = 64


class FlatParameters:
    """The addresses never change, so a CUDA graph can read and write them."""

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
