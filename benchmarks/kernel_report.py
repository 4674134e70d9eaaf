"""Compile the kernels without a GPU, and read registers, spills and loops from the machine code."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from rich.console import Console
from rich.table import Table

from strumamba_dist.common.errors import UserError


@dataclass(frozen=True)
class KernelFacts:
    """One compiled kernel. `per_exponential` has an entry for each loop that takes any."""

    kernel: str
    case: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    per_exponential: tuple[float, ...]


def kernel_facts(
    capability: int = 90, dtype: torch.dtype = torch.bfloat16
) -> Iterator[KernelFacts]:
    """Yield every kernel, compiled for `capability` as the base model's calls would compile it."""
    scan = partial(scan_workload, dtype=dtype)
    yield from compile_workload("128 x 64 tokens", partial(scan, 128, 64), capability)
    yield from compile_workload("1 x 65,536 tokens", partial(scan, 1, 65536), capability)
    yield from compile_workload("1,024 points", partial(point_workload, 1024), capability)
    yield from compile_workload("65,536 points", partial(sampling_workload, 65536), capability)
    yield from compile_workload("1,048,576 points", scene_workload, capability)


def facts_table(facts: list[KernelFacts]) -> Table:
    """Lay out `facts` for the terminal."""
    table = Table("kernel", "case")
    for heading in ("registers", "spilled bytes", "shared bytes", "instructions per exponential"):
        table.add_column(heading, justify="right")
    for fact in facts:
        sizes = fact.registers, fact.spilled_bytes, fact.shared_bytes
        loops = ", ".join(f"{ratio:.1f}" for ratio in fact.per_exponential)
        table.add_row(fact.kernel, fact.case, *map(str, sizes), loops)
    return table


def scan_workload(
    batch: int,
    tokens: int,
    dtype: torch.dtype,
    channels: int = 768,
    states: int = 16,
    directions: int = 2,
) -> None:
    """Launch the scan's forward and backward kernels as `gated_scan` does, on meta tensors."""
    from strumamba_dist.ops.scan import gpu as kernel

    x = _meta(batch, tokens, channels).to(dtype)
    A, BC = _meta(directions, states, channels), _meta(batch, tokens, states, 2)
    inputs = x, x.float(), A, BC, _meta(batch, states, channels).to(dtype), _meta(channels)
    y, h_last, entering = kernel.forward(*inputs, reverse=False)
    kernel.backward(y, h_last, entering, *inputs, reverse=False, allow_tf32=dtype.itemsize == 2)


def sampling_workload(points: int, count: int = 64) -> None:
    """Launch farthest-point sampling on meta tensors."""
    from strumamba_dist.ops.sampling import gpu as kernel

    kernel.farthest_points(_meta(128, points, 3), count)


def scene_workload(points: int = 1 << 20) -> None:
    """Launch the search for a large scan's patches on meta tensors."""
    from strumamba_dist.ops.neighbours import gpu as kernel

    kernel.nearest_neighbours(_meta(1, points // 16, 3), _meta(1, points, 3), 32)


def point_workload(points: int, queries: int = 64, k: int = 32) -> None:
    """Launch the kernels that cut a cloud into patches and compare patches, on meta tensors."""
    from strumamba_dist.ops.chamfer import gpu as chamfer
    from strumamba_dist.ops.neighbours import gpu as neighbours

    sampling_workload(points, queries)
    neighbours.nearest_neighbours(_meta(128, queries, 3), _meta(128, points, 3), k)
    patches = _meta(128 * queries, k, 3)
    distance, matches = chamfer.forward(patches, patches)
    chamfer.backward(distance, patches, patches, matches)


def compile_workload(case: str, workload: Callable[[], None], capability: int) -> list[KernelFacts]:
    """Compile each kernel that `workload` launches, in place of running it."""
    try:
        from triton import knobs
        from triton.backends.compiler import GPUTarget
        from triton.runtime import jit
    except ImportError as error:
        raise UserError("Compiling the kernels needs the triton package.") from error
    if knobs.runtime.interpret:
        raise UserError("Unset TRITON_INTERPRET: interpreted kernels cannot be compiled.")

    # Triton's own launcher then specialises the arguments, just as it does on a GPU.
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    run, compiled = jit.JITFunction.run, []

    def compile_only(kernel: Any, *arguments: Any, **options: Any) -> None:
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
    ):
        workload()
    return [_read_facts(kernel, case, knobs.nvidia.cuobjdump.path) for kernel in compiled]


def instructions_per_exponential(sass: str) -> tuple[float, ...]:
    """Return the ratio for each loop of a disassembly that takes exponentials."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)
    instructions = [(int(address, 16), text) for address, text in lines]
    ratios = []
    for end, text in instructions:
        if branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text):
            start = int(branch[1], 16)
            body = [line for address, line in instructions if start <= address <= end]
            if exponentials := sum("MUFU.EX2" in line for line in body):
                ratios.append(len(body) / exponentials)
    return tuple(ratios)


def _read_facts(kernel: Any, case: str, cuobjdump: str) -> KernelFacts:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        dump = subprocess.check_output([cuobjdump, "-res-usage", "-sass", cubin], text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", dump)[0])
    loops = instructions_per_exponential(dump)
    return KernelFacts(kernel.name, case, registers, stack, kernel.metadata.shared, loops)


def _meta(*shape: int) -> torch.Tensor:
    return torch.empty(shape, device="meta")


if __name__ == "__main__":
    Console(width=150).print(facts_table(list(kernel_facts())))
