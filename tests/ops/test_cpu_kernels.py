"""What all the CPU kernels share: threads, and their cache on disk."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import strumamba_dist
from strumamba_dist import ops
from tests.ops.support import gated_inputs, needs_cpu, randn, with_gradients
from tests.ops.test_layers import cases
from tests.support import finish, start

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


@pytest.fixture
def read_only_install(tmp_path):
    """Runs the sample. Files stand where the cache's folders would go, which stops even root."""
    package = tmp_path / "strumamba_dist"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(strumamba_dist.__file__).parent, package, ignore=ignored)
    for folder in [path for path in package.rglob("*") if path.is_dir()]:
        (folder / "__pycache__").touch()

    def run(home, ranks=1):
        variables = {"HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": "", "PATH": ""}
        processes = [start(cwd=tmp_path, program=("-c", SAMPLE), **variables) for _ in range(ranks)]
        return sorted(finish(process)[1].strip() for process in processes)

    return package, run


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's cache folder")
def test_ranks_compile_once_between_them_and_again_after_an_upgrade(read_only_install, tmp_path):
    package, run = read_only_install
    assert run(tmp_path / "home", ranks=3) == [LOADED, LOADED, COMPILED]
    with (package / "ops" / "simd" / "points.py").open("a") as source:
        source.write("# A change to a file that Numba does not watch.\n")
    assert run(tmp_path / "home") == [COMPILED]


def test_kernels_run_with_nowhere_to_write(read_only_install, tmp_path):
    (tmp_path / "file").touch()
    assert read_only_install[1](tmp_path / "file") == [COMPILED]
