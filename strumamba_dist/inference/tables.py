"""Tables and plots in which a user's names stay text."""

import csv
import io
from collections.abc import Iterable, Sequence

import numpy as np

from strumamba_dist import storage

# A spreadsheet would run a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_MOST_NAMED_CLASSES = 100

Row = Sequence[str | int | float]


def write_csv(header: Sequence[str], rows: Iterable[Row], url: str) -> None:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_as_text, header))
    writer.writerows(map(_as_text, row) for row in rows)
    storage.write_bytes(url, text.getvalue().encode(errors="backslashreplace"))


def _as_text(cell: str | int | float) -> str | int | float:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def write_confusion_table(confusion: np.ndarray, names: Sequence[str], url: str) -> None:
    rows = ([name, *counts] for name, counts in zip(names, confusion.tolist(), strict=True))
    write_csv(["true \\ predicted", *names], rows, url)


def write_confusion_picture(confusion: np.ndarray, names: Sequence[str], url: str) -> None:
    from matplotlib.figure import Figure

    inches = 4 + 0.13 * min(len(names), _MOST_NAMED_CLASSES)
    figure = Figure(figsize=(inches + 1, inches), layout="tight")
    axes = figure.subplots()
    shares = 100 * confusion / confusion.sum(1, keepdims=True).clip(1)
    figure.colorbar(
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="% of the true class"
    )
    axes.set(xlabel="predicted", ylabel="true")
    if len(names) <= _MOST_NAMED_CLASSES:
        shown = [name.encode(errors="backslashreplace").decode()[:30] for name in names]
        axes.set_xticks(range(len(names)), shown, rotation=90, fontsize=8, parse_math=False)
        axes.set_yticks(range(len(names)), shown, fontsize=8, parse_math=False)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    storage.write_bytes(url, content.getvalue())
