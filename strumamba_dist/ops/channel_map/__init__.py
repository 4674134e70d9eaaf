"""A scale and a bias for each channel, then SiLU."""

from torch import Tensor

from strumamba_dist.ops.backend import layer
from strumamba_dist.ops.channel_map import naive


def channel_map(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """x (batch, rows, channels), and the result like it; scale, bias (channels,)."""
    return (layer("channel_map", x) or naive).channel_map(x, scale, bias)
