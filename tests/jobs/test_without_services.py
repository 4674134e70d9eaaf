"""Jobs in an environment that has neither Ray nor MLflow."""

import json
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import MICRO, environment


@pytest.fixture(scope="module")
def strumamba(tmp_path_factory):
    """Runs the command where every other package of this environment is installed."""
    root = tmp_path_factory.mktemp("environment")
    venv.create(root, symlinks=True)
    (site,) = root.glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(("ray", "mlflow")):
            (site / package.name).symlink_to(package)

    def run(*arguments, cwd):
        command = [root / "bin" / "python", "-m", "strumamba_dist", *arguments]
        return subprocess.run(
            command, cwd=cwd, env=environment(), capture_output=True, text=True, timeout=600
        )

    return run


def test_a_series_says_once_that_tracking_is_off_and_does_not_wait(strumamba, shapes, tmp_path):
    keys = f"data={shapes} out=run encoder=none steps=2 seeds=[0,1] tracking.patience=3600"
    small = (key for key in MICRO if not key.startswith("objective."))
    job = strumamba("finetune", "classify-tiny", *small, *keys.split(), cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("tracking is off") == 1 and "failing" not in job.stdout
    assert len(json.loads((tmp_path / "run" / "result.json").read_text())["runs"]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_several_workers_are_refused_with_the_cause(strumamba, tmp_path):
    job = strumamba("pretrain", "quickstart", cwd=tmp_path)
    assert job.returncode == 1 and job.stderr.startswith("error: Ray is not installed")
