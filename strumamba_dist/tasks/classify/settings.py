"""Classification's settings, and its few-shot episodes."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from strumamba_dist.common.errors import UserError
from strumamba_dist.common.settings import Settings
from strumamba_dist.data.hashing import hash_key, permutation
from strumamba_dist.tasks.settings import FinetuneSettings
from strumamba_dist.tasks.splits import Splits

if TYPE_CHECKING:
    from strumamba_dist.tasks.task import Task


class FewShotConfig(Settings):
    ways: int = Field(default=5, ge=2)
    shots: PositiveInt = 10
    # Test samples of each class.
    queries: PositiveInt = 20
    episodes: PositiveInt = 10
    # Run only this one, counted from zero.
    episode: NonNegativeInt | None = None


class ClassifySettings(FinetuneSettings):
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    # Above one, `voted_accuracy` is reported too: from the mean logits of this many views.
    votes: PositiveInt = 1
    few_shot: FewShotConfig | None = None

    name = "classify"
    # More episodes can be added to a finished series.
    free_keys = FinetuneSettings.free_keys | {"few_shot.episodes"}

    @model_validator(mode="after")
    def _check_episodes(self) -> Self:
        if self.few_shot and (self.validation or self.seeds):
            raise ValueError("few_shot draws its own episodes: leave out validation= and seeds=")
        return self

    def series(self) -> dict[str, dict[str, Any]]:
        if not self.few_shot or self.few_shot.episode is not None:
            return super().series()
        return {
            f"episode-{n}": {"few_shot": self.few_shot.model_copy(update={"episode": n})}
            for n in range(self.few_shot.episodes)
        }

    def select(self, splits: Splits, seed: int) -> Splits:
        splits = splits.labelled()
        if len(splits.train.label_names) < 2:
            raise UserError("task=classify needs two classes or more: one folder for each")
        return draw_episode(splits, self.few_shot, seed) if self.few_shot else splits

    def build(self, splits: Splits) -> "Task":
        from strumamba_dist.tasks.classify.task import ClassifyTask

        names = splits.train.label_names
        if self.few_shot:
            names = [names[label] for label in np.unique(splits.train.labels)]
        return ClassifyTask(self.card(splits, label_names=names), self, splits)


def draw_episode(splits: Splits, config: FewShotConfig, seed: int) -> Splits:
    """A few classes, with shots from the train split and queries from the test split."""
    train, test = splits.train, splits.test
    if test is None:
        raise UserError("few-shot episodes need a test split with classes")
    in_test = {name: label for label, name in enumerate(test.label_names)}
    members = [
        (np.flatnonzero(train.labels == label), np.flatnonzero(test.labels == in_test[name]))
        for label, name in enumerate(train.label_names)
        if name in in_test
    ]
    members = [(a, b) for a, b in members if len(a) >= config.shots and len(b) >= config.queries]
    if len(members) < config.ways:
        raise UserError(
            f"few_shot.ways={config.ways}, but only {len(members)} classes have "
            f"{config.shots} train and {config.queries} test samples"
        )

    def draw(available: int, count: int, *purpose: int | str) -> np.ndarray:
        return permutation(hash_key(seed, config.episode or 0, *purpose), available)[:count]

    shots, queries = [], []
    for way in draw(len(members), config.ways, "ways").tolist():
        own_train, own_test = members[way]
        shots += own_train[draw(len(own_train), config.shots, "shots", way)].tolist()
        queries += own_test[draw(len(own_test), config.queries, "queries", way)].tolist()
    return Splits(train.subset(shots), None, test.subset(queries))
