from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from strumamba_dist.ops import gated_scan, structural_scan
from strumamba_dist.ops.scan import plan
from strumamba_dist.ops.scan.naive import gated_scan as gated_definition
from strumamba_dist.ops.scan.naive import structural_scan as plain_scan
from tests.ops.support import (
    DEVICE,
    assert_near,
    every_backend,
    every_kernel,
    gated_inputs,
    needs_cpu,
    needs_gpu,
    randn,
    scan_inputs,
    with_gradients,
)


def check_scan(inputs, backend, reverse=False, limit=2e-5):
    want = with_gradients(partial(plain_scan, reverse=reverse), inputs, torch.float64)
    got = with_gradients(partial(structural_scan, reverse=reverse, backend=backend), inputs)
    assert_near(got, want, limit)


def check_gated(inputs, backend, limit=2e-5):
    want = with_gradients(gated_definition, inputs, torch.float64)
    got = with_gradients(partial(gated_scan, backend=backend), inputs)
    assert_near(got, want, limit)
    return got


def in_bfloat16(inputs, *names):
    return inputs | {name: inputs[name].bfloat16() for name in names}


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(plan, "LONGEST_KERNEL_CHUNK", 3)


@every_kernel
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 5, 67, 16), (1, 6, 33, 17), (1, 3, 5, 70)])
def test_scan_matches_the_definition(backend, reverse, shape):
    check_scan(scan_inputs(*shape), backend, reverse)


@every_kernel
@settings(max_examples=6)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(2, 9), st.integers(8, 70), st.integers(1, 20)),
    reverse=st.booleans(),
    tau=st.sampled_from([1e-3, 0.3, 2.0]),
)
def test_scan_matches_the_definition_at_any_size(backend, shape, reverse, tau):
    torch.manual_seed(0)
    check_scan(scan_inputs(*shape, tau), backend, reverse, limit=1e-4)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.usefixtures("short_chunks")
def test_the_gpus_chunks_join_up(reverse):
    inputs = scan_inputs(2, 8, 9, 5)
    assert plan.chunk_length(inputs["x"], 5) == 3
    check_scan(inputs, "triton", reverse)


@every_kernel
def test_huge_steps_survive_the_cancellation_in_the_gradients(backend):
    check_scan(scan_inputs(1, 24, 32, 16, tau=200.0), backend, limit=1e-3)


def test_tiny_steps_keep_their_accuracy():
    """Equal steps round alike, so a plain float32 loop drifts by about 1e-3 here."""
    tokens = 65536
    ones = torch.ones(1, tokens, 8, device=DEVICE)
    A = -torch.linspace(1, 4, 8, device=DEVICE)[None]
    h0 = torch.ones(1, 1, 8, device=DEVICE)
    y, h_last = structural_scan(0 * ones, ones / tokens / 3, A, ones[..., :1], ones[..., :1], h0)
    times = torch.arange(1, tokens + 1, device=DEVICE, dtype=torch.float64)[:, None] / tokens / 3
    exact = torch.exp(times * A)[None]
    assert_near({"y": y, "h": h_last}, {"y": exact, "h": exact[:, -1:]}, 1e-4)


@needs_cpu
@settings(max_examples=40)
@given(
    shape=st.tuples(
        st.integers(1, 3), st.integers(2, 140), st.integers(2, 230), st.integers(1, 35)
    ),
    absent=st.sets(st.sampled_from(["h0", "tau"])),
    reverse=st.booleans(),
)
def test_the_cpus_chunks_and_blocks_join_up(shape, absent, reverse):
    torch.manual_seed(0)
    check_gated(gated_inputs(*shape) | dict.fromkeys(absent), "numba", limit=1e-4)
    check_scan(scan_inputs(*shape), "numba", reverse)


@every_kernel
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("absent", [{}, {"h0": None, "tau": None}])
def test_gated_scan_matches_the_definition(backend, directions, absent):
    check_gated(gated_inputs(2, 5, 20, 16, directions) | absent, backend, limit=1e-4)


@pytest.mark.parametrize("absent", [{}, {"h0": None}])
@pytest.mark.usefixtures("short_chunks")
def test_the_gpus_gated_chunks_join_up(absent):
    check_gated(gated_inputs(1, 7, 65, 3) | absent, "triton")


@every_backend
def test_mixed_precision_under_autocast(backend):
    inputs = in_bfloat16(gated_inputs(1, 6, 64, 16), "x", "gate", "delta_logits", "B", "h0")
    with torch.autocast(DEVICE, torch.bfloat16):
        got = check_gated(inputs, backend, limit=2e-2)
    assert (got["output 0"].dtype, got["output 1"].dtype) == (torch.bfloat16, torch.float32)


@every_kernel
def test_bfloat16_steps(backend):
    inputs = in_bfloat16(scan_inputs(1, 6, 40, 16), "x", "delta", "B", "C", "h0")
    check_scan(inputs, backend, limit=1e-2)


@every_backend
def test_padding_changes_no_result(backend):
    inputs = gated_inputs(2, 6, 8, 4)
    inputs["delta_logits"][0, 4:] = inputs["delta_logits"][1] = -torch.inf
    padded = with_gradients(partial(gated_scan, backend=backend), inputs)
    assert all(result.isfinite().all() for result in padded.values())

    cut = {name: inputs[name][:1, :4] for name in ("x", "gate", "delta_logits", "B", "C")}
    y, h_last = gated_definition(**inputs | cut | {"h0": inputs["h0"][:1]})
    torch.testing.assert_close(padded["output 0"][:1, :4], y)
    torch.testing.assert_close(padded["output 1"], torch.cat([h_last, 2 * inputs["h0"][1:]]))


@every_kernel
@pytest.mark.parametrize("used", [0, 1])
def test_any_strides_and_an_unused_output(backend, used):
    inputs = {name: t.mT.contiguous().mT for name, t in scan_inputs(2, 4, 6, 3).items()}
    inputs["x"] = randn(2, 9, 6)[:, 3:7] if used else inputs["x"]
    before = {name: tensor.clone() for name, tensor in inputs.items()}

    def total(scan, **tensors):
        return scan(**tensors)[used].sum() + 0 * tensors["C"].sum()

    got = with_gradients(partial(total, partial(structural_scan, backend=backend)), inputs)
    assert_near(got, with_gradients(partial(total, plain_scan), inputs, torch.float64), 2e-5)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("batch", "tokens", "chunks"), [(128, 64, 1), (32, 128, 4), (1, 128, 8), (1, 65536, 132)]
)
def test_small_batches_are_cut_until_they_fill_an_h100(batch, tokens, chunks):
    x = torch.empty(batch, tokens, 768, device="meta")
    assert plan.ceil_div(tokens, plan.chunk_length(x, 16)) == chunks


@needs_gpu
@pytest.mark.parametrize("shape", [(128, 26, 768, 16), (2, 1031, 97, 40), (1, 8192, 64, 16)])
def test_kernels_at_full_size(shape):
    inputs = gated_inputs(*shape)
    check_gated(inputs, "triton", limit=2e-4)
    inputs = in_bfloat16(inputs, "x", "gate", "delta_logits", "B", "C", "h0")
    first = check_gated(inputs, "triton", limit=2e-2)
    torch.testing.assert_close(with_gradients(gated_scan, inputs), first, rtol=0, atol=0)


@needs_gpu
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of free GPU memory")
    one = in_bfloat16(scan_inputs(1, 512, 1024, 16), "x", "delta")
    many = {name: t if name == "A" else t.expand(4100, -1, -1) for name, t in one.items()}
    y, _ = structural_scan(**many | {"x": many["x"].contiguous()})
    assert y.numel() > 2**31
    assert torch.equal(y[-1], y[0])
