"""What a job shows: one progress bar, and plain lines."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

from strumamba_dist.redaction import redact

_SECONDS_BETWEEN_LOG_LINES = 15


def say(message: str) -> None:
    print(redact(message), flush=True)


class ProgressBar:
    def __init__(self, progress: Progress, title: str, total: int | None, completed: int) -> None:
        self._progress = progress
        self._task = progress.add_task(title, total=total, completed=completed, note="")
        self._last_line = time.monotonic()

    def update(self, completed: int, note: str = "") -> None:
        """`note` stands after the count: a rate, a loss."""
        self._progress.update(self._task, completed=completed, note=note)
        # A log file cannot redraw, so it gets a line now and then.
        due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LOG_LINES
        if due and not self._progress.console.is_terminal:
            self._progress.console.print(self._progress.get_renderable())
            self._last_line = time.monotonic()


@contextmanager
def progress_bar(title: str, total: int | None, completed: int = 0) -> Iterator[ProgressBar]:
    console = Console(stderr=True)
    if not console.is_terminal:
        console.width = 110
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
        yield ProgressBar(progress, title, total, completed)
