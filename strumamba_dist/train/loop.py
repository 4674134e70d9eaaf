"""The one training loop. Every rank of every task runs it, inside a process group."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing
from statistics import fmean
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.loader import training_batches
from strumamba_dist.data.samples import Samples
from strumamba_dist.inference.ranks import Ranks
from strumamba_dist.inference.scores import Files, Scores
from strumamba_dist.model.acceleration import eagerly
from strumamba_dist.model.card import ModelCard
from strumamba_dist.model.encoder import Encoder
from strumamba_dist.model.weights import load_strictly
from strumamba_dist.tasks.task import EvaluationContext, Task
from strumamba_dist.train.checkpoint import Checkpoint
from strumamba_dist.train.config import TrainingConfig
from strumamba_dist.train.engine import Engine, StepOutcome
from strumamba_dist.train.memory import peak_memory_gib
from strumamba_dist.train.prefetch import Prefetcher

_NAMED_SAMPLES = 20


class RunStore(Protocol):
    """Where a run is kept. Only rank 0 writes, and the writing goes on beside the training."""

    stop_requested: bool

    def newest_checkpoint(self) -> tuple[Checkpoint | None, list[str]]:
        """The newest whole one, and what is wrong with each newer one."""

    def rewind(self, step: int) -> None: ...
    def record(
        self, step: int, metrics: dict[str, float], files: Files, notes: list[str]
    ) -> None: ...
    def write_files(self, step: int, files: Files) -> list[str]: ...
    def save(self, checkpoint: Checkpoint, keep: int) -> None: ...
    def finish(self, network: Encoder, card: ModelCard, result: dict[str, Any]) -> None: ...
    def poll(self) -> None: ...
    def wait(self) -> None: ...
    def close(self) -> None: ...


class Trainer:
    def __init__(
        self,
        task: Task,
        samples: Samples,
        config: TrainingConfig,
        store: RunStore,
        device: torch.device,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        """Resumes from the store's newest whole checkpoint, if it has one."""
        self.task, self.samples, self.config, self.store = task, samples, config, store
        self.device, self.heartbeat = device, heartbeat
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.total_steps = config.total_steps(len(samples))
        self.step = self.skipped_in_a_row = 0
        self.recent: deque[dict[str, float]] = deque(maxlen=config.log.every)
        self.stopping = False
        self.seconds_saving = 0.0
        self.scores: dict[str, float] | None = None

        checkpoint, damaged = store.newest_checkpoint()
        if checkpoint:
            load_strictly(task, checkpoint.task, f"the checkpoint of step {checkpoint.step}")
            self.step, self.skipped_in_a_row = checkpoint.step, checkpoint.skipped_in_a_row
            self.recent.extend(checkpoint.recent_metrics)
        self.engine = Engine(task, config, device)
        if checkpoint:
            self.engine.load_optimizer_state(checkpoint.optimizer)
        self.notes = [f"{problem}; resumed from step {self.step}" for problem in damaged]
        if self.rank == 0:
            store.rewind(self.step)

        batches = training_batches(
            samples,
            seed=config.seed,
            global_batch=config.batch,
            points=task.exported()[1].encoder.points,
            rank=self.rank,
            world_size=self.world_size,
            start_step=self.step,
        )
        self.batches = Prefetcher(batches, device)

    def run(self, lineage: Mapping[str, Any]) -> None:
        """Train to the end and export the model, or to a request to stop."""
        with closing(self.batches), closing(self.store):
            while self.step < self.total_steps and not self.stopping:
                self._start_interval(time.perf_counter())
                self._train_to(self._next_pause())
                self._pause()
            self.store.wait()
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
                ids, batch = self.batches.next()
                lr = self.config.optimizer.lr_at(step, self.total_steps)
                queued.append((ids, self.engine.step(batch, lr, stop=self.store.stop_requested)))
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
            self.store.poll()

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
        """Evaluate and save, where they are due."""
        final = self.step == self.total_steps
        self.engine.sync_weights()
        self._record(evaluate=final or self.step % self.config.log.review_every == 0)
        if final or self.stopping or self.step % self.config.checkpoint.every == 0:
            self._save()

    def _start_interval(self, start: float) -> None:
        self.interval_step, self.interval_start = self.step, start
        self.batches.seconds_waited = 0.0

    def _record(self, *, evaluate: bool = False) -> None:
        seconds = self.finished_at - self.interval_start
        metrics = self._recent_means() | {
            "lr": self.config.optimizer.lr_at(self.step - 1, self.total_steps),
            "clouds_per_second": (self.step - self.interval_step) * self.config.batch / seconds,
            "data_wait_share": self.batches.seconds_waited / seconds,
            "checkpoint_stall_seconds": self.seconds_saving,
            "peak_memory_gib": peak_memory_gib(self.device),
        }
        scores = self._evaluate() if evaluate else Scores()
        if self.rank == 0:
            self.store.record(self.step, metrics | scores.metrics, scores.files, self.notes)
        self.notes = []
        self._start_interval(self.finished_at)

    def _recent_means(self) -> dict[str, float]:
        names = self.recent[0] if self.recent else ()
        return {name: fmean(metrics[name] for metrics in self.recent) for name in names}

    def _evaluate(self) -> Scores:
        final = self.step == self.total_steps
        ranks = Ranks(self.rank, self.world_size, self.heartbeat)
        context = EvaluationContext(self.device, ranks, self.step, final)
        with torch.no_grad(), eagerly():  # other shapes would each compile again
            scores = self.task.eval().evaluate(context)
        self.task.train()
        if final:
            self.scores = scores.metrics
        return scores

    def _save(self) -> None:
        started = time.perf_counter()
        tensors = (self.task.state_dict(), self.engine.optimizer_state())
        if self.rank:
            return
        self.store.wait()  # so that only one snapshot is in memory
        task, optimizer = ({k: t.to("cpu", copy=True) for k, t in part.items()} for part in tensors)
        saved = Checkpoint(self.step, list(self.recent), self.skipped_in_a_row, task, optimizer)
        self.store.save(saved, self.config.checkpoint.keep)
        self.seconds_saving += time.perf_counter() - started

    def _finish(self, lineage: Mapping[str, Any]) -> None:
        # A run that resumed from its last step's checkpoint has yet to be evaluated.
        files = self._evaluate().files if self.scores is None else {}
        if self.rank:
            return
        self.store.write_files(self.step, files)
        network, card = self.task.exported()
        lineage = {**card.lineage, **lineage, "steps": self.step}
        result = {"steps": self.step, "final_loss": self._recent_means()["loss"]}
        card = card.model_copy(update={"lineage": lineage})
        self.store.finish(network, card, result | (self.scores or {}))
