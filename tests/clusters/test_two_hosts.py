"""Jobs on a cluster of two hosts, by every way in. One file, so that they share the cluster."""

import re
import shlex
import shutil
import time
from contextlib import ExitStack

import numpy as np
import pytest

import strumamba_dist as sd
from strumamba_dist.tracking.client import connect
from tests.clusters import manifests
from tests.clusters.hosts import ADDRESSES, HOME
from tests.clusters.two_hosts import BUCKET, INSTALLED, S3_SECRET, URL_PASSWORD, Site
from tests.support import CHECKOUT, MICRO, finish, wait_until

STORAGE = f"s3://{BUCKET}"
# Enough that the job is far from its end when the node goes, on a fast machine too.
STEPS = 60
SMALL = [*MICRO, f"steps={STEPS}", "checkpoint.every=5"]
PRETRAIN = ["tiny", *SMALL, "workers=2", f"data={STORAGE}/shards"]
WEIGHTS = "model/model.safetensors"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as stack:
        yield Site(tmp_path_factory.mktemp("hosts"), stack)


@pytest.fixture
def mlflow(site, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := "http://127.0.0.1:5000")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with site.workstation.network():
        yield connect(uri)


def run_manifest(site, job, *overrides):
    """Submit a RayJob's own entrypoint, with its own settings but for the storage."""
    overlay = f"cpu/{job}"
    entrypoint = manifests.only(overlay, "RayJob")["spec"]["entrypoint"]
    settings = manifests.only(overlay, "ConfigMap")["data"]
    settings |= {"SOURCE": f"{STORAGE}/files", "STORAGE": STORAGE}
    return site.submit_job(f"{entrypoint} {shlex.join(overrides)}", **settings)


def output_of(process):
    status, output = finish(process)
    assert status == 0, output
    return output


def wait_for_checkpoint(site, out, job):
    def saved():
        time.sleep(0.2)
        return any(key.endswith("checkpoint.json") for key in site.keys(f"{out}/checkpoints"))

    wait_until(saved, job)


@pytest.fixture(scope="module")
def sharded(site, shapes):
    site.upload(shapes.parent / "files", "files")
    return output_of(run_manifest(site, "shard"))


@pytest.fixture(scope="module")
def unbroken(site, sharded):
    arguments = (*PRETRAIN, f"out={STORAGE}/unbroken", "tracking.alias=tiny")
    return output_of(site.submit("launch/pretrain.py", *arguments))


@pytest.fixture(scope="module")
def head_only(site, shapes):
    shutil.copytree(shapes.parent, site.head.home / "shapes")


def test_cluster_file_installs_the_wheel_on_every_node(site):
    for host in (site.head, site.worker):
        where = "import strumamba_dist; print(strumamba_dist.__path__[0])"
        assert host.run("bash", "-c", f". ~/.bashrc; python -c '{where}'").strip() == INSTALLED


def test_cluster_wants_its_token_and_reports_nothing(site):
    ask = (
        "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8265); "
        "c.request('GET', '/api/jobs/'); print(c.getresponse().status)"
    )
    assert site.workstation.run("python", "-c", ask).strip() == "401"
    (log,) = site.head.outside("/tmp/ray").glob("session_2*/logs/dashboard.log")
    assert "Usage reporting is disabled" in log.read_text()


def test_shard_manifest_shards_from_s3_to_s3(site, sharded):
    assert "shards/manifest.json" in site.keys("shards")
    assert re.search(r"48\D+train|train\D+48", sharded), sharded


def test_ray_submit_trains_on_both_hosts_and_registers_a_model(site, unbroken, mlflow):
    result = site.result("unbroken")
    assert result["steps"] == STEPS
    for host in (site.head, site.worker):
        assert list(host.home.glob(".cache/strumamba/shards/*.tar")), f"{host.name} read no data"
    assert mlflow.get_run(result["mlflow_run_id"]).info.status == "FINISHED"
    cloud = np.random.default_rng(0).normal(size=(100, 3))
    (vector,) = sd.load("models:/encoder@tiny").embed([cloud])
    assert np.isfinite(vector).all() and vector.std() > 0


def test_no_secret_reaches_the_output_mlflow_or_the_run(site, unbroken, mlflow):
    assert "http://***@mlflow:5000" in unbroken
    run = mlflow.get_run(site.result("unbroken")["mlflow_run_id"])
    files = [*filter(lambda p: p.is_file(), site.workstation.outside("/tmp/artifacts").rglob("*"))]
    assert "config.json" in {file.name for file in files}
    places = {
        "output": unbroken.encode(),
        "run": repr(run).encode(),
        "registry": repr(mlflow.search_model_versions()).encode(),
        **{str(file): file.read_bytes() for file in files},
        **{key: site.read(key) for key in site.keys("unbroken")},
    }
    for secret in (S3_SECRET, URL_PASSWORD):
        assert not [place for place, content in places.items() if secret.encode() in content]


def test_data_output_and_store_that_only_one_node_sees_are_refused(site, head_only):
    command = ("strumamba", "pretrain", *PRETRAIN, "data=shapes/shards", "out=run")
    status, output = finish(site.on_head("env", "--unset=MLFLOW_TRACKING_URI", *command))
    assert status == 1 and "Traceback" not in output, output
    for refusal in (
        f"cannot see out={HOME}/run or data={HOME}/shapes/shards .* an object store",
        f"only one node can see the tracking store sqlite:///{HOME}/mlflow.db.* `mlflow server`",
    ):
        assert re.search(refusal, output), output
    assert not (site.head.home / "run/journal").exists()


def test_sharding_a_source_that_only_one_node_sees_is_refused(site, head_only):
    status, output = finish(
        site.on_head("strumamba", "shard", "shapes/files", f"{STORAGE}/partial", "shard_mb=0.001")
    )
    assert status == 1 and f"cannot see {HOME}/shapes/files" in output, output
    assert "partial/manifest.json" not in site.keys("partial")


def test_job_says_when_it_waits_for_nodes(site, sharded):
    driver, changes = str(CHECKOUT / "k8s/driver"), ("workers=4", "faults.grace=1")
    job = site.on_head(
        driver, "run", "strumamba", "pretrain", *PRETRAIN, *changes, f"out={STORAGE}/waiting"
    )
    said = next((line for line in job.stdout if "workers" in line), "")
    site.head.run(driver, "stop")
    assert "workers=4 needs a CPU for each, and the cluster has 2" in said
    assert finish(job)[0] == 143


def test_doctor_names_the_node_at_fault(site, sharded):
    stray = site.worker.outside(INSTALLED) / "stray.py"
    stray.write_text("# Only this node has it.\n")
    try:
        status, output = finish(
            site.on_head("strumamba", "doctor", f"data={STORAGE}/shards", "out=run")
        )
    finally:
        stray.unlink()
    sections = re.findall(r"^(\w+).*\n((?: .*\n)+)", output, re.MULTILINE)
    verdicts = {name: re.findall(r"^  (ok|FAILED) +(\w+)", text, re.M) for name, text in sections}
    kernels = ("scan", "sampling", "neighbours", "chamfer")
    sound = [("ok", name) for name in ("versions", "devices", *kernels, "data", "out", "tracking")]
    assert verdicts["head"] == sound, output
    assert verdicts["worker"] == [*sound[:-2], ("FAILED", "out"), sound[-1]], output
    assert verdicts["between"] == [("FAILED", "versions"), ("ok", "data")], output
    assert f"not the same on worker ({ADDRESSES['worker']})" in output
    assert status == 1 and URL_PASSWORD not in output


def test_finetune_manifest_saves_when_its_pod_ends_and_a_retry_resumes(site, unbroken, mlflow):
    small = ("workers=1", "batch=8", "log.every=1")
    job = run_manifest(site, "finetune", *small, "steps=100000", "checkpoint.every=100000")
    out = "finetune-classify-tiny"
    wait_until(lambda: time.sleep(0.2) or site.keys(f"{out}/journal"), job)
    hook = manifests.container("cpu/finetune", "head")["lifecycle"]["preStop"]["exec"]["command"]
    site.head.run(*hook, cwd=CHECKOUT)
    assert any(key.endswith("checkpoint.json") for key in site.keys(f"{out}/checkpoints"))
    status, output = finish(job)
    # KubeRay retries a job that failed, and takes one that stopped for complete.
    assert status == 1 and "failed with exit code 143" in output, output
    saved = int(re.search(r"Stopped with step (\d+) saved", output)[1])

    last_step = (f"steps={saved + 1}", "launcher=process")  # spares a second start of workers
    output = output_of(run_manifest(site, "finetune", *small, *last_step))
    assert f"Resuming from step {saved}" in output
    assert site.result(out)["model_uri"] == "models:/classifier/1"
    assert 0 <= site.result(out)["accuracy"] <= 100


def test_scaling_manifest_runs(site, sharded):
    output_of(
        run_manifest(
            site, "scaling", "size=smoke", "experiments=[length]", "length.parts=[strumamba]"
        )
    )
    assert site.read("scaling-cpu/results/length.png").startswith(b"\x89PNG")
    assert b"strumamba" in site.read("scaling-cpu/results/length.csv")


def test_pretrain_manifest_outlives_a_node_and_ends_on_the_same_bits(site, unbroken, mlflow):
    out = "pretrain-tiny"
    job = run_manifest(site, "pretrain", *SMALL)
    wait_for_checkpoint(site, out, job)
    site.replace_worker()
    output = output_of(job)

    assert 0 < int(re.search(r"Resuming from step (\d+)", output)[1]) < STEPS, output
    assert site.read(f"{out}/{WEIGHTS}") == site.read(f"unbroken/{WEIGHTS}")
    experiment = mlflow.get_experiment_by_name("strumamba").experiment_id
    (run,) = mlflow.search_runs([experiment], f"run_name = '{out}'")
    assert run.info.status == "FINISHED"
    assert run.info.run_id == site.result(out)["mlflow_run_id"]
    histories = (
        sorted((point.step, point.value) for point in mlflow.get_metric_history(run_id, "loss"))
        for run_id in (run.info.run_id, site.result("unbroken")["mlflow_run_id"])
    )
    assert next(histories) == next(histories)
