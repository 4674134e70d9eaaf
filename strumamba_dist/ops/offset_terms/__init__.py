"""Small networks of the offset from each state to each token: two for each block."""

from torch import Tensor

from strumamba_dist.ops.backend import layer
from strumamba_dist.ops.offset_terms import naive


def offset_terms(
    tokens: Tensor, states: Tensor, first: Tensor, bias: Tensor, second: Tensor
) -> Tensor:
    """Positions (batch, tokens, 3) and (batch, states, 3) -> (blocks, batch, tokens, 2 * states).

    The networks' first layers are `first` (2 * blocks * hidden, 3) and `bias`, in float32. After a
    ReLU, `second` (2 * blocks, hidden) gives one number each.
    """
    # The kernel has no gradient for the positions, which are data.
    moves = tokens.requires_grad or states.requires_grad
    chosen = naive if moves else layer("offset_terms", tokens) or naive
    return chosen.offset_terms(tokens, states, first, bias, second)
