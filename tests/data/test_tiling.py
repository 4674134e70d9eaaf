import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.readers import Cloud, read_points
from strumamba_dist.data.sharding import ShardConfig, write_shard_set
from strumamba_dist.data.sources import tiling
from tests.data.sources import by_name, cloud, findings, restored, shard_files


@settings(max_examples=60)
@given(
    count=st.integers(1, 1500),
    grain=st.sampled_from([1e-9, 1.0, 100.0]),  # coarse grains make ties, and equal points
    size=st.sampled_from([None, 0.7, 50.0]),
    most=st.sampled_from([None, 7, 100, 5000]),
    in_memory=st.sampled_from([64, 1 << 20]),
)
def test_every_point_lands_in_one_tile_within_the_limits(count, grain, size, most, in_memory):
    points = np.round(cloud(count, count) / grain) * grain + 1e6
    whole = Cloud(points, rows=range(count), attributes={"twice": 2 * np.arange(count)})
    chunks = map(whole.select, np.array_split(np.arange(count), 3))
    with patch.object(tiling, "POINTS_IN_MEMORY", in_memory):
        tiles = list(tiling.cut_tiles(chunks, ShardConfig(tile_size=size, tile_points=most)))
    assert sorted(np.concatenate([tile.rows for tile in tiles])) == list(range(count))
    for tile in tiles:
        np.testing.assert_array_equal(tile.points, points[tile.rows])
        np.testing.assert_array_equal(tile.attributes["twice"], 2 * tile.rows)
        assert 1 <= len(tile.points) <= (most or count)
        assert not size or len(np.unique(np.floor(tile.points[:, :2] / size), axis=0)) == 1
    if size and not most:
        assert len(tiles) == len(np.unique(np.floor(points[:, :2] / size), axis=0))


def test_tiles_by_count_are_even_and_compact():
    points = np.random.default_rng(0).random((10_000, 3)) * [100, 100, 1]
    tiles = [t.points for t in tiling.cut_tiles([Cloud(points)], ShardConfig(tile_points=1024))]
    assert [len(tile) for tile in tiles] == [1000] * 10
    assert max(np.ptp(tile, axis=0).max() for tile in tiles) < 55


def test_memory_does_not_follow_the_size_of_a_scan(monkeypatch):
    monkeypatch.setattr(tiling, "POINTS_IN_MEMORY", 50_000)
    chunks = (Cloud(cloud(seed, 50_000)) for seed in range(40))  # 48 MB
    tracemalloc.start()
    count = sum(len(t.points) for t in tiling.cut_tiles(chunks, ShardConfig(tile_points=8192)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2_000_000
    assert peak < 20e6


def test_a_tile_past_the_limit_is_refused():
    config = ShardConfig(tile_size=1000, max_points=200)
    with pytest.raises(UserError, match="300 points in one tile"):
        list(tiling.cut_tiles([Cloud(cloud(0) + 500)], config))


def test_tiles_keep_their_origins_and_small_ones_are_reported(tmp_path):
    corner = np.array([4_000_000, 500_000, 0])
    points = np.vstack([np.random.default_rng(0).random((900, 3)) * [30, 10, 2], [[95, 5, 0]]])
    files = {"scan.npy": points + corner}
    tiles = by_name(shard_files(tmp_path, files, tile_size=10, min_points=2, chunk_points=100))
    assert {name: (tile.source, tile.tile) for name, tile in tiles.items()} == {
        f"scan.npy@{n}": ("scan.npy", n) for n in range(3)
    }
    for tile in tiles.values():
        inside = points[points[:, 0] // 10 == tile.tile]
        np.testing.assert_allclose(restored(tile) - corner, inside, atol=1e-6)
    assert findings(tmp_path / "shards") == [
        {"kind": "small", "file": "scan.npy@3", "reason": "it has 1"}
    ]


def test_thinning_keeps_points_with_their_labels(tmp_path):
    files = {"a.npy": cloud(0), "a.seg": np.arange(300)}
    sample = by_name(shard_files(tmp_path, files, keep_points=50))["a.npy"]
    assert len(set(sample.point_labels)) == 50
    np.testing.assert_allclose(restored(sample), cloud(0)[sample.point_labels], atol=1e-6)


@pytest.mark.parametrize(("file", "size"), [("autzen_trim.laz", 50), ("room_scan1.pcd", 2)])
def test_real_scans(real_data, tmp_path, file, size):
    source = real_data / "formats" / "large" / file
    shard_set = write_shard_set(source, tmp_path, ShardConfig(tile_size=size, tile_points=4096))
    tiles = [restored(sample) for sample in by_name(shard_set).values()]
    assert max(len(tile) for tile in tiles) <= 4096
    np.testing.assert_allclose(
        np.sort(np.concatenate(tiles), axis=0), np.sort(read_points(source), axis=0), 0, 1e-4
    )
