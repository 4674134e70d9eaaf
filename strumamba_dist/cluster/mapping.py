"""One map over tasks, on this machine's cores or on Ray.

A local worker is ready in under a second, and a private Ray in 15.
"""

import os
import signal
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, TypeVar

import cloudpickle
import loky
from loky.process_executor import TerminatedWorkerError

from strumamba_dist.common.errors import UserError, WorkerDiedError

Task = TypeVar("Task")
Result = TypeVar("Result")

_WORKER_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    # glibc would return each cloud's arrays to the kernel, and fault them in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}

# loky replaces a worker whose memory has grown, which one large scan is enough for.
warnings.filterwarnings("ignore", module="loky")


class Worker(Protocol):
    """Keeps its own copy of the mapped function, and is given one task at a time."""

    ready: Future
    deaths: tuple[type[BaseException], ...]

    def submit(self, task: Any) -> Future: ...
    def stop(self) -> None: ...


def map_tasks(
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    *,
    on_ray: bool,
    workers: int | None,
    retries: int,
    device: str = "cpu",
) -> Iterator[tuple[int, Result]]:
    """Each task's place and result, as they finish. A task whose worker dies is run again.

    By default there is a worker for each core, or on Ray for each of the cluster's `device`s.
    """
    with ExitStack() as stack:
        start: Callable[[], Worker]
        if on_ray:
            from strumamba_dist.cluster.ray_tasks import actors

            start, room = stack.enter_context(actors(function, workers, device))
        else:
            cores = workers or loky.cpu_count()
            start, room = partial(_Process, cloudpickle.dumps(function)), lambda: cores
        yield from _deal(tasks, start, room, retries)


def _deal(
    tasks: Sequence[Any], start: Callable[[], Worker], room: Callable[[], int], retries: int
) -> Iterator[tuple[int, Any]]:
    waiting, deaths = deque(range(len(tasks))), Counter[int | None]()
    idle: list[Worker] = []
    # A worker that is starting has no task: on Ray it may wait for a node that never comes.
    busy: dict[Future, tuple[int | None, Worker]] = {}
    left = len(tasks)
    try:
        while left:
            while waiting and idle:
                task, worker = waiting.popleft(), idle.pop()
                busy[worker.submit(tasks[task])] = task, worker
            for _ in range(min(left, room()) - len(idle) - len(busy)):
                worker = start()
                busy[worker.ready] = None, worker
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                place, worker = busy.pop(future)
                if isinstance(future.exception(), worker.deaths):
                    worker.stop()
                    deaths[place] += 1
                    if deaths[place] > retries * (room() if place is None else 1):
                        raise WorkerDiedError
                    waiting.extendleft([] if place is None else [place])
                    continue
                idle.append(worker)
                if isinstance(result := future.result(), UserError):
                    raise result
                if place is not None:
                    left -= 1
                    yield place, result
    finally:
        for worker in [*idle, *(worker for _, worker in busy.values())]:
            worker.stop()


class _Process:
    """A pool of one: a death ends a whole pool, and the other workers' tasks would be blamed."""

    deaths: tuple[type[BaseException], ...] = (TerminatedWorkerError,)

    def __init__(self, function: bytes) -> None:
        self._pool = loky.ProcessPoolExecutor(
            1, initializer=_begin, initargs=(os.getpid(), function), env=_WORKER_VARIABLES
        )
        self.ready = self._pool.submit(os.getpid)

    def submit(self, task: Any) -> Future:
        try:
            return self._pool.submit(_call, task)
        except TerminatedWorkerError as error:  # it died between two tasks
            failed: Future = Future()
            failed.set_exception(error)
            return failed

    def stop(self) -> None:
        self._pool.shutdown(kill_workers=True)


# In a worker: the function, unpickled at its first task so that an error reaches the driver.
_function: Any = None


def _call(task: Any) -> Any:
    global _function
    if isinstance(_function, bytes):
        _function = cloudpickle.loads(_function)
    return _function(task)


def _begin(driver: int, function: bytes) -> None:
    global _function
    _function = function

    # A worker that outlived a killed driver would write beside the job that resumes it.
    def watch() -> None:
        while os.getppid() == driver:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
