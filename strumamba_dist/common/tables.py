"""Tables, arrays and figures as files, in which a user's names stay text."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from strumamba_dist.common import storage

# A spreadsheet would run a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

TABLE_SUFFIXES = (".csv", ".json", ".npz")

Cells = Sequence[str | int | float]


def write_csv(header: Sequence[str], rows: Iterable[Cells], url: str) -> None:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_as_text, header))
    writer.writerows(map(_as_text, row) for row in rows)
    storage.write_bytes(url, text.getvalue().encode(errors="backslashreplace"))


def _as_text(cell: str | int | float) -> str | int | float:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def write_arrays(url: str, **arrays: Any) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)
    storage.write_bytes(url, content.getvalue())


def write_json(url: str, records: list[dict[str, Any]]) -> None:
    storage.write_bytes(url, ("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n").encode())


def write_figure(figure: Any, url: storage.Location, dpi: int = 100) -> None:
    figure.savefig(content := io.BytesIO(), format="png", dpi=dpi)
    storage.write_bytes(url, content.getvalue())
