"""`strumamba predict`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from pydantic import PositiveInt

from strumamba_dist import storage
from strumamba_dist.errors import UserError
from strumamba_dist.inference import outputs
from strumamba_dist.inference.sources import NamedCloud, Piece
from strumamba_dist.jobs.file_commands import (
    FileCommandConfig,
    input_files,
    parse_inputs,
    refuse_replacing_input,
    report_problems,
)
from strumamba_dist.jobs.progress import progress_bar, say

if TYPE_CHECKING:
    from strumamba_dist.inference.point_model import PointModel

_GROUP_CLOUDS = 512

Groups = Iterable[list[NamedCloud]]


class PredictConfig(FileCommandConfig):
    votes: PositiveInt = 1
    # For a segmenter of several categories. Shards bring their own.
    category: str | None = None


def predict_command(model: str, arguments: list[str], output: str) -> None:
    is_table = output.endswith(outputs.TABLE_SUFFIXES)
    if not (is_table or output.endswith((".ply", "/"))):
        raise UserError(f"-o {output} must end in .csv, .json, .npz, .ply or, for a folder, /")
    pieces, config = parse_inputs(PredictConfig, arguments, output)
    total = sum(map(len, pieces))
    if output.endswith(".ply") and total > 1:
        raise UserError(
            f"a PLY file holds one cloud, not {total:,}: give a folder, as in -o parts/"
        )
    from strumamba_dist.loading import load

    loaded = load(model, config.device)
    # Refuses settings that do not fit the model, before any file is read.
    category: Sequence[str] | None = config.category
    if category is None and loaded.card.task == "segment":
        category = []
    loaded.predict([], config.tokens, votes=config.votes, category=category)
    problems: list[str] = []
    groups = _groups(pieces, problems)
    if loaded.card.task == "classify":
        if not is_table:
            raise UserError(f"-o {output}: a classifier writes .csv, .json or .npz")
        written = _write_classes(loaded, groups, config, output)
    elif is_table:
        written = _write_parts(_segmented(loaded, groups, config), loaded.card.part_names, output)
    else:
        written = _write_coloured(_segmented(loaded, groups, config), pieces, output)
    if written:
        say(f"Wrote the labels of {written:,} clouds to {output}")
    report_problems(problems, written)


def _groups(pieces: Sequence[Piece], problems: list[str]) -> Iterator[list[NamedCloud]]:
    from strumamba_dist.inference.batches import batched

    done = 0
    with progress_bar("Predicting", sum(map(len, pieces))) as bar:
        for group in batched((c for piece in pieces for c in piece.read(problems)), _GROUP_CLOUDS):
            yield group
            bar.update(done := done + len(group))


def _write_classes(model: "PointModel", groups: Groups, config: PredictConfig, output: str) -> int:
    keys, probabilities = [], []
    for group in groups:
        keys += [cloud.key for cloud in group]
        clouds = (cloud.points for cloud in group)
        probabilities.append(model.probabilities(clouds, config.tokens, votes=config.votes))
    if keys:
        outputs.write_classes(output, keys, np.concatenate(probabilities), model.card.label_names)
    return len(keys)


def _segmented(
    model: "PointModel", groups: Groups, config: PredictConfig
) -> Iterator[tuple[NamedCloud, np.ndarray]]:
    for group in groups:
        category: str | list[str] | None = config.category
        own = [cloud.category for cloud in group if cloud.category is not None]
        if category is None and len(model.card.label_names) > 1 and len(own) == len(group):
            category = own
        parts = model.segment((cloud.points for cloud in group), config.tokens, category=category)
        yield from zip(group, parts, strict=True)


def _write_parts(
    segmented: Iterable[tuple[NamedCloud, np.ndarray]], names: Sequence[str], output: str
) -> int:
    pairs = [(cloud.key, parts) for cloud, parts in segmented]
    if pairs:
        keys, parts = zip(*pairs, strict=True)
        outputs.write_parts(output, keys, parts, names)
    return len(pairs)


def _write_coloured(
    segmented: Iterable[tuple[NamedCloud, np.ndarray]], pieces: Sequence[Piece], output: str
) -> int:
    written, inputs = 0, input_files(pieces)
    for cloud, parts in segmented:
        url = output
        if output.endswith("/"):
            # The number keeps files of one name in different folders apart.
            name = re.sub(r"[^\w.-]", "_", cloud.key.rpartition("/")[2])[:50].removesuffix(".ply")
            url = storage.join(output, f"{written:06d}-{name}.ply")
            refuse_replacing_input(url, inputs)
        outputs.write_coloured_ply(url, cloud.source_points(), parts)
        written += 1
    return written
