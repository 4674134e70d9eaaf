"""What each suite of `strumamba bench` runs on, and those that time the loader and a whole job."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from strumamba_dist.common import storage
from strumamba_dist.common.console import say
from strumamba_dist.data.generated import write_generated_shapes
from strumamba_dist.data.loader import training_batches
from strumamba_dist.data.samples import open_samples
from strumamba_dist.data.sharding.build import write_shard_set
from strumamba_dist.data.sharding.shard_set import is_shard_set
from strumamba_dist.experiments.bench import BenchConfig
from strumamba_dist.experiments.bench.ops import op_rows
from strumamba_dist.experiments.bench.rows import (
    OURS,
    Row,
    Timing,
    comparison_rows,
    figure_rows,
    read_rows,
    time_contenders,
    write_rows,
)
from strumamba_dist.experiments.workload import Workload
from strumamba_dist.jobs.config import job_config
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.runs.journal import Journal
from strumamba_dist.tasks.settings import FROM_SCRATCH
from strumamba_dist.train.group import Placement, process_group

_INTERVALS = 20
STOCK = "webdataset"
STORED_POINTS = (1024, 8192)
BATCH, POINTS, USUAL_BATCHES = 128, 1024, 16


def run_suite(name: str, config: BenchConfig, scratch: str, *, on_gpu: bool) -> None:
    """Add each row to `config.out` as soon as it is measured."""
    rows, heading = read_rows(config.out), ""
    for row in _rows(name, config, scratch, on_gpu):
        write_rows(rows := [*rows, row], config.out)
        if heading != (heading := f"{row.work}, {row.shape}"):
            say(f"  done: {heading}")


def _rows(name: str, config: BenchConfig, scratch: str, on_gpu: bool) -> Iterator[Row]:
    preset = config.preset or ("base" if on_gpu else "tiny")
    preset = storage.absolute(preset) if os.path.isfile(preset) else preset

    def pretraining() -> Workload:
        keys = {"data": _shards(scratch), "probe": {"samples": 0}}
        return Workload("pretraining step", job_config("pretrain", preset, keys))

    def finetuning() -> Workload:
        keys = {"data": _shards(scratch), "encoder": FROM_SCRATCH, "architecture": preset}
        model = {"model": {"points": 2048, "tokens": 128}}
        return Workload("finetune step", job_config("finetune", "modelnet40", keys | model))

    with process_group(Placement(gpu=0 if on_gpu else None), 600) as device:
        if name == "loader":
            yield from loader_rows(config.scale, config.rounds)
        elif name == "ops":
            yield from op_rows(device, config.rounds)
        elif name == "job":
            arguments = [preset, f"data={_shards(scratch)}", "probe.samples=0"]
            yield from job_rows(arguments, pretraining().config.batch, device)
        else:
            from strumamba_dist.experiments.bench import steps  # DeepSpeed must know the device

            rows = steps.embedding_rows if name == "embed" else steps.step_rows
            workload = pretraining() if name == "pretrain" else finetuning()
            yield from rows(workload, device, config.rounds)


def _shards(scratch: str) -> str:
    files, shards = f"{scratch}/files", f"{scratch}/shards"
    if not is_shard_set(shards):  # or an earlier suite made them
        write_generated_shapes(files, count=1280, points=2048, seed=0)
        write_shard_set(files, shards)
    return shards


def job_rows(arguments: list[str], batch: int, device: torch.device) -> Iterator[Row]:
    """`strumamba pretrain`, read from its journal. On a GPU a first run fills the caches."""
    on_gpu = device.type == "cuda"
    interval = 25 if on_gpu else 5
    for run in (", first run", ", second run") if on_gpu else ("",):
        with tempfile.TemporaryDirectory(prefix="strumamba-bench-") as scratch:
            steps = _INTERVALS * interval
            keys = f"steps={steps} log.every={interval} log.review_every={steps} out=run"
            keys += f" checkpoint.every={steps // 2}"
            keys += f" launcher=process device={device.type} tracking.patience=0"
            started = time.time()
            job = subprocess.run(
                [sys.executable, "-m", "strumamba_dist", "pretrain", *arguments, *keys.split()],
                cwd=scratch,
                env=os.environ | {"MLFLOW_TRACKING_URI": ""},
                capture_output=True,
                text=True,
            )
            if job.returncode:
                raise RuntimeError(f"the job failed:\n{job.stdout}{job.stderr}")
            first, *entries = Journal(RunFolder(f"{scratch}/run")).after(0)
        rate = Timing.of([entry.metrics["clouds_per_second"] for entry in entries])
        waits = [entry.metrics["data_wait_share"] for entry in entries]
        last = entries[-1]
        values = {
            "seconds to the first step": first.time - started - interval * batch / rate.median,
            "waiting for data, %": 100 * statistics.fmean(waits),
            "peak memory, GiB": last.metrics["peak_memory_gib"],
            "seconds stalled by one checkpoint": last.metrics["checkpoint_stall_seconds"],
        }
        speed, *rest = figure_rows(
            "pretraining job", arguments[0] + run, {"clouds a second": rate.median} | values, device
        )
        yield from [replace(speed, spread=rate.spread), *rest]


def loader_rows(scale: float = 1.0, rounds: int = 5) -> Iterator[Row]:
    """A round is one shuffled epoch from the page cache, cut to 1,024 points a cloud."""
    for stored in STORED_POINTS:
        yield from _loading_rows(stored, max(1, round(USUAL_BATCHES * scale)), rounds)


def _loading_rows(stored: int, steps: int, rounds: int) -> Iterator[Row]:
    import webdataset  # only this suite needs it

    clouds, device, random = steps * BATCH, torch.device("cpu"), np.random.default_rng(0)
    with tempfile.TemporaryDirectory(prefix="strumamba-bench-") as folder:
        write_generated_shapes(Path(folder, "source"), count=clouds * 5 // 4, points=stored, seed=0)
        shard_set = write_shard_set(Path(folder, "source"), Path(folder, "shards"))
        samples = open_samples(shard_set.url, "train")
        batches = training_batches(samples, seed=0, global_batch=BATCH, points=POINTS)

        def ours() -> list[tuple[np.ndarray, np.ndarray]]:
            return [(b["points"], b["labels"]) for _, b in zip(range(steps), batches, strict=False)]

        def cut(sample: dict) -> tuple[np.ndarray, int]:
            chosen = random.choice(stored, POINTS, replace=False)
            return sample["points.npy"][chosen], sample["json"]["label"]

        def stock() -> list[tuple[np.ndarray, np.ndarray]]:
            tars = [shard_set.tar_url(shard) for shard in shard_set.manifest.shards["train"]]
            shuffled = webdataset.WebDataset(tars, shardshuffle=100).shuffle(1000)
            return list(shuffled.decode().map(cut).batched(BATCH))

        contenders = {OURS: ours, STOCK: stock}
        for read_epoch in contenders.values():
            points, labels = map(np.concatenate, zip(*read_epoch(), strict=True))
            np.testing.assert_equal(points.shape, (clouds, POINTS, 3))
            np.testing.assert_array_equal(np.sort(labels), np.sort(samples.labels))
        timings = time_contenders(contenders, device, rounds, warmup=0)
    shape = f"{clouds:,} clouds of {stored:,} points"
    yield from comparison_rows("loading", shape, timings, STOCK, device, items=clouds)
