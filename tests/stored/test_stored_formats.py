"""What an earlier release wrote still opens, answers and resumes as it did then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from strumamba_dist.common.settings import StoredDocument
from strumamba_dist.data.samples import open_samples
from strumamba_dist.data.sharding.format import FORMAT_NAME, FORMAT_VERSION
from strumamba_dist.data.sharding.shard_set import ShardSet
from tests.stored import write

FOLDERS = sorted(Path(__file__).parent.glob("formats-*"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_every_current_format_has_a_sample():
    import strumamba_dist.jobs.training  # noqa: F401  (it imports every kind of document)

    files = (file for folder in FOLDERS for file in folder.rglob("*.json"))
    documents = (json.loads(file.read_text()) for file in files)
    stored = {(document.get("format"), document.get("version")) for document in documents}
    fields = [document.model_fields for document in StoredDocument.__subclasses__()]
    current = {(own["format"].default, own["version"].default) for own in fields}
    assert len(current) >= 4 and current | {(FORMAT_NAME, FORMAT_VERSION)} <= stored


def test_shards_give_the_same_points_in_the_same_order(expected):
    ShardSet("shards").verify()
    assert write.shard_contents() == expected["shards"]
    sample = open_samples("shards", "test").sample(0)
    np.testing.assert_allclose(sample.points + sample.origin, write.cloud(6), rtol=0, atol=1e-6)


@pytest.mark.parametrize("run", write.RUNS)
def test_a_model_gives_the_same_answers(expected, run):
    np.testing.assert_allclose(write.answers(run), expected[run]["answers"], atol=1e-4)


@pytest.mark.parametrize("run", write.RUNS)
def test_a_run_resumes_to_the_same_losses(expected, run, capsys):
    np.testing.assert_allclose(write.resumed_losses(run), expected[run]["losses"], rtol=1e-3)
    assert f"Resuming from step {write.STORED_STEPS}" in capsys.readouterr().out
