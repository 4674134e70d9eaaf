"""The training loader beside the stock WebDataset reader, on the same tars and one core."""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import webdataset

from strumamba_dist.bench.rows import comparison_rows
from strumamba_dist.bench.throughput import ThroughputRow
from strumamba_dist.bench.timing import time_contenders
from strumamba_dist.data.generated import write_generated_shapes
from strumamba_dist.data.loader import training_batches
from strumamba_dist.data.samples import open_samples
from strumamba_dist.data.sharding import write_shard_set

OURS, STOCK = "strumamba", "webdataset"
STORED_POINTS = (1024, 8192)
BATCH, POINTS, USUAL_BATCHES = 128, 1024, 16


def loader_rows(scale: float = 1.0, rounds: int = 5) -> Iterator[ThroughputRow]:
    """A round is one shuffled epoch from the page cache, cut to 1,024 points a cloud."""
    for stored in STORED_POINTS:
        yield from _rows(stored, max(1, round(USUAL_BATCHES * scale)), rounds)


def _rows(stored: int, steps: int, rounds: int) -> Iterator[ThroughputRow]:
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
    for row in comparison_rows("loading", shape, timings, STOCK, device):
        yield ThroughputRow(**asdict(row), per_second=clouds / timings[row.implementation].median)
