"""The offset terms' definition."""

import torch
from torch import Tensor
from torch.nn import functional

from strumamba_dist.ops.tensors import by_token_pieces


def offset_terms(
    tokens: Tensor, states: Tensor, first: Tensor, bias: Tensor, second: Tensor
) -> Tensor:
    # The first layer is linear in the offset, so it is applied to each side before they are paired.
    def of_piece(positions: Tensor) -> Tensor:
        with torch.autocast(positions.device.type, enabled=False):
            hidden = functional.linear(positions, first, bias)[:, :, None]
            return second_layers(hidden - functional.linear(states, first)[:, None], second)

    terms = by_token_pieces(of_piece, tokens, states.shape[1] * len(first))
    return terms.unflatten(-1, (-1, 2)).permute(3, 0, 1, 4, 2).flatten(3).contiguous()


def second_layers(hidden: Tensor, second: Tensor) -> Tensor:
    """The first layers' outputs (..., networks * hidden) -> (..., networks)."""
    return (hidden.relu().unflatten(-1, second.shape) * second).sum(-1)
