"""What is written in a format is read back."""

from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.spec import AbstractBufferedFile
from hypothesis import given, settings
from hypothesis import strategies as st

from strumamba_dist.data.readers import ReadOptions, describe_file, read_chunks, read_points
from tests.data.readers.writers import (
    CLOUD_WRITERS,
    POLYGON_WRITERS,
    TRIANGLE_WRITERS,
    read_one,
    saved,
)

seeds = st.integers(0, 2**32)


def grid_points(seed, count):
    """Multiples of 1/64, which every format stores exactly."""
    return np.random.default_rng(seed).integers(-6400, 6400, (count, 3)) / 64


@pytest.mark.parametrize("name", CLOUD_WRITERS)
@settings(max_examples=10)
@given(seed=seeds, count=st.integers(1, 300), chunk=st.integers(1, 200))
def test_clouds(tmp_path_factory, name, seed, count, chunk):
    points, path = grid_points(seed, count), tmp_path_factory.mktemp("cloud") / name
    CLOUD_WRITERS[name](path, points)
    np.testing.assert_array_equal(read_points(path), points)
    options = ReadOptions(chunk_points=chunk, coordinates="lengths")
    chunks = [cloud.points for cloud in read_chunks(path, options)]
    np.testing.assert_array_equal(np.concatenate(chunks), points)
    assert max(map(len, chunks)) <= chunk or name.endswith(".glb")
    summary = describe_file(path)
    assert (summary["points"], summary["bbox_min"]) == (count, points.min(axis=0).tolist())


@pytest.mark.parametrize(
    "name", [name for name in CLOUD_WRITERS if not name.endswith(("las", "laz", "e57", "glb"))]
)
def test_points_that_are_not_finite_are_dropped_and_counted(tmp_path, name):
    points = grid_points(0, 20)
    bad = [0, 1, 2, 3, 7, 16, 17, 18, 19]  # whole chunks at both ends
    points[bad, 1] = [np.nan, np.inf, -np.inf] * 3
    CLOUD_WRITERS[name](tmp_path / name, points)
    cloud = read_one(tmp_path / name, chunk_points=4)
    np.testing.assert_array_equal(cloud.points, np.delete(points, bad, axis=0))
    assert cloud.dropped == describe_file(tmp_path / name)["dropped"] == len(bad)


class RangedFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        return Path(self.path).read_bytes()[start:end]


class RangedFileSystem(fsspec.AbstractFileSystem):
    """Serves local files by byte range, as an object store does."""

    protocol, root_marker = "ranged", "/"

    def _open(self, path, mode="rb", **_):
        return RangedFile(self, path, mode, block_size=512, size=Path(path).stat().st_size)


@pytest.mark.parametrize("name", CLOUD_WRITERS)
def test_clouds_from_a_remote_store(tmp_path, name):
    fsspec.register_implementation("ranged", RangedFileSystem, clobber=True)
    points = grid_points(0, 200)
    CLOUD_WRITERS[name](tmp_path / name, points)
    np.testing.assert_array_equal(read_points(f"ranged://{tmp_path / name}"), points)


@pytest.mark.parametrize("name", POLYGON_WRITERS | TRIANGLE_WRITERS)
@settings(max_examples=8)
@given(seed=seeds, sizes=st.lists(st.integers(3, 7), min_size=1, max_size=6))
def test_meshes_are_sampled_by_area(tmp_path_factory, name, seed, sizes):
    """Face i is a regular polygon at height i, so a point's height names its face."""
    sizes = np.array(sizes if name in POLYGON_WRITERS else [3] * len(sizes))
    radii = np.random.default_rng(seed).uniform(1, 3, len(sizes))
    vertices, faces = [], []
    for height, (size, radius) in enumerate(zip(sizes, radii, strict=True)):
        faces.append(list(range(len(vertices), len(vertices) + size)))
        angles = np.arange(size) * 2 * np.pi / size
        vertices += [[radius * np.cos(a), radius * np.sin(a), height] for a in angles]
    content = (POLYGON_WRITERS | TRIANGLE_WRITERS)[name](np.array(vertices), faces)
    path = saved(tmp_path_factory.mktemp("mesh") / name, content)

    points = read_points(path)
    face = np.rint(points[:, 2]).astype(int)
    areas = sizes * radii**2 * np.sin(2 * np.pi / sizes)
    np.testing.assert_allclose(np.bincount(face), 8192 * areas / areas.sum(), atol=2)
    assert np.all(np.hypot(points[:, 0], points[:, 1]) <= radii[face] + 1e-6)
    np.testing.assert_allclose(points[:, :2].mean(axis=0), 0, atol=0.08)
    np.testing.assert_array_equal(read_points(path), points)
    assert describe_file(path)["triangles"] == (sizes - 2).sum()
