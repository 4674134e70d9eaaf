"""The `result.json` of a job that is not one training run."""

import json
from collections.abc import Mapping
from typing import Any

from strumamba_dist import storage
from strumamba_dist.errors import UserError
from strumamba_dist.jobs.claim import read_run
from strumamba_dist.train.folder import RunFolder


def refuse_others_folder(folder: RunFolder, job: str) -> None:
    """A job may replace its own kind of result, and no other."""
    if read_run(folder) or (storage.exists(folder.result) and _job_of(folder.result) != job):
        raise UserError(f"{folder.url} holds another job's results: choose another out=")


def write_result(folder: RunFolder, job: str, values: Mapping[str, Any]) -> dict[str, Any]:
    result = {"job": job, **values}
    storage.write_bytes(folder.result, json.dumps(result, indent=1).encode())
    return result


def _job_of(url: str) -> str | None:
    try:
        return json.loads(storage.read_bytes(url))["job"]
    except (ValueError, KeyError, TypeError):
        return None
