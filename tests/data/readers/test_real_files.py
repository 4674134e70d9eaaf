"""Files as real tools wrote them, against counts and boxes measured with other libraries."""

import json

import fsspec
import numpy as np
import pytest

from strumamba_dist.data.readers import (
    ReadOptions,
    count_clouds,
    describe_file,
    read_chunks,
    read_clouds,
    read_points,
)

IN_DEGREES = "las/epsg_4326.las"


@pytest.fixture(scope="module")
def files(real_data):
    folder = real_data / "formats"
    expected = json.loads((folder / "expected.json").read_text())
    assert len(expected) >= 36
    return {name: (folder / name, facts) for name, facts in expected.items()}


def test_summaries_match(files):
    for name, (path, facts) in files.items():
        summary = json.loads(json.dumps(describe_file(path)))
        assert summary["kind"] == facts["kind"], name
        if facts["kind"] == "points":
            assert summary["points"] == facts["finite_points"], name
        extent = np.subtract(facts["bbox_max"], facts["bbox_min"])
        for corner in ("bbox_min", "bbox_max"):
            assert np.all(np.abs(np.subtract(summary[corner], facts[corner])) <= 1e-6 * extent), (
                name
            )


def test_points_fill_the_box(files):
    for name, (path, facts) in files.items():
        points = read_points(path)
        assert points.shape == (facts.get("finite_points", 8192), 3), name
        assert points.dtype == np.float64
        if name != IN_DEGREES:
            extent = np.subtract(facts["bbox_max"], facts["bbox_min"])
            margins = [points.min(0) - facts["bbox_min"], facts["bbox_max"] - points.max(0)]
            assert np.all(margins >= -1e-6 * extent), name
            assert np.all(margins <= 0.05 * extent), name


def test_chunks_of_a_url_are_the_local_points(files):
    for name, (path, facts) in files.items():
        url = f"memory://real-files/{name}"
        fsspec.filesystem("memory").pipe_file(url, path.read_bytes())
        chunks = [chunk.points for chunk in read_chunks(url, ReadOptions(chunk_points=999))]
        np.testing.assert_array_equal(np.concatenate(chunks), read_points(path), name)
        assert facts["kind"] == "mesh" or max(map(len, chunks)) <= 999, name
    fsspec.filesystem("memory").rm("real-files", recursive=True)


def test_degrees_become_metres(files):
    path, _ = files[IN_DEGREES]
    # 0.02283 degrees of longitude and 0.01060 of latitude, at 31 degrees north.
    np.testing.assert_allclose(np.ptp(read_points(path), axis=0), [2180, 1175, 39.04], rtol=2e-3)
    assert describe_file(path)["units"]["horizontal"] == "degree"


def test_chairs_keep_their_parts(real_data):
    path = real_data / "chairs-parts" / "ply_data_test0.h5"
    clouds = list(read_clouds(path))
    assert count_clouds(path) == len(clouds) == 50
    assert set(np.concatenate([cloud.point_labels for cloud in clouds])) == {0, 1, 2, 3}
