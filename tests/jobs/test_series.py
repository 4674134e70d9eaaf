"""Runs of a series share one worker process."""

import os

import torch

from strumamba_dist.cli.overrides import job_from
from strumamba_dist.jobs.training import train
from strumamba_dist.tasks.classify.settings import ClassifySettings
from tests.inference.models import saved, untrained
from tests.support import last_weights, logged


class ReportingSettings(ClassifySettings):
    log: str

    def build(self, splits):
        with open(self.log, "a") as log:
            print(os.getpid(), file=log)
        return super().build(splits)


def test_a_series_has_one_worker_and_gives_what_separate_runs_do(shapes, tmp_path):
    encoder = saved(untrained("pretrain"), tmp_path / "encoder")
    job = [f"data={shapes}", f"encoder={encoder}", "device=cpu", "batch=8", "steps=4"]
    for out, keys in {"series": "seeds=[1,2]", "alone": "seed=2"}.items():
        settings = [*job, keys, f"out={tmp_path / out}"]
        config = job_from("finetune", "classify-tiny", settings)
        task = ReportingSettings(**dict(config.task), log=str(tmp_path / "workers"))
        train(config.model_copy(update={"task": task}))
    first, second, alone = (tmp_path / run for run in ("series/seed-1", "series/seed-2", "alone"))
    workers = (tmp_path / "workers").read_text().split()
    assert workers[0] == workers[1] != workers[2] != str(os.getpid())
    torch.testing.assert_close(last_weights(second), last_weights(alone), rtol=0, atol=0)
    for metric in ("loss", "accuracy"):
        assert logged(second, metric) == logged(alone, metric) != {}
    assert logged(first) != logged(second)
