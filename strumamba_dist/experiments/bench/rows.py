"""Contenders checked and timed side by side, and the one type of row that holds the result."""

import json
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Literal

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from strumamba_dist.common import storage
from strumamba_dist.common.installation import installed_version
from strumamba_dist.model.acceleration import capture_graph
from strumamba_dist.model.checks import MismatchError, relative_error

# A replay costs microseconds to launch, so a graph repeats its work for about this long.
_GRAPH_SECONDS = 1e-3
_MOST_CALLS_IN_A_GRAPH = 20
OURS = "strumamba"


@dataclass(frozen=True)
class Timing:
    """Seconds per call: the median, and the distance between the quartiles."""

    median: float
    spread: float

    @classmethod
    def of(cls, samples: list[float]) -> "Timing":
        lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, upper - lower)


def time_contenders(
    contenders: Mapping[str, Callable[[], object]],
    device: torch.device,
    rounds: int = 15,
    warmup: int = 2,
    capture: bool = True,
) -> dict[str, Timing]:
    """Warm each contender up, then time them in turn, so that drift touches all alike.

    On a GPU each is captured once and its CUDA graph is replayed between events. Pass
    `capture=False` for work that waits on the host or replays graphs of its own.
    """
    if rounds < 2:
        raise ValueError(f"a spread needs at least 2 rounds, not {rounds}")
    samplers = {name: _sampler(call, device, warmup, capture) for name, call in contenders.items()}
    samples = [{name: sample() for name, sample in samplers.items()} for _ in range(rounds)]
    return {name: Timing.of([turn[name] for turn in samples]) for name in contenders}


def _sampler(
    call: Callable[[], object], device: torch.device, warmup: int, capture: bool
) -> Callable[[], float]:
    if device.type == "cuda" and capture:
        return _graph_sampler(call, device, warmup)
    for _ in range(warmup):
        call()
    return lambda: wall_seconds(call, device)


def wall_seconds(call: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    call()
    return now() - start


def _graph_sampler(
    call: Callable[[], object], device: torch.device, warmup: int
) -> Callable[[], float]:
    fastest = min(wall_seconds(call, device) for _ in range(warmup + 1))
    calls = min(max(round(_GRAPH_SECONDS / fastest), 1), _MOST_CALLS_IN_A_GRAPH)

    def repeat() -> None:
        for _ in range(calls):
            call()

    with torch.cuda.device(device):
        graph, _ = capture_graph(repeat)

    def sample() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(device):
            # The first replay keeps the GPU busy while the timed one is launched.
            graph.replay()
            start.record()
            graph.replay()
            end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    return sample


def require_close(work: str, got: Sequence[Tensor], want: Sequence[Tensor], limit: float) -> None:
    for index, pair in enumerate(zip(got, want, strict=True)):
        if not (error := relative_error(*pair)) <= limit:
            raise MismatchError(
                f"{work} is wrong: result {index} is off by {error:.2g} of its norm"
            )


@contextmanager
def optional_mamba(part: str) -> Iterator[None]:
    """Import mamba-ssm and call it in here: built without its extension, it fails at the call."""
    try:
        yield
    except Exception as error:
        _say_once(f"  mamba-ssm's {part} is left out: {error!r}")


@cache
def _say_once(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Row:
    """One measure of one implementation of a piece of work. `median` is None if it is absent."""

    work: str
    shape: str
    hardware: str
    versions: dict[str, str]
    implementation: str = OURS
    status: Literal["measured", "absent"] = "measured"
    measure: str = "seconds"
    median: float | None = None
    spread: float | None = None  # the distance between the quartiles; None for one observation
    per_second: float | None = None  # clouds or files
    baseline: str | None = None
    baseline_ratio: float | None = None  # the baseline's median over this one's
    lower_bound: float | None = None  # what the hardware allows, on paper


def comparison_rows(
    work: str,
    shape: str,
    timings: Mapping[str, Timing],
    baseline: str,
    device: torch.device,
    *,
    items: int | None = None,
    lower_bound: float | None = None,
) -> list[Row]:
    """A row for each timing, and an absent one if the baseline is not among them."""
    row, against = partial(Row, work, shape, hardware(device), versions()), timings.get(baseline)
    rows = [
        row(
            name,
            median=timing.median,
            spread=timing.spread,
            per_second=items / timing.median if items else None,
            baseline=baseline,
            baseline_ratio=against.median / timing.median if against else None,
            lower_bound=lower_bound,
        )
        for name, timing in timings.items()
    ]
    return rows if against else [*rows, row(baseline, "absent")]


def figure_rows(
    work: str, shape: str, figures: Mapping[str, float], device: torch.device
) -> list[Row]:
    """Single observations, by their measure, with no contender beside them."""
    row = partial(Row, work, shape, hardware(device), versions())
    return [row(measure=measure, median=value) for measure, value in figures.items()]


def hardware(device: torch.device) -> str:
    """Name the GPU, or the CPU and the threads that PyTorch uses."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name}, threads: {torch.get_num_threads()}"


def versions() -> dict[str, str]:
    packages = ("strumamba-dist", "torch", "numba", "triton", "deepspeed", "mamba-ssm")
    found = {name: version for name in packages if (version := installed_version(name))}
    return {"python": platform.python_version(), **found}


def write_rows(rows: Iterable[Row], url: storage.Location) -> None:
    storage.write_bytes(url, "".join(json.dumps(asdict(row)) + "\n" for row in rows).encode())


def read_rows(url: storage.Location) -> list[Row]:
    return [Row(**json.loads(line)) for line in storage.read_bytes(url).splitlines()]


def show_rows(rows: Sequence[Row]) -> None:
    """A table without its empty columns, with the hardware as the caption."""
    cells = [
        {
            "work": row.work,
            "shape": row.shape,
            "implementation": row.implementation,
            "measure": "" if row.measure == "seconds" else row.measure,
            "median": _number(row.median, row.measure) or row.status,
            "spread": _number(row.spread, row.measure),
            "a second": _number(row.per_second),
            "speed-up": "" if row.baseline_ratio is None else f"{row.baseline_ratio:.2f}x",
            "lower bound": _number(row.lower_bound, row.measure),
        }
        for row in rows
    ]
    columns = [column for column in cells[0] if any(own[column] for own in cells)]
    table = Table(*columns, caption="; ".join(sorted({row.hardware for row in rows})))
    for own in cells:
        table.add_row(*map(own.get, columns))
    Console(width=None if sys.stdout.isatty() else 150, markup=False).print(table)


def _number(value: float | None, measure: str = "") -> str:
    if value is None:
        return ""
    if measure == "seconds":
        return f"{value * 1e6:.1f} µs" if value < 1e-3 else f"{value * 1e3:,.2f} ms"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
