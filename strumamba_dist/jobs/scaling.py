"""`strumamba scaling`: experiments as Ray tasks, with their tables and plots in MLflow."""

import json
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack

from strumamba_dist import storage
from strumamba_dist.data.generated import write_generated_shapes
from strumamba_dist.data.shard_format import digest
from strumamba_dist.data.shard_set import ShardSet
from strumamba_dist.data.sharding import write_shard_set
from strumamba_dist.jobs.claim import exclusive
from strumamba_dist.jobs.config import resolve_config
from strumamba_dist.jobs.progress import progress_bar, say
from strumamba_dist.jobs.scaling_config import SIZES, ScalingConfig
from strumamba_dist.jobs.scaling_points import (
    OUT_OF_MEMORY,
    Point,
    Rows,
    length_points,
    transfer_points,
    worker_points,
)
from strumamba_dist.jobs.training import job_store, refuse_passing_folder, say_delivery
from strumamba_dist.tracking.tracker import Tracker
from strumamba_dist.train.folder import RunFolder
from strumamba_dist.train.journal import Entry, Journal


def scaling_command(overrides: list[str]) -> None:
    config = resolve_config(ScalingConfig, None, overrides)
    folder = RunFolder(storage.absolute(config.out))
    refuse_passing_folder(folder.url)
    data = storage.absolute(ShardSet(config.data).url) if config.data else None
    from strumamba_dist.cluster.session import ray_session
    from strumamba_dist.jobs.launchers import usable_gpus

    with ExitStack() as stack:
        stack.enter_context(exclusive(folder))
        stack.enter_context(ray_session())
        gpus = usable_gpus(config.device)
        size = ("gpu" if gpus else "cpu") if config.size == "auto" else config.size
        config = resolve_config(ScalingConfig, None, overrides, SIZES[size])
        points = list(_points(config, data or _generated(folder, size), gpus, folder))
        _measure(points, use_gpu=gpus > 0)
        files = _report(points, folder)
        journal = Journal(folder)
        journal.rewind(0)
        journal.append([Entry(1, time.time(), {}, files, [])])
        sweep_id = digest([folder.url, [point.name for point in points]])
        settings = config.model_dump(mode="json")
        tracker = Tracker(job_store(), config.tracking, folder, sweep_id, settings)
        delivery = tracker.finish("FINISHED", config.tracking.patience)
    say("\n".join(["Tables and plots:", *(f"  {folder.path(name)}" for name in files)]))
    say_delivery(tracker, delivery)


def _generated(folder: RunFolder, size: str) -> str:
    count = 60 if size == "smoke" else 1200
    files, shards = (folder.path(f"{name}-{count}") for name in ("generated", "shards"))
    write_generated_shapes(files, count=count, points=1024, seed=0)
    return write_shard_set(files, shards).url


def _points(config: ScalingConfig, data: str, gpus: int, folder: RunFolder) -> Iterator[Point]:
    common = [f"data={data}", f"device={'cuda' if gpus else 'cpu'}"]
    if "length" in config.experiments:
        yield from length_points(config.length, common, folder)
    if "transfer" in config.experiments:
        yield from transfer_points(config.transfer, common, folder)
    if "workers" in config.experiments:
        counts = config.workers.counts or [2**power for power in range((gpus or 2).bit_length())]
        yield from worker_points(config.workers, counts, common, folder)


def _measure(points: list[Point], *, use_gpu: bool) -> None:
    from strumamba_dist.cluster.experiments import run_measurements
    from strumamba_dist.cluster.training import run_workers

    left = {point.name: point for point in points if not storage.exists(point.url)}
    single = {name: point.run for name, point in left.items() if point.experiment != "workers"}
    with progress_bar("Measuring", len(points), len(points) - len(left)) as bar:
        for name, rows in run_measurements(single, use_gpu=use_gpu):
            left.pop(name).save(rows or OUT_OF_MEMORY)
            bar.update(len(points) - len(left))
        for name, point in list(left.items()):
            run_workers(point.run_and_save, point.job.workers, use_gpu=use_gpu)
            del left[name]
            bar.update(len(points) - len(left))


def _report(points: list[Point], folder: RunFolder) -> list[str]:
    from strumamba_dist.bench.plots import Chart, write_csv, write_plot

    charts = {
        "length": Chart(
            "tokens",
            "part",
            {"seconds": "seconds", "memory_gib": "peak memory, GiB"}
            | {"giga_multiply_adds": "forward multiply-adds, billions"},
            log_y=True,
        ),
        "transfer": Chart("tokens", "variant", {"probe_accuracy": "linear probe, %"}),
        "workers": Chart(
            "workers",
            "stage",
            {"clouds_per_second": "clouds a second", "memory_gib": "peak memory of a rank, GiB"}
            | {"megabytes_sent": "MB that a rank sends in a step"},
        ),
    }
    files = []
    for experiment in dict.fromkeys(point.experiment for point in points):
        own = [point for point in points if point.experiment == experiment]
        rows = [row for point in own for row in json.loads(storage.read_bytes(point.url))]
        table, plot = f"results/{experiment}.csv", f"results/{experiment}.png"
        write_csv(rows, folder.path(table))
        plotted = _mean_over_seeds(rows) if experiment == "transfer" else rows
        write_plot(plotted, charts[experiment], folder.path(plot))
        files += [table, plot]
    return files


def _mean_over_seeds(rows: Rows) -> Rows:
    groups: dict[tuple, Rows] = {}
    for row in rows:
        if "probe_accuracy" in row:
            groups.setdefault((row["variant"], row["tokens"]), []).append(row)
    return [
        group[0] | {"probe_accuracy": statistics.fmean(row["probe_accuracy"] for row in group)}
        for group in groups.values()
    ]
