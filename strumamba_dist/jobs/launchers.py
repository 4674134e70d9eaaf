"""The ways to start a job's workers: Ray Train, a child process, torchrun, or this process."""

import ctypes
import os
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from importlib.util import find_spec

from strumamba_dist.cluster.address import has_ray, is_embedded, will_embed
from strumamba_dist.cluster.processes import local_threads
from strumamba_dist.cluster.worker_process import worker_session
from strumamba_dist.errors import UserError
from strumamba_dist.jobs.job_config import JobConfig
from strumamba_dist.jobs.progress import say
from strumamba_dist.jobs.worker import Plan, run_worker
from strumamba_dist.train.group import Placement
from strumamba_dist.train.watchdog import HangError, PeerLostError

# After the stall timeout: a worker that can still say where it hangs must do so first.
_FROZEN_MARGIN_SECONDS = 5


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

    def connect(self) -> None:
        """There is nothing to connect to."""

    def run(self, plan: Plan | None) -> None:
        run_worker(plan, self._config.faults, self.placement)


class ChildLauncher:
    """One worker in a child process, which can be restarted. It stays until `stack` closes."""

    def __init__(self, config: JobConfig, stack: ExitStack) -> None:
        self._faults = config.faults
        # First, so that its imports run beside all that the driver has yet to do.
        self._worker = stack.enter_context(worker_session())
        on_gpu = _uses_local_gpus(config, 1)
        self._placement = Placement(gpu=0) if on_gpu else Placement(threads=local_threads())

    def connect(self) -> None:
        """There is nothing to connect to."""

    def run(self, plan: Plan | None) -> None:
        work = partial(run_worker, plan, self._faults, self._placement, reused=True)
        device = "cpu" if self._placement.gpu is None else "cuda"
        try:
            self._worker.call(work, device, self._faults.stall_timeout + _FROZEN_MARGIN_SECONDS)
        except HangError as error:
            raise PeerLostError(str(error).rstrip()) from None


class RayLauncher:
    """Connects on first use, and stays connected until `stack` closes."""

    def __init__(self, config: JobConfig, stack: ExitStack) -> None:
        if not find_spec("ray"):
            raise UserError(
                "Ray is not installed, and launcher=ray, several workers and a cluster need it: "
                "install it, or set launcher=process workers=1"
            )
        self._config, self._stack = config, stack
        self._use_gpu = _uses_local_gpus(config, config.workers) if will_embed() else None

    def connect(self) -> None:
        from strumamba_dist.cluster.session import ray_session

        self._stack.enter_context(ray_session())

    def run(self, plan: Plan | None) -> None:
        from strumamba_dist.cluster.training import run_workers, shortage

        config = self._config
        if self._use_gpu is None:  # once: a job that loses its last GPU must not go on without
            self._use_gpu = usable_gpus(config.device) > 0
        use_gpu = self._use_gpu
        if lacking := shortage(config.workers, use_gpu=use_gpu):
            say(f"Waiting for nodes to join: {lacking}")
        run_workers(partial(run_worker, plan, config.faults), config.workers, use_gpu=use_gpu)


Launcher = ProcessLauncher | ChildLauncher | RayLauncher


def open_launcher(config: JobConfig, stack: ExitStack) -> Launcher:
    """Runs that begin before `stack` closes share this one's Ray session or child process."""
    if config.launcher == "process":
        return ProcessLauncher(config)
    if config.launcher == "ray" or config.workers > 1 or has_ray():
        return RayLauncher(config, stack)
    return ChildLauncher(config, stack)


def usable_gpus(device: str) -> int:
    """Inside a Ray session. A real cluster that has no GPU yet may grow one when asked."""
    from strumamba_dist.cluster.training import cluster_gpus

    if is_embedded():
        return _local_gpus(device, 1)
    return 0 if device == "cpu" else max(cluster_gpus(), device == "cuda")


def _uses_local_gpus(config: JobConfig, workers: int) -> bool:
    """Whether `workers` on this machine train on GPUs. Refuses what the machine cannot do."""
    gpus = _local_gpus(config.device, workers)
    if config.kernels == "triton" and not gpus and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("kernels=triton needs a GPU, or TRITON_INTERPRET=1 to run on a CPU")
    return gpus > 0


def local_gpu_count(device: str) -> int:
    # Importing PyTorch takes two seconds, and without a driver or in its CPU build it finds none.
    if device == "cpu" or not _has_gpu_driver() or metadata.version("torch").endswith("+cpu"):
        return 0
    import torch

    return torch.cuda.device_count()


def _has_gpu_driver() -> bool:
    # NVIDIA's, that of Windows under WSL, and AMD's.
    if any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd"))):
        return True
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _local_gpus(device: str, workers: int) -> int:
    gpus = local_gpu_count(device)
    if (gpus or device == "cuda") and workers > gpus:
        raise UserError(
            f"workers={workers} needs a GPU for each, and this machine has {gpus}: "
            "use fewer, join a Ray cluster, or set device=cpu"
        )
    return gpus
