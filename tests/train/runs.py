"""Micro pretraining runs on the real loop and engine, without a launcher."""

import torch

from strumamba_dist.cli.overrides import job_from
from strumamba_dist.data.loader import training_batches
from strumamba_dist.jobs.worker import Job
from strumamba_dist.ops import use_backend
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.runs.writer import RunWriter
from tests.support import MICRO

STEPS = 6


def micro_config(shapes, *overrides):
    # A large consistency weight makes a wrong teacher show in the losses.
    base = [f"data={shapes}", f"steps={STEPS}", "objective.consistency_weight=0.5", "bf16=false"]
    return job_from("pretrain", "tiny", [*MICRO, *base, *overrides])


def build(config):
    return Job(config).build_task(Job(config).splits())


def samples_of(config):
    return Job(config).splits().train


def micro_task(shapes, *overrides):
    return build(micro_config(shapes, *overrides))


def batches(config, seed=0):
    for batch in training_batches(
        samples_of(config), seed=seed, global_batch=config.batch, points=config.task.model.points
    ):
        yield {name: torch.from_numpy(array) for name, array in batch.items()}


def first_batch(shapes, seed=0):
    return next(batches(micro_config(shapes), seed))


def train(shapes, out, *overrides, prepare=lambda task: None, device="cpu"):
    """Call inside a process group."""
    from strumamba_dist.train.loop import Trainer

    config = micro_config(shapes, *overrides)
    task = build(config)
    prepare(task)
    with use_backend(config.kernels):
        store = RunWriter(RunFolder(str(out)))
        Trainer(task, samples_of(config), config, store, torch.device(device)).run({})
