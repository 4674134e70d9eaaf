"""Work in a thread that cannot keep the process from exiting, as an executor's can."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_daemon_thread(work: Callable[[], object], name: str) -> tuple[Future, threading.Thread]:
    future: Future = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return future, thread
