"""One worker and no cluster: no Ray, and the same care for faults."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from strumamba_dist.cli.overrides import job_from
from strumamba_dist.jobs.training import train
from strumamba_dist.train.watchdog import PeerLostError, RankError
from tests.faults.faulty import faulty_job
from tests.faults.processes import family, still_running
from tests.support import MICRO, finish, last_weights, logged, saved_step, start, wait_until

# At a constant rate, a stopped run equals a shorter one.
SMALL = [*MICRO, "probe.samples=0", "optimizer.warmup=0", "optimizer.final_lr=2e-3"]


@pytest.fixture(scope="module")
def broken(shapes, tmp_path_factory):
    home = tmp_path_factory.mktemp("broken")
    seen = SimpleNamespace(out=home / "run", stops={})
    keys = f"data={shapes} out=run steps=100000 checkpoint.every=3"
    keys += " faults.stall_timeout=5 faults.grace=120"

    def launch():
        return start("pretrain", "tiny", *SMALL, *keys.split(), cwd=home)

    def training_worker():
        before = saved_step(seen.out)
        wait_until(lambda: saved_step(seen.out) > before + 3, job)
        (worker,) = family(job)
        return worker

    def stop(number):
        worker = training_worker()
        os.killpg(job.pid, number)  # a terminal and Slurm signal every process of the job
        seen.stops[number] = (*finish(job), saved_step(seen.out), max(logged(seen.out)))
        assert not still_running([worker])

    job = launch()
    try:
        # Suspended, it stands for a worker that is deep in native code and cannot look around.
        worker = training_worker()
        worker.suspend()
        job.kill()
        job.wait()
        wait_until(lambda: not still_running([worker]), timeout=30)
        job = launch()
        for number in (signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP):
            training_worker().send_signal(number)
        seen.mapped = {Path(part.path).name for part in psutil.Process(job.pid).memory_maps()}
        stop(signal.SIGTERM)
        job = launch()
        stop(signal.SIGINT)
    finally:
        job.kill()
    return seen


@pytest.mark.parametrize("cause", ["was killed", "died: Segmentation fault", "froze"])
def test_a_lost_worker_is_restarted(broken, cause):
    _, output, *_ = broken.stops[signal.SIGTERM]
    assert output.count(f"Restarting the workers: the worker {cause}") == 1, output


def test_the_weights_and_losses_equal_an_unbroken_runs(broken, shapes, tmp_path):
    keys = f"data={shapes} out={tmp_path} steps={saved_step(broken.out)} launcher=process"
    train(job_from("pretrain", "tiny", [*SMALL, *keys.split()]))
    torch.testing.assert_close(last_weights(broken.out), last_weights(tmp_path), rtol=0, atol=0)
    assert logged(broken.out) == logged(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_the_last_step_and_exits(broken, number):
    status, output, saved, last_logged = broken.stops[number]
    assert status == 128 + number, output
    assert saved == last_logged
    assert f"Stopped with step {saved} saved" in output and "Traceback" not in output


def test_the_driver_loads_neither_ray_nor_pytorch(broken):
    assert any(name.startswith("_multiarray") for name in broken.mapped)
    assert not any(name.startswith(("_raylet", "libtorch")) for name in broken.mapped)


@pytest.mark.parametrize(
    ("fault", "error", "message", "restarts"),
    [
        ("raise_on_purpose", RankError, r"(?s)rank 0 failed.*ArithmeticError: on purpose", 0),
        ("hang_on_purpose", PeerLostError, r"(?s)rank 0 hung.*hang_on_purpose", 1),
    ],
)
def test_a_fault_that_stays_ends_the_job(shapes, tmp_path, capsys, fault, error, message, restarts):
    keys = f"data={shapes} out={tmp_path} faults.stall_timeout=3 faults.retries=1"
    before = set(psutil.Process().children())
    with pytest.raises(error, match=message):
        train(faulty_job(fault, [*SMALL, *keys.split()]))
    assert capsys.readouterr().out.count("Restarting") == restarts
    assert set(psutil.Process().children()) <= before
