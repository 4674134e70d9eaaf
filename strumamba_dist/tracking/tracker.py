"""Carries a run's journal to MLflow in a thread, and keeps trying while the store is down."""

import shlex
import shutil
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import wait
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

from strumamba_dist.common import UI_PORT, storage
from strumamba_dist.common.console import say
from strumamba_dist.common.process import in_daemon_thread
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.runs.journal import Journal
from strumamba_dist.tracking.config import TrackingConfig, job_store, page_url, tracking_uri

Status = Literal["FINISHED", "FAILED", "KILLED"]

_SECONDS_BETWEEN_DELIVERIES = 5.0
_SECONDS_BETWEEN_LAST_TRIES = 1.0


class Delivery(NamedTuple):
    experiment_id: str
    run_id: str
    model_uri: str | None


class Tracker:
    def __init__(
        self, config: TrackingConfig, folder: RunFolder, run_id: str, settings: Mapping[str, Any]
    ) -> None:
        self.uri = job_store()
        self.is_on = find_spec("mlflow") is not None
        # Why the last try failed; None after one that worked.
        self.problem: str | None = None
        self._config, self._folder, self._run_id, self._settings = config, folder, run_id, settings
        self._status: Status | None = None
        self._ending, self._abandoned = threading.Event(), threading.Event()
        self._delivery, _ = in_daemon_thread(self._deliver_until_done, "tracker")

    def finish(self, status: Status, patience: float) -> Delivery | None:
        """Deliver the rest and, if FINISHED, register the model.

        Gives up once `patience` seconds have passed and the store is failing. Only a finished
        run is worth a longer wait for a store that is merely slow.
        """
        self._status = status
        self._ending.set()
        wait([self._delivery], patience)
        while status == "FINISHED" and self.problem is None and not self._delivery.done():
            wait([self._delivery], _SECONDS_BETWEEN_LAST_TRIES)
        self._abandoned.set()
        return self._delivery.result() if self._delivery.done() else None

    def _deliver_until_done(self) -> Delivery | None:
        run = None
        while self.is_on and not self._abandoned.is_set():
            status = self._status
            try:
                if run is None:
                    # Imported here so that MLflow's slow import runs beside the workers' start.
                    from strumamba_dist.tracking.run import TrackedRun

                    run = TrackedRun(self.uri, self._config, self._folder, self._run_id)
                    self.problem = None
                    run.describe(self._settings)
                run.deliver(Journal(self._folder).after(run.delivered_step))
                if status:
                    has_model = status == "FINISHED" and storage.exists(self._folder.model)
                    model_uri = run.register_model() if has_model else None
                    run.end(status)
                    return Delivery(run.experiment_id, run.id, model_uri)
            except Exception as error:  # whatever it is, training must go on
                # A failed call may have landed, so ask the store again how far it has come.
                run, self.problem = None, str(error).strip() or repr(error)
            if status:
                self._abandoned.wait(_SECONDS_BETWEEN_LAST_TRIES)
            else:
                self._ending.wait(_SECONDS_BETWEEN_DELIVERIES)
        return None


def say_delivery(tracker: Tracker, delivery: Delivery | None) -> None:
    if not tracker.is_on:
        _say_tracking_is_off()
        return
    if delivery is None:
        say(f"MLflow at {tracker.uri} is failing: {tracker.problem}")
        say("Nothing is lost. The same command delivers what MLflow lacks.")
        return
    if delivery.model_uri:
        say(f"Registered: {delivery.model_uri}")
    page = f"experiments/{delivery.experiment_id}/runs/{delivery.run_id}/model-metrics"
    if tracker.uri.startswith("http"):
        print(f"MLflow:     {page_url(tracker.uri, page)}")
        return
    program = Path(sys.executable).with_name("strumamba")
    on_path = shutil.which("strumamba") == str(program) or not program.exists()
    command = f"{'strumamba' if on_path else shlex.quote(str(program))} ui"
    if tracker.uri != tracking_uri():
        command = f"MLFLOW_TRACKING_URI={shlex.quote(tracker.uri)} {command}"
    say(f"MLflow:     {command}")
    print(f"            then open {page_url(f'http://127.0.0.1:{UI_PORT}', page)}")


@cache  # once, however many runs a series has
def _say_tracking_is_off() -> None:
    say("MLflow is not installed, so tracking is off. With it, the same command delivers the run.")
