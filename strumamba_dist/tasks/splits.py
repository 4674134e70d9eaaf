"""Which samples are trained on and which are scored. Nothing here imports PyTorch."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from strumamba_dist.data.hashing import hash_key, permutation
from strumamba_dist.data.samples import Samples, open_samples
from strumamba_dist.data.shard_set import ShardSet
from strumamba_dist.errors import UserError
from strumamba_dist.tasks.config import FewShotConfig

Data = str | Mapping[str, float]


class Splits(NamedTuple):
    train: Samples
    validation: Samples | None
    test: Samples | None


def open_if_present(data: Data, split: str) -> Samples | None:
    """The split, from those of the shard sets that have it."""
    urls = [data] if isinstance(data, str) else data
    having = {url: 1.0 for url in urls if ShardSet(url).splits.get(split)}
    return open_samples(having, split) if having else None


def train_and_validation(data: Data, validation: float | str) -> tuple[Samples, Samples | None]:
    """`validation` is the share of the train split to hold out, or another split's name."""
    train = open_samples(data, "train")
    if isinstance(validation, str):
        if (named := open_if_present(data, validation)) is None:
            raise UserError(f"validation={validation}: the data has no such split")
        return train, named
    if not validation:
        return train, None
    # Not the job's seed: every run on this data, pretraining too, holds out the same samples.
    held = share_of_each_class(train.labels, validation, hash_key("validation"))
    if held.all() or not held.any():
        raise UserError(
            f"validation={validation} holds out {held.sum()} of the {len(train)} train samples"
        )
    return train.subset(np.flatnonzero(~held)), train.subset(np.flatnonzero(held))


def share_of_each_class(labels: np.ndarray, share: float, key: int) -> np.ndarray:
    """A mask of a random `share` of the samples, to within one sample in every class."""
    shuffled = permutation(key, len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    chosen = np.zeros(len(labels), bool)
    chosen[by_class] = np.diff(np.floor(np.arange(len(labels) + 1) * share + 1e-9)) > 0
    return chosen


def labelled(samples: Samples, split: str) -> Samples:
    """Those of the samples that have a class."""
    has_label = samples.labels >= 0
    if not has_label.any():
        raise UserError(
            f"none of the {len(samples):,} {split} samples has a class: "
            "put the files in one folder for each class"
        )
    return samples if has_label.all() else samples.subset(np.flatnonzero(has_label))


def labelled_splits(data: Data, validation: float | str) -> Splits:
    train, held = train_and_validation(data, validation)
    test = open_if_present(data, "test")
    return Splits(
        labelled(train, "train"),
        labelled(held, "validation") if held else None,
        labelled(test, "test") if test and (test.labels >= 0).any() else None,
    )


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
