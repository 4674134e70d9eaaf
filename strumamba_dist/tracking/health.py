"""Whether a tracking store would take a run. Nothing is written to it."""

import os

from strumamba_dist.errors import UserError
from strumamba_dist.tracking.config import sqlite_file


def check_store(uri: str) -> str:
    """Say what was found, or raise with the mend."""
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
