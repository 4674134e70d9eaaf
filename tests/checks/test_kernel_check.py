"""The first-run check of the kernels, with planted faults. A CPU runs them in the interpreter."""

import os
from importlib import import_module

import pytest
import torch

import strumamba_dist as sd
from strumamba_dist.common import installation
from strumamba_dist.common.installation import cache_folder, give_triton_a_cache
from strumamba_dist.model.checks import MismatchError, PassRecord, Usage, check_kernel
from strumamba_dist.ops import use_backend
from tests.inference.models import saved, untrained
from tests.support import MICRO, finish, start, succeed

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CPU = torch.device("cpu")
SMALL = Usage(channels=4, states=2, bidirectional=False)


def plant(monkeypatch, op, function, spoil):
    kernels = import_module(f"strumamba_dist.ops.{op}.gpu")
    right = getattr(kernels, function)
    monkeypatch.setattr(kernels, function, lambda *given: spoil(right(*given)))


def first_scaled(results):
    return 1.1 * results[0], *results[1:]


@pytest.mark.parametrize(
    ("op", "function", "spoil", "cause"),
    [
        ("scan", "forward", first_scaled, "its output is off by 0.1"),
        ("scan", "backward", first_scaled, "its gradient of x is off"),
        ("chamfer", "backward", lambda both: (both[0], both[1] * torch.nan), "target is off"),
        ("sampling", "farthest_points", lambda out: (out[0].flip(1), out[1]), "choice of points"),
        ("neighbours", "nearest_neighbours", lambda out: out.flip(2), "choice of points"),
        ("chamfer", "forward", lambda out: 1 / 0, "fails: division by zero"),
    ],
)
def test_a_fault_is_named_with_its_way_out(monkeypatch, op, function, spoil, cause):
    plant(monkeypatch, op, function, spoil)
    with pytest.raises(MismatchError, match=f"the {op} kernel .*{cause}.*\nthe way out"):
        check_kernel(op, "triton", DEVICE, SMALL, "the way out")


def test_load_checks_until_the_kernels_have_passed(empty_cache, monkeypatch, tmp_path):
    folder = saved(untrained("pretrain", {"bidirectional": False}), tmp_path)

    def load(*, faulty):
        with monkeypatch.context() as patch, use_backend("triton"), torch.inference_mode():
            if faulty:
                plant(patch, "scan", "forward", first_scaled)
            return sd.load(folder, DEVICE.type, bf16=False)

    for _ in range(2):
        with pytest.raises(sd.UserError, match=r"scan kernel differs.*\ndevice=cpu"):
            load(faulty=True)
    load(faulty=False)
    load(faulty=True)  # remembered, so nothing runs
    monkeypatch.setattr(installation, "installed_version", lambda package: "another")
    with pytest.raises(MismatchError):
        load(faulty=True)


def test_a_faulty_kernel_stops_a_job_until_its_advice_is_followed(empty_cache, shapes, tmp_path):
    script = (
        "from strumamba_dist.cli import run; from strumamba_dist.ops.scan import gpu;"
        "right = gpu.forward; gpu.forward = lambda x, *rest: right(1.1 * x, *rest); run()"
    )
    job = ["pretrain", "tiny", f"data={shapes}", *MICRO, "steps=1", "probe.samples=0"]
    job += ["launcher=process", "compile=false", "tracking.patience=0", f"device={DEVICE.type}"]
    options = {"program": ("-c", script), "cwd": tmp_path, "STRUMAMBA_CACHE": empty_cache}
    status, output = finish(start(*job, "kernels=triton", **options))
    assert status and "the scan kernel differs" in output and "Traceback" not in output
    assert "kernels=torch" in output
    assert "Finished 1 steps" in succeed(*job, "kernels=torch", **options)


def test_a_read_only_home_is_no_obstacle(monkeypatch, tmp_path):
    (tmp_path / "file").touch()  # even root can make no folder in it
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "file")})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    PassRecord(CPU, "check").mark_passed()
    assert PassRecord(CPU, "check").passed and not PassRecord(CPU, "another check").passed
    give_triton_a_cache()
    assert os.environ["TRITON_CACHE_DIR"] == str(cache_folder("triton"))
    assert cache_folder("triton").is_relative_to(tmp_path)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "file"))
    PassRecord(CPU, "check").mark_passed()
    assert not PassRecord(CPU, "check").passed


def test_ranks_share_one_record(empty_cache, tmp_path):
    script = (
        "import torch; from strumamba_dist.model.checks import PassRecord;"
        "PassRecord(torch.device('cpu'), 'check').mark_passed()"
    )
    options = {"program": ("-c", script), "cwd": tmp_path, "STRUMAMBA_CACHE": empty_cache}
    ranks = [start(**options) for _ in range(3)]
    assert [finish(rank)[0] for rank in ranks] == [0, 0, 0]
    assert PassRecord(CPU, "check").passed and len(list((empty_cache / "checks").iterdir())) == 1
