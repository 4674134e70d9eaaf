"""Embedding pieces of files and shards, in this process or in a worker."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.inference.sources import Piece


class Embedded(NamedTuple):
    keys: list[str]
    embeddings: np.ndarray
    problems: list[str]


@dataclass
class Embedder:
    """Can be pickled before its first call, which moves the model to `device`."""

    model: PointModel
    device: str
    tokens: int | Literal["auto"] | None
    compiles: bool
    _ready: bool = False

    def __call__(self, pieces: Iterable[Piece]) -> Embedded:
        if not self._ready:
            self.model.move_to(self.device)
            if self.compiles:
                self.model.compile()
            self._ready = True
        keys: list[str] = []
        problems: list[str] = []

        def points() -> Iterator[np.ndarray]:
            for piece in pieces:
                for cloud in piece.read(problems):
                    keys.append(cloud.key)
                    yield cloud.points

        return Embedded(keys, self.model.embed(points(), self.tokens), problems)
