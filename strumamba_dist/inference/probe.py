"""The linear probe: a linear SVM on an encoder's frozen embeddings."""

import warnings
from functools import partial

import numpy as np

from strumamba_dist.data.samples import Samples
from strumamba_dist.inference.names import renumbered
from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.inference.scoring import Scores, class_scores
from strumamba_dist.inference.team import ALONE, Team

# scikit-learn's C, as in the field's code.
PENALTY = 0.012


def linear_probe(
    model: PointModel,
    fitted: Samples,
    scored: Samples,
    team: Team = ALONE,
    *,
    tokens: int | None = None,
) -> Scores | None:
    """All the samples must have a label. Every rank must call it.

    Gives None on ranks other than 0, and for an encoder whose embeddings are not finite.
    """
    truth = renumbered(scored.labels, scored.label_names, fitted.label_names, "class")
    embed = partial(model.embed, tokens=tokens)
    known, unknown = (team.map_clouds(embed, samples) for samples in (fitted, scored))
    if team.rank or not (np.isfinite(known).all() and np.isfinite(unknown).all()):
        return None
    return class_scores(truth, _svm_labels(known, fitted.labels, unknown), fitted.label_names)


def _svm_labels(known: np.ndarray, labels: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import LinearSVC

    # The dual solver reaches the same optimum several times sooner at so small a penalty.
    svm = make_pipeline(StandardScaler(), LinearSVC(C=PENALTY, dual=True, random_state=0))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of slow convergence
        return svm.fit(known, labels).predict(unknown)
