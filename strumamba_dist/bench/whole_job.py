"""`strumamba pretrain` itself, read from its journal: shards, DeepSpeed and logging included."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch

from strumamba_dist.bench.figures import Figure, figures
from strumamba_dist.bench.timing import Timing
from strumamba_dist.train.folder import RunFolder
from strumamba_dist.train.journal import Journal

_INTERVALS = 20


def job_figures(arguments: list[str], batch: int, device: torch.device) -> Iterator[Figure]:
    """A GPU job runs twice: the first fills the compile caches."""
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
            "clouds a second": rate.median,
            "clouds a second, spread": rate.spread,
            "seconds to the first step": first.time - started - interval * batch / rate.median,
            "waiting for data, %": 100 * statistics.fmean(waits),
            "peak memory, GiB": last.metrics["peak_memory_gib"],
            "seconds stalled by one checkpoint": last.metrics["checkpoint_stall_seconds"],
        }
        yield from figures(f"pretrain {arguments[0]}{run}", values, device)
