"""Benchmark results that are a single number, with no contender beside them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from rich.table import Table

from strumamba_dist.bench.rows import hardware, versions


@dataclass(frozen=True)
class Figure:
    work: str
    name: str
    value: float
    hardware: str
    versions: dict[str, str]


def figures(work: str, values: dict[str, float], device: torch.device) -> list[Figure]:
    machine = hardware(device), versions()
    return [Figure(work, name, value, *machine) for name, value in values.items()]


def figures_table(rows: Sequence[Figure]) -> Table:
    table = Table("work", "figure", caption="; ".join(sorted({row.hardware for row in rows})))
    table.add_column("value", justify="right")
    for row in rows:
        table.add_row(
            row.work, row.name, f"{row.value:,.0f}" if row.value >= 100 else f"{row.value:.3g}"
        )
    return table
