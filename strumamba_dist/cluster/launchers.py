"""The ways to start a job's workers: Ray Train, a child process, torchrun, or this process."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from strumamba_dist.cluster import machine
from strumamba_dist.cluster.worker_process import worker_session
from strumamba_dist.common.console import say
from strumamba_dist.common.errors import UserError
from strumamba_dist.train.config import TrainingConfig
from strumamba_dist.train.group import Placement
from strumamba_dist.train.watchdog import HangError, PeerLostError

# After the stall timeout: a worker that can still say where it hangs must do so first.
_FROZEN_MARGIN_SECONDS = 5

# `auto` is Ray for several workers or a cluster, and else a child process.
# `process` trains in this process. Under torchrun it is implied.
LauncherName = Literal["auto", "ray", "process"]
Work = Callable[[Placement], None]


class LaunchConfig(TrainingConfig):
    workers: PositiveInt = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    launcher: LauncherName = "auto"

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        if self.batch % (self.workers * self.accumulation):
            raise ValueError(
                f"batch={self.batch} does not divide by workers={self.workers} "
                f"times accumulation={self.accumulation}"
            )
        return self


def torchrun_size() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


class Launcher(ABC):
    def connect(self) -> None:  # noqa: B027
        """Call before `run`, in the main thread."""

    @abstractmethod
    def run(self, work: Work) -> None: ...


class ProcessLauncher(Launcher):
    """This process is a worker: the only one, or one of torchrun's."""

    def __init__(self, config: LaunchConfig) -> None:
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

    def run(self, work: Work) -> None:
        work(self.placement)


class ChildLauncher(Launcher):
    """One worker in a child process, which can be restarted. It stays until `stack` closes."""

    def __init__(self, config: LaunchConfig, stack: ExitStack) -> None:
        self._faults = config.faults
        # First, so that its imports run beside all that the driver has yet to do.
        self._worker = stack.enter_context(worker_session())
        on_gpu = _uses_local_gpus(config, 1)
        self._placement = Placement(gpu=0) if on_gpu else Placement(threads=machine.local_threads())

    def run(self, work: Work) -> None:
        placed = partial(work, replace(self._placement, reused=True))
        device = "cpu" if self._placement.gpu is None else "cuda"
        try:
            self._worker.call(placed, device, self._faults.stall_timeout + _FROZEN_MARGIN_SECONDS)
        except HangError as error:
            raise PeerLostError(str(error).rstrip()) from None


class RayLauncher(Launcher):
    """Connects on first use, and stays connected until `stack` closes."""

    def __init__(self, config: LaunchConfig, stack: ExitStack) -> None:
        if not find_spec("ray"):
            raise UserError(
                "Ray is not installed, and launcher=ray, several workers and a cluster need it: "
                "install it, or set launcher=process workers=1"
            )
        self._config, self._stack = config, stack
        self._use_gpu = _uses_local_gpus(config, config.workers) if machine.will_embed() else None

    def connect(self) -> None:
        from strumamba_dist.cluster.session import ray_session

        self._stack.enter_context(ray_session())

    def run(self, work: Work) -> None:
        from strumamba_dist.cluster.training import run_workers, shortage

        config = self._config
        if self._use_gpu is None:  # once: a job that loses its last GPU must not go on without
            self._use_gpu = usable_gpus(config.device) > 0
        use_gpu = self._use_gpu
        if lacking := shortage(config.workers, use_gpu=use_gpu):
            say(f"Waiting for nodes to join: {lacking}")
        run_workers(work, config.workers, use_gpu=use_gpu)


def open_launcher(config: LaunchConfig, stack: ExitStack) -> Launcher:
    """Runs that begin before `stack` closes share this one's Ray session or child process."""
    if config.launcher == "process":
        return ProcessLauncher(config)
    if config.launcher == "ray" or config.workers > 1 or machine.has_ray():
        return RayLauncher(config, stack)
    return ChildLauncher(config, stack)


def usable_gpus(device: str) -> int:
    """Inside a Ray session. A real cluster that has no GPU yet may grow one when asked."""
    from strumamba_dist.cluster.training import cluster_gpus

    if machine.is_embedded():
        return _local_gpus(device, 1)
    return 0 if device == "cpu" else max(cluster_gpus(), device == "cuda")


def _uses_local_gpus(config: LaunchConfig, workers: int) -> bool:
    """Whether `workers` on this machine train on GPUs. Refuses what the machine cannot do."""
    gpus = _local_gpus(config.device, workers)
    if config.kernels == "triton" and not gpus and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("kernels=triton needs a GPU, or TRITON_INTERPRET=1 to run on a CPU")
    return gpus > 0


def _local_gpus(device: str, workers: int) -> int:
    gpus = machine.local_gpu_count(device)
    if (gpus or device == "cuda") and workers > gpus:
        raise UserError(
            f"workers={workers} needs a GPU for each, and this machine has {gpus}: "
            "use fewer, join a Ray cluster, or set device=cpu"
        )
    return gpus
