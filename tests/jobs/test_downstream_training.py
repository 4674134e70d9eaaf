"""Finetuning from the registry, series of runs, ablations and serving."""

import csv
import json
import os
import signal
import socket
import sys
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import strumamba_dist as sd
from strumamba_dist import cli
from strumamba_dist.cli.overrides import job_from
from strumamba_dist.common.presets import bundled_folder
from strumamba_dist.experiments.ablate import ablation_config, variant_jobs
from strumamba_dist.jobs.training import train
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.tracking.client import connect
from tests.inference.models import random_cloud, saved, untrained, write_parts
from tests.support import MICRO, logged, start, wait_until

QUICK = ["launcher=process", "device=cpu", "batch=8", "steps=4", "head.width=16"]


def finetune(preset, out, *settings):
    return train(job_from("finetune", preset, [*QUICK, f"out={out}", *settings]))


def pretrain(shapes, out, *settings):
    keys = [*MICRO, "launcher=process", "steps=2", f"data={shapes}", f"out={out}", *settings]
    return train(job_from("pretrain", "tiny", keys))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return saved(untrained("pretrain"), tmp_path_factory.mktemp("encoder"))


def post(port, clouds, **params):
    body = json.dumps({"inputs": np.array(clouds).tolist(), "params": params}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)["predictions"]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_pretrain_register_finetune_by_alias_and_serve(shapes, tmp_path, tracking_store):
    client = connect(tracking_store)
    registry = ("tracking.name=chain", "tracking.alias=best")
    first = pretrain(shapes, tmp_path / "first", *registry)
    assert 0 <= first["probe_accuracy"] <= 100
    job = [
        *("classify-tiny", tmp_path / "tuned", f"data={shapes}", "encoder=models:/chain@best"),
        *("model.points=96", "model.tokens=12", "votes=2", "tracking.name=chain-classifier"),
        *("optimizer.lr=1e-4", "head.speed=40"),
    ]
    finetune(*job)
    assert pretrain(shapes, tmp_path / "second", "seed=1", *registry)["model_uri"].endswith("/2")
    result = finetune(*job, "steps=60")  # resumes, though the alias has moved

    assert result["accuracy"] > 2 * 100 / 6  # twice that of a guess
    pretrained = sd.load(first["model_uri"]).card
    tags = client.get_model_version("chain-classifier", "2").tags
    assert tags["encoder"] == "models:/chain/1"
    assert tags["encoder_mlflow_run"] == first["mlflow_run_id"]
    assert tags["encoder_sha256"] == pretrained.weights_sha256
    assert tags["encoder_data_fingerprint"] == tags["data_fingerprint"] != tags["test_fingerprint"]
    artifacts = client.list_artifacts(result["mlflow_run_id"], "reviews/step-000000060")
    assert {"per_class.csv", "confusion.png"} <= {Path(file.path).name for file in artifacts}
    cli.evaluate(result["model_uri"], [f"data={shapes}", "votes=2", f"out={tmp_path}/scores"])
    scores = json.loads((tmp_path / "scores" / "result.json").read_text())
    assert [scores[k] == result[k] for k in ("accuracy", "voted_accuracy")] == [True, True]

    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    server = start(
        *("models", "serve", "-m", result["model_uri"], "--env-manager", "local", "-p", port),
        program=("-m", "mlflow"),
        cwd=tmp_path,
        MLFLOW_TRACKING_URI=tracking_store,
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_MODEL_CATALOG_URI="",
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    )
    try:
        wait_until(lambda: is_listening(port), server)
        model, clouds = sd.load(result["model_uri"]), [random_cloud(50, seed) for seed in range(3)]
        assert post(port, clouds) == model.predict(clouds)
        np.testing.assert_allclose(
            post(port, np.add(clouds, 4e6), method="embed", tokens=20),
            model.embed(clouds, tokens=20),
            atol=1e-5,
        )
        with pytest.raises(urllib.error.HTTPError) as refusal:
            post(port, clouds, tokens=1)
        assert (refusal.value.code, b"tokens=1" in refusal.value.read()) == (400, True)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.communicate()


def test_two_workers_train_and_score_as_one_does(encoder, tmp_path, ray_cluster):
    """The 136 test shapes are three chunks, so the two ranks' shares are unequal."""
    shards = write_parts(tmp_path, test_shapes=136)
    job = [f"data={shards}", f"encoder={encoder}", "steps=30", "optimizer.lr=1e-2", "log.every=1"]
    job.append("bf16=false")  # or each rank rounds its share of a gradient
    one = finetune("segment-tiny", tmp_path / "one", *job)
    two = finetune("segment-tiny", tmp_path / "two", *job, "launcher=ray", "workers=2", "zero=2")
    assert logged(tmp_path / "two")[5] == pytest.approx(logged(tmp_path / "one")[5], rel=1e-4)
    assert one["scored_samples"] == two["scored_samples"] == 136
    assert two["miou_instance"] > 75
    cli.evaluate(str(tmp_path / "two" / "model"), [f"data={shards}", f"out={tmp_path}/alone"])
    (scores,) = (tmp_path / "two" / "reviews").iterdir()
    assert (scores / "confusion.csv").read_text() == (tmp_path / "alone/confusion.csv").read_text()
    assert (scores / "segmentations.png").exists()


def test_few_shot_runs_every_episode_with_a_frozen_encoder(encoder, shapes, tmp_path):
    episodes = "few_shot={ways: 3, shots: 2, queries: 2, episodes: 2}"
    job = [f"data={shapes.parent / 'files'}", f"encoder={encoder}", episodes, "freeze_encoder=true"]
    result = finetune("few-shot-tiny", tmp_path, *job)
    runs = result["runs"].values()
    assert [run["scored_samples"] for run in runs] == [6, 6]
    for name in ("accuracy", "final_loss"):
        values = [run[name] for run in runs]
        assert [result[name], result[f"{name}_std"]] == pytest.approx(
            [np.mean(values), np.std(values)]
        )
    models = [sd.load(tmp_path / name / "model") for name in result["runs"]]
    assert len(models[0].card.label_names) == 3
    assert models[0].card.label_names != models[1].card.label_names
    tuned = models[1].encoder.state_dict()
    assert all(torch.equal(tuned[k], t) for k, t in sd.load(encoder).encoder.state_dict().items())
    assert not (tmp_path / "episode-0" / "shards").exists()


def test_ablations_fill_one_table(shapes, tmp_path):
    settings = [f"data={shapes}", f"out={tmp_path}", "launcher=process", "finetune.seeds=[3]"]
    settings += [f"pretrain.{key}" for key in (*MICRO, "steps=2")]
    settings += [f"finetune.{key}" for key in (*QUICK, "steps=2")]
    cli.ablate("ablations-tiny", [*settings, "only=[plain-mamba-z-order,no-pretraining]"])
    with open(tmp_path / "table.csv") as file:
        rows = {row["variant"]: row for row in csv.DictReader(file)}
    cards = {}
    for name, row in rows.items():
        folder = tmp_path / "variants" / name / "finetune"
        result = json.loads((folder / "result.json").read_text())
        assert float(row["accuracy"]) == round(result["accuracy"], 3)
        cards[name] = sd.load(folder / "seed-3" / "model").card
    assert not cards["plain-mamba-z-order"].encoder.spatial_states
    scratch = cards["no-pretraining"]
    assert (scratch.lineage["encoder"], scratch.encoder.width) == ("none", 16)


def test_every_ablation_is_a_different_valid_job():
    config = ablation_config("ablations", {"data": "shards", "out": "/runs"})
    jobs = [variant_jobs(config, name, RunFolder("/runs")) for name in config.variants]
    distinct = {(a.task.model, a.task.objective, b.task.encoder == "none") for a, b in jobs}
    assert len(distinct) == len(config.variants) > 10


def test_every_finetuning_preset_resolves():
    presets = bundled_folder("presets").glob("*.yaml")
    kinds = ("modelnet40", "scanobjectnn", "shapenetpart", "few-shot", "classify", "segment")
    names = [preset.stem for preset in presets if preset.stem.startswith(kinds)]
    assert len(names) == 10
    for name in names:
        config = job_from("finetune", name, ["encoder=none", "data=shards"])
        assert config.task.model.width == {"tiny": 96, "small": 128}.get(name.split("-")[-1], 384)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.width=32"], "model.width=32 contradicts the encoder, which has 16"),
        (["model.tokens=2"], "states=4 is more than tokens=2"),
        (["model.token=2"], "unknown key 'model.token'"),
        (["encoder=nowhere"], "nowhere/config.json is missing"),
        (["encoder=models:/absent@best"], "cannot open models:/absent@best"),
        (["encoder=none", "architecture=huge"], "'huge' is neither a file nor a preset"),
        (["task=segment", "label_smoothing=0"], "needs a label for each point"),
        (["task=segment", "votes=3"], "for task=classify"),
        (["validation=test"], "validation=test"),
        (["seeds=[1,1]"], "twice"),
        (["seeds=[1,2]", "tracking.alias=best"], "trains several"),
        (["few_shot.ways=7"], "only 0 classes"),
    ],
)
def test_mistakes_are_named_before_training(encoder, shapes, tmp_path, settings, message):
    with pytest.raises(sd.UserError, match=message):
        finetune("classify-tiny", tmp_path, f"data={shapes}", f"encoder={encoder}", *settings)
    assert {path.name for path in tmp_path.iterdir()} <= {"lock"}
