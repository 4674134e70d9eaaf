"""`strumamba_dist.load`: one name for folders, URLs and the registry."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from strumamba_dist.common.errors import redact
from strumamba_dist.common.storage import Location
from strumamba_dist.model.card import model_folder
from strumamba_dist.tasks import open_model

if TYPE_CHECKING:
    from strumamba_dist.inference.point_model import PointModel


def load(model: Location, device: str | None = None, *, bf16: bool = True) -> "PointModel":
    """Open a model's or a job's folder or URL, `models:/NAME/VERSION` or `models:/NAME@ALIAS`.

    It runs on `device`; by default a GPU if there is one. `embed` computes in bfloat16 where
    the device has it, unless `bf16` is off.
    """
    with model_files(os.fspath(model)) as (folder, _):
        return open_model(folder, device, bf16=bf16)


@contextmanager
def model_files(name: str) -> Iterator[tuple[str, dict[str, str]]]:
    """A folder with the model's files, and where they are from."""
    if not name.startswith("models:"):
        yield model_folder(name), {"encoder": redact(name)}
        return
    from strumamba_dist.tracking.registry import download

    with tempfile.TemporaryDirectory() as folder:
        uri, run_id = download(name, Path(folder))
        yield folder, {"encoder": uri, "encoder_mlflow_run": run_id}
