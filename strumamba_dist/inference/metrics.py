"""The field's scores, in percent."""

from collections.abc import Sequence

import numpy as np


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts (true class, predicted class). A true label of -1 is not counted."""
    labelled = truth >= 0
    cells = truth[labelled] * classes + predicted[labelled]
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def accuracy(confusion: np.ndarray) -> float:
    return float(100 * np.trace(confusion) / confusion.sum())


def class_accuracies(confusion: np.ndarray) -> np.ndarray:
    """Each class's recall; NaN for a class without samples."""
    return _ratios(100 * np.diag(confusion), confusion.sum(1), np.nan)


def shape_iou(confusion: np.ndarray, own_parts: Sequence[int]) -> float:
    """The mean over the category's parts. One absent from both truth and prediction scores 100."""
    both = np.diag(confusion)
    either = confusion.sum(0) + confusion.sum(1) - both
    return float(_ratios(100 * both, either, 100)[list(own_parts)].mean())


def category_means(scores: np.ndarray, categories: np.ndarray, count: int) -> np.ndarray:
    """The mean of each category's scores; NaN for a category without shapes."""
    totals = np.bincount(categories, scores, count)
    return _ratios(totals, np.bincount(categories, minlength=count), np.nan)


def _ratios(amounts: np.ndarray, totals: np.ndarray, of_nothing: float) -> np.ndarray:
    return np.divide(amounts, totals, out=np.full(len(totals), float(of_nothing)), where=totals > 0)
