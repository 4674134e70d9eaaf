"""The ops that have a CPU kernel and, on a GPU, run as their definitions."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from strumamba_dist.ops import use_backend
from strumamba_dist.ops.buckets import kd_buckets
from strumamba_dist.ops.channel_map import channel_map
from strumamba_dist.ops.linear import linear
from strumamba_dist.ops.neighbour_mean import neighbour_mean
from strumamba_dist.ops.noise import uniform
from strumamba_dist.ops.norm import add_and_norm, layer_norm, norm_and_relu
from strumamba_dist.ops.offset_terms import offset_terms
from strumamba_dist.ops.patch_features import PointNetWeights, patch_features
from strumamba_dist.ops.pooled_linear import pooled_linear
from strumamba_dist.ops.svm import fit_svm
from tests.ops.support import assert_near, with_gradients

randn = torch.randn
sizes = st.tuples(st.integers(1, 3), st.integers(1, 150), st.integers(3, 100), st.integers(1, 35))


def cases(batch, rows, width, other):
    """For each op, a function and the inputs that have gradients. `x` is a slice."""
    x = 3 + randn(batch, rows, 2 * width)[..., :width]
    affine = {"weight": randn(width), "bias": randn(width)}
    dense = {"x": x, "weight": randn(other, width), "bias": randn(other)}
    nearest = torch.randint(rows, (batch, other, 3))
    positions = randn(batch, rows, 3), randn(batch, other, 3)

    def terms(first, bias, second):
        return offset_terms(*(p.to(first.dtype) for p in positions), first, bias, second)

    return {
        "linear": (linear, dense),
        "pooled linear": (pooled_linear, dense),
        "plain norm": (partial(layer_norm, weight=None, bias=None), {"x": x}),
        "sum and norm": (add_and_norm, {"x": x, "added": randn(x.shape), **affine}),
        "norm alone": (partial(add_and_norm, added=None), {"x": x, **affine}),
        "norm and relu": (partial(norm_and_relu, shared=None), {"x": x, **affine}),
        "shared norm": (norm_and_relu, {"x": x, "shared": randn(batch, 1, width), **affine}),
        "channel map": (channel_map, {"x": x, "scale": randn(width), "bias": randn(width)}),
        "neighbour mean": (
            partial(neighbour_mean, neighbours=nearest),
            {"features": x, "weights": randn(nearest.shape)},
        ),
        "offset terms": (terms, {"first": randn(20, 3), "bias": randn(20), "second": randn(4, 5)}),
    }


every_op = pytest.mark.parametrize("name", cases(1, 1, 1, 1))


def definition(function, inputs):
    with use_backend("torch"):
        return with_gradients(function, inputs, torch.float64)


@every_op
@settings(max_examples=15)
@given(size=sizes)
def test_a_kernel_matches_its_definition_at_any_size(name, size):
    torch.manual_seed(0)
    function, inputs = cases(*size)[name]
    assert_near(with_gradients(function, inputs), definition(function, inputs), 1e-4)


@pytest.mark.parametrize("name", ["linear", "sum and norm", "channel map", "neighbour mean"])
def test_bfloat16_costs_only_its_rounding(name):
    function, inputs = cases(2, 37, 50, 9)[name]
    first = next(iter(inputs))
    inputs[first] = inputs[first].bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        got = with_gradients(function, inputs)
    assert_near(got, definition(function, inputs), 1e-2)


def test_bfloat16_is_rounded_as_pytorch_rounds_it():
    # Halfway cases, and a NaN whose bits would carry over into its sign.
    bits = torch.tensor([0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x7FFFFFFF, 0x7F800000])
    values = torch.cat([bits.int().view(torch.float32), randn(500)])
    ones = torch.ones(1, 1, 1, dtype=torch.bfloat16)
    got = neighbour_mean(ones, values.view(1, -1, 1), torch.zeros(1, len(values), 1).long())
    torch.testing.assert_close(got.flatten(), values.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["pooled linear", "shared norm", "channel map"])
@pytest.mark.parametrize("row", [0, 20])
def test_a_nan_reaches_its_own_sample_and_no_other(name, row):
    function, inputs = cases(2, 21, 19, 5)[name]
    inputs["x"][0, row, 4] = torch.nan
    assert function(**inputs).isnan().flatten(1).any(1).tolist() == [True, False]


@settings(max_examples=25)
@given(n=st.integers(1, 400), levels=st.integers(0, 6), cells=st.sampled_from([2, 50]))
def test_buckets_break_ties_as_their_definition_does(n, levels, cells):
    torch.manual_seed(0)
    points = torch.randint(cells, (2, n, 3)) * randn(2, n, 3).sign()
    with use_backend("torch"):
        want = kd_buckets(points, levels)
    torch.testing.assert_close(kd_buckets(points, levels), want, rtol=0, atol=0)


def point_net(n, width):
    shapes = [(n, 3), n, n, n, (2 * n, n), 2 * n, (4 * n, 2 * n), 4 * n, (4 * n, n), 4 * n, 4 * n]
    return PointNetWeights(*map(randn, [*shapes, (width, 4 * n), width]))


@settings(max_examples=30)
@given(n=st.integers(2, 40), width=st.integers(1, 100), points=st.integers(1, 70))
@torch.no_grad()
def test_the_fused_point_net_matches_its_definition_and_keeps_a_nan(n, width, points):
    torch.manual_seed(0)
    offsets, weights = randn(2, 5, points, 3), point_net(n, width)
    want = patch_features(offsets.double(), PointNetWeights(*map(torch.Tensor.double, weights)))
    assert_near({"features": patch_features(offsets, weights)}, {"features": want}, 1e-4)
    offsets[1, 3, points // 2, 1] = torch.nan
    assert patch_features(offsets, weights).isnan().any(2).nonzero().tolist() == [[1, 3]]


@settings(max_examples=20)
@given(samples=st.integers(3, 400), width=st.integers(1, 70), overlap=st.sampled_from([0.1, 3]))
def test_the_svm_reaches_scikit_learns_weights(samples, width, overlap):
    torch.manual_seed(0)
    labels = torch.arange(samples) % 3
    features = randn(3, width)[labels] + overlap * randn(samples, width)
    signs = 2 * (labels == torch.arange(3)[:, None]) - 1
    with use_backend("torch"):
        want = fit_svm(features, signs, 0.012)
    assert_near({"weights": fit_svm(features, signs, 0.012)}, {"weights": want}, 1e-3)


def test_the_noise_is_exactly_its_definitions():
    seeds = torch.randint(2**32, (10_000,))[::2]
    with use_backend("torch"):
        want = uniform(seeds, 2**32 - 5, 2, 3)
    assert torch.equal(uniform(seeds, 2**32 - 5, 2, 3), want)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_norms_bias_gradient_adds_up_over_many_bfloat16_rows(backend):
    x, bias = randn(1, 5000, 8).bfloat16(), torch.zeros(8, requires_grad=True)
    with use_backend(backend):
        layer_norm(x, torch.ones(8), bias).sum().backward()
    assert bias.grad.tolist() == [5000] * 8
