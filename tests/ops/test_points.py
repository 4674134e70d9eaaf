from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from strumamba_dist.ops import chamfer_distance, farthest_points, nearest_neighbours
from strumamba_dist.ops.chamfer.naive import chamfer_distance as plain_chamfer
from strumamba_dist.ops.sampling import naive as sampling
from strumamba_dist.ops.tensors import pairwise_squares
from tests.ops.support import (
    KERNELS,
    assert_near,
    every_backend,
    every_kernel,
    grid_points,
    needs_cpu,
    needs_gpu,
    randn,
    with_gradients,
)


def sorted_neighbours(queries, points, k):
    return pairwise_squares(queries.double(), points.double()).argsort(stable=True)[..., :k]


@every_backend
@pytest.mark.parametrize(("n", "count"), [(1, 1), (5, 9), (300, 12), (8200, 4)])
def test_sampling_breaks_ties_by_index_and_repeats_when_exhausted(backend, n, count):
    points = grid_points(2, n)
    want = sampling.farthest_points(points.double(), count)[0]
    assert torch.equal(farthest_points(points, count, backend), want)


@every_backend
def test_sampling_reaches_the_end_of_a_large_cloud(backend):
    points = grid_points(1, 8200)
    points[0, -1] = 1
    assert farthest_points(points, 2, backend).tolist() == [[0, 8199]]


@every_backend
@pytest.mark.parametrize(("q", "n", "k"), [(1, 1, 1), (5, 16, 4), (3, 600, 32), (2, 40, 40)])
def test_neighbours_are_sorted_and_break_ties_by_index(backend, q, n, k):
    queries, points = grid_points(2, q), grid_points(2, n, cells=6)
    got = nearest_neighbours(queries, points, k, backend)
    assert torch.equal(got, sorted_neighbours(queries, points, k))


@every_backend
def test_neighbours_are_exact_far_from_the_origin(backend):
    points = grid_points(1, 50, cells=16) + 1000
    got = nearest_neighbours(points[:, :4], points, 3, backend)
    assert torch.equal(got, sorted_neighbours(points[:, :4], points, 3))


@pytest.mark.parametrize(("q", "n"), [(64, 1024), (70, 3001), (2, 140_000)])
def test_neighbours_among_many_ties(q, n):
    points = grid_points(3, n, cells=12)
    got = nearest_neighbours(points[:, :q], points, 32)
    assert torch.equal(got, sorted_neighbours(points[:, :q], points, 32))


@needs_cpu
@settings(max_examples=60)
@given(n=st.integers(1, 900), share=st.floats(0, 1), cells=st.sampled_from([1, 3, 200]))
def test_the_cpu_is_exact_for_any_count(n, share, cells):
    torch.manual_seed(0)
    points, k = grid_points(2, n, cells), 1 + int(share**3 * (n - 1))
    queries = grid_points(2, 67, cells)
    assert torch.equal(
        nearest_neighbours(queries, points, k), sorted_neighbours(queries, points, k)
    )
    k = min(k, 100)
    assert torch.equal(farthest_points(points, k), farthest_points(points, k, "torch"))


@settings(max_examples=8)
@given(n=st.integers(6, 300), k=st.integers(1, 6), seed=st.integers(0, 99))
def test_backends_pick_the_same_points(n, k, seed):
    torch.manual_seed(seed)
    # Tenths are inexact, so near-ties fall as each backend's rounding makes them.
    points = (3 * randn(1, n, 3)).round() / 10
    for op in (
        partial(farthest_points, points),
        partial(nearest_neighbours, points[:, :5], points),
    ):
        assert all(torch.equal(op(k, kernel), op(k, "torch")) for kernel in KERNELS)


@every_backend
@pytest.mark.filterwarnings("ignore:invalid value")
def test_bad_points_give_valid_indices_and_a_nan_loss(backend):
    points = randn(1, 7, 3)
    points[0, 2], points[0, 5] = torch.nan, torch.inf
    assert set(farthest_points(points, 7, backend)[0].tolist()) <= set(range(7))
    assert nearest_neighbours(points, points, 7, backend).sort().values.tolist() == [
        [list(range(7))] * 7
    ]
    assert chamfer_distance(points, randn(1, 4, 3), backend).isnan().all()


@every_backend
@pytest.mark.parametrize(("n", "m"), [(1, 1), (32, 32), (37, 5), (3, 70)])
def test_chamfer_matches_the_definition(backend, n, m):
    inputs = {"predicted": randn(2, n, 3), "target": randn(2, 3, m).mT}
    got = with_gradients(partial(chamfer_distance, backend=backend), inputs)
    assert_near(got, with_gradients(plain_chamfer, inputs, torch.float64), 1e-5)


@every_kernel
def test_chamfer_backends_break_ties_alike(backend):
    inputs = {"predicted": grid_points(2, 40).bfloat16(), "target": grid_points(2, 35)}
    kernel, reference = (
        with_gradients(partial(chamfer_distance, backend=name), inputs)
        for name in (backend, "torch")
    )
    assert kernel["output 0"].dtype == torch.float32
    assert_near(kernel, reference, 1e-2)


@needs_gpu
@pytest.mark.parametrize(("batch", "n"), [(128, 1024), (32, 2048), (2, 70_001), (70_000, 33)])
def test_kernels_match_the_definitions_at_full_size(batch, n):
    points = (64 * randn(batch, n, 3)).round() / 255
    assert torch.equal(farthest_points(points, 64), farthest_points(points, 64, "torch"))
    search = partial(nearest_neighbours, points[:, :64], points, 32)
    assert torch.equal(search(), search("torch"))
    inputs = {"predicted": randn(batch, 32, 3), "target": points}
    want = with_gradients(partial(chamfer_distance, backend="torch"), inputs)
    assert_near(with_gradients(chamfer_distance, inputs), want, 1e-4)
