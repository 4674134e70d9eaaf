"""Tracking settings, and which store is meant. Importing this does not import MLflow."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, field_validator

from strumamba_dist.common.errors import UserError, redact
from strumamba_dist.common.settings import Settings
from strumamba_dist.runs.folder import is_in_passing_folder

_SQLITE = "sqlite:///"
NO_OUTSIDE_CALLS = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}


class TrackingConfig(Settings):
    experiment: str = Field(default="strumamba", min_length=1)
    # The registered model's name, and an alias to move to the new version.
    name: str = Field(default="encoder", pattern=r"^[^/:@]+$")
    alias: str | None = Field(default=None, pattern=r"^[\w-]+$")
    # Seconds that a finished job waits for an unreachable store.
    patience: NonNegativeFloat = 60

    @field_validator("alias")
    @classmethod
    def _not_reserved(cls, alias: str | None) -> str | None:
        if alias and re.fullmatch(r"latest|v\d+", alias.lower()):
            raise ValueError(f"MLflow reserves the alias '{alias}'")
        return alias


def tracking_uri() -> str:
    """MLflow's own variable, or its own default: `mlflow.db` in the working directory."""
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{Path.cwd() / 'mlflow.db'}"


def page_url(server: str, page: str) -> str:
    """Safe to print as it is: redacting it again would blank its query."""
    # Without the workflow, MLflow opens its pages for language models, which list no runs.
    return f"{redact(server).rstrip('/')}/#/{page}?workflowType=machine_learning"


def is_private(uri: str) -> bool:
    """Whether the URI would mean another store on another machine."""
    return bool(sqlite_file(uri)) or urlsplit(uri).hostname in ("localhost", "127.0.0.1", "::1")


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)).absolute() if uri.startswith(_SQLITE) else None


def job_store() -> str:
    """Where a job's run goes. A store that Ray would delete is moved to the home folder."""
    uri = tracking_uri()
    if (database := sqlite_file(uri)) and is_in_passing_folder(database):
        return f"sqlite:///{Path.home() / database.name}"
    return uri


def check_store(uri: str) -> str:
    """Whether the store would take a run: what was found, or an error with the fix."""
    if database := sqlite_file(uri):
        nearest = next(path for path in (database, *database.parents) if path.exists())
        if not os.access(nearest, os.W_OK) or (nearest != database and not nearest.is_dir()):
            raise UserError(f"cannot write {database}. Set MLFLOW_TRACKING_URI to another store.")
        if nearest != database:
            return f"{uri} will be made by the first job"

    from strumamba_dist.tracking.client import connect

    try:
        client = connect(uri)
        client.search_experiments(max_results=1)
        client.search_registered_models(max_results=1)
    except Exception as error:  # each kind of store has errors of its own
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        raise UserError(
            f"{uri} does not answer: {reason}\n"
            "Start `mlflow server`, or correct MLFLOW_TRACKING_URI."
        ) from error
    return f"{uri} answers"
