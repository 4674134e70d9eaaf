"""Sharing the samples of a split among ranks, each sample exactly once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch.distributed as dist

from strumamba_dist.data.cloud import Cloud

if TYPE_CHECKING:
    from strumamba_dist.data.samples import Samples

Result = TypeVar("Result")

# Whole chunks are dealt, so the batches, and with them the rounding, are the same for any ranks.
_CHUNK_SAMPLES = 64


@dataclass(frozen=True)
class Ranks:
    """The default is one process alone."""

    rank: int = 0
    world_size: int = 1
    heartbeat: Callable[[], None] = lambda: None

    def map_chunks(self, function: Callable[[np.ndarray], Result], count: int) -> list[Result]:
        """On every rank, the results for consecutive chunks of the indices below `count`."""
        starts = range(0, count, _CHUNK_SAMPLES)
        own = [
            function(np.arange(start, min(start + _CHUNK_SAMPLES, count)))
            for start in starts[self.rank :: self.world_size]
        ]
        if self.world_size == 1:
            return own
        of_rank: list[Any] = [None] * self.world_size
        dist.all_gather_object(of_rank, own)
        return [of_rank[i % self.world_size][i // self.world_size] for i in range(len(starts))]

    def map_clouds(
        self, function: Callable[[Iterator[Cloud]], np.ndarray], samples: "Samples"
    ) -> np.ndarray:
        """On every rank, `function`'s row for each sample."""
        return np.concatenate(
            self.map_chunks(lambda indices: function(self.clouds(samples, indices)), len(samples))
        )

    def clouds(self, samples: "Samples", indices: np.ndarray) -> Iterator[Cloud]:
        for cloud in samples.read(indices):
            self.heartbeat()
            yield cloud


ALONE = Ranks()
