"""Benchmark results, as JSON lines and as a table."""

import importlib.metadata
import json
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from rich.table import Table

from strumamba_dist import storage
from strumamba_dist.bench.timing import Timing


@dataclass(frozen=True)
class Row:
    """One implementation of one piece of work. Times are seconds, and None unless measured.

    `baseline_ratio` is the baseline's median over this one's, so above 1 is faster.
    """

    work: str
    shape: str
    implementation: str
    status: Literal["measured", "absent"]
    hardware: str
    versions: dict[str, str]
    median: float | None = None
    spread: float | None = None
    baseline: str | None = None
    baseline_ratio: float | None = None
    floor: float | None = None


def comparison_rows(
    work: str,
    shape: str,
    timings: Mapping[str, Timing],
    baseline: str,
    device: torch.device,
    floor: float | None = None,
) -> list[Row]:
    """Return a row per timing, and an "absent" one if the baseline is not among them."""
    machine = hardware(device), versions()
    rows = [
        Row(
            *(work, shape, name, "measured", *machine),
            median=timing.median,
            spread=timing.spread,
            baseline=baseline,
            baseline_ratio=timings[baseline].median / timing.median
            if baseline in timings
            else None,
            floor=floor,
        )
        for name, timing in timings.items()
    ]
    return rows if baseline in timings else [*rows, Row(work, shape, baseline, "absent", *machine)]


def hardware(device: torch.device) -> str:
    """Name the GPU, or the CPU and the threads that PyTorch uses."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name}, threads: {torch.get_num_threads()}"


def versions() -> dict[str, str]:
    """Return the versions of Python and of the installed packages that timings depend on."""
    found = {"python": platform.python_version()}
    for package in ("strumamba-dist", "torch", "numba", "triton", "deepspeed", "mamba-ssm"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def write_rows(rows: Iterable[Any], url: storage.Location) -> None:
    """Write one JSON object for each dataclass, a line each."""
    storage.write_bytes(url, "".join(json.dumps(asdict(row)) + "\n" for row in rows).encode())


def rows_table(rows: Sequence[Row]) -> Table:
    """Lay out `rows` for the terminal, with the hardware as the caption."""
    caption = "; ".join(sorted({row.hardware for row in rows}))
    table = Table("work", "shape", "implementation", caption=caption)
    for heading in ("median", "spread", "speed-up", "floor"):
        table.add_column(heading, justify="right")
    for row in rows:
        ratio = "" if row.baseline_ratio is None else f"{row.baseline_ratio:.2f}x"
        median = _duration(row.median) or row.status
        cells = median, _duration(row.spread), ratio, _duration(row.floor)
        table.add_row(row.work, row.shape, row.implementation, *cells)
    return table


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"
