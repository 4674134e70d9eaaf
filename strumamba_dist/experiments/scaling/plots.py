"""The scaling experiments' rows as CSV files and line plots."""

import statistics
from dataclasses import dataclass

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from strumamba_dist.common.tables import write_csv, write_figure
from strumamba_dist.experiments.scaling.measurements import Records


@dataclass(frozen=True)
class Chart:
    """One panel for each of `panels` (column -> axis label), one line for each `series`."""

    x: str
    series: str
    panels: dict[str, str]
    y_scale: str = "linear"


_CHARTS = {
    "length": Chart(
        "tokens",
        "part",
        {"seconds": "seconds", "memory_gib": "peak memory, GiB"}
        | {"giga_multiply_adds": "forward multiply-adds, billions"},
        y_scale="log",
    ),
    "transfer": Chart("tokens", "variant", {"probe_accuracy": "linear probe, %"}),
    "workers": Chart(
        "workers",
        "stage",
        {"clouds_per_second": "clouds a second", "memory_gib": "peak memory of a rank, GiB"}
        | {"megabytes_sent": "MB that a rank sends in a step"},
    ),
}


def write_table_and_plot(experiment: str, rows: Records, table: str, plot: str) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    write_csv(columns, ([row.get(column, "") for column in columns] for row in rows), table)
    plotted = _mean_over_seeds(rows) if experiment == "transfer" else rows
    _write_plot(plotted, _CHARTS[experiment], plot)


def _mean_over_seeds(rows: Records) -> Records:
    groups: dict[tuple, Records] = {}
    for row in rows:
        if "probe_accuracy" in row:
            groups.setdefault((row["variant"], row["tokens"]), []).append(row)
    return [
        group[0] | {"probe_accuracy": statistics.fmean(row["probe_accuracy"] for row in group)}
        for group in groups.values()
    ]


def _write_plot(rows: Records, chart: Chart, url: str) -> None:
    figure = Figure(figsize=(4.2 * max(2, len(chart.panels)), 3.8), layout="constrained")
    grid = figure.subplots(1, len(chart.panels), squeeze=False)[0]
    ticks = sorted({row[chart.x] for row in rows})
    labels, turn = [f"{tick:,}" for tick in ticks], 60 if len(ticks) > 4 else 0
    for axes, (column, label) in zip(grid, chart.panels.items(), strict=True):
        for number, name in enumerate(dict.fromkeys(row[chart.series] for row in rows)):
            own, colour = [row for row in rows if row[chart.series] == name], f"C{number}"
            if points := sorted((row[chart.x], row[column]) for row in own if column in row):
                axes.plot(*zip(*points, strict=True), "o-", color=colour, markersize=4, label=name)
            for row in (row for row in own if row["status"] == "out of memory"):
                edge = axes.get_xaxis_transform()
                axes.plot(row[chart.x], 0.98, "x", color=colour, transform=edge)
        axes.set(xscale="log", yscale=chart.y_scale, xlabel=chart.x, ylabel=label)
        axes.set_xticks(ticks, labels, rotation=turn)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.3)
    if grid[0].get_legend_handles_labels()[0]:
        grid[0].legend(fontsize=8)
    title = "; ".join(sorted({row["hardware"] for row in rows if "hardware" in row}))
    if any(row["status"] == "out of memory" for row in rows):
        title += " (x: out of memory)"
    figure.suptitle(title, fontsize=9, parse_math=False)
    write_figure(figure, url, dpi=90)
