"""A segmenter's answers."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import NO_LABEL, Axis, Cloud
from strumamba_dist.inference.batches import Clouds, stacks
from strumamba_dist.inference.canonical import Grid
from strumamba_dist.inference.point_model import PointModel, PredictionRequest, Scorer
from strumamba_dist.inference.scores import numbers_of
from strumamba_dist.tasks.segment.network import Segmenter
from strumamba_dist.tasks.segment.outputs import write_parts
from strumamba_dist.tasks.segment.scores import part_scores

_LABELLED_AT_ONCE = 32_768


class SegmenterModel(PointModel):
    default_method = "predict"
    network = staticmethod(Segmenter)
    encoder: Segmenter

    def predict(self, clouds: Clouds, tokens: int | None = None, **options: Any) -> list:
        """What `segment` gives."""
        _refuse_votes(options.pop("votes", 1))
        return self.segment(clouds, tokens, **options)

    def segment(
        self,
        clouds: Clouds,
        tokens: int | None = None,
        *,
        up_axis: Axis = "z",
        category: str | Sequence[str] | None = None,
    ) -> list[np.ndarray]:
        """For each cloud, int64 (n,) numbers in `card.part_names`; -1 for a non-finite point.

        `category` names the kind of object: one for all the clouds, or one for each.
        """
        length = self._checked_tokens(tokens)
        categories = self._categories(category)
        parts: list[np.ndarray] = []
        miscount = UserError("category must be one name, or one for each cloud")
        with self._computing():
            for batch in self._batches(clouds, up_axis, length):
                own = list(itertools.islice(categories, len(batch)))
                if len(own) < len(batch):
                    raise miscount
                labelled = self._label_points(batch, own, length)
                parts += map(_with_gaps, labelled, batch)
        if isinstance(category, Iterable) and not isinstance(category, str) and list(categories):
            raise miscount
        return parts

    def scorer(self, tokens: int | None = None, votes: int = 1) -> Scorer:
        _refuse_votes(votes)
        return partial(part_scores, self, tokens=tokens)

    def write_predictions(self, request: PredictionRequest) -> int:
        category = [] if request.category is None else request.category
        self.predict([], request.tokens, votes=request.votes, category=category)
        return write_parts(self._segmented(request), self.card.part_names, request)

    def _segmented(self, request: PredictionRequest) -> Iterator[tuple[Cloud, np.ndarray]]:
        for group in request.groups:
            category: str | list[str] | None = request.category
            own = [cloud.label_name for cloud in group if cloud.label_name is not None]
            if category is None and len(self.card.label_names) > 1 and len(own) == len(group):
                category = own
            parts = self.segment(group, request.tokens, category=category)
            yield from zip(group, parts, strict=True)

    def _label_points(
        self, batch: list[Cloud], categories: list[int], tokens: int
    ) -> Iterator[np.ndarray]:
        config, count = self.card.encoder, self._points(tokens, len(batch[0].points))
        raw = stacks(batch, self.device)
        groups = [Grid(stack, count, normalize=config.normalize).draw() for stack in raw]
        own = torch.tensor(categories, device=self.device)
        points = torch.cat([group.points for group in groups])
        summary, positions = self.encoder.summarise(points, own, tokens)
        sizes = [len(stack) for stack in raw]
        for group, *known, kinds in zip(
            groups, summary.split(sizes), positions.split(sizes), own.split(sizes), strict=True
        ):
            pieces = group.all_cells.split(max(1, _LABELLED_AT_ONCE // len(kinds)), 1)
            labels = [
                self.encoder.head(*known, group.placed(p), kinds, None).argmax(-1) for p in pieces
            ]
            yield from torch.cat(labels, 1).cpu().numpy()

    def _categories(self, category: str | Sequence[str] | None) -> Iterator[int]:
        names = self.card.label_names
        if category is None:
            if len(names) > 1:
                raise UserError(f"category= is required: one of {', '.join(names)}")
            return itertools.repeat(0)
        if isinstance(category, str) or not isinstance(category, Iterable):
            return itertools.repeat(numbers_of([str(category)], names, "category")[0])
        return iter(numbers_of(list(map(str, category)), names, "category"))


def _refuse_votes(votes: int) -> None:
    if votes != 1:
        raise UserError("votes is for classifiers, and this model segments")


def _with_gaps(labels: np.ndarray, cloud: Cloud) -> np.ndarray:
    if not cloud.dropped:
        return labels
    spread = np.full(len(labels) + cloud.dropped, NO_LABEL)
    spread[cloud.rows] = labels
    return spread
