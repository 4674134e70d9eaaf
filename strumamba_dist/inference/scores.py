"""The field's scores, in percent, and their tables. Labels are matched by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.common.tables import write_csv, write_figure

_NAMES_SHOWN = 20
_MOST_NAMED_CLASSES = 100

Files = dict[str, Callable[[str], None]]


@dataclass
class Scores:
    # The first is the one that models are compared by.
    metrics: dict[str, float] = field(default_factory=dict)
    # File name -> a function that writes the file to the URL it is given.
    files: Files = field(default_factory=dict)


def numbers_of(names: Sequence[str], known: Sequence[str], kind: str) -> list[int]:
    """Each name's place in `known`, the model's names for this `kind` of label."""
    places = {name: place for place, name in enumerate(known)}
    if unknown := [name for name in dict.fromkeys(names) if name not in places]:
        raise UserError(f"the model has no {kind} {_some(unknown)}; it knows {_some(known)}")
    return [places[name] for name in names]


def renumbered(
    labels: np.ndarray, names: Sequence[str], known: Sequence[str], kind: str
) -> np.ndarray:
    """Numbers in `names` -> numbers in `known`. Only names that occur must be known; -1 stays."""
    occurring = np.unique(labels[labels >= 0])
    table = np.full(len(names) + 1, -1)
    table[occurring] = numbers_of([names[label] for label in occurring], known, kind)
    return table[labels]


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + rest


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts (true class, predicted class). A true label of -1 is not counted."""
    labelled = truth >= 0
    cells = truth[labelled] * classes + predicted[labelled]
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def accuracy(confusion: np.ndarray) -> float:
    return float(100 * np.trace(confusion) / confusion.sum())


def ratios(amounts: np.ndarray, totals: np.ndarray, of_nothing: float) -> np.ndarray:
    return np.divide(amounts, totals, out=np.full(len(totals), float(of_nothing)), where=totals > 0)


def class_scores(truth: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> Scores:
    confusion = confusion_matrix(truth, predicted, len(names))
    per_class = ratios(100 * np.diag(confusion), confusion.sum(1), np.nan)
    return Scores(
        {
            "accuracy": accuracy(confusion),
            "class_accuracy": float(np.nanmean(per_class)),
            "scored_samples": int(confusion.sum()),
        },
        per_class_file("accuracy", per_class, truth, names) | confusion_files(confusion, names),
    )


def per_class_file(
    metric: str, values: np.ndarray, labels: np.ndarray, names: Sequence[str]
) -> Files:
    counts = np.bincount(labels, minlength=len(names)).tolist()
    rows = [row for row in zip(names, counts, values.round(2).tolist(), strict=True) if row[1]]
    return {"per_class.csv": partial(write_csv, ["class", "samples", metric], rows)}


def confusion_files(confusion: np.ndarray, names: Sequence[str]) -> Files:
    rows = [[name, *counts] for name, counts in zip(names, confusion.tolist(), strict=True)]
    return {
        "confusion.csv": partial(write_csv, ["true \\ predicted", *names], rows),
        "confusion.png": partial(_write_confusion_picture, confusion, names),
    }


def _write_confusion_picture(confusion: np.ndarray, names: Sequence[str], url: str) -> None:
    from matplotlib.figure import Figure

    inches = 4 + 0.13 * min(len(names), _MOST_NAMED_CLASSES)
    figure = Figure(figsize=(inches + 1, inches), layout="tight")
    axes = figure.subplots()
    shares = 100 * confusion / confusion.sum(1, keepdims=True).clip(1)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(image, label="% of the true class")
    axes.set(xlabel="predicted", ylabel="true")
    if len(names) <= _MOST_NAMED_CLASSES:
        shown = [name.encode(errors="backslashreplace").decode()[:30] for name in names]
        axes.set_xticks(range(len(names)), shown, rotation=90, fontsize=8, parse_math=False)
        axes.set_yticks(range(len(names)), shown, fontsize=8, parse_math=False)
    write_figure(figure, url)
