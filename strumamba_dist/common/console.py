"""What a job shows: one progress bar, and plain lines."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from strumamba_dist.common.errors import redact

_SECONDS_BETWEEN_LOG_LINES = 15


def say(message: str) -> None:
    print(redact(message), flush=True)


@contextmanager
def progress_bar(title: str, total: int, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Gives `show(completed, note="")`. The note stands after the count: a rate, a loss."""
    console, last_line = Console(stderr=True), time.monotonic()
    if not console.is_terminal:
        console.width = 110

    def show(completed: int, note: str = "") -> None:
        nonlocal last_line
        progress.update(task, completed=completed, note=note)
        # A log file cannot redraw, so it gets a line now and then.
        if not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
            console.print(progress.get_renderable())
            last_line = time.monotonic()

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=120,
    ) as progress:
        task = progress.add_task(title, total=total, completed=completed, note="")
        yield show


def printable(text: str) -> str:
    """A file's name may hold control characters, or bytes that are not UTF-8."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
