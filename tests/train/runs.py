"""Micro pretraining runs on the real loop and engine, without a launcher."""

import torch

from strumamba_dist.data.loader import training_batches
from strumamba_dist.jobs.pretrain import PretrainConfig
from strumamba_dist.jobs.training import resolve_job
from strumamba_dist.ops import use_backend
from strumamba_dist.train.folder import RunFolder
from tests.support import MICRO

STEPS = 6


def micro_config(shapes, *overrides):
    # A large consistency weight makes a wrong teacher show in the losses.
    base = [f"data={shapes}", f"steps={STEPS}", "objective.consistency_weight=0.5", "bf16=false"]
    return resolve_job(PretrainConfig, "tiny", [*MICRO, *base, *overrides])


def build(config):
    torch.manual_seed(config.seed)
    return config.build_task(config.training_samples())


def micro_task(shapes, *overrides):
    return build(micro_config(shapes, *overrides))


def batches(config, seed=0):
    for batch in training_batches(
        config.training_samples(), seed=seed, global_batch=config.batch, points=config.model.points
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
        folder = RunFolder(str(out))
        Trainer(task, config.training_samples(), config, folder, torch.device(device)).run({})
