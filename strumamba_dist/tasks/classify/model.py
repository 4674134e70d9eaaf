"""A classifier's answers, scores and output files."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from strumamba_dist.common.errors import UserError
from strumamba_dist.common.tables import TABLE_SUFFIXES, write_arrays, write_csv, write_json
from strumamba_dist.data.cloud import Axis, Cloud
from strumamba_dist.inference.batches import Clouds, collect
from strumamba_dist.inference.point_model import PointModel, PredictionRequest, Scorer
from strumamba_dist.inference.ranks import Ranks
from strumamba_dist.inference.scores import (
    Scores,
    accuracy,
    class_scores,
    confusion_matrix,
    renumbered,
)
from strumamba_dist.ops.noise import stream_id, uniform
from strumamba_dist.tasks.classify.network import Classifier

if TYPE_CHECKING:
    from strumamba_dist.data.samples import Samples

_VOTE_SCALES = (0.8, 1.25)


class ClassifierModel(PointModel):
    default_method = "predict"
    network = staticmethod(Classifier)
    encoder: Classifier

    def predict(
        self,
        clouds: Clouds,
        tokens: int | None = None,
        *,
        up_axis: Axis = "z",
        votes: int = 1,
        category: str | Sequence[str] | None = None,
    ) -> list[str]:
        """Each cloud's class name."""
        if category is not None:
            raise UserError("category is for segmenters, and this model classifies")
        probabilities = self.probabilities(clouds, tokens, up_axis=up_axis, votes=votes)
        return [self.card.label_names[label] for label in probabilities.argmax(1)]

    def probabilities(
        self, clouds: Clouds, tokens: int | None = None, *, up_axis: Axis = "z", votes: int = 1
    ) -> np.ndarray:
        """(clouds, classes), in the order of `card.label_names`.

        With `votes`, the logits are the mean over that many resampled and stretched views.
        """
        length = self._checked_tokens(tokens)
        if not isinstance(votes, Integral) or votes < 1:
            raise UserError(f"votes={votes} must be a whole number, at least 1")
        logits = partial(self.encoder.logits, tokens=length)
        stretches = _vote_stretches(votes).to(self.device)

        def voted(batch: list[Cloud]) -> Tensor:
            drawn = self._model_inputs(batch, length, votes)
            views = (points * stretch for points, stretch in zip(drawn, stretches, strict=True))
            each = [self._run("classify", logits, points, length) for points in views]
            return torch.stack(each).mean(0).softmax(-1)

        with self._computing():
            batches = self._batches(clouds, up_axis, length)
            return collect(map(voted, batches), len(self.card.label_names))

    def scorer(self, tokens: int | None = None, votes: int = 1) -> Scorer:
        def score(samples: "Samples", ranks: Ranks) -> Scores:
            names = self.card.label_names
            truth = renumbered(samples.labels, samples.label_names, names, "class")

            def predicted(views: int) -> np.ndarray:
                probabilities = partial(self.probabilities, tokens=tokens, votes=views)
                return ranks.map_clouds(lambda clouds: probabilities(clouds).argmax(1), samples)

            scores = class_scores(truth, predicted(1), names)
            if votes > 1:
                confusion = confusion_matrix(truth, predicted(votes), len(names))
                scores.metrics["voted_accuracy"] = accuracy(confusion)
            return scores

        return score

    def write_predictions(self, request: PredictionRequest) -> int:
        self.predict([], request.tokens, votes=request.votes, category=request.category)
        if not request.output.endswith(TABLE_SUFFIXES):
            raise UserError(f"-o {request.output}: a classifier writes .csv, .json or .npz")
        keys, rows = [], []
        for group in request.groups:
            keys += [cloud.name for cloud in group]
            rows.append(self.probabilities(group, request.tokens, votes=request.votes))
        if keys:
            _write_classes(request.output, keys, np.concatenate(rows), self.card.label_names)
        return len(keys)


def _vote_stretches(votes: int) -> Tensor:
    """(votes, 3) scales of the axes. The first view is the cloud as it is."""
    low, high = _VOTE_SCALES
    stretches = low + (high - low) * uniform(torch.arange(votes), stream_id("votes"), 3)
    stretches[0] = 1
    return stretches


def _write_classes(
    url: str, keys: Sequence[str], probabilities: np.ndarray, names: Sequence[str]
) -> None:
    labels = [names[label] for label in probabilities.argmax(1)]
    if url.endswith(".npz"):
        write_arrays(url, keys=keys, labels=labels, probabilities=probabilities, label_names=names)
        return
    header = ("key", "label", "probability")
    rows = zip(keys, labels, probabilities.max(1).astype(float).round(6).tolist(), strict=True)
    if url.endswith(".csv"):
        write_csv(header, rows, url)
    else:
        write_json(url, [dict(zip(header, row, strict=True)) for row in rows])
