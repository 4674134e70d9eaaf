"""Pretraining's settings, and the samples of its linear probe."""

from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from strumamba_dist.common.settings import Settings
from strumamba_dist.data.hashing import hash_key
from strumamba_dist.data.samples import Samples
from strumamba_dist.tasks.settings import TaskSettings
from strumamba_dist.tasks.splits import Splits, share_of_each_class

if TYPE_CHECKING:
    from strumamba_dist.tasks.task import Task


class ObjectiveConfig(Settings):
    mask_ratio: float = Field(default=0.6, gt=0, lt=1)
    decoder_depth: PositiveInt = 4
    # Far below the paper's λ = 2, at which the states can learn to ignore the tokens.
    consistency_weight: NonNegativeFloat = 0.0005
    teacher_decay: float = Field(default=0.996, ge=0, le=1)

    def masked_tokens(self, tokens: int) -> int:
        return int(self.mask_ratio * tokens)


class ProbeConfig(Settings):
    # How many labelled clouds each evaluation's linear probe uses; 0 turns it off.
    samples: NonNegativeInt = 3000


class PretrainSettings(TaskSettings):
    objective: ObjectiveConfig = ObjectiveConfig()
    probe: ProbeConfig = ProbeConfig()

    name = command = "pretrain"
    registered_as = "encoder"
    reads_test_split = False
    free_keys = frozenset({"probe"})

    @model_validator(mode="after")
    def _check_mask(self) -> Self:
        if not self.objective.masked_tokens(self.model.tokens):
            raise ValueError(
                f"objective.mask_ratio={self.objective.mask_ratio} masks none of the "
                f"{self.model.tokens} tokens"
            )
        return self

    def build(self, splits: Splits) -> "Task":
        from strumamba_dist.tasks.pretrain.task import PretrainTask

        return PretrainTask(self, splits)


def probe_samples(
    train: Samples, validation: Samples | None, count: int
) -> tuple[Samples, Samples] | None:
    """About `count` samples, two to fit for each one to score; None without two classes.

    Pretraining reads no labels, so without a validation part the train split serves for both.
    """
    fitted = np.flatnonzero(train.labels >= 0)
    if validation is None:
        held = share_of_each_class(train.labels[fitted], 1 / 3, hash_key("probe"))
        source, scored, fitted = train, fitted[held], fitted[~held]
    else:
        source, scored = validation, np.flatnonzero(validation.labels >= 0)

    def at_most(samples: Samples, indices: np.ndarray, most: float) -> Samples:
        share = min(1, most / max(1, len(indices)))
        kept = share_of_each_class(samples.labels[indices], share, hash_key("probe share"))
        return samples.subset(indices[kept])

    pair = at_most(train, fitted, 2 * count / 3), at_most(source, scored, count / 3)
    return pair if len(np.unique(pair[0].labels)) > 1 and len(pair[1]) else None
