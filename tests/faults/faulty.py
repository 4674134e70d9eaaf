"""A job whose last rank raises or hangs, 20 steps after each start."""

import itertools
import time

import torch.distributed as dist

from strumamba_dist.cli.overrides import job_from
from strumamba_dist.tasks.pretrain.settings import PretrainSettings


def raise_on_purpose():
    raise ArithmeticError("on purpose")


def hang_on_purpose():
    time.sleep(3600)


class FaultySettings(PretrainSettings):
    fault: str

    def build(self, splits):
        task, calls = super().build(splits), itertools.count()

        def hook(module, inputs):
            if next(calls) == 20 and dist.get_rank() == dist.get_world_size() - 1:
                globals()[self.fault]()

        task.register_forward_pre_hook(hook)
        return task


def faulty_job(fault, keys):
    config = job_from("pretrain", "tiny", keys)
    return config.model_copy(update={"task": FaultySettings(**dict(config.task), fault=fault)})
