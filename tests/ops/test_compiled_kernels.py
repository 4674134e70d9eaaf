"""The kernels as real machine code, which needs no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from strumamba_dist import ops
from strumamba_dist.ops.scan import plan


@pytest.fixture(scope="module")
def compiled():
    # A process that interprets kernels cannot compile them.
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.ops.compile_kernels"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
    )
    return json.loads(output)


def launched_kernels():
    source = "".join(path.read_text() for path in Path(ops.__file__).parent.rglob("*.py"))
    jitted = re.findall(r"@triton\.jit.*\ndef (\w+)", source)
    return {name for name in jitted if re.search(rf"\b{name}\[", source)}


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
@pytest.mark.parametrize("architecture", ["sm_90", "sm_80"])
def test_every_kernel_compiles(compiled, architecture, precision):
    assert {
        fact["kernel"] for fact in compiled[f"{architecture} {precision}"]
    } == launched_kernels()


def test_sizes_of_one_and_masked_tiles_compile(compiled):
    names = {fact["kernel"] for fact in compiled["odd sizes"]}
    assert names == launched_kernels() - {
        "chunk_inflows",
        "combine_chunks",
        "sample_in_memory",
        "search_buckets",
    }


def test_tiles_stay_in_registers(compiled):
    for fact in compiled["sm_90 bfloat16"]:
        # One spilled tile would take 128 bytes; the backward pass may park a few addresses.
        assert fact["spilled_bytes"] <= (96 if fact["kernel"] == "scan_backward" else 0), fact
        assert fact["registers"] <= plan.REGISTERS, fact


@pytest.mark.parametrize(
    ("kernel", "limit"), [("scan_forward", 8), ("chunk_inflows", 8), ("scan_backward", 16)]
)
def test_inner_loops_stay_lean(compiled, kernel, limit):
    """Eight instructions issue in the time of one exponential; a poor layout doubles these."""
    facts = [fact for fact in compiled["sm_90 bfloat16"] if fact["kernel"] == kernel]
    assert max(ratio for fact in facts for ratio in fact["per_exponential"]) < limit
