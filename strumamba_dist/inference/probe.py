"""The linear probe: a linear SVM on an encoder's frozen embeddings."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from strumamba_dist.data.samples import Samples
from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.inference.ranks import ALONE, Ranks
from strumamba_dist.inference.scores import Scores, class_scores, renumbered
from strumamba_dist.ops.svm import fit_svm

# scikit-learn's C, as in the field's code.
PENALTY = 0.012


def linear_probe(
    model: PointModel,
    fitted: Samples,
    scored: Samples,
    ranks: Ranks = ALONE,
    *,
    tokens: int | None = None,
) -> Scores | None:
    """All the samples must have a label. Every rank must call it.

    Gives None on ranks other than 0, and for an encoder whose embeddings are not finite.
    """
    truth = renumbered(scored.labels, scored.label_names, fitted.label_names, "class")
    embed = partial(model.embed, tokens=tokens)
    known, unknown = (ranks.map_clouds(embed, samples) for samples in (fitted, scored))
    if ranks.rank or not (np.isfinite(known).all() and np.isfinite(unknown).all()):
        return None
    return class_scores(truth, _svm_labels(known, fitted.labels, unknown), fitted.label_names)


def _svm_labels(known: np.ndarray, labels: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    classes = np.unique(labels)
    if len(classes) == 1:
        return np.full(len(unknown), classes[0])
    centre, spread = known.mean(0, np.float64), known.std(0, np.float64)

    def standardised(rows: np.ndarray) -> torch.Tensor:
        """With a column of ones, for an intercept that is penalised as in scikit-learn."""
        scaled = torch.from_numpy((rows - centre) / np.where(spread > 0, spread, 1)).float()
        return functional.pad(scaled, (0, 1), value=1)

    signs = torch.from_numpy(labels == classes[:, None]) * 2 - 1
    weights = fit_svm(standardised(known), signs, PENALTY)
    return classes[(standardised(unknown) @ weights.T).argmax(1).numpy()]
