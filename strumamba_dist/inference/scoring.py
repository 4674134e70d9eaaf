"""A model's scores on labelled samples. Finetuning and `evaluate` both get theirs here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from strumamba_dist.data.picture import save_cloud_grid
from strumamba_dist.data.samples import Samples
from strumamba_dist.errors import UserError
from strumamba_dist.inference import metrics
from strumamba_dist.inference.names import renumbered
from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.inference.tables import (
    write_confusion_picture,
    write_confusion_table,
    write_csv,
)
from strumamba_dist.inference.team import ALONE, Team

_PICTURED_SHAPES = 6

Files = dict[str, Callable[[str], None]]


@dataclass
class Scores:
    # The first is the one that models are compared by.
    metrics: dict[str, float]
    # File name -> a function that writes the file to the URL it is given.
    files: Files


def score(
    model: PointModel,
    samples: Samples,
    team: Team = ALONE,
    *,
    tokens: int | None = None,
    votes: int = 1,
) -> Scores:
    """All the samples must have a label. Every rank of the team must call it."""
    if model.card.task == "segment":
        return _score_parts(model, samples, team, tokens)
    names = model.card.label_names
    truth = renumbered(samples.labels, samples.label_names, names, "class")

    def predicted(views: int) -> np.ndarray:
        probabilities = partial(model.probabilities, tokens=tokens, votes=views)
        return team.map_clouds(lambda clouds: probabilities(clouds).argmax(1), samples)

    scores = class_scores(truth, predicted(1), names)
    if votes > 1:
        confusion = metrics.confusion_matrix(truth, predicted(votes), len(names))
        scores.metrics["voted_accuracy"] = metrics.accuracy(confusion)
    return scores


def class_scores(truth: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> Scores:
    confusion = metrics.confusion_matrix(truth, predicted, len(names))
    per_class = metrics.class_accuracies(confusion)
    return Scores(
        {
            "accuracy": metrics.accuracy(confusion),
            "class_accuracy": float(np.nanmean(per_class)),
            "scored_samples": int(confusion.sum()),
        },
        _per_class_file("accuracy", per_class, truth, names) | _confusion_files(confusion, names),
    )


def _score_parts(model: PointModel, samples: Samples, team: Team, tokens: int | None) -> Scores:
    card = model.card
    categories = renumbered(samples.labels, samples.label_names, card.label_names, "category")

    def true_and_predicted(indices: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        names = [card.label_names[category] for category in categories[indices]]
        predicted = model.segment(team.clouds(samples, indices), tokens, category=names)
        given = (
            np.full(len(s.points), -1) if s.point_labels is None else s.point_labels
            for s in samples.read(indices)
        )
        truth = (renumbered(parts, samples.part_names, card.part_names, "part") for parts in given)
        return list(zip(truth, predicted, strict=True))

    def score_chunk(indices: np.ndarray) -> tuple[list[float], np.ndarray]:
        ious, total = [], np.zeros((len(card.part_names),) * 2, np.int64)
        for category, pair in zip(categories[indices], true_and_predicted(indices), strict=True):
            total += (confusion := metrics.confusion_matrix(*pair, len(card.part_names)))
            own_parts = card.category_parts[category]
            counts = confusion.any() and own_parts
            ious.append(metrics.shape_iou(confusion, own_parts) if counts else np.nan)
        return ious, total

    chunks = team.map_chunks(score_chunk, len(samples))
    ious = np.concatenate([ious for ious, _ in chunks])
    confusion = np.sum([total for _, total in chunks], 0)
    if not len(scored := np.flatnonzero(~np.isnan(ious))):
        raise UserError(f"none of the {len(samples):,} samples to score has part labels")
    per_category = metrics.category_means(ious[scored], categories[scored], len(card.label_names))

    # From the worst shape to the best, so that the picture does not flatter.
    ranks = np.unique(np.linspace(0, len(scored) - 1, _PICTURED_SHAPES).round().astype(int))
    pictured = scored[np.argsort(ious[scored], kind="stable")[ranks]]
    rows = [
        [(points, parts) for parts in pair]
        for points, pair in zip(
            team.clouds(samples, pictured), true_and_predicted(pictured), strict=True
        )
    ]
    return Scores(
        {
            "miou_instance": float(ious[scored].mean()),
            "miou_class": float(np.nanmean(per_category)),
            "point_accuracy": metrics.accuracy(confusion),
            "scored_samples": len(scored),
        },
        _per_class_file("miou", per_category, categories[scored], card.label_names)
        | _confusion_files(confusion, card.part_names)
        | {
            "segmentations.png": partial(save_cloud_grid, rows, column_titles=["true", "predicted"])
        },
    )


def _per_class_file(
    metric: str, values: np.ndarray, labels: np.ndarray, names: Sequence[str]
) -> Files:
    counts = np.bincount(labels, minlength=len(names)).tolist()
    rows = [row for row in zip(names, counts, values.round(2).tolist(), strict=True) if row[1]]
    return {"per_class.csv": partial(write_csv, ["class", "samples", metric], rows)}


def _confusion_files(confusion: np.ndarray, names: Sequence[str]) -> Files:
    return {
        "confusion.csv": partial(write_confusion_table, confusion, names),
        "confusion.png": partial(write_confusion_picture, confusion, names),
    }
