"""Sources and shards on a real S3 server, on loopback."""

import gc
import itertools
import json
import logging
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import s3fs
from botocore.exceptions import EndpointConnectionError

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.data import order
from strumamba_dist.data.generated import write_generated_shapes
from strumamba_dist.data.loader import training_batches
from strumamba_dist.data.samples import open_samples
from strumamba_dist.data.sharding import ShardConfig, write_shard_set
from tests.data.sources import cloud, folder_bytes, write, write_files


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STRUMAMBA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "shards"


@pytest.fixture
def remote_set(sorted_set, bucket, cache):
    upload(Path(sorted_set.url), f"{bucket}/set")
    return f"{bucket}/set"


@pytest.fixture
def downloads(caplog):
    """How often the server has been asked for each tar."""
    caplog.set_level(logging.INFO, "werkzeug")
    return lambda: Counter(re.findall(r"GET \S+/(\S+\.tar) ", caplog.text))


def upload(folder, url):
    for path in folder.rglob("*.*"):
        storage.write_bytes(f"{url}/{path.relative_to(folder)}", path.read_bytes())


def batches(url, steps):
    stream = training_batches(open_samples(url, "train"), seed=0, global_batch=24, points=8)
    return itertools.islice(stream, steps)


def test_a_store_gets_the_same_bytes_as_a_disk(bucket, tmp_path):
    source = tmp_path / "source"
    write_generated_shapes(source, count=10, points=300, seed=0)
    write(source / "train" / "box" / "é [1]*.v2.xyz", cloud(0))
    write(source / "train" / "box" / "stack.h5", {"data": np.stack([cloud(1), cloud(2)])})
    write(source / "train" / "box" / "bad.npy", b"broken")
    upload(source, f"{bucket}/source")
    config = ShardConfig(shard_mb=0.1)
    write_shard_set(source, tmp_path / "local", config)
    remote = write_shard_set(f"{bucket}/source", f"{bucket}/source/shards", config)
    remote.verify()
    assert remote.splits == {"train": 11, "test": 2}
    written = {n: storage.read_bytes(f"{remote.url}/{n}") for n in storage.list_names(remote.url)}
    local = folder_bytes(tmp_path / "local")
    del written["job.json"], local["job.json"]  # it holds the source's modification times
    assert written == local
    assert write_shard_set(f"{bucket}/source", remote.url, config).splits == remote.splits
    with pytest.raises(UserError, match="already holds"):
        write_shard_set(source, remote.url, config)


def fail_one_read(monkeypatch, name, error):
    """Fail as s3fs does once its own retries are spent."""
    working, errors = s3fs.S3File.read, [error]

    def failing(file, *arguments):
        if file.path.endswith(name) and errors:
            raise errors.pop()
        return working(file, *arguments)

    monkeypatch.setattr(s3fs.S3File, "read", failing)


@pytest.mark.parametrize("name", ["b.xyz", "c.h5", "d.npz"])  # zipfile hides an OSError
def test_an_outage_stops_sharding_and_drops_no_file(bucket, tmp_path, monkeypatch, name):
    source = write_files(tmp_path, {"a.npy": cloud(0), "b.xyz": cloud(1), "c.h5": {"pc": cloud(2)}})
    np.savez(source / "d.npz", points=cloud(3))
    upload(source, f"{bucket}/source")
    outage = EndpointConnectionError(endpoint_url=bucket) if name == "b.xyz" else OSError("503")
    fail_one_read(monkeypatch, name, outage)
    job = (f"{bucket}/source", f"{bucket}/shards", ShardConfig(max_bad_share=1))
    with pytest.raises(OSError, match=f"cannot reach {bucket}/source/{name}") as stopped:
        write_shard_set(*job)
    shard_set = write_shard_set(*job)
    assert shard_set.splits == {"train": 4}
    del stopped, outage  # they hold the first attempt's open tar, which must not be uploaded now
    gc.collect()
    shard_set.verify()


def test_an_outage_is_not_blamed_on_part_labels(bucket, tmp_path, monkeypatch):
    upload(write_files(tmp_path, {"a.npy": cloud(0), "a.seg": "1\n" * 300}), f"{bucket}/source")
    working = storage.read_bytes

    def failing(url):
        if url.endswith(".seg"):
            raise OSError("503")
        return working(url)

    monkeypatch.setattr(storage, "read_bytes", failing)
    with pytest.raises(OSError, match=r"cannot reach .*a\.seg"):
        write_shard_set(f"{bucket}/source", tmp_path / "shards")


def test_a_folder_made_in_a_console_is_empty(s3, bucket):
    s3.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key="shards/")
    assert storage.list_names(f"{bucket}/shards") == []


def test_training_reads_whole_shards_through_a_bounded_cache(
    sorted_set, remote_set, cache, downloads, monkeypatch
):
    monkeypatch.setattr(order, "WINDOW_SHARDS", 3)
    limit = 12 * sorted_set.shards[0].bytes
    monkeypatch.setenv("STRUMAMBA_CACHE_GB", str(limit / 2**30))
    for remote, local in zip(batches(remote_set, 20), batches(sorted_set.url, 20), strict=True):
        for key, values in local.items():
            np.testing.assert_array_equal(remote[key], values)
        assert len(list(cache.glob("*.tar"))) <= 12
    assert len(downloads()) == 24
    assert 24 < downloads().total() <= 2 * 24 + 3  # two epochs, and one window ahead


def test_a_cache_smaller_than_a_window_still_downloads_once(remote_set, downloads, monkeypatch):
    monkeypatch.setenv("STRUMAMBA_CACHE_GB", "0")
    assert sum(len(batch["ids"]) for batch in batches(remote_set, 20)) == 480
    assert list(downloads().values()) == [1] * 24


RANK = """
import sys
from strumamba_dist.data.loader import training_batches
from strumamba_dist.data.samples import open_samples

samples, rank = open_samples(sys.argv[1], "train"), int(sys.argv[2])
batches = training_batches(samples, seed=0, global_batch=240, points=8, rank=rank, world_size=2)
print(next(batches)["ids"].tolist())
"""


def test_ranks_on_one_machine_download_each_shard_once(remote_set, downloads):
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, remote_set, rank], stdout=subprocess.PIPE)
        for rank in "01"
    ]
    ids = [index for rank in ranks for index in json.loads(rank.communicate()[0])]
    assert sorted(ids) == list(range(240))
    assert list(downloads().values()) == [1] * 24


def test_a_damaged_remote_shard_is_named_and_not_cached(sorted_set, remote_set, cache):
    shard = sorted_set.shards[1]
    storage.write_bytes(f"{remote_set}/{shard.tar_file}", bytes(shard.bytes))
    with pytest.raises(UserError, match=f"{remote_set}/{shard.tar_file} does not match"):
        list(open_samples(remote_set, "train").read(np.arange(240)))
    kept = [path.stem for path in cache.iterdir() if path.suffix != ".lock"]
    assert kept == [sorted_set.shards[0].sha256]


def test_the_cache_heals(remote_set, cache):
    expected, _ = open_samples(remote_set, "train").cloud(0)
    (copy,) = cache.glob("*.tar")
    write(copy, bytes(copy.stat().st_size))
    write(cache / "zz.partial", b"left by a killed process")
    with pytest.raises(UserError, match="has been removed"):
        open_samples(remote_set, "train").cloud(0)
    np.testing.assert_array_equal(open_samples(remote_set, "train").cloud(0)[0], expected)
    assert not list(cache.glob("*.partial"))


def test_a_missing_bucket_is_a_clear_error(s3, tmp_path):
    write(tmp_path / "source" / "a.npy", cloud(0))
    with pytest.raises(UserError, match="s3://absent/source does not exist"):
        write_shard_set("s3://absent/source", tmp_path / "shards")
    with pytest.raises(UserError, match="cannot write to s3://absent/shards"):
        write_shard_set(tmp_path / "source", "s3://absent/shards")


def test_the_launch_script_shards_from_store_to_store_on_ray(bucket, tmp_path):
    write_generated_shapes(f"{bucket}/source", count=10, points=300, seed=0)
    script = Path(__file__).parents[2] / "launch" / "shard.py"
    command = [sys.executable, script, f"{bucket}/source", f"{bucket}/shards", "shard_mb=0.1"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "10 (8 train, 2 test)" in result.stdout
