import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import strumamba_dist as sd
from strumamba_dist.inference.replays import Replays
from strumamba_dist.model.weights import export_model
from strumamba_dist.tasks.segment.network import interpolation
from tests.inference.models import SHAPES, random_cloud, saved, untrained

CLOUD = random_cloud(200)


@pytest.mark.parametrize("task", ["pretrain", "classify", "segment"])
def test_a_saved_model_loads_with_its_names(task, tmp_path):
    model = untrained(task)
    loaded = sd.load(saved(model, tmp_path), "cpu")
    assert loaded.card.label_names == model.card.label_names
    assert loaded.embed([]).shape == (0, 32)
    np.testing.assert_array_equal(loaded.embed([CLOUD]), model.embed([CLOUD]))
    np.testing.assert_array_equal(copy.deepcopy(loaded).embed([CLOUD]), model.embed([CLOUD]))


def test_a_missing_or_misshapen_tensor_is_refused(tmp_path):
    classifier = untrained("classify")
    export_model(str(tmp_path), untrained("pretrain").encoder, classifier.card)
    with pytest.raises(sd.UserError, match=r"Missing.*head\.output\.weight"):
        sd.load(tmp_path)
    export_model(str(tmp_path), untrained("classify", label_names=["a"]).encoder, classifier.card)
    with pytest.raises(sd.UserError, match=r"size mismatch for head\.output\.weight"):
        sd.load(tmp_path)


def test_a_card_that_contradicts_itself_is_refused(tmp_path):
    saved(untrained("segment"), tmp_path)
    card = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(card | {"category_parts": [[0], [9]]}))
    with pytest.raises(sd.UserError, match="category_parts"):
        sd.load(tmp_path)


def test_using_a_folder_imports_no_training_library(tmp_path):
    script = (
        "import sys, numpy\n"
        "sys.modules['yaml'] = None  # Numba imports it if it can\n"
        "import strumamba_dist as sd\n"
        "sd.load(sys.argv[1]).predict([numpy.eye(3)])\n"
        "print(*sys.modules)"
    )
    folder = saved(untrained("classify"), tmp_path)
    imported = subprocess.check_output([sys.executable, "-c", script, folder], text=True).split()
    assert "torch" in imported
    # The last four are not among a registered model's requirements.
    unwanted = {"ray", "deepspeed", "mlflow", "sklearn", "xxhash", "h5py", "matplotlib"}
    assert not unwanted.intersection(imported)


def test_arrays_of_any_kind_are_taken():
    model, whole = untrained("pretrain"), np.round(100 * CLOUD)
    kinds = [whole.astype(t) for t in ("f2", "f4", ">f8", "i4")]
    kinds += [whole.tolist(), np.asfortranarray(whole), torch.tensor(whole, requires_grad=True)]
    np.testing.assert_allclose(model.embed(iter(kinds)), model.embed([whole] * 7), atol=1e-5)


def test_a_generator_may_reuse_its_buffer():
    model, clouds, buffer = untrained("pretrain"), [CLOUD, random_cloud(200, 1)], CLOUD.copy()
    refilled = (np.add(cloud, 0, out=buffer) for cloud in clouds)
    np.testing.assert_array_equal(model.embed(refilled), model.embed(clouds))


def test_up_axis_turns_the_cloud_upright():
    model = untrained("pretrain")
    x, y, z = CLOUD.T
    lying = np.stack([x, z, -y], 1)
    np.testing.assert_array_equal(model.embed([lying], up_axis="y"), model.embed([CLOUD]))
    assert not np.allclose(model.embed([lying]), model.embed([CLOUD]), atol=1e-3)


def test_more_tokens_read_more_points():
    model, seen = untrained("pretrain"), []
    model.encoder.tokenizer.register_forward_hook(lambda _, given, out: seen.append(given))
    assert np.isfinite(model.embed([random_cloud(3000)], tokens=300)).all()
    assert [(points.shape, tokens) for points, tokens in seen] == [((1, 2400, 3), 300)]


def test_a_classifier_names_its_most_probable_class():
    model, clouds = untrained("classify"), [random_cloud(99, seed) for seed in range(5)]
    probabilities = model.probabilities(clouds)
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
    assert model.predict(clouds) == [SHAPES[label] for label in probabilities.argmax(1)]
    assert not np.allclose(model.probabilities(clouds, votes=4), probabilities, atol=1e-4)


def test_every_point_gets_one_of_its_categorys_parts(monkeypatch):
    model, cloud = untrained("segment"), random_cloud(5000)
    holed = np.insert(cloud, [0, 7], [[np.nan, 0, 0], [0, np.inf, 0]], 0)
    post, slab, gaps = model.predict([cloud, cloud, holed], category=["post", "slab", "slab"])
    assert (set(post), set(slab), len(post)) == ({0, 1}, {2, 3}, 5000)
    np.testing.assert_array_equal(gaps, np.insert(slab, [0, 7], -1))
    monkeypatch.setattr("strumamba_dist.tasks.segment.model._LABELLED_AT_ONCE", 700)
    np.testing.assert_array_equal(model.predict([cloud], category="slab")[0], slab)


@pytest.mark.parametrize("tokens", [4, 300])
def test_interpolation_weighs_three_tokens_by_inverse_squared_distance(tokens):
    positions = torch.tensor([[[1.0, 0, 0], [0, 2, 0], [0, 0, 2], *[[9, 9, 9]] * (tokens - 3)]])
    features = torch.tensor([[[6.0], [12], [24], *[[1e3]] * (tokens - 3)]])
    points = torch.tensor([[[0.0, 0, 0], [0, 2, 0]]])
    # At the origin the weights are 1, 1/4 and 1/4.
    assert interpolation(points, positions).of(features).flatten().tolist() == pytest.approx(
        [10, 12]
    )


@pytest.mark.parametrize(
    ("task", "call", "message"),
    [
        ("pretrain", lambda m: m.embed(CLOUD), r"cloud 0 has the shape \(3,\)"),
        ("pretrain", lambda m: m.embed([CLOUD, CLOUD * np.nan]), "cloud 1 has no finite point"),
        ("pretrain", lambda m: m.embed([CLOUD[:0]]), "no finite point"),
        ("pretrain", lambda m: m.embed([CLOUD * 1e300]), "coordinates beyond"),
        ("pretrain", lambda m: m.embed([[[1, 2, 3], [4]]]), "unequal length"),
        ("pretrain", lambda m: m.embed(["scan.ply"]), "read_points"),
        ("pretrain", lambda m: m.embed("scan.ply"), "read_points"),
        ("pretrain", lambda m: m.embed([CLOUD], up_axis="w"), "up_axis=w"),
        ("pretrain", lambda m: m.embed([CLOUD], tokens=3), "tokens=3 .* from 4"),
        ("pretrain", lambda m: m.embed([CLOUD], tokens=10**9), "to 65,536"),
        ("pretrain", lambda m: m.embed([CLOUD], tokens=8.5), "whole number"),
        ("pretrain", lambda m: m.predict([CLOUD]), "no head"),
        ("classify", lambda m: m.predict([CLOUD], votes=0), "votes=0"),
        ("classify", lambda m: m.predict([CLOUD], category="post"), "for segmenters"),
        ("segment", lambda m: m.predict([CLOUD]), "category= is required: one of post, slab"),
        ("segment", lambda m: m.predict([CLOUD], category="sofa"), "no category 'sofa'"),
        ("segment", lambda m: m.predict([CLOUD], category=["post"] * 2), "one for each"),
        ("segment", lambda m: m.predict([CLOUD] * 2, category=["post"]), "one for each"),
        ("segment", lambda m: m.predict([CLOUD], category="post", votes=2), "for classifiers"),
    ],
)
def test_mistakes_are_named(task, call, message):
    with pytest.raises(sd.UserError, match=message):
        call(untrained(task))


@pytest.mark.parametrize(("device", "message"), [("gpu", "not a device"), ("cuda:99", "GPUs")])
def test_a_missing_device_is_named(device, message, tmp_path):
    with pytest.raises(sd.UserError, match=message):
        sd.load(saved(untrained("pretrain"), tmp_path), device)


def test_replays_pad_to_few_sizes_and_keep_earlier_results():
    captured = []

    def capture(function):
        """As a CUDA graph does, it keeps one output buffer."""
        output = torch.empty(0)
        captured.append(function)
        return lambda inputs: output.resize_as_(inputs["rows"]).copy_(function(inputs))

    replays, batches = Replays(capture), [torch.rand(count, 2) for count in (1, 2, 4, 3, 1, 7)]
    results = [replays.run("double", lambda rows: 2 * rows, rows, (1, 4, 8)) for rows in batches]
    assert len(captured) == 3
    assert all(torch.equal(result, 2 * rows) for result, rows in zip(results, batches, strict=True))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-3), (True, 0.15)])
def test_the_gpu_gives_the_cpus_embeddings(bf16, tolerance, tmp_path):
    folder = saved(untrained("pretrain"), tmp_path)
    clouds = [random_cloud(64, seed) for seed in range(200)] + [CLOUD]
    expected, model = (
        sd.load(folder, "cpu", bf16=False).embed(clouds),
        sd.load(folder, "cuda", bf16=bf16),
    )
    for count in (1, 5, 200, 201, 1):
        np.testing.assert_allclose(model.embed(clouds[:count]), expected[:count], atol=tolerance)
