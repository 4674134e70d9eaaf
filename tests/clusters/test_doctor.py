"""`strumamba doctor` on one machine. test_two_hosts.py has it on a cluster."""

import re
import shutil
import socket

import pytest

from strumamba_dist import cli
from strumamba_dist.common.errors import UserError
from strumamba_dist.ops import use_backend

OPS = ("scan", "sampling", "neighbours", "chamfer")


@pytest.fixture
def doctor(capsys, monkeypatch, tmp_path):
    """Gives each check's status, and the output."""
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")

    def run(*overrides, kernels=False):
        failed = False
        with monkeypatch.context() as patch:
            if not kernels:
                patch.delenv("TRITON_INTERPRET", raising=False)
            try:
                cli.doctor(list(overrides))
            except UserError:
                failed = True
        output = capsys.readouterr().out
        lines = re.findall(r"^  (ok|not run|FAILED) +(\w+)", output, re.MULTILINE)
        statuses = {check: status for status, check in lines}
        assert failed == ("FAILED" in statuses.values())
        return statuses, output

    return run


def failures(statuses):
    return [check for check, status in statuses.items() if status == "FAILED"]


def test_sound_machine_passes_and_is_left_as_it_was(doctor, shapes, tmp_path):
    statuses, output = doctor(f"data={shapes}", f"out={tmp_path}/runs/new", kernels=True)
    assert statuses == dict.fromkeys(("versions", "devices", *OPS, "data", "out", "tracking"), "ok")
    assert "60 samples" in output
    assert not list(tmp_path.iterdir())


def test_what_was_not_run_does_not_count_as_passed(doctor):
    with use_backend("torch"):
        statuses, output = doctor()
    assert {statuses[check] for check in (*OPS, "data", "out")} == {"not run"}
    assert "3 checks passed, 6 not run" in output


def test_wrong_gradient_is_caught(doctor, monkeypatch):
    from strumamba_dist.ops.chamfer import gpu as kernel

    right = kernel.backward
    monkeypatch.setattr(kernel, "backward", lambda *given: tuple(1.1 * g for g in right(*given)))
    statuses, output = doctor(kernels=True)
    assert failures(statuses) == ["chamfer"]
    assert "kernels=torch" in output


def test_unsuitable_library_is_named(doctor, tmp_path, monkeypatch):
    record = tmp_path / "packages" / "deepspeed-0.1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: deepspeed\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(record.parent)
    statuses, output = doctor()
    assert failures(statuses) == ["versions"]
    assert "deepspeed is 0.1" in output and "pip install 'deepspeed" in output


def test_missing_data_and_unwritable_output(doctor, tmp_path):
    (tmp_path / "file").touch()
    statuses, output = doctor(f"data={tmp_path}/absent", f"out={tmp_path}/file/run")
    assert failures(statuses) == ["data", "out"]
    assert f"cannot see {tmp_path}/absent" in output and "cannot write to" in output


def test_damaged_shard(doctor, shapes, tmp_path):
    copy = shutil.copytree(shapes, tmp_path / "copy")
    damaged = min(copy.glob("train*.tar"))
    damaged.write_bytes(bytes(damaged.stat().st_size))
    statuses, output = doctor(f"data={copy}")
    assert failures(statuses) == ["data"]
    assert damaged.name in output


def test_tracking_server_that_is_down(doctor, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed.getsockname())
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:hunter2@{address}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        statuses, output = doctor()
    assert failures(statuses) == ["tracking"]
    assert "mlflow server" in output and "hunter2" not in output
