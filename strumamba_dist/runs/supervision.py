"""The driver's part while workers train: the progress bar, restarts and signals."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from typing import NoReturn

from strumamba_dist.common import storage
from strumamba_dist.common.console import progress_bar, say
from strumamba_dist.common.process import in_daemon_thread, kill_descendants
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.runs.journal import Journal, JournalEntry
from strumamba_dist.train.config import FaultConfig
from strumamba_dist.train.watchdog import PeerLostError

_SECONDS_BETWEEN_LOOKS = 0.5


class StopRequest:
    """SIGTERM or Ctrl-C asks the workers to save and stop. A second one, or time, ends the wait."""

    def __init__(self, folder: RunFolder, grace: float) -> None:
        self._folder, self._grace = folder, grace
        self.signal: int | None = None
        self.deadline = float("inf")

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if in_main_thread else ()
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def withdraw(self) -> None:
        """Remove the request that stopped an earlier job."""
        if storage.exists(self._folder.stop_request):
            storage.remove(self._folder.stop_request)

    def exit(self) -> NoReturn:
        status = 128 + (self.signal or 0)
        if time.monotonic() < self.deadline:
            sys.exit(status)
        # A thread is still inside Ray or PyTorch, and would crash an orderly shutdown.
        kill_descendants(os.getpid())
        os._exit(status)

    def _receive(self, number: int, frame: object) -> None:
        self.deadline = time.monotonic() + (0 if self.signal else self._grace)
        self.signal = number
        in_daemon_thread(lambda: storage.write_bytes(self._folder.stop_request, b""), "stop")


def supervise(
    run_workers: Callable[[], None],
    folder: RunFolder,
    total_steps: int,
    faults: FaultConfig,
    stop: StopRequest,
    tracking_problem: Callable[[], str | None],
) -> None:
    """Run the workers until they finish or stop, restarting them when one is lost."""

    def watch(step: int) -> None:
        journal = Journal(folder)
        journal.rewind(step)
        workers, _ = in_daemon_thread(run_workers, "workers")
        note, warned = "starting workers", False
        with progress_bar("Training", total_steps, step) as show:
            while time.monotonic() < stop.deadline:
                done = wait([workers], _SECONDS_BETWEEN_LOOKS).done
                for entry in journal.after(step):
                    step, note = entry.step, _summary(entry)
                    for line in entry.notes:
                        say(line)
                show(step, "saving, then stopping" if stop.signal else note)
                if not warned and (problem := tracking_problem()):
                    say(f"MLflow is failing; training goes on, and it will catch up: {problem}")
                    warned = True
                if done:
                    return workers.result()

    failures, failed_at = 0, -1
    while True:
        if step := folder.saved_step():
            say(f"Resuming from step {step}")
        try:
            return watch(step)
        except PeerLostError as error:
            if stop.signal:
                return
            # Only losses with no checkpoint between them count against the limit.
            saved = folder.saved_step()
            failures, failed_at = (failures + 1 if saved == failed_at else 1), saved
            if failures > faults.retries:
                raise PeerLostError(f"{error}\nThe same command resumes.") from None
            say(f"Restarting the workers: {error}")


def _summary(entry: JournalEntry) -> str:
    speed = entry.metrics["clouds_per_second"]
    rate = f"{speed:,.{0 if speed >= 10 else 2}f} clouds/s"
    return f"loss {entry.metrics['loss']:.4g}  {rate}" if "loss" in entry.metrics else rate
