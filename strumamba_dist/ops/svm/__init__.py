"""Linear support vector machines, one class against the rest, with the squared hinge loss."""

from torch import Tensor

from strumamba_dist.ops.backend import layer
from strumamba_dist.ops.svm import naive


def fit_svm(features: Tensor, signs: Tensor, penalty: float) -> Tensor:
    """Features (samples, width) and signs (classes, samples), on a CPU -> weights (classes, width).

    Each row w minimises |w|² / 2 + penalty · Σ max(0, 1 - sign · w·x)².
    """
    return (layer("svm", features) or naive).fit_svm(features, signs, penalty)
