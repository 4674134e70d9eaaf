"""Exported models in MLflow's registry."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

import numpy as np

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError, redact
from strumamba_dist.model.card import CARD_FILE, WEIGHTS_FILE, ModelCard
from strumamba_dist.tracking.client import connect, mlflow
from strumamba_dist.tracking.config import TrackingConfig, sqlite_file, tracking_uri
from strumamba_dist.tracking.serving import REQUEST_PARAMETERS

_MODEL_URI = re.compile(r"models:/(?P<name>[^/@]+)(/(?P<version>\d+|latest)|@(?P<alias>[^/@]+))")
_DIGEST_TAG = "weights_sha256"
# Where the export lies inside a saved MLflow model.
_EXPORT = "data/model"
SERVING_NEEDS = ("torch", "numpy", "numba", "scipy", "safetensors", "pydantic", "fsspec")


def register(client: Any, run: Any, folder: str, config: TrackingConfig) -> str:
    """Register the export in `folder`, unless this run has registered the same weights."""
    card = ModelCard.read(storage.join(folder, CARD_FILE))
    run_id = run.info.run_id
    versions = [
        version
        for version in client.search_model_versions(f"run_id = '{run_id}'")
        if version.name == config.name and version.tags.get(_DIGEST_TAG) == card.weights_sha256
    ]
    if not versions:
        path = f"models/{card.weights_sha256[:12]}"
        with _packaged(folder) as package:
            client.log_artifacts(run_id, package, path)
        try:
            client.create_registered_model(config.name)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        tags = {_DIGEST_TAG: card.weights_sha256, "task": card.task} | {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in card.lineage.items()
        }
        source = f"{run.info.artifact_uri}/{path}"
        versions = [client.create_model_version(config.name, source, run_id, tags)]
    if config.alias:
        client.set_registered_model_alias(config.name, config.alias, versions[0].version)
    return f"models:/{config.name}/{versions[0].version}"


def download(uri: str, folder: Path) -> tuple[str, str]:
    """Put a registered model's two files in `folder`, and nothing else, so none of its code runs.

    Returns its URI with the version's number, and the MLflow run that registered it, if any.
    """
    if not (parts := _MODEL_URI.fullmatch(uri)):
        raise UserError(f"{uri} is not of the form models:/NAME/VERSION or models:/NAME@ALIAS")
    store = tracking_uri()
    if (database := sqlite_file(store)) and not database.exists():
        raise UserError(f"cannot open {uri}: there is no {database}. Set MLFLOW_TRACKING_URI.")
    name, number = parts["name"], parts["version"]
    try:
        client = connect(store)
        if parts["alias"]:
            number = client.get_model_version_by_alias(name, parts["alias"]).version
        elif number == "latest":
            latest = client.get_registered_model(name).latest_versions
            number = max((int(version.version) for version in latest), default=1)
        run_id = client.get_model_version(name, str(number)).run_id or ""
        source = client.get_model_version_download_uri(name, str(number))
        for file in (CARD_FILE, WEIGHTS_FILE):
            mlflow.artifacts.download_artifacts(
                f"{source}/{_EXPORT}/{file}", dst_path=str(folder), tracking_uri=store
            )
    except mlflow.MlflowException as error:
        raise UserError(redact(f"cannot open {uri} in {store}: {error.message}")) from None
    return f"models:/{name}/{number}", run_id


@contextmanager
def _packaged(folder: str) -> Iterator[str]:
    """The export as an MLflow model that carries its own code, and holds no pickle."""
    clouds = mlflow.types.TensorSpec(np.dtype("float64"), (-1, -1, 3))
    parameters = [
        mlflow.types.ParamSpec(name, "string" if isinstance(default, str) else "long", default)
        for name, default in REQUEST_PARAMETERS.items()
    ]
    with tempfile.TemporaryDirectory() as scratch:
        export, package = Path(scratch, "model"), str(Path(scratch, "package"))
        export.mkdir()
        for file in (CARD_FILE, WEIGHTS_FILE):
            (export / file).write_bytes(storage.read_bytes(storage.join(folder, file)))
        mlflow.pyfunc.save_model(
            package,
            loader_module="strumamba_dist.tracking.serving",
            data_path=str(export),
            code_paths=[str(Path(__file__).parents[1])],
            signature=mlflow.models.ModelSignature(
                mlflow.types.Schema([clouds]), params=mlflow.types.ParamSchema(parameters)
            ),
            pip_requirements=[
                f"{name}=={installed_version(name).partition('+')[0]}" for name in SERVING_NEEDS
            ],
        )
        yield package
