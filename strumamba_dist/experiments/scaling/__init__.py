"""Scaling experiments as Ray tasks, with their tables and plots in MLflow."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack

from strumamba_dist.cluster.launchers import usable_gpus
from strumamba_dist.common import storage
from strumamba_dist.common.console import progress_bar, say
from strumamba_dist.common.settings import digest
from strumamba_dist.data.generated import write_generated_shapes
from strumamba_dist.data.sharding.build import write_shard_set
from strumamba_dist.data.sharding.shard_set import ShardSet
from strumamba_dist.experiments.scaling.config import ScalingConfig
from strumamba_dist.experiments.scaling.measurements import (
    OUT_OF_MEMORY,
    Measurement,
    length_measurements,
    transfer_measurements,
    worker_measurements,
)
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.runs.journal import Journal, JournalEntry
from strumamba_dist.runs.lock import exclusive
from strumamba_dist.tracking.tracker import Tracker, say_delivery

__all__ = ["ScalingConfig", "scaling"]


def scaling(config: ScalingConfig) -> None:
    folder = RunFolder.at(config.out)
    data = storage.absolute(ShardSet(config.data).url) if config.data else None
    from strumamba_dist.cluster.session import ray_session

    with ExitStack() as stack:
        stack.enter_context(exclusive(folder))
        stack.enter_context(ray_session())
        gpus = usable_gpus(config.device)
        size = ("gpu" if gpus else "cpu") if config.size == "auto" else config.size
        config = config.sized(size)
        measurements = list(_measurements(config, data or _generated(folder, size), gpus, folder))
        _measure(measurements, use_gpu=gpus > 0)
        files = _report(measurements, folder)
        journal = Journal(folder)
        journal.rewind(0)
        journal.append([JournalEntry(1, time.time(), {}, files, [])])
        sweep_id = digest([folder.url, [measurement.name for measurement in measurements]])
        settings = config.model_dump(mode="json")
        tracker = Tracker(config.tracking, folder, sweep_id, settings)
        delivery = tracker.finish("FINISHED", config.tracking.patience)
    say("\n".join(["Tables and plots:", *(f"  {folder.path(name)}" for name in files)]))
    say_delivery(tracker, delivery)


def _generated(folder: RunFolder, size: str) -> str:
    count = 60 if size == "smoke" else 1200
    files, shards = (folder.path(f"{name}-{count}") for name in ("generated", "shards"))
    write_generated_shapes(files, count=count, points=1024, seed=0)
    return write_shard_set(files, shards).url


def _measurements(
    config: ScalingConfig, data: str, gpus: int, folder: RunFolder
) -> Iterator[Measurement]:
    common = {"data": data, "device": "cuda" if gpus else "cpu", "probe": {"samples": 0}}
    common["out"] = folder.url
    if "length" in config.experiments:
        yield from length_measurements(config.length, common)
    if "transfer" in config.experiments:
        yield from transfer_measurements(config.transfer, common)
    if "workers" in config.experiments:
        yield from worker_measurements(config.workers, gpus, common)


def _measure(measurements: list[Measurement], *, use_gpu: bool) -> None:
    from strumamba_dist.cluster.ray_tasks import run_measurements
    from strumamba_dist.cluster.training import run_workers

    left = {each.name: each for each in measurements if not storage.exists(each.url)}
    single = {name: each.run for name, each in left.items() if each.experiment != "workers"}
    with progress_bar("Measuring", len(measurements), len(measurements) - len(left)) as show:
        for name, rows in run_measurements(single, use_gpu=use_gpu):
            left.pop(name).save(rows or OUT_OF_MEMORY)
            show(len(measurements) - len(left))
        for name, measurement in list(left.items()):
            run_workers(measurement.run_and_save, measurement.job.workers, use_gpu=use_gpu)
            del left[name]
            show(len(measurements) - len(left))


def _report(measurements: list[Measurement], folder: RunFolder) -> list[str]:
    from strumamba_dist.experiments.scaling.plots import write_table_and_plot

    files = []
    for experiment in dict.fromkeys(measurement.experiment for measurement in measurements):
        urls = (each.url for each in measurements if each.experiment == experiment)
        rows = [row for url in urls for row in json.loads(storage.read_bytes(url))]
        table, plot = f"results/{experiment}.csv", f"results/{experiment}.png"
        write_table_and_plot(experiment, rows, folder.path(table), folder.path(plot))
        files += [table, plot]
    return files
