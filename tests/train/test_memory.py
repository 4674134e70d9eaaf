import gc

import pytest
import torch

from tests.train.runs import train


def live_tensors():
    gc.collect()
    return sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())


@pytest.mark.parametrize("stage", range(4))
def test_a_finished_run_keeps_no_tensors(alone, shapes, tmp_path, stage):
    counts = []
    for run in "ab":  # the first fills the caches
        train(shapes, tmp_path / run, f"zero={stage}", "steps=2", "probe.samples=0")
        counts.append(live_tensors())
    assert counts[0] == counts[1]
