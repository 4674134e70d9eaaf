"""One job's MLflow run. Every call can be repeated, after a failure or by a later process."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from strumamba_dist.common import storage
from strumamba_dist.common.errors import redact
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.runs.journal import JournalEntry
from strumamba_dist.tracking.client import connect, mlflow
from strumamba_dist.tracking.config import TrackingConfig, sqlite_file
from strumamba_dist.tracking.registry import register

_RUN_TAG = "strumamba.run"
# Logged last of each entry's metrics, so the store itself says how far delivery has come.
_STEP_METRIC = "steps"


class TrackedRun:
    def __init__(self, uri: str, config: TrackingConfig, folder: RunFolder, run_id: str) -> None:
        """Find the MLflow run of the job `run_id`, or start it."""
        self._client, self._config, self._folder = connect(uri), config, folder
        self.experiment_id = self._experiment(uri)
        found = self._client.search_runs([self.experiment_id], f"tags.`{_RUN_TAG}` = '{run_id}'")
        tags, name = {_RUN_TAG: run_id}, PurePosixPath(folder.url).name
        start = partial(self._client.create_run, self.experiment_id, tags=tags, run_name=name)
        self._run = found[0] if found else start()
        self.id: str = self._run.info.run_id
        self.delivered_step = int(self._run.data.metrics.get(_STEP_METRIC, 0))

    def describe(self, settings: Mapping[str, Any]) -> None:
        settings = json.loads(redact(json.dumps(settings)))
        first = self._run.data.params
        given = dict(_flatten(settings))
        # A parameter cannot change, so what a resumed job changed becomes a tag.
        changed = {key: value for key, value in given.items() if first.get(key, value) != value}
        self._client.log_batch(
            self.id,
            params=[mlflow.entities.Param(key, given[key]) for key in given if key not in first],
            tags=[mlflow.entities.RunTag(f"resumed.{key}", changed[key]) for key in changed],
        )
        self._client.log_dict(self.id, settings, "config.json")
        self._client.update_run(self.id, status="RUNNING")

    def deliver(self, entries: Sequence[JournalEntry]) -> None:
        metrics = []
        for entry in entries:
            for name in entry.files:
                self._log_file(name)
            if entry.notes:
                notes = redact("\n".join(entry.notes))
                self._client.log_text(self.id, notes, f"notes/step-{entry.step:09d}.txt")
            metrics += [
                mlflow.entities.Metric(name, value, int(entry.time * 1000), entry.step)
                for name, value in {**entry.metrics, _STEP_METRIC: entry.step}.items()
            ]
        if entries:
            self._client.log_batch(self.id, metrics=metrics)
            self.delivered_step = entries[-1].step

    def register_model(self) -> str:
        """Returns the version's `models:/` URI."""
        return register(self._client, self._run, self._folder.model, self._config)

    def end(self, status: str) -> None:
        self._client.set_terminated(self.id, status)

    def _experiment(self, uri: str) -> str:
        if experiment := self._client.get_experiment_by_name(self._config.experiment):
            return experiment.experiment_id
        # Beside an embedded store, and not wherever this job happens to run.
        database = sqlite_file(uri)
        artifacts = (database.parent / "mlruns").as_uri() if database else None
        return self._client.create_experiment(self._config.experiment, artifacts)

    def _log_file(self, name: str) -> None:
        path = PurePosixPath(name)
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, path.name)
            try:
                copy.write_bytes(storage.read_bytes(self._folder.path(name)))
            except FileNotFoundError:  # a deleted picture must not hold back the model
                return
            self._client.log_artifact(self.id, str(copy), str(path.parent))


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        # A mix of data sets is keyed by paths, which MLflow refuses as names.
        if isinstance(value, dict) and key != "data":
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, (value if isinstance(value, str) else json.dumps(value))[:6000]
