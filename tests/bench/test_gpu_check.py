"""`make gpu-check` without a GPU."""

import json
import subprocess
import sys
from importlib import import_module

import pytest

from tests.support import CHECKOUT, finish, start

SCRIPT = (CHECKOUT / "benchmarks" / "gpu_check.py",)


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks")
    return import_module("gpu_check")


def test_it_does_not_pass_without_a_gpu(tmp_path):
    status, output = finish(start("1", program=SCRIPT, cwd=tmp_path, CUDA_VISIBLE_DEVICES=""))
    assert status and "finds no GPU" in output


def test_a_job_is_rehearsed_without_ray_mlflow_or_the_package(gpu_check, tmp_path):
    python = gpu_check.make_bare_environment(tmp_path / "bare", gpu_check.NEEDS)
    names = "ray", "mlflow", "strumamba_dist", "torch"
    script = f"from importlib.util import find_spec; print(*filter(find_spec, {names}))"
    assert subprocess.check_output([python, "-I", "-c", script], text=True) == "torch\n"

    arguments = "2", "--rehearse", "--only", "bench-job", "--out", "out"
    status, output = finish(start(*arguments, program=SCRIPT, cwd=tmp_path))
    assert status == 0, output + (tmp_path / "out" / "bench-job.log").read_text()
    rows = map(json.loads, (tmp_path / "out" / "bench-job.jsonl").read_text().splitlines())
    values = {row["measure"]: row["median"] for row in rows}
    assert values["clouds a second"] > 0 and values["peak memory, GiB"] > 0
    assert 0 <= values["waiting for data, %"] <= 100


def test_a_step_that_fails_or_hangs_does_not_stop_the_next(gpu_check, tmp_path):
    scripts = {"fails": "1 / 0", "hangs": "import time; time.sleep(600)", "works": "print('hello')"}
    part = [
        [gpu_check.Step(name, ["-c", script], 0.1 if name == "hangs" else 60)]
        for name, script in scripts.items()
    ]
    outcomes = gpu_check.run_part(part, sys.executable, tmp_path, limited=True)
    assert [outcome.failed for outcome in outcomes] == [True, True, False]
    statuses = [json.loads((tmp_path / f"{name}.json").read_text())["status"] for name in scripts]
    assert statuses == ["FAILED", "TIMED OUT", "passed"]
    assert "ZeroDivisionError" in (tmp_path / "fails.log").read_text()


def test_the_tests_that_it_names_exist(gpu_check):
    for path in (path for paths, _ in gpu_check.TESTS.values() for path in paths):
        file, _, name = path.removeprefix("--ignore=").partition("::")
        assert (CHECKOUT / file).exists()
        assert not name or f"def {name}(" in (CHECKOUT / file).read_text()


def test_every_test_that_needs_a_gpu_is_run(gpu_check):
    chosen = [path.partition("::")[0] for paths, _ in gpu_check.TESTS.values() for path in paths]
    marks = "@needs_" + "gpu", "skipif(not torch.cuda." + "is_available()"
    for file in CHECKOUT.glob("tests/**/test_*.py"):
        if any(mark in file.read_text() for mark in marks):
            assert any(file.is_relative_to(CHECKOUT / path) for path in chosen), file
