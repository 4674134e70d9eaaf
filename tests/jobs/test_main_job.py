"""Files to a registered model, from an installed wheel, with the launch script copied alone."""

import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import strumamba_dist as sd
from strumamba_dist import cli
from strumamba_dist.data.samples import open_samples
from strumamba_dist.tracking.client import connect
from tests.support import CHECKOUT, MICRO, finish, logged, start, succeed, wait_until

# Loaded by every Python process of the job. It blocks an outside address and writes it down.
WATCH_OUTSIDE_CALLS = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if isinstance(address, tuple):
            local = address[0] in (None, "localhost", "127.0.0.1", "::1", os.uname().nodename)
            with open(os.environ["CALLS"], "a") as calls:
                print("loopback" if local else (address[0], sys.argv), file=calls)
            if not local:
                raise OSError("an outside call")

sys.addaudithook(watch)
"""


def listening_addresses(process):
    addresses = set()
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                sockets = member.net_connections("tcp")
                addresses |= {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
    return addresses


@pytest.fixture(scope="module")
def job(shapes, tmp_path_factory):
    site, home = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("home")
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *install, CHECKOUT], check=True)
    (site / "sitecustomize.py").write_text(WATCH_OUTSIDE_CALLS)
    shutil.copy(CHECKOUT / "launch" / "pretrain.py", home)
    process = start(
        *("tiny", *MICRO, f"data={shapes.parent / 'files'}", "out=run", "steps=60"),
        *("workers=2", "zero=2", "log.every=10", "optimizer.lr=1e-2", "tracking.alias=best"),
        program=["pretrain.py"],
        cwd=home,
        PYTHONPATH=site,
        CALLS=site / "calls",
    )
    addresses, deadline = set(), time.monotonic() + 600
    while process.poll() is None and time.monotonic() < deadline:
        addresses |= listening_addresses(psutil.Process(process.pid))
        time.sleep(1)
    status, output = finish(process, 10)
    assert status == 0, output
    return SimpleNamespace(
        home=home,
        site=site,
        out=home / "run",
        store=f"sqlite:///{home / 'mlflow.db'}",
        output=output,
        addresses=addresses,
        calls=set((site / "calls").read_text().splitlines()),
    )


def test_the_loss_falls(job):
    losses, result = logged(job.out), json.loads((job.out / "result.json").read_text())
    assert (result["steps"], result["final_loss"]) == (60, losses[60])
    assert losses[60] < 0.8 * losses[10]


def test_it_listens_on_loopback_and_calls_nothing_else(job):
    addresses = map(ipaddress.ip_address, job.addresses)
    assert {(getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses} == {True}
    assert job.calls == {"loopback"}


def test_it_prints_progress_and_where_things_are_and_nothing_else(job):
    first_words = {line.split()[0] for line in job.output.splitlines()}
    assert first_words == {
        "Sharding",
        "Note:",
        "Training",
        "Finished",
        "Model:",
        "Registered:",
        "MLflow:",
        "then",
    }
    assert str(job.out / "model") in job.output and "models:/encoder/1" in job.output


def test_the_command_that_it_prints_serves_the_run(job):
    assert "strumamba ui\n" in job.output and "?workflowType=machine_learning" in job.output
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = start("ui", f"--port={port}", cwd=job.home)

    def experiment():
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=60)) as link:
            link.request("GET", "/api/2.0/mlflow/experiments/get-by-name?experiment_name=strumamba")
            return json.load(link.getresponse())["experiment"]

    try:
        number = wait_until(experiment, server)["experiment_id"]
        assert f":{port}/#/experiments/{number}/runs?workflowType=" in server.stdout.readline()
        assert listening_addresses(psutil.Process(server.pid)) == {"127.0.0.1"}
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        finish(server)


def test_a_jobs_folder_stands_for_its_model(job):
    assert sd.load(job.out).card == sd.load(job.out / "model").card


def test_mlflow_has_the_run(job):
    client = connect(job.store)
    run = client.get_run(client.get_model_version("encoder", "1").run_id)
    assert run.info.status == "FINISHED"
    assert (run.data.params["model.width"], run.data.params["zero"]) == ("16", "2")
    samples = open_samples(job.out / "shards" / "0", "train")
    assert run.data.params["data_fingerprint"] == samples.fingerprint
    assert {"chamfer", "consistency", "state_sensitivity", "clouds_per_second"} < set(
        run.data.metrics
    )
    history = client.get_metric_history(run.info.run_id, "loss")
    assert {point.step: point.value for point in history} == logged(job.out)
    pictures = client.list_artifacts(run.info.run_id, "reviews/step-000000060")
    assert "reviews/step-000000060/rebuilt.png" in [picture.path for picture in pictures]
    assert not list((job.home / "mlruns").rglob("*.pkl"))


def test_the_registered_code_comes_with_its_needs_and_without_caches(job):
    (needs,) = (job.home / "mlruns").rglob("requirements.txt")
    assert {"torch", "numba"} < {line.split("==")[0] for line in needs.read_text().split()}
    assert list((job.site / "strumamba_dist").rglob("__pycache__"))
    (code,) = (job.home / "mlruns").rglob("code/strumamba_dist")
    assert (code / "ops" / "__init__.py").exists() and not list(code.rglob("__pycache__"))


@pytest.mark.parametrize("uri", ["models:/encoder/1", "models:/encoder@best"])
def test_the_registered_model_is_the_exported_one(job, monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", job.store)
    clouds = np.random.default_rng(0).normal(size=(3, 200, 3))
    embeddings = sd.load(uri).embed(clouds)
    assert embeddings.shape == (3, 32) and embeddings.std(0).min() > 0
    np.testing.assert_array_equal(embeddings, sd.load(job.out / "model").embed(clouds))


def test_embedding_imports_no_cluster_library(job):
    script = (
        "import sys, strumamba_dist as sd; sd.load('run/model').embed([[[0, 0, 0], [1, 2, 3]]]);"
        "print(sorted({'ray', 'deepspeed', 'mlflow', 'torch'} & set(sys.modules)))"
    )
    assert succeed(program=("-c", script), cwd=job.home).strip() == "['torch']"


def test_inspect_describes_the_model_and_the_checkpoint(job, capsys):
    cli.inspect(str(job.out / "model"), as_json=True)
    model = json.loads(capsys.readouterr().out)
    assert (model["task"], model["encoder"]["width"], model["lineage"]["steps"]) == (
        "pretrain",
        16,
        60,
    )
    cli.inspect(str(job.out / "checkpoints" / "step-000000060"), as_json=True)
    checkpoint = json.loads(capsys.readouterr().out)
    assert checkpoint["step"] == 60 and checkpoint["parameters"] > 2 * model["parameters"]
