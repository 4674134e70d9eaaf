"""Rows for work that is counted in items a second."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.table import Table

from strumamba_dist.bench.rows import Row


@dataclass(frozen=True)
class ThroughputRow(Row):
    """Memory is the peak in MiB: of the first process alone, and of it with all that it starts."""

    per_second: float | None = None
    driver_memory: float | None = None
    total_memory: float | None = None


def throughput_table(rows: Sequence[ThroughputRow]) -> Table:
    caption = "; ".join(sorted({row.hardware for row in rows}))
    table = Table("work", "shape", "implementation", caption=caption)
    for heading in ("a second", "speed-up", "driver MiB", "total MiB"):
        table.add_column(heading, justify="right")
    for row in rows:
        rate, driver, total = (
            "" if value is None else f"{value:,.{0 if value >= 100 else 1}f}"
            for value in (row.per_second, row.driver_memory, row.total_memory)
        )
        ratio = "" if row.baseline_ratio is None else f"{row.baseline_ratio:.2f}x"
        rate = rate or row.status
        table.add_row(row.work, row.shape, row.implementation, rate, ratio, driver, total)
    return table
