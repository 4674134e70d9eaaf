"""What `mlflow.pyfunc.load_model` and `mlflow models serve` call."""

from typing import TYPE_CHECKING, Any

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.tasks import open_model
from strumamba_dist.tracking.client import mlflow

if TYPE_CHECKING:
    from strumamba_dist.inference.point_model import PointModel

# A request's `params` and their defaults. MLflow allows no None, so "" and 0 mean "the model's".
REQUEST_PARAMETERS: dict[str, Any] = {
    "method": "",
    "tokens": 0,
    "up_axis": "z",
    "votes": 1,
    "category": "",
}


class _Served:
    def __init__(self, model: "PointModel") -> None:
        self._model = model

    def predict(self, clouds: np.ndarray, params: dict[str, Any] | None = None) -> np.ndarray:
        try:
            return np.asarray(self._answer(clouds, **(REQUEST_PARAMETERS | (params or {}))))
        except UserError as error:
            raise mlflow.MlflowException.invalid_parameter_value(str(error)) from None

    def _answer(
        self, clouds: np.ndarray, method: str, tokens: int, up_axis: Any, votes: int, category: str
    ) -> Any:
        model, length = self._model, tokens or None
        match method or model.default_method:
            case "embed":
                return model.embed(clouds, length, up_axis=up_axis)
            case "probabilities":
                return model.probabilities(clouds, length, up_axis=up_axis, votes=votes)
            case "predict":
                return model.predict(
                    clouds, length, up_axis=up_axis, votes=votes, category=category or None
                )
        raise UserError(f"method={method} must be embed, predict or probabilities")


def _load_pyfunc(folder: str) -> _Served:
    return _Served(open_model(folder))
