"""The SVM's definition: scikit-learn's."""

import warnings

import numpy as np
import torch
from torch import Tensor


def fit_svm(features: Tensor, signs: Tensor, penalty: float) -> Tensor:
    from sklearn.svm import LinearSVC

    svm = LinearSVC(C=penalty, dual=True, fit_intercept=False, random_state=0)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of slow convergence
        rows = [svm.fit(features.numpy(), own).coef_ for own in signs.numpy()]
    return torch.from_numpy(np.concatenate(rows)).to(features.dtype)
