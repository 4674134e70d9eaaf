"""A model's scores on labelled data, and an encoder's linear probe. Neither needs Ray."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from strumamba_dist.common import storage
from strumamba_dist.common.console import progress_bar, say
from strumamba_dist.common.errors import UserError, redact
from strumamba_dist.common.settings import Settings
from strumamba_dist.data.samples import Samples, open_samples
from strumamba_dist.data.sharding.plan import ShardConfig
from strumamba_dist.data.sharding.shard_set import ShardSet
from strumamba_dist.jobs.load import load
from strumamba_dist.jobs.shard import as_shard_set
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.runs.lock import exclusive
from strumamba_dist.tasks.splits import labelled, open_splits

if TYPE_CHECKING:
    from strumamba_dist.inference.point_model import PointModel
    from strumamba_dist.inference.ranks import Ranks
    from strumamba_dist.inference.scores import Scores


class ScoringConfig(Settings):
    # Shards, or raw files that are sharded into `out` first.
    data: str = Field(min_length=1)
    shard: ShardConfig = ShardConfig()
    out: str
    device: str = "auto"
    tokens: PositiveInt | None = None


class EvaluateConfig(ScoringConfig):
    out: str = Field("runs/evaluate", min_length=1)
    # By default the test split, or the only one.
    split: str | None = None
    votes: PositiveInt = 1


class ProbeJobConfig(ScoringConfig):
    out: str = Field("runs/probe", min_length=1)
    # Score this share of the train split in place of the test split.
    validation: float = Field(0.0, ge=0, lt=1)
    # The control: the model's architecture with fresh weights from `seed`.
    untrained: bool = False
    seed: int = Field(0, ge=0, lt=2**63)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.seed and not self.untrained:
            raise ValueError("seed= is for untrained=true: the probe itself is not random")
        return self


def evaluate(model: str, config: EvaluateConfig) -> dict[str, Any]:
    with _opened(model, config, "evaluate") as (loaded, folder):
        score = loaded.scorer(config.tokens, config.votes)
        data = _shard_set(config, folder)
        splits = list(data.splits)
        split = config.split or (splits[0] if len(splits) == 1 else "test")
        samples = labelled(open_samples(data.url, split), split)
        passes = 1 if config.votes == 1 else 2
        with _shown_progress(passes * len(samples)) as ranks:
            scores = score(samples, ranks)
        details = _provenance(model, loaded, split, samples) | {"votes": config.votes}
        return _report(scores, folder, "evaluate", details)


def probe(model: str, config: ProbeJobConfig) -> dict[str, Any]:
    with _opened(model, config, "probe") as (loaded, folder):
        from strumamba_dist.inference.probe import linear_probe

        splits = open_splits(_shard_set(config, folder).url, config.validation)
        train, validation, test = splits.labelled()
        if not (scored := validation or test):
            raise UserError("the data has no labelled test split: set validation=0.2")
        if len(np.unique(train.labels)) < 2:
            raise UserError("a probe needs two classes or more in the train split")
        details = _provenance(model, loaded, "validation" if validation else "test", scored)
        if config.untrained:
            loaded = _untrained(loaded, config.seed)
        with _shown_progress(len(train) + len(scored)) as ranks:
            scores = linear_probe(loaded, train, scored, ranks, tokens=config.tokens)
        if scores is None:
            raise UserError(f"the embeddings of {model} are not finite")
        return _report(scores, folder, "probe", details | {"untrained": config.untrained})


@contextmanager
def _opened(
    model: str, config: ScoringConfig, job: str
) -> Iterator[tuple["PointModel", RunFolder]]:
    if not storage.exists(config.data):
        raise UserError(f"data={config.data} does not exist")
    folder = RunFolder.at(config.out)
    folder.refuse_others(job)
    loaded = load(model, config.device, bf16=False)
    with exclusive(folder):
        yield loaded, folder


def _shard_set(config: ScoringConfig, folder: RunFolder) -> ShardSet:
    return as_shard_set(config.data, folder.path("shards"), config.shard, use_cluster=False)


def _untrained(model: "PointModel", seed: int) -> "PointModel":
    import torch

    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = model.network(model.card)
    return type(model)(network.to(model.device).eval(), model.card, bf16=False)


@contextmanager
def _shown_progress(total: int) -> Iterator["Ranks"]:
    """One rank, whose heartbeat comes once for each cloud."""
    from strumamba_dist.inference.ranks import Ranks

    counts = itertools.count(1)
    with progress_bar("Scoring", total) as show:
        yield Ranks(heartbeat=lambda: show(min(total, next(counts))))


def _provenance(name: str, model: "PointModel", split: str, samples: Samples) -> dict[str, Any]:
    return {
        "model": redact(name),
        "weights_sha256": model.card.weights_sha256,
        "split": split,
        "data_fingerprint": samples.fingerprint,
    }


def _report(
    scores: "Scores", folder: RunFolder, job: str, details: dict[str, Any]
) -> dict[str, Any]:
    for name, save in scores.files.items():
        save(folder.path(name))
    result = folder.write_result({"job": job, **scores.metrics, **details})
    figures = (f"{k} {v:.2f}" for k, v in scores.metrics.items() if isinstance(v, float))
    say(f"{result['scored_samples']:,} {details['split']} samples: {', '.join(figures)}")
    say(f"Wrote result.json, {', '.join(scores.files)} to {folder.url}")
    return result
