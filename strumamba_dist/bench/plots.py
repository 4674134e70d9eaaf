"""The scaling experiments' rows as CSV files and line plots."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from strumamba_dist import storage

Rows = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Chart:
    """One panel for each of `panels` (column -> axis label), one line for each `series`."""

    x: str
    series: str
    panels: dict[str, str]
    log_y: bool = False


def write_csv(rows: Rows, url: str) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    storage.write_bytes(url, text.getvalue().encode())


def write_plot(rows: Rows, chart: Chart, url: str) -> None:
    figure = Figure(figsize=(4.2 * max(2, len(chart.panels)), 3.8), layout="constrained")
    grid = figure.subplots(1, len(chart.panels), squeeze=False)[0]
    ticks = sorted({row[chart.x] for row in rows})
    for axes, (column, label) in zip(grid, chart.panels.items(), strict=True):
        for colour, name in enumerate(dict.fromkeys(row[chart.series] for row in rows)):
            own = sorted(
                (row for row in rows if row[chart.series] == name), key=lambda r: r[chart.x]
            )
            points = [(row[chart.x], row[column]) for row in own if column in row]
            if points:
                axes.plot(
                    *zip(*points, strict=True), "o-", color=f"C{colour}", markersize=4, label=name
                )
            for row in own:
                if row["status"] == "out of memory":
                    edge = axes.get_xaxis_transform()
                    axes.plot(row[chart.x], 0.98, "x", color=f"C{colour}", transform=edge)
        axes.set(
            xscale="log", xlabel=chart.x, ylabel=label, yscale="log" if chart.log_y else "linear"
        )
        axes.set_xticks(
            ticks, [f"{tick:,}" for tick in ticks], rotation=60 if len(ticks) > 4 else 0
        )
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.3)
    if grid[0].get_legend_handles_labels()[0]:
        grid[0].legend(fontsize=8)
    title = "; ".join(sorted({row["hardware"] for row in rows if "hardware" in row}))
    ran_out = any(row["status"] == "out of memory" for row in rows)
    figure.suptitle(
        title + (" (x: out of memory)" if ran_out else ""), fontsize=9, parse_math=False
    )
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=90)
    storage.write_bytes(url, content.getvalue())
