"""The training loop's store: a run's folder, which rank 0 writes to beside the training thread."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.common.settings import NewerFormatError
from strumamba_dist.inference.scores import Files
from strumamba_dist.model.card import ModelCard
from strumamba_dist.model.encoder import Encoder
from strumamba_dist.model.weights import export_model
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.runs.journal import Journal, JournalEntry
from strumamba_dist.train import checkpoint as checkpoints

_SECONDS_BETWEEN_FLUSHES = 1.0


class RunWriter:
    """Work is done in the order given. A failure is raised in the training thread."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._journal = folder, Journal(folder)
        self._thread = ThreadPoolExecutor(1, "writer")
        self._queued: deque[Future] = deque()
        self._entries: list[JournalEntry] = []
        self._last_flush = 0.0
        self.stop_requested = False

    def newest_checkpoint(self) -> tuple[checkpoints.Checkpoint | None, list[str]]:
        damaged: list[str] = []
        for step in reversed(self._folder.checkpoint_steps()):
            try:
                return checkpoints.read_checkpoint(self._folder.checkpoint(step)), damaged
            except NewerFormatError:
                raise
            except UserError as error:
                damaged.append(str(error))
        if damaged:
            advice = "No checkpoint is whole. Restore one, or choose another out=."
            raise UserError("\n".join([*damaged, advice]))
        return None, damaged

    def rewind(self, step: int) -> None:
        """Forget what came after `step`: the journal's entries, and damaged checkpoints."""
        self._journal.rewind(step)
        for later in (saved for saved in self._folder.checkpoint_steps() if saved > step):
            self._remove_checkpoint(later)

    def record(self, step: int, metrics: dict[str, float], files: Files, notes: list[str]) -> None:
        paths = self.write_files(step, files)
        self._entries.append(JournalEntry(step, time.time(), metrics, paths, notes))

    def write_files(self, step: int, files: Files) -> list[str]:
        paths = [f"reviews/step-{step:09d}/{name}" for name in files]
        for path, write in zip(paths, files.values(), strict=True):
            self._submit(write, self._folder.path(path))
        return paths

    def save(self, checkpoint: checkpoints.Checkpoint, keep: int) -> None:
        self._flush()  # a committed checkpoint's metrics are always in the journal
        self._submit(self._commit, checkpoint, keep)

    def finish(self, network: Encoder, card: ModelCard, result: dict[str, Any]) -> None:
        self.wait()
        export_model(self._folder.model, network, card)
        self._folder.write_result(result)

    def poll(self) -> None:
        """Call once a step."""
        while self._queued and self._queued[0].done():
            self._queued.popleft().result()
        if not self._queued and time.monotonic() - self._last_flush > _SECONDS_BETWEEN_FLUSHES:
            self._flush()

    def wait(self) -> None:
        while self._queued:
            self._queued.popleft().result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _submit(self, work: Callable[..., object], *arguments: object) -> None:
        self._queued.append(self._thread.submit(work, *arguments))

    def _flush(self) -> None:
        entries, self._entries, self._last_flush = self._entries, [], time.monotonic()
        self._submit(self._exchange, entries)

    def _exchange(self, entries: list[JournalEntry]) -> None:
        self._journal.append(entries)
        self.stop_requested = storage.exists(self._folder.stop_request)

    def _commit(self, checkpoint: checkpoints.Checkpoint, keep: int) -> None:
        """Older checkpoints go only once this one is whole."""
        checkpoints.write_checkpoint(self._folder.checkpoint(checkpoint.step), checkpoint)
        kept = self._folder.checkpoint_steps()[-keep:]
        for step in self._folder.checkpoint_steps(committed=False):
            if step not in kept:
                self._remove_checkpoint(step)

    def _remove_checkpoint(self, step: int) -> None:
        # The record goes first, so that a half-deleted checkpoint is not a committed one.
        folder = self._folder.checkpoint(step)
        for url in (storage.join(folder, checkpoints.CHECKPOINT_FILE), folder):
            if storage.exists(url):
                storage.remove(url)
