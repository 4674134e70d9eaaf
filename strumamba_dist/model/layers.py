"""PyTorch's layers, with the same weights, on this project's CPU kernels; and a head's."""

import copy
from typing import TypeVar

from torch import Tensor, nn

from strumamba_dist.ops.linear import linear
from strumamba_dist.ops.noise import stream_id, uniform
from strumamba_dist.ops.norm import layer_norm, norm_and_relu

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


class HeadActivation(nn.Module):
    """Norm, ReLU and dropout. All the points of a cloud lose the same channels."""

    def __init__(self, width: int, dropout: float, stream: str) -> None:
        super().__init__()
        self.norm = LayerNorm(width)
        self.dropout, self.stream = dropout, stream_id(stream)

    def forward(self, features: Tensor, seeds: Tensor | None) -> Tensor:
        features = norm_and_relu(features, None, self.norm.weight, self.norm.bias)
        if seeds is None or not self.dropout:
            return features
        shape = (*[1] * (features.ndim - 2), features.shape[-1])
        kept = uniform(seeds, self.stream, *shape) >= self.dropout
        return features * (kept / (1 - self.dropout))
