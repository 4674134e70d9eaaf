import os
import signal
from functools import partial

import pytest

from strumamba_dist import cli
from strumamba_dist.cluster.mapping import map_tasks
from strumamba_dist.common.errors import UserError
from strumamba_dist.data.generated import write_generated_shapes
from strumamba_dist.data.sharding import ShardConfig, write_shard_set
from strumamba_dist.jobs.shard import shard
from tests.data.sources import folder_bytes, write


@pytest.mark.usefixtures("ray_cluster")
def test_ray_and_local_workers_write_the_same_bytes_at_any_worker_count(tmp_path, capsys):
    source = tmp_path / "source"
    write_generated_shapes(source, count=60, points=300, seed=0)
    write(source / "train" / "box" / "bad.npy", b"broken")
    write_shard_set(source, tmp_path / "plain", ShardConfig(shard_mb=0.1))
    shard(source, tmp_path / "one", ShardConfig(shard_mb=0.1, workers=1))
    cli.shard(str(source), str(tmp_path / "two"), ["shard_mb=0.1", "workers=2"])
    shard(source, tmp_path / "local", ShardConfig(shard_mb=0.1, workers=2), use_cluster=False)
    assert folder_bytes(tmp_path / "local") == folder_bytes(tmp_path / "plain")
    assert folder_bytes(tmp_path / "one") == folder_bytes(tmp_path / "plain")
    assert folder_bytes(tmp_path / "two") == folder_bytes(tmp_path / "plain")
    summary = capsys.readouterr().out
    assert "60 (48 train, 12 test)" in summary
    assert "could not be read: 1, such as train/box/bad.npy" in summary


@pytest.mark.usefixtures("ray_cluster")
def test_a_killed_worker_is_replaced_and_a_full_disk_is_a_plain_error(tmp_path):
    on_ray = partial(map_tasks, on_ray=True, workers=None, retries=2)

    def dies_once(task):
        if task == 2 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return task

    def fills_the_disk(task):
        raise OSError("No space left on device")

    assert dict(on_ray(dies_once, range(20))) == {n: n for n in range(20)}
    assert (tmp_path / "died").exists()
    with pytest.raises(UserError, match=r"^a worker failed: No space left on device$"):
        list(on_ray(fills_the_disk, [0]))


@pytest.mark.parametrize(
    ("override", "message"),
    [("tile_sise=5", "did you mean tile_size"), ("tile_points=0", "greater"), ("up_axis=w", "'z'")],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        cli.shard(str(tmp_path), str(tmp_path / "shards"), [override])
    assert not list(tmp_path.iterdir())
