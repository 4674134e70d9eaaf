"""The loop's settings. Checking them needs no PyTorch."""

import math
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from strumamba_dist.common.settings import Settings


class OptimizerConfig(Settings):
    lr: PositiveFloat = 1e-3
    final_lr: NonNegativeFloat = 1e-6
    # The share of the steps over which the rate rises from zero.
    warmup: float = Field(default=1 / 30, ge=0, le=1)
    weight_decay: NonNegativeFloat = 0.05
    # The largest gradient norm; 0 turns clipping off.
    clip: NonNegativeFloat = 0

    def lr_at(self, step: int, total_steps: int) -> float:
        """The rate of the step that follows `step` finished ones: a ramp, then a cosine."""
        warmup_steps = math.ceil(self.warmup * total_steps)
        if step < warmup_steps:
            return self.lr * (step + 1) / warmup_steps
        progress = (step - warmup_steps) / (total_steps - warmup_steps)
        return self.final_lr + (self.lr - self.final_lr) * (1 + math.cos(math.pi * progress)) / 2


class CheckpointConfig(Settings):
    every: PositiveInt = 1000
    keep: PositiveInt = 2


class LogConfig(Settings):
    every: PositiveInt = 10
    # Steps between the task's evaluations: scores and pictures. There is always one at the end.
    review_every: PositiveInt = 1000


class FaultConfig(Settings):
    # Restarts from the last checkpoint after a worker or node is lost.
    retries: NonNegativeInt = 3
    # Seconds that one step may take before its rank counts as hung.
    stall_timeout: PositiveFloat = 180
    # Seconds to save and stop after SIGTERM or Ctrl-C.
    grace: PositiveFloat = 20
    # Steps in a row that may be skipped for a non-finite loss.
    max_skipped: NonNegativeInt = 10


class TrainingConfig(Settings):
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    # Clouds in one optimizer step, over all workers and accumulated batches.
    batch: PositiveInt = 128
    accumulation: PositiveInt = 1
    seed: int = Field(default=0, ge=0, lt=2**63)
    zero: Literal[0, 1, 2, 3] = 1

    # `auto` is on for a GPU, and for a CPU with bfloat16 instructions.
    bf16: bool | Literal["auto"] = "auto"
    # `auto` is on for a GPU's kernels.
    compile: bool | Literal["auto"] = "auto"
    cuda_graphs: bool = True
    kernels: Literal["auto", "torch", "numba", "triton"] = "auto"
    recompute_activations: bool = False

    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    faults: FaultConfig = FaultConfig()

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps= or epochs=")
        return self

    def total_steps(self, samples: int) -> int:
        return self.steps or math.ceil((self.epochs or 0) * samples / self.batch)
