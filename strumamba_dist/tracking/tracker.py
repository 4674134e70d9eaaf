"""Carries a run's journal to MLflow in a thread, and keeps trying while the store is down."""

import threading
from collections.abc import Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

from strumamba_dist import storage
from strumamba_dist.background import in_daemon_thread
from strumamba_dist.tracking.config import TrackingConfig
from strumamba_dist.train.folder import RunFolder
from strumamba_dist.train.journal import Journal

Status = Literal["FINISHED", "FAILED", "KILLED"]

_SECONDS_BETWEEN_DELIVERIES = 5.0
_SECONDS_BETWEEN_LAST_TRIES = 1.0


@dataclass(frozen=True)
class Delivery:
    experiment_id: str
    run_id: str
    model_uri: str | None


class Tracker:
    def __init__(
        self,
        uri: str,
        config: TrackingConfig,
        folder: RunFolder,
        run_id: str,
        settings: Mapping[str, Any],
    ) -> None:
        self.uri = uri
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
