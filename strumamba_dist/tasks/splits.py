"""Which samples are trained on and which are scored. Nothing here imports PyTorch."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.hashing import hash_key, permutation
from strumamba_dist.data.samples import Samples, open_samples
from strumamba_dist.data.sharding.shard_set import ShardSet

Data = str | Mapping[str, float]


class Splits(NamedTuple):
    train: Samples
    validation: Samples | None
    test: Samples | None

    def labelled(self) -> "Splits":
        """Only the samples that have a class. A test split without any is left out."""
        train, held, test = self
        return Splits(
            labelled(train, "train"),
            labelled(held, "validation") if held else None,
            labelled(test, "test") if test and (test.labels >= 0).any() else None,
        )


def open_splits(data: Data, validation: float | str, *, test: bool = True) -> Splits:
    """`validation` is the share of the train split to hold out, or another split's name."""
    train, held = _train_and_validation(data, validation)
    return Splits(train, held, _open_if_present(data, "test") if test else None)


def _open_if_present(data: Data, split: str) -> Samples | None:
    """The split, from those of the shard sets that have it."""
    urls = [data] if isinstance(data, str) else data
    having = {url: 1.0 for url in urls if ShardSet(url).splits.get(split)}
    return open_samples(having, split) if having else None


def _train_and_validation(data: Data, validation: float | str) -> tuple[Samples, Samples | None]:
    train = open_samples(data, "train")
    if isinstance(validation, str):
        if (named := _open_if_present(data, validation)) is None:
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
