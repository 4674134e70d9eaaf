"""The one training loop. Every rank of every task runs it, inside a process group."""

import json
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from strumamba_dist import storage
from strumamba_dist.data.loader import training_batches
from strumamba_dist.data.samples import Samples
from strumamba_dist.errors import UserError
from strumamba_dist.model.weights import export_model, load_strictly
from strumamba_dist.tasks.task import ReviewContext, Task
from strumamba_dist.train.checkpoint import (
    Checkpoint,
    newest_checkpoint,
    remove_checkpoint,
    write_checkpoint,
)
from strumamba_dist.train.config import TrainingConfig
from strumamba_dist.train.engine import Engine, StepOutcome
from strumamba_dist.train.feed import Feed
from strumamba_dist.train.folder import RunFolder
from strumamba_dist.train.journal import Entry, Journal
from strumamba_dist.train.memory import peak_memory_gib
from strumamba_dist.train.writer import BackgroundWriter

_NAMED_SAMPLES = 20


class Trainer:
    def __init__(
        self,
        task: Task,
        samples: Samples,
        config: TrainingConfig,
        folder: RunFolder,
        device: torch.device,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        """Resumes from the folder's newest whole checkpoint, if it has one."""
        self.task, self.samples, self.config, self.folder = task, samples, config, folder
        self.device, self.heartbeat = device, heartbeat
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.total_steps = config.total_steps(len(samples))
        self.step = self.skipped_in_a_row = 0
        self.recent: deque[dict[str, float]] = deque(maxlen=config.log.every)
        self.stopping = False
        self.seconds_saving = 0.0
        self.scores: dict[str, float] | None = None

        checkpoint, damaged = newest_checkpoint(folder)
        if checkpoint:
            load_strictly(task, checkpoint.task, folder.checkpoint(checkpoint.step))
            self.step, self.skipped_in_a_row = checkpoint.step, checkpoint.skipped_in_a_row
            self.recent.extend(checkpoint.recent_metrics)
        self.engine = Engine(task, config, device)
        if checkpoint:
            self.engine.load_optimizer_state(checkpoint.optimizer)
        self.notes = [f"{problem}; resumed from step {self.step}" for problem in damaged.values()]
        if self.rank == 0:
            Journal(folder).rewind(self.step)
            for step in damaged:
                remove_checkpoint(folder, step)

        batches = training_batches(
            samples,
            seed=config.seed,
            global_batch=config.batch,
            points=task.exported()[1].encoder.points,
            rank=self.rank,
            world_size=self.world_size,
            start_step=self.step,
        )
        self.feed = Feed(batches, device)
        self.writer = BackgroundWriter(folder)

    def run(self, lineage: Mapping[str, Any]) -> None:
        """Train to the end and export the model, or to a request to stop."""
        with closing(self.feed), closing(self.writer):
            while self.step < self.total_steps and not self.stopping:
                self._start_interval(time.perf_counter())
                self._train_to(self._next_pause())
                self._pause()
            self.writer.wait()
            if self.step == self.total_steps:
                self._finish(lineage)
            dist.barrier()
        self.engine.close()  # not after an error: it waits for the device, which may have hung

    def _next_pause(self) -> int:
        intervals = (self.config.checkpoint.every, self.config.log.review_every)
        return min(self.total_steps, *((self.step // every + 1) * every for every in intervals))

    def _train_to(self, last_step: int) -> None:
        # A step's outcome is read only after the next step is queued, so the device never idles.
        queued: deque[tuple[Tensor, Callable[[], StepOutcome]]] = deque()
        while True:
            step = self.step + len(queued)
            more = step < last_step and not self.stopping
            if more:
                ids, batch = self.feed.next()
                lr = self.config.optimizer.lr_at(step, self.total_steps)
                queued.append((ids, self.engine.step(batch, lr, stop=self.writer.stop_requested)))
            if len(queued) > 1 or not more:
                ids, read_outcome = queued.popleft()
                self._account(ids, read_outcome())
                if not queued:
                    return
                if self.notes or self.step % self.config.log.every == 0:
                    self._record()
            self.heartbeat()

    def _account(self, ids: Tensor, outcome: StepOutcome) -> None:
        self.step, self.finished_at = self.step + 1, outcome.finished_at
        self.stopping |= outcome.stop
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if outcome.skipped else 0
        if outcome.skipped:
            self._report_skip(ids[outcome.blamed].tolist())
        else:
            self.recent.append(outcome.metrics)
        if self.rank == 0:
            self.writer.poll()

    def _report_skip(self, own_ids: list[int]) -> None:
        gathered: list[Any] = [None] * self.world_size
        dist.all_gather_object(gathered, own_ids)
        ids = sorted({index for of_rank in gathered for index in of_rank})
        names = ", ".join(self.samples.key(index) for index in ids[:_NAMED_SAMPLES])
        rest = f" and {len(ids) - _NAMED_SAMPLES} more" if len(ids) > _NAMED_SAMPLES else ""
        note = f"step {self.step} was skipped: non-finite loss or gradient for {names}{rest}"
        if self.skipped_in_a_row > self.config.faults.max_skipped or (
            self.step == self.total_steps and not self.recent
        ):
            raise UserError(
                f"{note}. That is {self.skipped_in_a_row} steps in a row: "
                "check those samples, or lower optimizer.lr."
            )
        self.notes.append(note)

    def _pause(self) -> None:
        """Review and save, where they are due."""
        final = self.step == self.total_steps
        self.engine.sync_weights()
        self._record(review=final or self.step % self.config.log.review_every == 0)
        if final or self.stopping or self.step % self.config.checkpoint.every == 0:
            self._save()

    def _start_interval(self, start: float) -> None:
        self.interval_step, self.interval_start = self.step, start
        self.feed.seconds_waited = 0.0

    def _record(self, *, review: bool = False) -> None:
        seconds = self.finished_at - self.interval_start
        metrics = self._recent_means() | {
            "lr": self.config.optimizer.lr_at(self.step - 1, self.total_steps),
            "clouds_per_second": (self.step - self.interval_step) * self.config.batch / seconds,
            "data_wait_share": self.feed.seconds_waited / seconds,
            "checkpoint_stall_seconds": self.seconds_saving,
            "peak_memory_gib": peak_memory_gib(self.device),
        }
        scores, files = self._review() if review else ({}, [])
        if self.rank == 0:
            self.writer.record(Entry(self.step, time.time(), metrics | scores, files, self.notes))
        self.notes = []
        self._start_interval(self.finished_at)

    def _recent_means(self) -> dict[str, float]:
        names = self.recent[0] if self.recent else ()
        return {name: fmean(metrics[name] for metrics in self.recent) for name in names}

    def _review(self) -> tuple[dict[str, float], list[str]]:
        final = self.step == self.total_steps
        context = ReviewContext(
            self.device, self.rank, self.world_size, final, self.heartbeat, self.step
        )
        with torch.no_grad(), self.engine.uncompiled():
            review = self.task.eval().review(context)
        self.task.train()
        if final:
            self.scores = review.metrics
        files = {
            f"reviews/step-{self.step:09d}/{name}": save for name, save in review.files.items()
        }
        if self.rank == 0:
            for name, save in files.items():
                self.writer.submit(partial(save, self.folder.path(name)))
        return review.metrics, list(files)

    def _save(self) -> None:
        started = time.perf_counter()
        tensors = (self.task.state_dict(), self.engine.optimizer_state())
        if self.rank:
            return
        self.writer.wait()  # so that only one snapshot is in memory
        task, optimizer = ({k: t.to("cpu", copy=True) for k, t in part.items()} for part in tensors)
        checkpoint = Checkpoint(
            self.step, list(self.recent), self.skipped_in_a_row, task, optimizer
        )
        self.writer.flush()  # a committed checkpoint's metrics are always in the journal
        self.writer.submit(
            partial(write_checkpoint, self.folder, checkpoint, self.config.checkpoint.keep)
        )
        self.seconds_saving += time.perf_counter() - started

    def _finish(self, lineage: Mapping[str, Any]) -> None:
        if self.scores is None:  # resumed from the last step's checkpoint
            self._review()
            self.writer.wait()
        if self.rank:
            return
        module, card = self.task.exported()
        lineage = {**card.lineage, **lineage, "steps": self.step}
        export_model(self.folder.model, module, card.model_copy(update={"lineage": lineage}))
        result = {
            "steps": self.step,
            "final_loss": self._recent_means()["loss"],
            **(self.scores or {}),
        }
        storage.write_bytes(self.folder.result, json.dumps(result, indent=1).encode())
