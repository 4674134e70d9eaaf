import json
import shutil

import pytest

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.data.generated import write_generated_shapes
from strumamba_dist.jobs.training import train
from strumamba_dist.runs import lock
from strumamba_dist.runs.folder import RunFolder
from tests.support import MICRO, finish, start
from tests.train.runs import micro_config


def run(shapes, out, *overrides):
    return train(micro_config(shapes, f"out={out}", "launcher=process", *overrides))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    run(shapes, out)
    return out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.width=32", "model.width was 16, not 32"),
        ("seed=1", "seed was 0, not 1"),
        ("steps=2", "already at step 6"),
        ("data={other}", "the data is another set"),
    ],
)
def test_another_run_in_the_same_folder_is_refused(shapes, finished, tmp_path, change, message):
    from strumamba_dist.data.sharding import write_shard_set

    write_generated_shapes(tmp_path / "files", count=12, points=64, seed=1)
    write_shard_set(tmp_path / "files", tmp_path / "shards")
    before = contents(finished)
    with pytest.raises(UserError, match=message):
        run(shapes, finished, change.format(other=tmp_path / "shards"))
    assert contents(finished) == before


@pytest.mark.parametrize(
    ("key", "value"), [("model.token_order", "z"), ("augment.rotate", True), ("seed", 3)]
)
def test_a_key_that_the_stored_run_lacks_must_be_at_its_default(
    shapes, finished, tmp_path, key, value
):
    record = shutil.copytree(finished, tmp_path / "run") / "run.json"
    stored = json.loads(record.read_text())
    section, _, name = key.rpartition(".")
    del (stored["identity"][section] if section else stored["identity"])[name]
    record.write_text(json.dumps(stored))
    with pytest.raises(UserError, match=f"{key} was at its default, not {value}"):
        run(shapes, record.parent, f"{key}={value}", "steps=7")
    assert run(shapes, record.parent, "steps=7")["steps"] == 7


def test_a_folder_with_someone_elses_model_is_refused(shapes, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(UserError, match="already holds model"):
        run(shapes, tmp_path)


def test_a_second_job_at_once_is_refused(shapes, finished, tmp_path):
    keys = (f"data={shapes}", f"out={finished}", "launcher=process")
    with lock.exclusive(RunFolder(str(finished))):
        status, output = finish(start("pretrain", "tiny", *MICRO, *keys, cwd=tmp_path))
    assert status == 1 and output.startswith("error: another job is using")


def test_a_lease_in_an_object_store_holds_only_while_its_job_lives(bucket, monkeypatch):
    monkeypatch.setattr(lock, "_SECONDS_BETWEEN_RENEWALS", 0.5)
    folder = RunFolder(f"{bucket}/run")
    storage.write_bytes(folder.path("lock"), b"left by a killed job")
    with lock.exclusive(folder), pytest.raises(UserError, match="another job"):
        lock.exclusive(folder).__enter__()
    assert not storage.exists(folder.path("lock"))
