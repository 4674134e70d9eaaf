"""A job whose last rank raises or hangs, 20 steps after each start."""

import itertools
import time

import torch.distributed as dist

from strumamba_dist.jobs.pretrain import PretrainConfig


def raise_on_purpose():
    raise ArithmeticError("on purpose")


def hang_on_purpose():
    time.sleep(3600)


class FaultyConfig(PretrainConfig):
    fault: str

    def build_task(self, samples):
        task, calls = super().build_task(samples), itertools.count()

        def hook(module, inputs):
            if next(calls) == 20 and dist.get_rank() == dist.get_world_size() - 1:
                globals()[self.fault]()

        task.register_forward_pre_hook(hook)
        return task
