"""A training worker: a plain function that Ray Train, torchrun or a lone process calls."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from strumamba_dist.errors import UserError
from strumamba_dist.jobs.claim import RunRecord, read_run
from strumamba_dist.jobs.job_config import JobConfig
from strumamba_dist.train.config import FaultConfig
from strumamba_dist.train.folder import RunFolder
from strumamba_dist.train.group import Placement, process_group
from strumamba_dist.train.watchdog import START_UP_SECONDS, run_watched


@dataclass(frozen=True)
class Plan:
    """A job with its data sharded, its paths absolute and its folder claimed."""

    config: JobConfig
    run: RunRecord
    # The tracking store's URI, if only the driver's node can reach it.
    private_store: str | None


def run_worker(
    plan: Plan | None, faults: FaultConfig, placement: Placement, *, reused: bool = False
) -> None:
    """Only rank 0 needs the plan. `reused` says that this process may have trained before."""

    def work(heartbeat: Callable[[], None]) -> None:
        # The watchdog, which names the rank at fault, must fire before the group's own timeout.
        with process_group(placement, START_UP_SECONDS + 2 * faults.stall_timeout) as device:
            if reused:
                _forget_earlier_runs(device)
            _train(_agree(plan, placement), device, heartbeat)

    run_watched(work, placement.rank, faults.stall_timeout)


def _forget_earlier_runs(device: Any) -> None:
    import torch

    from strumamba_dist.train.memory import reset_peak_memory

    torch.compiler.reset()  # or their graphs count against the limit, past which none is compiled
    with suppress(OSError):  # some sandboxes cannot reset the peak
        reset_peak_memory(device)


def _agree(plan: Plan | None, placement: Placement) -> Plan:
    """Share rank 0's plan, and refuse it on all ranks if any cannot see what it names."""
    import torch.distributed as dist

    shared: list[Any] = [plan]
    dist.broadcast_object_list(shared, 0)
    agreed: Plan = shared[0]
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


def _what_is_out_of_sight(plan: Plan) -> Iterator[str]:
    config = plan.config
    if read_run(RunFolder(config.out)) != plan.run:
        yield f"out={config.out}"
    try:
        if config.training_samples().fingerprint != plan.run.data_fingerprint:
            yield f"the same shards at data={config.data}"
    except UserError as error:
        yield f"data={config.data} ({error})"


def _train(plan: Plan, device: Any, heartbeat: Callable[[], None]) -> None:
    import torch

    from strumamba_dist.ops import use_backend
    from strumamba_dist.train.loop import Trainer

    config = plan.config
    samples = config.training_samples()
    torch.manual_seed(config.seed)
    task = config.build_task(samples)
    with use_backend(config.kernels):
        trainer = Trainer(task, samples, config, RunFolder(config.out), device, heartbeat)
        trainer.run({"run": plan.run.id, "data_fingerprint": plan.run.data_fingerprint})
