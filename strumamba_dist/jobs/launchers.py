"""The ways to start a job's workers: Ray Train, torchrun, or this process alone."""

import os
from contextlib import ExitStack
from functools import partial

from strumamba_dist.data.shard_config import ShardConfig
from strumamba_dist.errors import UserError
from strumamba_dist.jobs.job_config import JobConfig
from strumamba_dist.jobs.worker import Plan, run_worker
from strumamba_dist.train.group import Placement


def torchrun_size() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


class ProcessLauncher:
    """This process is a worker: the only one, or one of torchrun's."""

    def __init__(self, config: JobConfig) -> None:
        self._config = config
        if not torchrun_size():
            if config.workers > 1:
                raise UserError("launcher=process is one worker: for more, use Ray or torchrun")
            gpu = 0 if _uses_local_gpus(config, 1) else None
            self.placement = Placement(gpu=gpu)
            return
        on_gpu = _uses_local_gpus(config, int(os.environ["LOCAL_WORLD_SIZE"]))
        self.placement = Placement(
            rank=int(os.environ["RANK"]),
            world_size=config.workers,
            gpu=int(os.environ["LOCAL_RANK"]) if on_gpu else None,
            node=os.environ["GROUP_RANK"],
        )

    def shard(self, source: str, destination: str, config: ShardConfig) -> None:
        from strumamba_dist.data.sharding import write_shard_set

        write_shard_set(source, destination, config)

    def connect(self) -> None:
        """There is nothing to connect to."""

    def run(self, plan: Plan | None) -> None:
        run_worker(plan, self._config.faults, self.placement)


class RayLauncher:
    """Connects on first use, and stays connected until `stack` closes."""

    def __init__(self, config: JobConfig, stack: ExitStack) -> None:
        from strumamba_dist.cluster.session import will_embed

        self._config, self._stack = config, stack
        self._use_gpu = _uses_local_gpus(config, config.workers) if will_embed() else None

    def shard(self, source: str, destination: str, config: ShardConfig) -> None:
        from strumamba_dist.jobs.shard import shard

        self.connect()
        shard(source, destination, config)

    def connect(self) -> None:
        from strumamba_dist.cluster.session import ray_session

        self._stack.enter_context(ray_session())

    def run(self, plan: Plan | None) -> None:
        from strumamba_dist.cluster.training import cluster_has_gpus, run_workers

        config, use_gpu = self._config, self._use_gpu
        if use_gpu is None:
            use_gpu = config.device == "cuda" or (config.device == "auto" and cluster_has_gpus())
        run_workers(partial(run_worker, plan, config.faults), config.workers, use_gpu=use_gpu)


Launcher = ProcessLauncher | RayLauncher


def _uses_local_gpus(config: JobConfig, workers: int) -> bool:
    """Whether `workers` on this machine train on GPUs. Refuses what the machine cannot do."""
    gpus = 0
    if config.device != "cpu":
        import torch

        gpus = torch.cuda.device_count()
    if (gpus or config.device == "cuda") and workers > gpus:
        raise UserError(
            f"{workers} workers need a GPU each, and this machine has {gpus}: "
            "lower workers=, join a Ray cluster, or set device=cpu"
        )
    if config.kernels == "triton" and not gpus and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("kernels=triton needs a GPU, or TRITON_INTERPRET=1 to run on a CPU")
    return gpus > 0
