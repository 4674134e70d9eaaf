"""A child process that does one piece of work at a time, and keeps its imports for the next."""

import ctypes
import faulthandler
import gc
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from multiprocessing.connection import Connection, Pipe

import cloudpickle

from strumamba_dist.common.errors import UserError
from strumamba_dist.common.process import in_daemon_thread, kill_descendants
from strumamba_dist.train.watchdog import START_UP_SECONDS, PeerLostError, RankError

# Imported while the driver prepares the job. Not DeepSpeed, which must first know the device.
_PRELOADED = ("torch", "torch._dynamo")
_PULSE = "pulse"
_SECONDS_BETWEEN_PULSES = 0.5
_PR_SET_PDEATHSIG = 1

_shared: ContextVar["WorkerProcess | None"] = ContextVar("worker_process", default=None)


class WorkerProcess:
    def __init__(self) -> None:
        # The kernel kills the child when the thread that started it ends, so that thread stays.
        self._parent_thread = ThreadPoolExecutor(1, "worker-parent")
        self._device: str | None = None
        self._start()

    def call(self, work: Callable[[], None], device: str, patience: float) -> None:
        """Raises the work's error, or `PeerLostError` if it dies or freezes for `patience` s."""
        # DeepSpeed keeps to the first kind of device that a process uses.
        if self._process.poll() is not None or self._device not in (None, device):
            self._end()
            self._start()
        self._device = device
        try:
            error = self._outcome(cloudpickle.dumps(work), patience)
        except (EOFError, ConnectionError):
            error = PeerLostError(f"the worker {_cause_of_death(self._process.wait())}")
        if error:
            self._end()  # a thread of it may still be running
            raise error

    def close(self) -> None:
        self._end()
        self._parent_thread.shutdown()

    def _start(self) -> None:
        self._link, theirs = Pipe()
        with theirs:
            self._process = self._parent_thread.submit(
                subprocess.Popen,
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            ).result()

    def _outcome(self, work: bytes, patience: float) -> UserError | None:
        self._link.send_bytes(work)
        seconds = START_UP_SECONDS + patience
        while self._link.poll(seconds):
            if (message := self._link.recv()) != _PULSE:
                return message
            seconds = patience
        return PeerLostError(f"the worker froze for {seconds:.0f} s (faults.stall_timeout)")

    def _end(self) -> None:
        if self._process.poll() is None:
            kill_descendants(self._process.pid)
        # An idle worker has nothing left to write, and an orderly exit of PyTorch takes a second.
        self._process.kill()
        self._process.wait()


@contextmanager
def worker_session() -> Iterator[WorkerProcess]:
    """Have a worker for the block. Nested sessions share the outermost one's."""
    if worker := _shared.get():
        yield worker
        return
    with closing(WorkerProcess()) as worker:
        token = _shared.set(worker)
        try:
            yield worker
        finally:
            _shared.reset(token)


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"died: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"


def _serve(link: Connection, driver: int) -> None:
    # A terminal and Slurm signal every process of a job. The driver then asks for a save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    # A worker that outlived a killed driver would write beside the job that resumes it.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != driver:
        return
    os.set_inheritable(link.fileno(), False)  # or a child's copy would hide this process's death
    faulthandler.enable()
    _preload()
    with suppress(EOFError, ConnectionError):
        while True:
            link.send(_run(link.recv_bytes(), link))


def _preload() -> None:
    gc.disable()  # modules last, so searching them for garbage only costs time
    with suppress(Exception):  # the work meets the same error, and reports it
        for name in _PRELOADED:
            import_module(name)
    gc.freeze()
    gc.enable()


def _run(work: bytes, link: Connection) -> UserError | None:
    running, _ = in_daemon_thread(lambda: cloudpickle.loads(work)(), "work")
    link.send(_PULSE)
    while not wait([running], _SECONDS_BETWEEN_PULSES).done:
        link.send(_PULSE)
    sys.stdout.flush()
    error = running.exception()
    if error is None or isinstance(error, UserError):
        return error
    return RankError(f"the worker failed:\n{''.join(traceback.format_exception(error))}")


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
