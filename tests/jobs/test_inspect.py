import json
import os

import numpy as np
import pytest
from matplotlib.image import imread

from strumamba_dist import cli
from strumamba_dist.common.errors import UserError
from tests.data.sources import cloud, flip_byte, shard_files, write


def test_a_point_file_in_its_own_coordinates(tmp_path, capsys):
    points = cloud(0) + 4e6
    write(tmp_path / "a.npy", np.vstack([points, [np.nan, 0, 0]]))
    cli.inspect(str(tmp_path / "a.npy"), as_json=True, picture=str(tmp_path / "a.png"))
    facts = json.loads(capsys.readouterr().out)
    assert facts["points"] == 300
    assert [facts["bbox_min"], facts["bbox_max"]] == [list(points.min(0)), list(points.max(0))]
    assert imread(tmp_path / "a.png").std() > 0


def test_a_shard_set_is_summarised_and_verified(tmp_path, capsys):
    shard_set = shard_files(tmp_path, ["train/cat/a.npy", "train/dog/a.npy", "test/dog/a.npy"])
    cli.inspect(shard_set.url, as_json=True, picture=str(tmp_path / "a.png"))
    facts = json.loads(capsys.readouterr().out)
    assert (facts["samples"], facts["splits"]) == (3, {"train": 2, "test": 1})
    assert (facts["points"], facts["label_names"]) == (900, ["cat", "dog"])
    assert imread(tmp_path / "a.png").shape[:2] == (480, 480)
    for shard in shard_set.shards:
        flip_byte(tmp_path / "shards" / shard.tar_file, -1)
    with pytest.raises(UserError, match=r"(?s)train-\S+\.tar.*test-\S+\.tar"):
        cli.inspect(shard_set.url, as_json=True)


def test_names_are_printed_as_text(tmp_path, capsys):
    names = ["[bold]/a.npy", "\x1b[2J/a.npy", os.fsdecode(b"\xe9/a.npy")]
    cli.inspect(shard_files(tmp_path, names).url)
    assert "3 (\\x1b[2J, [bold], \\udce9)" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "message"), [("", "not shards"), ("b", "does not exist")])
def test_anything_else_is_a_clear_error(tmp_path, name, message):
    write(tmp_path / "a.npy", cloud(0))
    with pytest.raises(UserError, match=message):
        cli.inspect(str(tmp_path / name))
