"""A suite in a process of its own: only that survives a crash, a hang or a spoilt CUDA context."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar

import psutil

from strumamba_dist.errors import UserError

Item = TypeVar("Item")

_SECONDS_TO_EXIT = 10


class SuiteError(Exception):
    """The process raised, died or ran out of time."""


def from_own_process(produce: Callable[[], Iterable[Item]], timeout: float) -> Iterator[Item]:
    """The items of `produce()`, each as soon as it is made."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_items, args=(produce, sender))
    process.start()
    sender.close()
    deadline = time.monotonic() + timeout
    try:
        while (left := deadline - time.monotonic()) > 0:
            # Not the pipe's end alone: the process's own children may hold it open.
            is_alive = process.is_alive()
            if not receiver.poll(min(left, 0.2)):
                if is_alive:
                    continue
                raise EOFError
            item = receiver.recv()
            if isinstance(item, SuiteError):
                raise item
            if item is None:
                process.join(_SECONDS_TO_EXIT)
                return
            yield item
        raise SuiteError(f"not finished after {timeout:g} s. timeout= allows more.")
    except EOFError:
        process.join(_SECONDS_TO_EXIT)
        raise SuiteError(f"its process died with status {process.exitcode}") from None
    finally:
        if process.is_alive():
            _kill_with_children(psutil.Process(process.pid))
        process.join()
        receiver.close()


def _send_items(produce: Callable[[], Iterable[object]], sender: Connection) -> None:
    try:
        for item in produce():
            sender.send(item)
        sender.send(None)
    except UserError as error:
        sender.send(SuiteError(str(error)))
    except Exception:
        sender.send(SuiteError(traceback.format_exc()))


def _kill_with_children(parent: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
