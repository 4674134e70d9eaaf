"""The mean IoU of shapes' parts, over shapes and over categories."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.picture import save_cloud_grid
from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.inference.ranks import Ranks
from strumamba_dist.inference.scores import (
    Scores,
    accuracy,
    confusion_files,
    confusion_matrix,
    per_class_file,
    ratios,
    renumbered,
)

if TYPE_CHECKING:
    from strumamba_dist.data.samples import Samples

_PICTURED_SHAPES = 6


def shape_iou(confusion: np.ndarray, own_parts: Sequence[int]) -> float:
    """The mean over the category's parts. One absent from both truth and prediction scores 100."""
    both = np.diag(confusion)
    either = confusion.sum(0) + confusion.sum(1) - both
    return float(ratios(100 * both, either, 100)[list(own_parts)].mean())


def part_scores(model: PointModel, samples: "Samples", ranks: Ranks, tokens: int | None) -> Scores:
    card = model.card
    categories = renumbered(samples.labels, samples.label_names, card.label_names, "category")

    def true_and_predicted(indices: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        names = [card.label_names[category] for category in categories[indices]]
        predicted = model.segment(ranks.clouds(samples, indices), tokens, category=names)
        given = (
            np.full(len(s.points), -1) if s.point_labels is None else s.point_labels
            for s in samples.read(indices)
        )
        truth = (renumbered(parts, samples.part_names, card.part_names, "part") for parts in given)
        return list(zip(truth, predicted, strict=True))

    def score_chunk(indices: np.ndarray) -> tuple[list[float], np.ndarray]:
        ious, total = [], np.zeros((len(card.part_names),) * 2, np.int64)
        for category, pair in zip(categories[indices], true_and_predicted(indices), strict=True):
            total += (confusion := confusion_matrix(*pair, len(card.part_names)))
            own_parts = card.category_parts[category]
            counts = confusion.any() and own_parts
            ious.append(shape_iou(confusion, own_parts) if counts else np.nan)
        return ious, total

    chunks = ranks.map_chunks(score_chunk, len(samples))
    ious = np.concatenate([ious for ious, _ in chunks])
    confusion = np.sum([total for _, total in chunks], 0)
    if not len(scored := np.flatnonzero(~np.isnan(ious))):
        raise UserError(f"none of the {len(samples):,} samples to score has part labels")
    per_category = ratios(
        np.bincount(categories[scored], ious[scored], len(card.label_names)),
        np.bincount(categories[scored], minlength=len(card.label_names)),
        np.nan,
    )

    # From the worst shape to the best, so that the picture does not flatter.
    places = np.unique(np.linspace(0, len(scored) - 1, _PICTURED_SHAPES).round().astype(int))
    pictured = scored[np.argsort(ious[scored], kind="stable")[places]]
    shown = zip(ranks.clouds(samples, pictured), true_and_predicted(pictured), strict=True)
    rows = [[(cloud.points, parts) for parts in pair] for cloud, pair in shown]
    files = per_class_file("miou", per_category, categories[scored], card.label_names)
    files |= confusion_files(confusion, card.part_names)
    files["segmentations.png"] = partial(save_cloud_grid, rows, column_titles=["true", "predicted"])
    metrics = {"miou_instance": float(ious[scored].mean())}
    metrics |= {"miou_class": float(np.nanmean(per_category))}
    metrics |= {"point_accuracy": accuracy(confusion), "scored_samples": len(scored)}
    return Scores(metrics, files)
