"""Tasks on this machine's cores. A worker is ready in under a second, and a private Ray in 15."""

import os
import signal
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

import loky
from loky.process_executor import TerminatedWorkerError

from strumamba_dist.errors import WorkerDiedError

Task = TypeVar("Task")
Result = TypeVar("Result")

# More threads than this do not speed up one worker's small operations.
MOST_THREADS = 8

_WORKER_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    # glibc would return each cloud's arrays to the kernel, and fault them in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}

# loky replaces a worker whose memory has grown, which one large scan is enough for.
warnings.filterwarnings("ignore", module="loky")


def users_threads() -> int | None:
    """What `OMP_NUM_THREADS` asks for. Of a list, the first number is the outer level's."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdecimal() else None


def local_threads() -> int:
    """For a lone training worker: as many as a private Ray would give it."""
    return users_threads() or min(loky.cpu_count(), MOST_THREADS)


def map_on_processes(
    function: Callable[[Task], Result], tasks: Sequence[Task], *, workers: int | None, retries: int
) -> Iterator[tuple[int, Result]]:
    """Each task's place and result, as they finish. A task whose worker dies is run again."""
    waiting, deaths = deque(range(len(tasks))), Counter[int]()
    # A pool for each worker: one death ends a whole pool, and the others' files would be blamed.
    idle = [_new_worker() for _ in range(min(len(tasks), workers or loky.cpu_count()))]
    running: dict[Future, tuple[int, loky.ProcessPoolExecutor]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                task, worker = waiting.popleft(), idle.pop()
                try:
                    running[worker.submit(function, tasks[task])] = task, worker
                except TerminatedWorkerError:  # it died between two tasks
                    waiting.appendleft(task)
                    idle.append(_new_worker())
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task, worker = running.pop(future)
                if not isinstance(future.exception(), TerminatedWorkerError):
                    idle.append(worker)
                    yield task, future.result()
                    continue
                deaths[task] += 1
                if deaths[task] > retries:
                    raise WorkerDiedError
                waiting.appendleft(task)
                idle.append(_new_worker())
    finally:
        for worker in [*idle, *(worker for _, worker in running.values())]:
            worker.shutdown(kill_workers=True)


def _new_worker() -> loky.ProcessPoolExecutor:
    return loky.ProcessPoolExecutor(
        1, initializer=_end_with_driver, initargs=(os.getpid(),), env=_WORKER_VARIABLES
    )


def _end_with_driver(driver: int) -> None:
    """A worker that outlived a killed driver would write beside the job that resumes it."""

    def watch() -> None:
        while os.getppid() == driver:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
