"""One job is killed and stopped again and again. STRUMAMBA_SOAK_KILLS makes it a soak."""

import os
import random
import signal
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

from strumamba_dist.tracking.client import connect
from tests.faults.processes import family, still_running
from tests.support import (
    CHECKOUT,
    MICRO,
    finish,
    last_weights,
    logged,
    saved_step,
    start,
    succeed,
    wait_until,
)

KILLS = int(os.environ.get("STRUMAMBA_SOAK_KILLS", 2))
STEPS = 15 * KILLS + 150


def arguments(shapes):
    # With a save every other step, a kill is as likely as not to land in one.
    keys = f"data={shapes} out=run steps={STEPS} zero=2 checkpoint.every=2 faults.grace=120"
    return ["tiny", *MICRO, *keys.split()]


def training_workers(job):
    workers = []
    for member in family(job):
        with suppress(psutil.Error):
            if "RayTrainWorker" in "".join(member.cmdline()):
                workers.append(member)
    return workers


@pytest.fixture(scope="module")
def unbroken(shapes, tmp_path_factory):
    """The same job under torchrun."""
    home = tmp_path_factory.mktemp("unbroken")
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone")
    program = (*torchrun, "--local-addr=127.0.0.1", CHECKOUT / "launch" / "pretrain.py")
    output = succeed(*arguments(shapes), "checkpoint.every=1000", program=program, cwd=home)
    assert output.count("Registered: models:/encoder/1") == 1
    return home / "run"


@pytest.fixture(scope="module")
def broken(shapes, tmp_path_factory):
    home, chance = tmp_path_factory.mktemp("broken"), random.Random(0)
    seen = SimpleNamespace(
        out=home / "run", store=f"sqlite:///{home / 'mlflow.db'}", saved=[], stops={}
    )

    def launch():
        return start("pretrain", *arguments(shapes), "workers=2", "faults.retries=50", cwd=home)

    def let_it_train():
        goal = saved_step(seen.out) + chance.randint(3, 10)
        wait_until(lambda: saved_step(seen.out) >= goal, job)
        time.sleep(chance.uniform(0, 0.1))

    job = launch()
    try:
        for kill in range(KILLS):
            let_it_train()
            seen.saved.append(saved_step(seen.out))
            if kill % 4 == 1:
                workers = training_workers(job)
                job.kill()
                job.wait()
                wait_until(lambda workers=workers: not still_running(workers), timeout=30)
                job = launch()
            else:
                chance.choice(training_workers(job)).kill()
        # A terminal sends Ctrl-C to every process of the job, and Kubernetes SIGTERM to one.
        for number, send in ((signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)):
            let_it_train()
            members = family(job)
            send(job.pid, number)
            seen.stops[number] = (*finish(job), saved_step(seen.out), max(logged(seen.out)))
            wait_until(lambda members=members: not still_running(members), timeout=30)
            job = launch()
        seen.end_status, seen.end_output = finish(job)
    finally:
        job.kill()
    return seen


def test_the_weights_and_losses_equal_an_unbroken_runs(broken, unbroken):
    assert broken.end_status == 0, broken.end_output
    assert broken.saved == sorted(set(broken.saved))
    torch.testing.assert_close(last_weights(broken.out), last_weights(unbroken), rtol=0, atol=0)
    assert logged(broken.out) == logged(unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_the_last_step_and_exits(broken, number):
    status, output, saved, last_logged = broken.stops[number]
    assert status == 128 + number, output
    assert saved == last_logged < STEPS
    assert f"Stopped with step {saved} saved" in output and "Traceback" not in output


def test_it_is_one_mlflow_run_with_each_step_once(broken):
    client = connect(broken.store)
    (run,) = client.search_runs([client.get_experiment_by_name("strumamba").experiment_id])
    history = client.get_metric_history(run.info.run_id, "loss")
    assert sorted((point.step, point.value) for point in history) == [*logged(broken.out).items()]
    assert (run.info.status, len(client.search_model_versions())) == ("FINISHED", 1)
