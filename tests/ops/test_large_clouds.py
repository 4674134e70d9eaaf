import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree

from strumamba_dist import read_points
from strumamba_dist.experiments.scaling.costs import uneven_scan
from strumamba_dist.ops import farthest_points, nearest_neighbours, sampling
from strumamba_dist.ops.buckets import kd_buckets
from strumamba_dist.ops.neighbours import cpu as neighbours_cpu
from strumamba_dist.ops.neighbours import gpu as neighbours_kernel
from strumamba_dist.ops.sampling.naive import farthest_points as exact_sampling
from strumamba_dist.ops.tensors import pairwise_squares, take
from tests.ops.support import every_kernel, grid_points, needs_gpu


def radius_ratio(points, count):
    """The covering radius of the op's picks over that of exact sampling."""
    cloud = points[0].cpu().numpy()
    picks = farthest_points(points, count)[0], exact_sampling(points, count)[0][0]
    got, exact = (KDTree(cloud[some.cpu()]).query(cloud)[0].max() for some in picks)
    return got / exact


def assert_exact(queries, points, k, backend):
    found = nearest_neighbours(queries, points, k, backend)
    distances = pairwise_squares(queries.double(), points.double())
    assert torch.equal(distances.gather(2, found), distances.sort().values[..., :k])
    assert (found.sort().values.diff() > 0).all()


@settings(max_examples=30)
@given(n=st.integers(1, 300), levels=st.integers(0, 5))
def test_buckets_hold_every_point_and_do_not_overlap(n, levels):
    points = grid_points(2, n)
    members, buckets = kd_buckets(points, levels)
    numbers = members.flatten(1)
    assert (numbers.sort().values == torch.arange(numbers.shape[1], device=numbers.device)).all()
    assert torch.equal(buckets.flatten(1, 2), take(points, numbers % n))
    apart = (buckets.amax(2)[:, :, None] <= buckets.amin(2)[:, None]).any(-1)
    assert (apart | apart.mT | torch.eye(2**levels, dtype=torch.bool, device=apart.device)).all()


@pytest.mark.parametrize(("points", "count"), [(16_384, 1024), (60_000, 600), (3000, 1500)])
def test_sampling_covers_an_uneven_scan(points, count):
    assert radius_ratio(uneven_scan(points, torch.device("cpu")), count) < 1.3


def test_sampling_spends_its_picks_on_the_few_sparse_buckets():
    points = torch.rand(1, 40_000, 3, generator=torch.Generator().manual_seed(0))
    points[:, 2000:] *= 1e-3
    assert radius_ratio(points, 1024) < 1.3


@pytest.mark.parametrize("name", ["room_scan1.pcd", "autzen_trim.laz"])
def test_sampling_covers_real_scans(real_data, name):
    cloud = read_points(real_data / "formats" / "large" / name)
    points = torch.from_numpy(cloud - cloud.mean(0)).float()[None]
    assert radius_ratio(points, len(cloud) // 16) < 1.3


@pytest.mark.parametrize("n", [1, 100, 700])
def test_sampling_more_than_there_are_takes_every_point(n):
    picks = farthest_points(torch.randn(2, n, 3), 1000)
    assert picks.shape == (2, 1000)
    assert all(np.array_equal(np.unique(row), np.arange(n)) for row in picks)


@every_kernel
def test_bucketed_sampling_is_the_same_on_every_backend_and_in_any_batch(monkeypatch, backend):
    monkeypatch.setattr(sampling, "MOST_EXACT_PICKS", 0)
    monkeypatch.setattr(sampling, "_FEWEST_PICKS_A_BUCKET", 2)
    points = grid_points(2, 99, cells=32)
    want = farthest_points(points, 9, "torch")
    assert torch.equal(farthest_points(points, 9, backend), want)
    assert torch.equal(farthest_points(points[1:], 9, backend), want[1:])


@every_kernel
@pytest.mark.parametrize(("q", "n", "k"), [(1, 1, 1), (3, 33, 33), (4, 1001, 32), (5, 260, 4)])
def test_neighbours_through_a_tree_are_exact(monkeypatch, backend, q, n, k):
    for name, value in {
        "FEWEST_TREE_QUERIES": 0,
        "FEWEST_TREE_POINTS": 0,
        "BUCKET_POINTS": 32,
    }.items():
        monkeypatch.setattr(neighbours_cpu, name, value)
    monkeypatch.setattr(neighbours_kernel, "MOST_PAIRS", 0)
    monkeypatch.setattr(neighbours_kernel, "BUCKET_POINTS", 32)
    assert_exact(grid_points(2, q, cells=20), grid_points(2, n, cells=16), k, backend)


@needs_gpu
def test_a_million_points_on_the_gpu():
    points = uneven_scan(1 << 20, torch.device("cuda"))
    centres = take(points, farthest_points(points, 1 << 16))
    found, want = (nearest_neighbours(centres.to(d), points.to(d), 32) for d in ("cuda", "cpu"))
    got, want = (take(points, i.cuda().flatten(1)).view(1, -1, 32, 3) for i in (found, want))
    torch.testing.assert_close(*((p - centres[:, :, None]).norm(dim=-1) for p in (got, want)))
