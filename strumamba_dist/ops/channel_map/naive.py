"""The channel map's definition."""

import torch
from torch import Tensor
from torch.nn import functional


def channel_map(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return functional.silu(torch.addcmul(bias, x, scale)).to(x.dtype)
