import hashlib
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.loader import training_batches
from strumamba_dist.data.samples import open_samples
from strumamba_dist.data.sharding.shard_set import ShardSet, is_shard_set
from tests.data.sources import by_name, cloud, flip_byte, restored, shard_files, write


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_the_stock_reader_sees_the_same_samples(sorted_set):
    ours = by_name(sorted_set)
    urls = [sorted_set.tar_url(shard) for shard in sorted_set.shards]
    stock = list(webdataset.WebDataset(urls, shardshuffle=False).decode())
    assert [row["json"]["name"] for row in stock] == list(ours)
    assert len({row["__key__"] for row in stock}) == 240
    for row in stock:
        sample = ours[row["json"]["name"]]
        assert row["points.npy"].dtype == np.float32
        np.testing.assert_array_equal(row["points.npy"], sample.points)
        np.testing.assert_array_equal(row["parts.npy"], sample.point_labels)
        assert row["json"]["label"] == sample.label


def test_the_documented_index_locates_the_points(sorted_set):
    folder = Path(sorted_set.url)
    shard = json.loads((folder / "manifest.json").read_text())["shards"]["train"][3]
    tar = (folder / f"{shard['name']}.tar").read_bytes()
    assert hashlib.sha256(tar).hexdigest() == shard["sha256"]
    row = np.load(folder / f"{shard['name']}.idx")[2]
    start = int(row["offset"] + row["points_at"])
    points = np.frombuffer(tar, "<f4", 3 * int(row["points"]), start).reshape(-1, 3)
    np.testing.assert_array_equal(points, open_samples(folder, "train").cloud(32)[0])


@settings(max_examples=25)
@given(
    counts=st.lists(st.integers(1, 700), min_size=1, max_size=5),
    offset=st.sampled_from([0.0, -1234.5, 4.5e6]),
)
def test_clouds_of_any_size_and_offset_come_back(tmp_path_factory, counts, offset):
    files = {f"{n}.npy": cloud(n, count) + offset for n, count in enumerate(counts)}
    samples = by_name(shard_files(tmp_path_factory.mktemp("any"), files, coordinates="lengths"))
    assert samples.keys() == files.keys()
    for name, points in files.items():
        np.testing.assert_allclose(restored(samples[name]), points, rtol=0, atol=1e-6)
        np.testing.assert_allclose(samples[name].points.mean(axis=0), 0, atol=1e-5)


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("tar", lambda path: os.truncate(path, 5632), "truncated"),  # between two samples
        ("tar", lambda path: flip_byte(path, 2000), "checksum"),
        ("tar", Path.unlink, "missing"),
        ("idx", lambda path: flip_byte(path, -1), "checksum"),
        ("idx", Path.unlink, "missing"),
    ],
)
def test_damage_is_named_by_verify_and_by_training(tmp_path, suffix, damage, message):
    shard_set = shard_files(tmp_path, [f"{n}.npy" for n in range(8)], shard_mb=0.04)
    shard_set.verify()
    name = f"{shard_set.shards[1].name}.{suffix}"
    damage(tmp_path / "shards" / name)
    with pytest.raises(UserError, match=f"{name} .*{message}"):
        shard_set.verify()
    with pytest.raises(UserError, match=f"{name} .*{message}") as caught:
        samples = open_samples(shard_set.url, "train")
        next(training_batches(samples, seed=0, global_batch=8, points=16))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2.*upgrade"),
        ('"cat"', '"cow"', "fingerprint"),
        ('"name": "train', '"name": "../train', "bad value at shards.train.0.name"),
        ('"notes"', '"notes', "not valid JSON"),
    ],
)
def test_an_edited_manifest_is_refused(tmp_path, old, new, message):
    shard_files(tmp_path, ["cat/1.npy", "dog/1.npy"])
    manifest = tmp_path / "shards" / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        ShardSet(tmp_path / "shards")


def test_another_tools_manifest_is_not_a_shard_set(tmp_path):
    write(tmp_path / "manifest.json", '{"files": []}')
    assert not is_shard_set(tmp_path)
    assert not is_shard_set(tmp_path / "manifest.json")
    with pytest.raises(UserError, match="not a shard set"):
        ShardSet(tmp_path)


def test_sharding_and_loading_import_no_heavy_library():
    code = (
        "import sys, strumamba_dist.jobs.shard, strumamba_dist.data.loader;"
        "print({'torch', 'ray', 'matplotlib', 'mlflow'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "set()", result.stderr
