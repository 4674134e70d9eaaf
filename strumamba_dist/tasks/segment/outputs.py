"""The files in which `predict` gives parts. Each appears whole or not at all."""

import colorsys
import re
from collections.abc import Iterable, Sequence

import numpy as np

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.common.tables import TABLE_SUFFIXES, write_arrays, write_csv, write_json
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.inference.point_model import PredictionRequest

_VERTEX = np.dtype([("xyz", "<f8", 3), ("colour", "u1", 3), ("label", "<i4")])
# Hues this far apart stay distinct for parts with neighbouring numbers.
_HUE_STEP = (5**0.5 - 1) / 2


def write_parts(
    segmented: Iterable[tuple[Cloud, np.ndarray]], names: Sequence[str], request: PredictionRequest
) -> int:
    """Returns the number of clouds written."""
    output, written = request.output, 0
    if output.endswith(TABLE_SUFFIXES):
        if pairs := [(cloud.name, parts) for cloud, parts in segmented]:
            _write_table(output, pairs, names)
        return len(pairs)
    if not output.endswith((".ply", "/")):
        raise UserError(f"-o {output} must end in .csv, .json, .npz, .ply or, for a folder, /")
    if output.endswith(".ply") and request.clouds > 1:
        raise UserError(
            f"a PLY file holds one cloud, not {request.clouds:,}: give a folder, as in -o parts/"
        )
    for cloud, parts in segmented:
        url = output
        if output.endswith("/"):
            # The number keeps files of one name in different folders apart.
            name = re.sub(r"[^\w.-]", "_", cloud.name.rpartition("/")[2])[:50].removesuffix(".ply")
            request.refuse_input(url := storage.join(output, f"{written:06d}-{name}.ply"))
        _write_coloured_ply(url, cloud.source_points(), parts)
        written += 1
    return written


def _write_table(url: str, pairs: Sequence[tuple[str, np.ndarray]], names: Sequence[str]) -> None:
    if url.endswith(".npz"):
        keys, parts = zip(*pairs, strict=True)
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
        write_json(url, [{"key": key, "labels": own.tolist()} for key, own in pairs])


def _write_coloured_ply(url: str, points: np.ndarray, parts: np.ndarray) -> None:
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
