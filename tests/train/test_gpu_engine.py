"""Whole jobs on a GPU. Each has a process of its own, since DeepSpeed keeps its accelerator."""

import pytest
import torch

from strumamba_dist.common.errors import UserError
from tests.ops.support import needs_gpu
from tests.support import MICRO, finish, last_weights, logged, start, succeed
from tests.train.runs import build, micro_config

JOB = [*MICRO, "steps=6", "launcher=process", "probe.samples=0", "tracking.patience=0"]


def test_an_engine_refuses_the_accelerator_that_deepspeed_did_not_choose(alone, shapes):
    from strumamba_dist.train.engine import Engine

    config = micro_config(shapes)
    with pytest.raises(UserError, match="DeepSpeed for cpu, so it cannot train on cuda"):
        Engine(build(config), config, torch.device("cuda"))


@needs_gpu
@pytest.mark.parametrize(
    "keys",
    [
        ("zero=0", "compile=false", "cuda_graphs=false"),
        ("zero=1", "compile=true"),
        ("zero=2", "compile=false", "accumulation=2", "optimizer.clip=0.01"),
        ("zero=3", "compile=false", "recompute_activations=true"),
    ],
    ids=lambda keys: keys[0],
)
def test_a_gpu_trains_as_a_cpu_does(shapes, tmp_path, keys):
    job = ["pretrain", "tiny", f"data={shapes}", *JOB, *keys, "bf16=false"]
    jobs = [
        start(*job, "out=gpu", "device=cuda", cwd=tmp_path, MLFLOW_TRACKING_URI="sqlite:///g.db"),
        start(*job, "out=cpu", "compile=false", "kernels=torch", cwd=tmp_path),
    ]
    for status, output in map(finish, jobs):
        assert status == 0, output
    assert logged(tmp_path / "gpu") == pytest.approx(logged(tmp_path / "cpu"), rel=1e-3)
    got, want = (last_weights(tmp_path / device) for device in ("gpu", "cpu"))
    first = build(micro_config(shapes)).state_dict()
    error, moved = (
        torch.cat([(weights[name] - want[name]).flatten() for name in want]).norm()
        for weights in (got, first)
    )
    assert error < 0.05 * moved


@needs_gpu
def test_a_job_resumes_on_a_gpu_from_a_read_only_home(shapes, tmp_path):
    (home := tmp_path / "file").touch()
    job = ["pretrain", "tiny", f"data={shapes}", *JOB, "device=cuda", "compile=false", "out=run"]
    variables = {"HOME": home, "XDG_CACHE_HOME": "", "STRUMAMBA_CACHE": "", "TMPDIR": tmp_path}
    for steps in (3, 6):
        succeed(*job, f"steps={steps}", cwd=tmp_path, TRITON_CACHE_DIR="", **variables)
    assert list(logged(tmp_path / "run")) == [1, 2, 3, 4, 5, 6]
    assert list(tmp_path.glob("strumamba-*/checks/*"))
