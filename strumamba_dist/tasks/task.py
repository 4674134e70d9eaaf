"""What the training loop asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from strumamba_dist.inference.ranks import Ranks
from strumamba_dist.inference.scores import Scores
from strumamba_dist.model.card import HEAD_PREFIX, ModelCard
from strumamba_dist.model.encoder import Encoder
from strumamba_dist.model.weights import load_strictly


class EvaluationContext(NamedTuple):
    device: torch.device
    ranks: Ranks
    step: int
    final: bool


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

    def start_from(self, tensors: Mapping[str, Tensor], source: str) -> None:
        """Take all of an exported model's encoder. A head stays fresh."""
        network = self.get_submodule("encoder")
        body = {name: t for name, t in tensors.items() if not name.startswith(HEAD_PREFIX)}
        head = {k: t for k, t in network.state_dict().items() if k.startswith(HEAD_PREFIX)}
        load_strictly(network, body | head, source)

    @abstractmethod
    def evaluate(self, context: EvaluationContext) -> Scores:
        """Called on every rank at intervals and at the end, in eval mode, without gradients.

        Only rank 0's scores are used.
        """

    @abstractmethod
    def exported(self) -> tuple[Encoder, ModelCard]:
        """The part that users load."""
