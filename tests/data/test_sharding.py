import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.generated import write_generated_shapes
from strumamba_dist.data.readers import read_clouds
from strumamba_dist.data.samples import open_samples
from strumamba_dist.data.sharding import ShardConfig, write_shard_set
from strumamba_dist.data.sources import files as source_files
from tests.data.sources import (
    by_name,
    cloud,
    findings,
    folder_bytes,
    restored,
    shard_files,
    write,
    write_files,
)
from tests.support import CHECKOUT

SMALL_SHARDS = ShardConfig(shard_mb=0.1)


@pytest.fixture
def source(tmp_path):
    write_generated_shapes(tmp_path / "source", count=60, points=300, seed=0)
    return tmp_path / "source"


def never(function, tasks):
    pytest.fail("there should be no work")


def test_generated_shapes_fill_both_splits_and_need_no_second_sharding(source, tmp_path):
    shard_set = write_shard_set(source, tmp_path / "shards")
    assert np.bincount(open_samples(shard_set.url, "train").labels).tolist() == [8] * 6
    assert np.bincount(open_samples(shard_set.url, "test").labels).tolist() == [2] * 6
    write_generated_shapes(source, count=60, points=300, seed=0)
    write(source / "run" / "result.json", "{}")
    again = write_shard_set(source, tmp_path / "shards", ShardConfig(workers=3), never)
    assert again.fingerprint == shard_set.fingerprint


def test_the_bytes_depend_on_neither_task_order_nor_place(source, tmp_path):
    write(source / "train" / "box" / "bad.npy", b"not an array")
    write_shard_set(source, tmp_path / "a", SMALL_SHARDS)
    moved = shutil.copytree(source, tmp_path / "moved")
    write_shard_set(moved, moved / "inside", SMALL_SHARDS, lambda f, tasks: map(f, tasks[::-1]))
    assert folder_bytes(tmp_path / "a") == folder_bytes(moved / "inside")


def test_a_stack_sorted_by_class_is_dealt_among_the_shards(tmp_path):
    data = np.random.default_rng(0).random((2000, 1024, 3), np.float32)
    files = {"all.h5": {"data": data, "label": np.arange(2000) // 500}}
    shard_set = shard_files(tmp_path, files)
    assert np.mean([len(set(shard_set.read_index(s)["label"])) for s in shard_set.shards]) > 2.4
    samples = by_name(shard_set)
    assert len(samples) == shard_set.splits["train"] == 2000
    for number in (0, 63, 64, 1999):
        np.testing.assert_allclose(restored(samples[f"all.h5#{number}"]), data[number], atol=1e-6)


KILLED_JOB = """
import os, signal, sys
from strumamba_dist.data.sharding import ShardConfig, write_shard_set

def kill_before_the_third_account(event, arguments, accounts=[]):
    if event == "os.rename" and str(arguments[1]).endswith(".done"):
        accounts.append(arguments[1])
        if len(accounts) == 3:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_the_third_account)
write_shard_set(sys.argv[1], sys.argv[2], ShardConfig(shard_mb=0.1))
"""


def test_a_killed_job_cannot_be_trained_on_and_resumes(source, tmp_path):
    shards = tmp_path / "shards"
    killed = subprocess.run([sys.executable, "-c", KILLED_JOB, source, shards])
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(UserError, match="unfinished shard set"):
        open_samples(shards, "train")
    with pytest.raises(UserError, match="unfinished shard set, made from other settings"):
        write_shard_set(source, shards)
    done = []
    write_shard_set(source, shards, SMALL_SHARDS, lambda f, t: done.extend(t) or map(f, t))
    whole = write_shard_set(source, tmp_path / "whole", SMALL_SHARDS)
    assert done == list(range(2, len(whole.shards)))
    assert folder_bytes(shards) == folder_bytes(tmp_path / "whole")


def test_a_file_that_kills_its_worker_is_found_and_reported(source, tmp_path, monkeypatch):
    class Death(BaseException):
        """Like a crash, it passes every handler."""

    def read_or_die(url, *arguments):
        if url.endswith("000007.npy"):
            raise Death
        return read_clouds(url, *arguments)

    def retry(function, tasks):
        for task, _ in itertools.product(tasks, range(4)):
            with contextlib.suppress(Death):
                yield function(task)

    monkeypatch.setattr(source_files, "read_clouds", read_or_die)
    for _ in range(4):  # deaths of the whole job blame no file
        with pytest.raises(Death):
            write_shard_set(source, tmp_path / "shards")
    shard_set = write_shard_set(source, tmp_path / "shards", map_tasks=retry)
    assert shard_set.splits == {"train": 47, "test": 12}
    (finding,) = findings(tmp_path / "shards")
    assert finding["file"] == "train/cone/000007.npy"
    assert "kills the worker" in finding["reason"]


def test_existing_shards_are_replaced_only_on_request(source, tmp_path):
    shards = tmp_path / "shards"
    write_shard_set(source, shards, SMALL_SHARDS)
    write(shards / "my notes.md", "keep me")
    before = folder_bytes(shards)
    with pytest.raises(UserError, match=r"other settings.*overwrite=true"):
        write_shard_set(source, shards)
    write(source / "train" / "box" / "000000.npy", cloud(0).astype(np.float32))  # the same size
    with pytest.raises(UserError, match="other source files"):
        write_shard_set(source, shards, SMALL_SHARDS)
    assert folder_bytes(shards) == before
    write_shard_set(source, shards, ShardConfig(overwrite=True))
    write_shard_set(source, tmp_path / "fresh")
    assert folder_bytes(shards) == folder_bytes(tmp_path / "fresh") | {"my notes.md": b"keep me"}


@pytest.mark.parametrize(
    ("source_name", "destination", "message"),
    [
        ("source", "source", "not empty"),
        ("source", "photos", "not empty"),
        ("source", "photos/a.jpg", "is a file"),
        ("absent", "new", "does not exist"),
        ("photos", "new", r"no point files, only 1 \.jpg"),
        ("shards", "new", "already a shard set"),
    ],
)
def test_wrong_places_are_refused_before_any_work(tmp_path, source_name, destination, message):
    shard_files(tmp_path, ["a.npy"])
    write(tmp_path / "photos" / "a.jpg", b"photo")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=message):
        write_shard_set(
            tmp_path / source_name, tmp_path / destination, ShardConfig(overwrite=True), never
        )
    assert set(tmp_path.rglob("*")) == before


def test_bad_files_are_listed_and_the_rest_go_on(tmp_path):
    files = {f"{n}.npy": cloud(n) for n in range(20)}
    files["0.npy"][:7] = np.nan
    files |= {
        "empty.npy": b"",
        "pickle.npy": np.array([{}]),
        "huge.npy": cloud(0) * 1e40,
        "stack.npy": np.stack([cloud(0), cloud(1) * np.nan, cloud(2)]),
    }
    write_files(tmp_path / "source", files)
    (tmp_path / "source" / "link.npy").symlink_to("nowhere")
    (tmp_path / "source" / "loop").symlink_to(".")
    shard_set = write_shard_set(tmp_path / "source", tmp_path / "shards")
    assert shard_set.splits == {"train": 22}
    reasons = {finding["file"]: finding["reason"] for finding in findings(tmp_path / "shards")}
    causes = {
        "empty.npy": "empty",
        "pickle.npy": "pickled",
        "huge.npy": "limit",
        "link.npy": "no such file",
        "stack.npy#1": "no finite point",
    }
    assert reasons.keys() == causes.keys()
    assert all(cause in reasons[name] for name, cause in causes.items())
    assert "non-finite points dropped: 7" in shard_set.manifest.notes


@pytest.mark.parametrize("fix", ["file", "share"])
def test_too_many_bad_files_fail_the_job_until_mended(tmp_path, fix):
    with pytest.raises(UserError, match=r"(?s)1 of 2 files .* max_bad_share=0\.2.*b\.npy"):
        shard_files(tmp_path, {"a.npy": cloud(0), "b.npy": b"broken"})
    assert [finding["file"] for finding in findings(tmp_path / "shards")] == ["b.npy"]
    with pytest.raises(UserError, match="unfinished"):
        open_samples(tmp_path / "shards", "train")
    if fix == "file":
        assert shard_files(tmp_path, {"b.npy": cloud(1)}).splits == {"train": 2}
    else:
        assert shard_files(tmp_path, {}, max_bad_share=0.5).splits == {"train": 1}


def test_a_stack_counts_as_one_file_however_it_is_divided(tmp_path):
    files = {"a.npy": np.ones((1000, 512, 3), np.float32).cumsum(axis=1), "b.h5": b"cut short"}
    with pytest.raises(UserError, match="1 of 2 files"):
        shard_files(tmp_path, files)


def test_a_passing_outage_is_not_remembered(source, tmp_path):
    def while_unmounted(function, tasks):
        source.rename(tmp_path / "away")
        yield from map(function, tasks)
        (tmp_path / "away").rename(source)

    with pytest.raises(UserError, match="60 of 60 files"):
        write_shard_set(source, tmp_path / "shards", map_tasks=while_unmounted)
    assert write_shard_set(source, tmp_path / "shards").splits == {"train": 48, "test": 12}


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOTCONN])
def test_a_failing_mount_stops_sharding_and_drops_no_file(tmp_path, monkeypatch, code):
    source = write_files(tmp_path / "source", {"a.npy": cloud(0), "b.npy": cloud(1)})
    job, working = (source, tmp_path / "shards", ShardConfig(max_bad_share=1)), os.stat

    def failing(path, **options):
        if str(path).endswith("b.npy"):
            raise OSError(code, os.strerror(code))
        return working(path, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"cannot reach .*b\.npy"):
        patch.setattr(os, "stat", failing)
        write_shard_set(*job)
    assert write_shard_set(*job).splits == {"train": 2}


def test_losing_a_whole_split_fails_the_job(tmp_path):
    files = {f"train/{n}.npy": cloud(n) for n in range(9)} | {"test/a.npy": b"broken"}
    with pytest.raises(UserError, match="No sample of the test split"):
        shard_files(tmp_path, files)


def test_odd_names_stay_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [
        *("scan.v1.npy", "scan.v2.npy", "scan.v1.xyz", "a b.npy", "é 椅.npy", "line\nbreak.npy"),
        *("pipe:touch ran;.npy", "[ab]*.npy", "a::b.npy", "x" * 240 + ".npy"),
        os.fsdecode(b"latin-\xe9.npy"),
    ]
    write_files(tmp_path / "pipe:in [1]", names)
    shard_set = write_shard_set("pipe:in [1]", "pipe:out {0..1}*")
    shard_set.verify()
    samples = by_name(shard_set)
    assert sorted(samples) == sorted(names)
    for seed, name in enumerate(names):
        np.testing.assert_allclose(restored(samples[name]), cloud(seed), atol=1e-6)
    assert sorted(os.listdir()) == ["pipe:in [1]", "pipe:out {0..1}*"]


def test_the_drivers_memory_does_not_follow_the_file_count(tmp_path):
    class PlannedError(Exception):
        pass

    def stop(function, tasks):
        raise PlannedError

    def peak(count):
        source = write_files(tmp_path / f"{count}", ["0.npy"])
        for number in range(1, count):
            os.link(source / "0.npy", source / f"{number}.npy")
        tracemalloc.start()
        with pytest.raises(PlannedError):
            write_shard_set(source, tmp_path / f"{count}-shards", ShardConfig(shard_mb=4), stop)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    # A list of the names alone would take 60 bytes a file.
    assert peak(8000) - peak(800) < 20 * 7200


def test_a_later_setting_changes_no_sets_identity_until_it_is_used(tmp_path):
    class Later(ShardConfig):
        keep_colours: bool = False

    # Commit 416136b's digest of the default settings, for class folders `even` and `odd`.
    stored = json.loads((CHECKOUT / "tests/stored/formats-1/shards/job.json").read_text())
    for name in ("even", "odd"):
        write(tmp_path / "files" / name / "a.npy", cloud(0))
    first = write_shard_set(tmp_path / "files", tmp_path / "shards", Later())
    job = json.loads((tmp_path / "shards" / "job.json").read_text())
    assert job["settings"] == stored["settings"]
    assert write_shard_set(tmp_path / "files", first.url).fingerprint == first.fingerprint
    with pytest.raises(UserError, match="made from other settings"):
        write_shard_set(tmp_path / "files", first.url, Later(keep_colours=True))
