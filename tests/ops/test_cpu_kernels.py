"""What all the CPU kernels share: threads, and their cache on disk."""

import os
import shutil
from functools import partial

import pytest
import torch

from strumamba_dist import ops
from tests.ops.support import gated_inputs, needs_cpu, randn, with_gradients
from tests.ops.test_layers import cases
from tests.support import CHECKOUT, finish, start, succeed

pytestmark = needs_cpu

# Prints the picks, and how many functions Numba compiled.
SAMPLE = """
import torch
from numba.core import event
from strumamba_dist import ops
with event.install_recorder("numba:compile") as compiled:
    print(ops.farthest_points(torch.arange(30.0).view(1, 10, 3), 3).tolist(), bool(compiled.buffer))
"""
COMPILED, LOADED = (f"[[0, 9, 4]] {compiled}" for compiled in (True, False))


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def test_no_result_depends_on_the_number_of_threads(threads):
    layers = cases(5, 150, 40, 9)
    del layers["linear"], layers["pooled linear"]  # oneDNN makes no such promise
    points = randn(5, 700, 3)
    work = [
        *layers.values(),
        (ops.gated_scan, gated_inputs(5, 70, 200, 4)),
        (ops.chamfer_distance, {"predicted": points, "target": randn(5, 40, 3)}),
    ]

    def results():
        picks = ops.farthest_points(points, 20), ops.nearest_neighbours(points, points, 8)
        return [with_gradients(*each) for each in work], picks

    alone = results()
    threads(3)
    torch.testing.assert_close(results(), alone, rtol=0, atol=0)


def test_a_sequences_scan_does_not_depend_on_its_batch():
    inputs = gated_inputs(3, 70, 40, 4)
    last = inputs | {
        name: inputs[name][2:] for name in ("x", "gate", "delta_logits", "B", "C", "h0")
    }
    for together, alone in zip(ops.gated_scan(**inputs), ops.gated_scan(**last), strict=True):
        assert torch.equal(together[2:], alone)


def sample(cache, ranks=1, cwd=CHECKOUT, **variables):
    """With no C compiler to be found."""
    variables |= {"STRUMAMBA_CACHE": cache, "PATH": ""}
    processes = [start(cwd=cwd, program=("-c", SAMPLE), **variables) for _ in range(ranks)]
    return sorted(finish(process)[1].strip() for process in processes)


def test_ranks_compile_once_between_them_and_again_after_damage_or_an_upgrade(tmp_path):
    cache = tmp_path / "cache"
    package = shutil.copytree(CHECKOUT / "strumamba_dist", tmp_path / "strumamba_dist")
    installed = {path for path in package.rglob("*") if path.is_file()}
    run = partial(sample, cache, cwd=tmp_path, PYTHONDONTWRITEBYTECODE=1)
    assert run(ranks=3) == [LOADED, LOADED, COMPILED]
    assert {path for path in package.rglob("*") if path.is_file()} == installed

    (kept,) = (path for path in cache.glob("kernels/*") if path.suffix != ".lock")
    kept.write_bytes(kept.read_bytes()[:1000])
    assert run() == [COMPILED]
    with (package / "ops" / "simd" / "points.py").open("a") as source:
        source.write("# A change outside the kernel's own file.\n")
    assert run() == [COMPILED]


def test_a_kernel_runs_with_nowhere_to_write_and_on_the_plainest_processor(tmp_path):
    # Files stand where the folders would go, which stops even root.
    for name in ("cache", f"strumamba-{os.getuid()}"):
        (tmp_path / name).touch()
    assert sample(tmp_path / "cache", TMPDIR=tmp_path, NUMBA_CPU_NAME="generic") == [COMPILED]


def test_the_point_net_is_right_without_wide_registers():
    name = "test_the_fused_point_net_matches_its_definition_and_keeps_a_nan"
    test = f"tests/ops/test_layers.py::{name}"
    output = succeed(test, program=("-m", "pytest"), cwd=CHECKOUT, NUMBA_CPU_NAME="generic")
    assert "1 passed" in output
