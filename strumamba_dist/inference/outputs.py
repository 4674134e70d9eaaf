"""The files that `embed` and `predict` write. Each appears whole or not at all."""

import colorsys
import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from strumamba_dist import storage
from strumamba_dist.inference.tables import write_csv

TABLE_SUFFIXES = (".csv", ".json", ".npz")

_VERTEX = np.dtype([("xyz", "<f8", 3), ("colour", "u1", 3), ("label", "<i4")])
# Hues this far apart stay distinct for parts with neighbouring numbers.
_HUE_STEP = (5**0.5 - 1) / 2


def write_arrays(url: str, **arrays: Any) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)
    storage.write_bytes(url, content.getvalue())


def write_classes(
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
        _write_json(url, [dict(zip(header, row, strict=True)) for row in rows])


def write_parts(
    url: str, keys: Sequence[str], parts: Sequence[np.ndarray], names: Sequence[str]
) -> None:
    pairs = zip(keys, parts, strict=True)
    if url.endswith(".npz"):
        offsets = np.cumsum([0, *map(len, parts)])
        write_arrays(
            url, keys=keys, labels=np.concatenate(parts), offsets=offsets, part_names=names
        )
    elif url.endswith(".csv"):
        rows = (
            (key, point, part, names[part])
            for key, own in pairs
            for point, part in enumerate(own.tolist())
        )
        write_csv(("key", "point", "label", "part"), rows, url)
    else:
        _write_json(url, [{"key": key, "labels": own.tolist()} for key, own in pairs])


def write_coloured_ply(url: str, points: np.ndarray, parts: np.ndarray) -> None:
    """Doubles, so that survey coordinates keep their millimetres."""
    hues = np.arange(parts.max() + 1) * _HUE_STEP % 1
    palette = 255 * np.array([colorsys.hsv_to_rgb(hue, 0.75, 0.95) for hue in hues])
    vertices = np.empty(len(points), _VERTEX)
    vertices["xyz"], vertices["colour"], vertices["label"] = points, palette[parts], parts
    header = [
        *("ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"),
        *(f"property double {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        *("property int label", "end_header", ""),
    ]
    storage.write_bytes(url, "\n".join(header).encode() + vertices.tobytes())


def _write_json(url: str, records: list[dict[str, Any]]) -> None:
    storage.write_bytes(url, ("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n").encode())
