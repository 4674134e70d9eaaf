"""Random numbers as a pure function of each sample's seed.

A sample gets the same mask, augmentation and dropout on any device, in any batch and on any
rank. There is no generator state to save in a checkpoint or to replay in a CUDA graph.
"""

import math
import zlib

from torch import Tensor

from strumamba_dist.ops.backend import layer
from strumamba_dist.ops.noise import naive


def stream_id(name: str) -> int:
    """Each use of randomness draws from a stream of its own."""
    return zlib.crc32(name.encode())


def uniform(seeds: Tensor, stream: int, *shape: int) -> Tensor:
    """Seeds (batch,), int64 in [0, 2**32) -> (batch, *shape), float32 in [0, 1)."""
    chosen = layer("noise", seeds) or naive
    return chosen.uniform(seeds, stream, math.prod(shape)).view(-1, *shape)
