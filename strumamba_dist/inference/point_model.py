"""The object that `strumamba_dist.load` returns."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from strumamba_dist.errors import UserError
from strumamba_dist.inference.canonical import canonical_points
from strumamba_dist.model.card import ModelCard
from strumamba_dist.model.encoder import Encoder, pool_tokens
from strumamba_dist.model.weights import load_strictly, read_model

# A batch holds about this many tokens: what fills a GPU, and what stays in a CPU's cache.
_BATCH_TOKENS = {"cuda": 32_768, "cpu": 1_024}


class PointModel:
    def __init__(self, encoder: Encoder, card: ModelCard) -> None:
        self.encoder, self.card = encoder, card

    @classmethod
    def from_folder(cls, folder: str, device: str | None = None) -> "PointModel":
        card, tensors = read_model(folder)
        with torch.random.fork_rng([]):  # loading must not move the caller's random stream
            encoder = Encoder(card.encoder)
        load_strictly(encoder, tensors, folder)
        encoder.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        return cls(encoder.eval().requires_grad_(False), card)

    @property
    def device(self) -> torch.device:
        return next(self.encoder.parameters()).device

    @torch.no_grad()
    def embed(self, clouds: Iterable[ArrayLike], tokens: int | None = None) -> np.ndarray:
        """Clouds, each (n, 3) with z up -> float32 (clouds, 2 * width).

        `tokens` sets the sequence length. The number of points read grows in proportion.
        """
        config = self.card.encoder
        tokens = config.tokens if tokens is None else tokens
        if tokens < config.states:
            raise UserError(f"tokens={tokens} is fewer than the model's {config.states} states")
        embeddings = [torch.empty(0, 2 * config.width, device=self.device)]
        for points in self._batches(clouds, tokens):
            features = self.encoder(self.encoder.tokenize(points, tokens))
            embeddings.append(pool_tokens(features.tokens))
        return torch.cat(embeddings).cpu().numpy()

    def _batches(self, clouds: Iterable[ArrayLike], tokens: int) -> Iterator[Tensor]:
        config = self.card.encoder
        points = max(config.patch_points, tokens * config.points // config.tokens)
        size = max(1, _BATCH_TOKENS.get(self.device.type, 1) // tokens)
        prepared = (
            canonical_points(cloud[None].to(self.device), points, normalize=config.normalize)
            for cloud in itertools.starmap(_checked, enumerate(clouds))
        )
        while batch := list(itertools.islice(prepared, size)):
            yield torch.cat(batch)


def _checked(index: int, cloud: ArrayLike) -> Tensor:
    array = np.array(cloud, np.float64)
    if array.ndim != 2 or array.shape[1] != 3:
        raise UserError(f"cloud {index} has the shape {array.shape}: pass a list of (n, 3) arrays")
    array = array[np.isfinite(array).all(1)]
    if not len(array):
        raise UserError(f"cloud {index} has no finite point")
    return torch.from_numpy(array)
