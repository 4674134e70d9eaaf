"""Ray Train starts the workers and tells each its place."""

import math
import os
import socket
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import psutil
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from strumamba_dist.cluster.machine import MOST_THREADS, is_embedded, users_threads
from strumamba_dist.common.errors import UserError
from strumamba_dist.train.group import Placement
from strumamba_dist.train.watchdog import PeerLostError, PeerSilentError


class _PeerVisibleGpus(Backend):
    # NCCL needs to see the node's other GPUs to use NVLink.
    share_cuda_visible_devices = True


@dataclass
class _OwnProcessGroup(BackendConfig):
    """`TorchTrainer`'s rendezvous listens on every interface, so the workers make their own."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _PeerVisibleGpus


def cluster_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def shortage(workers: int, *, use_gpu: bool) -> str | None:
    """What a real cluster lacks. Ray waits for it without a word."""
    kind = "GPU" if use_gpu else "CPU"
    present = int(ray.cluster_resources().get(kind, 0))
    if is_embedded() or present >= workers:
        return None
    return f"workers={workers} needs a {kind} for each, and the cluster has {present}"


def run_workers(work: Callable[[Placement], None], workers: int, *, use_gpu: bool) -> None:
    """Run `work` on every rank. Raises the error of the rank at fault, or `PeerLostError`."""
    cpus = 1.0 if use_gpu else cpus_per_worker(workers)
    with tempfile.TemporaryDirectory(prefix="strumamba-train-") as scratch:
        trainer = DataParallelTrainer(
            partial(_run_rank, work, scratch if is_embedded() else None, threads_for(cpus)),
            backend_config=_OwnProcessGroup(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers, use_gpu=use_gpu, resources_per_worker={"CPU": cpus}
            ),
            run_config=ray.train.RunConfig(
                name="workers",
                # Checkpoints are the job's own, so Ray's storage holds nothing that must last.
                storage_path=scratch,
                # Ray takes an evicted pod for preempted, and would restart the workers unseen,
                # without limit, and even when the job is stopping.
                failure_config=ray.train.FailureConfig(max_preemption_failures=0),  # type: ignore[call-arg]
            ),
        )
        try:
            trainer.fit()
        # The second is the death of Ray Train's controller.
        except (ray.train.TrainingFailedError, ray.exceptions.RayActorError) as error:
            raise _root_cause(error, workers) from None


def threads_for(cpus: float) -> int:
    # On a real cluster the variable is not the user's: Ray sets it to 1 for a submitted driver.
    return (is_embedded() and users_threads()) or math.ceil(cpus)


def cpus_per_worker(workers: int) -> float:
    """The largest share at which all the workers still fit on the nodes."""
    nodes = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
    for cpus in range(MOST_THREADS, 0, -1):
        if sum(node // cpus for node in nodes) >= workers:
            return cpus
    # A real cluster may grow. The embedded one cannot, so there the workers share cores.
    return math.floor(100 * sum(nodes) / workers) / 100 if is_embedded() else 1


def _run_rank(work: Callable[[Placement], None], local_scratch: str | None, threads: int) -> None:
    context = ray.train.get_context()
    rank = context.get_world_rank()
    if local_scratch:
        rendezvous = f"file://{local_scratch}/rendezvous"
    else:
        address = ray.util.get_node_ip_address()
        _use_interface_of(address)
        rendezvous = broadcast_from_rank_zero(None if rank else _free_tcp_address(address))
    gpu = None
    if assigned := ray.get_gpu_ids():
        gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(assigned[0]))
    node = ray.get_runtime_context().get_node_id()
    work(Placement(rank, context.get_world_size(), rendezvous, gpu, threads, node))


def _use_interface_of(address: str) -> None:
    # Gloo otherwise goes by the host name, which often resolves to loopback.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _free_tcp_address(host: str) -> str:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as probe:
        port = probe.getsockname()[1]
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _root_cause(error: Exception, workers: int) -> UserError:
    raised = getattr(error, "worker_failures", None)
    if not raised:
        return PeerLostError(f"Ray could not keep the workers running: {error}")
    for failure in raised.values():
        if isinstance(failure, UserError) and not isinstance(
            failure, PeerLostError | PeerSilentError
        ):
            return failure
    waiting = {rank for rank, failure in raised.items() if isinstance(failure, PeerSilentError)}
    if waiting:
        silent = ", ".join(str(rank) for rank in range(workers) if rank not in waiting)
        return PeerSilentError(f"{raised[min(waiting)]}; no word from rank {silent or 'any'}")
    rank, failure = next(iter(raised.items()))
    return PeerLostError(f"a worker was lost. Rank {rank}: {str(failure).strip().splitlines()[0]}")
