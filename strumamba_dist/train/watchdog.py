"""Turns what goes wrong on a rank, a hang included, into an error that says whose fault it is."""

import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import wait

from strumamba_dist.common.errors import UserError
from strumamba_dist.common.process import in_daemon_thread

# Start-up compiles kernels and reads a checkpoint, so it gets this much on top of the timeout.
START_UP_SECONDS = 900


class RankError(UserError):
    """A rank raised or hung. Running it again would do the same."""


class HangError(RankError):
    """This rank took no step for too long."""


class PeerLostError(UserError):
    """A rank or its node went away. The job can go on from its last checkpoint."""


class PeerSilentError(RankError):
    """This rank is well, but waited in vain for another."""


def run_watched(work: Callable[[Callable[[], None]], None], rank: int, timeout: float) -> None:
    """Run `work(heartbeat)`, which must call `heartbeat` at least every `timeout` seconds."""
    last_beat = time.monotonic() + START_UP_SECONDS

    def heartbeat() -> None:
        nonlocal last_beat
        last_beat = time.monotonic()

    future, thread = in_daemon_thread(lambda: work(heartbeat), "training")
    while not wait([future], timeout=0.5).done:
        silence = time.monotonic() - last_beat
        if silence < timeout or not (frame := sys._current_frames().get(thread.ident or 0)):
            continue
        stack = traceback.extract_stack(frame)
        if not _waits_for_peers(stack):
            where = "".join(stack.format()[-6:])
            raise HangError(
                f"rank {rank} hung for {silence:.0f} s (faults.stall_timeout) at:\n{where}"
            )
        if silence > 1.5 * timeout:  # later, so that the rank at fault speaks first
            raise PeerSilentError(f"rank {rank} waited {silence:.0f} s for the other ranks")
    error = future.exception()
    if error is None:
        return
    if isinstance(error, UserError):
        raise error
    if isinstance(error, OSError):
        raise RankError(f"rank {rank}: {error}")
    if isinstance(error, RuntimeError) and _is_broken_link(error):
        raise PeerLostError(f"rank {rank} lost contact with another rank")
    raise RankError(f"rank {rank} failed:\n{''.join(traceback.format_exception(error))}")


def _waits_for_peers(stack: traceback.StackSummary) -> bool:
    # NCCL's calls return at once, and a rank then waits wherever it next reads a reduced value.
    return any(
        "torch/distributed/" in frame.filename
        or frame.name == "wait_for_all_ranks"
        or (frame.name == "step" and "deepspeed/runtime/" in frame.filename)
        for frame in stack
    )


def _is_broken_link(error: RuntimeError) -> bool:
    # Gloo raises plain RuntimeErrors, which name its source files.
    return type(error).__module__ == "torch.distributed" or "/gloo/" in str(error)
