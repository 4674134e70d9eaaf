"""Work on Ray besides training: a map's workers, a check on every node, and measurements."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from strumamba_dist.cluster.machine import is_embedded
from strumamba_dist.cluster.session import ray_session
from strumamba_dist.cluster.training import cpus_per_worker, threads_for
from strumamba_dist.common.errors import UserError
from strumamba_dist.train.group import Placement

Result = TypeVar("Result")

# Kernels compile on first use, and a lost mount or store answers slowly.
_PATIENCE_SECONDS = 600


@contextmanager
def actors(
    function: Callable[[Any], Any], workers: int | None, device: str
) -> Iterator[tuple[Callable[[], "_Actor"], Callable[[], int]]]:
    """Gives a way to start a worker, and how many there should be as nodes come and go."""
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(f"device={device}: Ray chooses each worker's GPU, so give cuda or cpu")
    with ray_session():
        on_gpu = device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources())

        def available() -> int:
            return int(ray.cluster_resources().get("GPU" if on_gpu else "CPU", 0))

        # A real cluster may grow when asked. The embedded one would wait for ever.
        if on_gpu and is_embedded() and (workers or 1) > available():
            raise UserError(f"each worker needs a GPU, and this machine has {available()}")
        remote = ray.remote(num_cpus=int(not on_gpu), num_gpus=int(on_gpu))(_Runner)
        yield partial(_Actor, remote, ray.put(function)), lambda: workers or available() or 1


class _Runner:
    def keep(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def call(self, task: Any) -> Any:
        try:
            return self._function(task)
        except (UserError, OSError) as error:  # as a value, to keep Ray's traceback from the user
            return UserError(f"a worker failed: {error}")


class _Actor:
    deaths: Any = exceptions.RayActorError, exceptions.NodeDiedError, exceptions.OutOfMemoryError

    def __init__(self, remote: Any, function: "ray.ObjectRef[Any]") -> None:
        self._handle = remote.remote()
        self.ready: Future = self._handle.keep.remote(function).future()

    def submit(self, task: Any) -> Future:
        return self._handle.call.remote(task).future()

    def stop(self) -> None:
        ray.kill(self._handle)


def on_every_node(check: Callable[[], Result]) -> dict[str, Result | UserError]:
    """Each node's answer, or why it gave none, by the node's name. This node comes first."""

    # It reserves nothing, so it runs beside a job and sees every GPU. Its end frees their memory.
    @ray.remote(num_cpus=0, max_calls=1, max_retries=0)
    def run() -> Result:
        return check()

    with ray_session():
        here = ray.get_runtime_context().get_node_id()
        nodes = sorted(
            (node for node in ray.nodes() if node["Alive"]),
            key=lambda node: (node["NodeID"] != here, node["NodeManagerAddress"]),
        )
        tasks = {}
        for node in nodes:
            name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
            tasks[f"{name} {node['NodeID'][:8]}" if name in tasks else name] = run.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote()
        ray.wait(list(tasks.values()), num_returns=len(tasks), timeout=_PATIENCE_SECONDS)
        return {name: _answer(task) for name, task in tasks.items()}


def _answer(task: "ray.ObjectRef[Result]") -> Result | UserError:
    try:
        return ray.get(task, timeout=5)
    except exceptions.RayError as error:
        return UserError(str(error).strip().splitlines()[-1])


def run_measurements(
    measurements: Mapping[str, Callable[[Placement], Any]], *, use_gpu: bool
) -> Iterator[tuple[str, Any]]:
    """Each name with its result, as they finish; None if Ray ended the task for its memory."""
    cpus = 1.0 if use_gpu else cpus_per_worker(1)
    placement = Placement(gpu=0 if use_gpu else None, threads=threads_for(cpus))
    task = ray.remote(num_cpus=cpus, num_gpus=int(use_gpu), max_retries=0)(_call)
    running = {task.remote(measure, placement): name for name, measure in measurements.items()}
    died = []
    while running:
        (finished,), _ = ray.wait(list(running))
        name = running.pop(finished)
        try:
            yield name, ray.get(finished)
        except exceptions.OutOfMemoryError:
            yield name, None
        except (exceptions.WorkerCrashedError, exceptions.NodeDiedError):
            died.append(name)
        except exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, UserError) else error from None
    if died:
        raise UserError(
            f"a worker died while measuring {', '.join(died)}. The same command resumes."
        )


def _call(measure: Callable[[Placement], Any], placement: Placement) -> Any:
    return measure(placement)
