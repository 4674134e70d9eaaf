"""What a job asks of a task before PyTorch is imported."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from strumamba_dist.common import storage
from strumamba_dist.common.settings import Settings
from strumamba_dist.data.augment_config import AugmentConfig
from strumamba_dist.model.card import EncoderConfig, HeadConfig, ModelCard
from strumamba_dist.tasks.splits import Splits

if TYPE_CHECKING:
    from strumamba_dist.tasks.task import Task

FROM_SCRATCH = "none"


class TaskSettings(Settings):
    """The keys that belong to a task. Users give them beside the job's own."""

    model: EncoderConfig = EncoderConfig()
    augment: AugmentConfig = AugmentConfig()
    # The share of the train split to hold out and score, or the name of another split.
    validation: float | str = Field(0.0, union_mode="left_to_right")

    name: ClassVar[str]
    command: ClassVar[str] = "finetune"
    # Unless a name is given. Under the encoders' name, a model would become their latest version.
    registered_as: ClassVar[str] = "finetuned"
    reads_test_split: ClassVar[bool] = True
    # The dotted keys that a resumed job may change.
    free_keys: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="after")
    def _check_validation(self) -> Self:
        if self.validation in ("train", "test"):
            raise ValueError(f"validation={self.validation}: give a share, or a split such as val")
        if not isinstance(self.validation, str) and not 0 <= self.validation < 1:
            raise ValueError(f"validation={self.validation} must be a share from 0 to below 1")
        return self

    @property
    def initial_encoder(self) -> str | None:
        """The model whose encoder the task starts from. `model` then holds only changes to it."""
        return None

    def series(self) -> dict[str, dict[str, Any]]:
        """If the task is a series of runs: each one's folder name, and the keys that it changes."""
        return {}

    def select(self, splits: Splits, seed: int) -> Splits:
        """Those of the data's samples that are trained on and scored. Refuses unfit data."""
        return splits

    def remarks(self, splits: Splits) -> Iterator[str]:
        """What a user should know of the data, before it is selected from."""
        yield from ()

    @abstractmethod
    def build(self, splits: Splits) -> "Task":
        """Called on every rank, with PyTorch's generator seeded alike."""


class FinetuneSettings(TaskSettings):
    """Of a task that trains a head on labelled clouds."""

    encoder: str = Field(
        min_length=1, description="a pretrained model, or none to train from scratch"
    )
    # The pretraining preset whose architecture `encoder=none` builds.
    architecture: str = "base"
    head: HeadConfig = HeadConfig()
    freeze_encoder: bool = False
    # `always` scores at every evaluation, and also reports the best of these as `best_on_test_*`.
    score_test: Literal["end", "never", "always"] = "end"
    # One run for each, in place of `seed`.
    seeds: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(default_factory=list)

    free_keys: ClassVar[frozenset[str]] = frozenset({"architecture"})

    @field_validator("encoder")
    @classmethod
    def _absolute(cls, encoder: str) -> str:
        if encoder.lower() == FROM_SCRATCH:
            return FROM_SCRATCH
        return encoder if encoder.startswith("models:") else storage.absolute(encoder)

    @field_validator("model", mode="wrap")
    @classmethod
    def _changes(cls, keys: Any, check: ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(keys)
        except ValidationError as error:
            if not isinstance(keys, dict) or any(problem["loc"] for problem in error.errors()):
                raise
            # Whether the keys fit together depends on the encoder's, which are not read yet.
            return EncoderConfig.model_construct(**keys)

    @field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError(f"{seeds} names a seed twice")
        return seeds

    @model_validator(mode="after")
    def _check_whole_model(self) -> Self:
        if not self.initial_encoder:
            EncoderConfig.model_validate(dict(self.model))
        return self

    @property
    def initial_encoder(self) -> str | None:
        return None if self.encoder == FROM_SCRATCH else self.encoder

    def series(self) -> dict[str, dict[str, Any]]:
        return {f"seed-{seed}": {"seed": seed, "seeds": []} for seed in self.seeds}

    def select(self, splits: Splits, seed: int) -> Splits:
        return splits.labelled()

    def remarks(self, splits: Splits) -> Iterator[str]:
        if not (splits.validation or splits.labelled().test):
            yield "The data has no labelled test split. For a score, set validation=0.2."
        if unlabelled := np.count_nonzero(splits.train.labels < 0):
            yield f"Left out for having no class: {unlabelled:,} train samples"

    def card(self, splits: Splits, **names: Any) -> ModelCard:
        scored = {"validation": splits.validation, "test": splits.test}
        lineage = {f"{name}_fingerprint": part.fingerprint for name, part in scored.items() if part}
        lineage = {"encoder": FROM_SCRATCH} | lineage
        return ModelCard(
            task=self.name, encoder=self.model, head=self.head, lineage=lineage, **names
        )
