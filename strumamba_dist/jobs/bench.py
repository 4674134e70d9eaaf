"""`strumamba bench`."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from rich.console import Console

from strumamba_dist.bench.isolation import SuiteError, from_own_process
from strumamba_dist.errors import UserError
from strumamba_dist.jobs.bench_suites import SUITES, USUAL_SUITES, BenchConfig, suite_rows
from strumamba_dist.jobs.config import resolve_config
from strumamba_dist.jobs.progress import say


def bench_command(arguments: list[str]) -> None:
    config = resolve_config(BenchConfig, None, [word for word in arguments if "=" in word])
    names = [word for word in arguments if "=" not in word] or USUAL_SUITES
    if unknown := set(names) - set(SUITES):
        raise UserError(f"there is no suite '{min(unknown)}'. The suites are {', '.join(SUITES)}.")
    from strumamba_dist.bench.rows import write_rows
    from strumamba_dist.inference.point_model import chosen_device

    on_gpu = chosen_device(config.device).type == "cuda"
    rows: list[Any] = []
    failed = []
    write_rows(rows, config.out)  # an earlier run's rows must not pass for this one's
    with tempfile.TemporaryDirectory(prefix="strumamba-bench-") as scratch:
        for name in filter(names.__contains__, SUITES):
            say(f"{name} (at most {config.timeout:g} s): {SUITES[name]}")
            first = len(rows)
            try:
                suite = partial(suite_rows, name, config, scratch, on_gpu=on_gpu)
                for row in from_own_process(suite, config.timeout):
                    write_rows([*rows, row], config.out)
                    if len(rows) == first or _heading(row) != _heading(rows[-1]):
                        say(f"  done: {_heading(row)}")
                    rows.append(row)
            except SuiteError as error:
                failed.append(name)
                say(f"{name} FAILED: {error}")
            _show(rows[first:])
    say(f"The rows, with hardware and versions, are in {config.out}")
    if failed:
        raise UserError(f"these suites failed: {', '.join(failed)}")


def _heading(row: Any) -> str:
    return ", ".join(getattr(row, key) for key in ("work", "kernel", "shape") if hasattr(row, key))


def _show(rows: list[Any]) -> None:
    from strumamba_dist.bench.figures import Figure, figures_table
    from strumamba_dist.bench.kernel_report import KernelFacts, facts_table
    from strumamba_dist.bench.rows import Row, rows_table
    from strumamba_dist.bench.throughput import ThroughputRow, throughput_table

    tables: dict[type, Callable] = {
        Row: rows_table,
        ThroughputRow: throughput_table,
        Figure: figures_table,
        KernelFacts: facts_table,
    }
    console = Console()
    if not console.is_terminal:
        console.width = 150
    for kind, table in tables.items():
        if own := [row for row in rows if type(row) is kind]:
            console.print(table(own), markup=False)
