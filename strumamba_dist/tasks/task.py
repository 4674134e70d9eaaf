"""What the training loop asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from strumamba_dist.inference.team import Team
from strumamba_dist.model.card import ModelCard


@dataclass(frozen=True)
class ReviewContext:
    device: torch.device
    rank: int
    world_size: int
    final: bool
    # Call between batches, so that a long review is not taken for a hang.
    heartbeat: Callable[[], None]
    step: int = 0

    @property
    def team(self) -> Team:
        return Team(self.rank, self.world_size, self.heartbeat)


@dataclass
class Review:
    """Only rank 0's is used."""

    metrics: dict[str, float] = field(default_factory=dict)
    # File name -> a function that writes the file to the URL it is given.
    files: dict[str, Callable[[str], None]] = field(default_factory=dict)


class Task(nn.Module, ABC):
    """Parameters that require gradients are trained. The whole state goes into checkpoints."""

    @abstractmethod
    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`loss` and other metrics, each (batch,).

        On a GPU this is replayed as a CUDA graph. So it must never wait for the device, must
        change no state, and must draw all randomness from `batch["seeds"]`.
        """

    def begin_step(self) -> None:
        """Called once before each optimizer step's first batch, with the current weights."""

    @abstractmethod
    def review(self, context: ReviewContext) -> Review:
        """Called on every rank at intervals and at the end, in eval mode, without gradients."""

    @abstractmethod
    def exported(self) -> tuple[nn.Module, ModelCard]:
        """The part that users load."""
