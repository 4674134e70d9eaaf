"""A training worker: a plain function that Ray Train, torchrun or a lone process calls."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from strumamba_dist.common.errors import UserError
from strumamba_dist.jobs.config import JobConfig
from strumamba_dist.jobs.initial_encoder import InitialEncoder
from strumamba_dist.runs.folder import RunFolder, RunRecord, read_run
from strumamba_dist.tasks.splits import Splits, open_splits
from strumamba_dist.train.config import FaultConfig
from strumamba_dist.train.group import Placement, process_group
from strumamba_dist.train.watchdog import START_UP_SECONDS, run_watched

if TYPE_CHECKING:
    from strumamba_dist.tasks.task import Task


@dataclass(frozen=True)
class Job:
    """Settings whose data is sharded, and the copy of the encoder that they start from."""

    config: JobConfig
    initial: InitialEncoder | None = None

    @property
    def lineage(self) -> dict[str, str]:
        return self.initial.lineage if self.initial else {}

    def data(self) -> Splits:
        task = self.config.task
        return open_splits(self.config.data or {}, task.validation, test=task.reads_test_split)

    def splits(self) -> Splits:
        return self.config.task.select(self.data(), self.config.seed)

    def build_task(self, splits: Splits) -> "Task":
        import torch

        from strumamba_dist.model.weights import read_model

        torch.manual_seed(self.config.seed)
        task = self.config.task.build(splits)
        if self.initial:
            task.start_from(read_model(self.initial.folder)[1], self.initial.folder)
        return task


class Assignment(NamedTuple):
    """What rank 0 tells the others."""

    job: Job
    run: RunRecord
    # The tracking store's URI, if only the driver's node can reach it.
    private_store: str | None


def run_worker(assignment: Assignment | None, faults: FaultConfig, placement: Placement) -> None:
    """Only rank 0 needs the assignment."""

    def work(heartbeat: Callable[[], None]) -> None:
        # The watchdog, which names the rank at fault, must fire before the group's own timeout.
        with process_group(placement, START_UP_SECONDS + 2 * faults.stall_timeout) as device:
            if placement.reused:
                _forget_earlier_runs(device)
            _train(_agree(assignment, placement), device, heartbeat)

    run_watched(work, placement.rank, faults.stall_timeout)


def _forget_earlier_runs(device: Any) -> None:
    import torch

    from strumamba_dist.train.memory import reset_peak_memory

    torch.compiler.reset()  # or their graphs count against the limit, past which none is compiled
    with suppress(OSError):  # some sandboxes cannot reset the peak
        reset_peak_memory(device)


def _agree(assignment: Assignment | None, placement: Placement) -> Assignment:
    """Share rank 0's assignment, and refuse it on all ranks if any cannot see what it names."""
    import torch.distributed as dist

    shared: list[Any] = [assignment]
    dist.broadcast_object_list(shared, 0)
    agreed: Assignment = shared[0]
    views: list[Any] = [None] * placement.world_size
    dist.all_gather_object(views, (placement.node, list(_what_is_out_of_sight(agreed))))
    refusals = []  # all at once, since each try costs a start of the workers
    for rank, (_, problems) in enumerate(views):
        if problems:
            refusals.append(
                f"rank {rank} cannot see {' or '.join(problems)}. Every node must: "
                "use a shared file system or an object store, such as s3://BUCKET/PATH."
            )
            break
    if agreed.private_store and len({node for node, _ in views}) > 1:
        refusals.append(
            f"only one node can see the tracking store {agreed.private_store}, and it would be "
            "lost with that node. Start `mlflow server` and set MLFLOW_TRACKING_URI to its address."
        )
    if refusals:
        raise UserError("\n".join(refusals))
    return agreed


def _what_is_out_of_sight(assignment: Assignment) -> Iterator[str]:
    config = assignment.job.config
    if read_run(RunFolder(config.out)) != assignment.run:
        yield f"out={config.out}"
    try:
        if assignment.job.splits().train.fingerprint != assignment.run.data_fingerprint:
            yield f"the same shards at data={config.data}"
    except UserError as error:
        yield f"data={config.data} ({error})"


def _train(assignment: Assignment, device: Any, heartbeat: Callable[[], None]) -> None:
    from strumamba_dist.ops import use_backend
    from strumamba_dist.runs.writer import RunWriter
    from strumamba_dist.train.loop import Trainer

    job, run, _ = assignment
    config, splits = job.config, job.splits()
    task, store = job.build_task(splits), RunWriter(RunFolder(config.out))
    with use_backend(config.kernels):
        trainer = Trainer(task, splits.train, config, store, device, heartbeat)
        trainer.run(job.lineage | {"run": run.id, "data_fingerprint": run.data_fingerprint})
