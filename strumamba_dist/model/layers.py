"""PyTorch's layers, with the same weights, on this project's CPU kernels."""

import copy
from typing import TypeVar

from torch import Tensor, nn

from strumamba_dist.ops.linear import linear
from strumamba_dist.ops.norm import layer_norm

Module = TypeVar("Module", bound=nn.Module)


class Linear(nn.Linear):
    """A plain linear layer, whose weights may be kept in bfloat16."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.weight, self.bias)


def lowerable_parameters(root: nn.Module) -> dict[str, nn.Parameter]:
    """Of plain linear layers only: the subclass that reads coordinates stays in float32."""
    return {
        name: parameter
        for prefix, module in root.named_modules()
        if type(module) in (Linear, nn.Linear)
        for name, parameter in module.named_parameters(prefix)
    }


def with_lowered_weights(module: Module) -> Module:
    """A frozen twin whose plain linear layers are in bfloat16. It shares the other tensors."""
    twins = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    for parameter in lowerable_parameters(module).values():
        twins[id(parameter)] = nn.Parameter(parameter.detach().bfloat16(), requires_grad=False)
    return copy.deepcopy(module, twins)
