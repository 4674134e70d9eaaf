"""What `mlflow.pyfunc.load_model` and `mlflow models serve` call."""

from typing import Any

import numpy as np

from strumamba_dist.inference.point_model import PointModel


class _Served:
    def __init__(self, model: PointModel) -> None:
        self._model = model

    def predict(self, clouds: np.ndarray, params: dict[str, Any] | None = None) -> np.ndarray:
        return self._model.embed(clouds)


def _load_pyfunc(folder: str) -> _Served:
    return _Served(PointModel.from_folder(folder))
