"""`embed`, `predict`, `evaluate` and `probe` on files, folders and shards."""

import csv
import json
import shutil

import numpy as np
import pytest
import ray

import strumamba_dist as sd
from strumamba_dist import cli
from strumamba_dist.data.readers import read_clouds
from strumamba_dist.data.samples import open_samples
from strumamba_dist.data.sharding import ShardConfig, write_shard_set
from strumamba_dist.jobs import embed
from tests.inference.models import random_cloud, saved, untrained, write_parts
from tests.support import succeed, wait_until

OFFSET = np.array([636_001.37, 4_849_203.91, 412.53])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    tasks = ("pretrain", "classify", "segment")
    return {task: saved(untrained(task), tmp_path_factory.mktemp(task)) for task in tasks}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans" / "more").mkdir(parents=True)
    np.save("scans/a=1.npy", random_cloud(30) + OFFSET)
    np.save("scans/more/stack.npy", [random_cloud(70, seed) for seed in (1, 2)])
    (tmp_path / "scans" / "README.txt").write_text("not points")


def result_of(folder):
    with open(f"{folder}/result.json") as file:
        return json.load(file)


def test_a_few_files_are_embedded_without_ray(models, tmp_path):
    output = succeed(
        *("embed", models["pretrain"], "scans", "-o", "new/out.npz", "tokens=16"),
        program=("-X", "importtime", "-m", "strumamba_dist"),
        cwd=tmp_path,
    )
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert imported & {"torch", "ray", "mlflow", "deepspeed"} == {"torch"}
    written = np.load("new/out.npz")
    stack = "scans/more/stack.npy"
    assert written["keys"].tolist() == ["scans/a=1.npy", f"{stack}#0", f"{stack}#1"]
    clouds = [random_cloud(30), *np.load(stack)]
    expected = sd.load(models["pretrain"]).embed(clouds, tokens=16)
    np.testing.assert_allclose(written["embeddings"], expected, atol=1e-5)


def test_local_workers_give_the_same_rows_in_the_same_order(models, shapes, monkeypatch):
    monkeypatch.setattr(embed, "_TASK_FILES", 1)
    assert embed.chosen_place(embed.EmbedConfig(workers=2, device="cpu"), 63) == "cores"
    for workers in (1, 2):
        arguments = [str(shapes), "scans", f"workers={workers}", "device=cpu"]
        cli.embed(models["pretrain"], arguments, f"{workers}.npz")
    here, on_two = np.load("1.npz"), np.load("2.npz")
    np.testing.assert_array_equal(on_two["keys"], here["keys"])
    np.testing.assert_allclose(on_two["embeddings"], here["embeddings"], atol=1e-5)


def test_ray_gives_the_same_rows_in_the_same_order(models, shapes, ray_cluster, monkeypatch):
    monkeypatch.setattr(embed, "_TASK_FILES", 1)
    for launcher in ("process", "ray"):
        arguments = [str(shapes), "scans", f"launcher={launcher}", "workers=1", "device=cpu"]
        cli.embed(models["pretrain"], arguments, f"{launcher}.npz")
    here, on_ray = np.load("process.npz"), np.load("ray.npz")
    assert len(set(here["keys"])) == 63
    np.testing.assert_array_equal(on_ray["keys"], here["keys"])
    np.testing.assert_allclose(on_ray["embeddings"], here["embeddings"], atol=1e-5)
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


def test_a_bad_file_is_named_and_the_others_are_kept(models, tmp_path):
    (tmp_path / "scans" / "broken.ply").write_text("ply\nnonsense")
    np.save("scans/holes.npy", [random_cloud(9) * np.nan, random_cloud(9)])
    with pytest.raises(sd.UserError, match=r"(?s)broken\.ply.*holes\.npy#0.*other 4 clouds"):
        cli.embed(models["pretrain"], ["scans"], "out.npz")
    written = np.load("out.npz")
    assert (len(written["embeddings"]), written["keys"][1]) == (4, "scans/holes.npy#1")
    with pytest.raises(sd.UserError, match=r"broken\.ply"):
        cli.embed(models["pretrain"], ["scans/broken.ply"], "out.npz")
    assert len(np.load("out.npz")["keys"]) == 4


def test_a_coloured_ply_keeps_the_sources_coordinates(models):
    cloud = np.load("scans/a=1.npy")
    (expected,) = sd.load(models["segment"]).predict([cloud], category="slab", up_axis="y")
    arguments = ["scans/a=1.npy", "category=slab", "up_axis=y"]
    cli.predict(models["segment"], arguments, "parts.ply")
    (written,) = read_clouds("parts.ply")
    np.testing.assert_array_equal(written.points, cloud)
    np.testing.assert_array_equal(written.point_labels, expected)

    write_shard_set("scans/a=1.npy", "shards", ShardConfig(up_axis="y"))
    cli.predict(models["segment"], ["shards", "category=slab"], "coloured/")
    (written,) = read_clouds("coloured/000000-a_1.npy.ply")
    np.testing.assert_allclose(written.points, cloud, atol=1e-6, rtol=0)
    np.testing.assert_array_equal(written.point_labels, expected)


def test_a_format_that_fixes_the_up_axis_is_turned(models, real_data):
    duck = str(real_data / "formats" / "glb" / "Duck.glb")
    cli.embed(models["pretrain"], [duck], "out.npz")
    expected = sd.load(models["pretrain"]).embed([sd.read_points(duck)], up_axis="y")
    np.testing.assert_array_equal(np.load("out.npz")["embeddings"], expected)


def test_every_table_format_holds_the_same_parts(models, tmp_path):
    shards = str(write_parts(tmp_path))
    for suffix in ("npz", "json", "csv"):
        cli.predict(models["segment"], [shards, "split=test"], f"out.{suffix}")
    samples, arrays = open_samples(shards, "test"), np.load("out.npz")
    parts = np.split(arrays["labels"], arrays["offsets"][1:-1])
    assert [len(own) for own in parts] == [len(samples.cloud(n)[0]) for n in range(8)]
    assert [set(own // 2) for own in parts] == [{label} for label in samples.labels]
    records = json.loads((tmp_path / "out.json").read_text())
    assert [record["labels"] for record in records] == [own.tolist() for own in parts]
    with open("out.csv") as file:
        assert [int(row["label"]) for row in csv.DictReader(file)] == arrays["labels"].tolist()


def test_predict_and_evaluate_agree_on_shards_and_on_raw_files(models, shapes):
    files = shapes.parent / "files"
    cli.predict(models["classify"], [str(files / "train")], "out.csv")
    with open("out.csv") as file:
        right = [row["label"] == row["key"].split("/")[-2] for row in csv.DictReader(file)]
    cli.evaluate(models["classify"], [f"data={shapes}", "split=train", "out=shards"])
    cli.evaluate(models["classify"], [f"data={files / 'train'}", "out=raw"])
    for result in map(result_of, ("shards", "raw")):
        assert result["scored_samples"] == len(right) == 48
        assert result["accuracy"] == pytest.approx(100 * np.mean(right))


def test_the_probes_control_has_fresh_weights(models, shapes):
    def confusion(*settings):
        cli.probe(models["pretrain"], [f"data={shapes}", "validation=0.5", "out=p", *settings])
        with open("p/confusion.csv") as file:
            return file.read()

    # The model itself is the one that seed 0 builds.
    assert confusion() == confusion("untrained=true") != confusion("untrained=true", "seed=1")
    assert (result_of("p")["split"], result_of("p")["scored_samples"]) == ("validation", 24)


@pytest.mark.parametrize(
    ("command", "task", "arguments", "output", "message"),
    [
        (cli.embed, "pretrain", ["scans"], "out.txt", "must end in .npz"),
        (cli.embed, "pretrain", ["nowhere"], "out.npz", "nowhere does not exist"),
        (cli.embed, "pretrain", ["tokens=8"], "out.npz", "at least one file"),
        (cli.embed, "pretrain", ["scans", "token=8"], "out.npz", "did you mean tokens"),
        (cli.embed, "pretrain", ["scans", "split=test"], "out.npz", "for shard sets"),
        (cli.embed, "pretrain", ["scans"], "scans/README.txt/x.npz", "cannot write"),
        (cli.embed, "pretrain", ["scans"], "scans/more/../mine.npz", "one of the inputs"),
        (cli.predict, "pretrain", ["scans"], "out.csv", "no head"),
        (cli.predict, "classify", ["scans/a=1.npy"], "out.ply", "a classifier writes"),
        (cli.predict, "segment", ["scans"], "out.ply", "holds one cloud, not 4"),
        (cli.predict, "segment", ["scans"], "out.csv", "category= is required"),
    ],
)
def test_mistakes_are_named(models, command, task, arguments, output, message, tmp_path):
    np.savez("scans/mine.npz", points=random_cloud(9))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with pytest.raises(sd.UserError, match=message):
        command(models[task], arguments, output)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_scoring_mistakes_are_named(models, shapes, tmp_path):
    shutil.copytree("scans/more", "unlabelled")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "result.json").write_text('{"steps": 5}')
    for command, task, settings, message in [
        (cli.evaluate, "pretrain", [f"data={shapes}"], "no head"),
        (cli.evaluate, "segment", [f"data={shapes}"], "no category 'box'"),
        (cli.evaluate, "classify", ["data=unlabelled"], "none of the 2 train samples has"),
        (cli.evaluate, "classify", [f"data={shapes}", "out=mine"], "another job's results"),
        (cli.probe, "pretrain", [f"data={shapes.parent}/files/train"], "no labelled test"),
    ]:
        with pytest.raises(sd.UserError, match=message):
            command(models[task], settings)
    assert result_of("mine") == {"steps": 5}
