"""`strumamba_dist.load`: one name for folders, URLs and the registry."""

import os
import tempfile
from pathlib import Path

from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.model.card import model_folder
from strumamba_dist.storage import Location


def load(model: Location, device: str | None = None, *, bf16: bool = True) -> PointModel:
    """Open a model's or a job's folder or URL, `models:/NAME/VERSION` or `models:/NAME@ALIAS`.

    It runs on `device`; by default a GPU if there is one. `embed` computes in bfloat16 where
    the device has it, unless `bf16` is off.
    """
    model = os.fspath(model)
    if not model.startswith("models:"):
        return PointModel.from_folder(model_folder(model), device, bf16=bf16)
    from strumamba_dist.tracking.registry import download

    with tempfile.TemporaryDirectory() as folder:
        download(model, Path(folder))
        return PointModel.from_folder(folder, device, bf16=bf16)
