"""Runs of a series share one worker process."""

import os
from pathlib import Path

import torch

from strumamba_dist.jobs.finetune import FinetuneConfig, run_finetuning
from strumamba_dist.jobs.training import resolve_job
from tests.inference.models import saved, untrained
from tests.support import last_weights, logged


class ReportingConfig(FinetuneConfig):
    def build_task(self, samples):
        Path(self.out, "worker").write_text(str(os.getpid()))
        return super().build_task(samples)


def test_a_series_has_one_worker_and_gives_what_separate_runs_do(shapes, tmp_path):
    encoder = saved(untrained("pretrain"), tmp_path / "encoder")
    job = [f"data={shapes}", f"encoder={encoder}", "device=cpu", "batch=8", "steps=4"]
    for out, keys in {"series": "seeds=[1,2]", "alone": "seed=2"}.items():
        settings = [*job, keys, f"out={tmp_path / out}"]
        run_finetuning(resolve_job(ReportingConfig, "classify-tiny", settings))
    first, second, alone = (tmp_path / run for run in ("series/seed-1", "series/seed-2", "alone"))
    workers = [(run / "worker").read_text() for run in (first, second, alone)]
    assert workers[0] == workers[1] != workers[2] != str(os.getpid())
    torch.testing.assert_close(last_weights(second), last_weights(alone), rtol=0, atol=0)
    for metric in ("loss", "accuracy"):
        assert logged(second, metric) == logged(alone, metric) != {}
    assert logged(first) != logged(second)
