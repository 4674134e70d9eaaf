"""Benchmark each op beside its baseline. A row is timed only after its results agree."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strumamba_dist import ops
from strumamba_dist.experiments.baselines import parallel_scan
from strumamba_dist.experiments.bench.rows import (
    OURS,
    Row,
    comparison_rows,
    optional_mamba,
    require_close,
    time_contenders,
)
from strumamba_dist.ops.chamfer import naive as naive_chamfer
from strumamba_dist.ops.sampling import naive as naive_sampling
from strumamba_dist.ops.scan import naive as naive_scan
from strumamba_dist.ops.tensors import pairwise_squares

PLAIN, PARALLEL, MAMBA = "plain PyTorch", "parallel PyTorch", "mamba-ssm"
STATES = 16
# batch, tokens, channels
GPU_SCANS = [
    (batch, tokens, 768)
    for batch, tokens in [(128, 26), (128, 64), (32, 128), (32, 512), (8, 4096), (1, 65536)]
]
CPU_SCANS = [(32, 26, 192), (32, 64, 192), (1, 4096, 192)]
# batch, points, patches
GPU_CLOUDS = [(128, 1024, 64), (128, 2048, 128)]
CPU_CLOUDS = [(32, 1024, 64)]
PATCH_POINTS = 32
MASKED_SHARE = 0.6
# 132 multiprocessors, 16 a clock each, at 1.755 GHz.
HOPPER_EXPONENTIALS_PER_SECOND = 3.7e12

Results = Sequence[Tensor]


def op_rows(device: torch.device, rounds: int = 15) -> Iterator[Row]:
    """Yield the rows of every op at the shapes that matter on `device`."""
    on_gpu = device.type == "cuda"
    for shape in GPU_SCANS if on_gpu else CPU_SCANS:
        yield from scan_rows(*shape, device, rounds)
    for batch, points, patches in GPU_CLOUDS if on_gpu else CPU_CLOUDS:
        yield from sampling_rows(batch, points, patches, device, rounds)
        yield from neighbour_rows(batch, points, patches, device, rounds)
        yield from chamfer_rows(batch * int(patches * MASKED_SHARE), device, rounds)


def scan_rows(
    batch: int, tokens: int, channels: int, device: torch.device, rounds: int
) -> Iterator[Row]:
    """One direction, from a zero state since mamba-ssm takes no other; bf16 on a GPU."""
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    generator = torch.Generator(device).manual_seed(0)
    randn = partial(torch.randn, generator=generator, device=device, dtype=dtype)
    x, dy, logits = randn(3, batch, tokens, channels)
    B, C = randn(2, batch, tokens, STATES)
    A = -1 - 15 * torch.rand(STATES, channels, generator=generator, device=device)
    inputs = x, F.softplus(logits) / tokens, A, B, C

    def scanned(scan: Callable[..., Any], *tensors: Tensor) -> Tensor:
        return scan(*tensors, None)[0]

    ours, plain = (partial(scanned, module.structural_scan) for module in (ops, naive_scan))

    # Each contender's function, inputs and cotangent. A loop would only time a GPU's launches.
    baseline, reference = (PARALLEL, parallel_scan) if on_gpu else (PLAIN, plain)
    scans: dict[str, tuple[Callable[..., Tensor], Results, Tensor]] = {
        OURS: (ours, inputs, dy),
        baseline: (reference, inputs, dy),
    }
    want, limit = _with_gradients(*scans[baseline]), 3e-2 if on_gpu else 1e-3
    require_close("the scan", _with_gradients(*scans[OURS]), want, limit)
    if on_gpu:
        with optional_mamba("scan"):
            from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

            # It gets its own layout, tokens last, prepared outside the timing.
            mamba = selective_scan_fn, [t.mT.contiguous() for t in inputs], dy.mT.contiguous()
            require_close("its scan", [t.mT for t in _with_gradients(*mamba)], want, limit)
            scans[MAMBA], baseline = mamba, MAMBA

    shape = f"{batch} x {tokens} x {channels} x {STATES}, {str(dtype).removeprefix('torch.')}"
    forward = {name: partial(scan, *tensors) for name, (scan, tensors, _) in scans.items()}
    both = {name: partial(_with_gradients, *scan) for name, scan in scans.items()}
    for work, calls, passes in ("scan forward", forward, 1), ("scan forward + backward", both, 3):
        timings = time_contenders(calls, device, rounds)
        bound = _exponentials_seconds(passes * x.numel() * STATES, device)
        yield from comparison_rows(work, shape, timings, baseline, device, lower_bound=bound)
        if baseline == PARALLEL:
            yield from comparison_rows(work, shape, {}, MAMBA, device)


def sampling_rows(
    batch: int, points: int, count: int, device: torch.device, rounds: int
) -> list[Row]:
    """Farthest-point sampling of `count` in `points`."""
    clouds = _clouds(batch, points, device)
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: partial(ops.farthest_points, clouds, count),
        PLAIN: lambda: naive_sampling.farthest_points(clouds, count)[0],
    }
    require_close("sampling", [calls[OURS]()], [calls[PLAIN]()], limit=0)
    timings = time_contenders(calls, device, rounds)
    return comparison_rows("sampling", f"{batch} x {count} of {points}", timings, PLAIN, device)


def neighbour_rows(
    batch: int, points: int, queries: int, device: torch.device, rounds: int
) -> list[Row]:
    """A patch of nearest neighbours for each of `queries` in `points`."""
    clouds = _clouds(batch, points, device)
    arguments = clouds[:, :queries].contiguous(), clouds, PATCH_POINTS
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: partial(ops.nearest_neighbours, *arguments),
        PLAIN: lambda: pairwise_squares(*arguments[:2]).topk(PATCH_POINTS, largest=False).indices,
    }
    # The baseline orders ties as it likes, so compare distances.
    squares = pairwise_squares(*arguments[:2])
    got, want = ([squares.gather(2, call())] for call in calls.values())
    require_close("neighbours", got, want, limit=0)
    shape = f"{batch} x {queries} in {points}, k = {PATCH_POINTS}"
    timings = time_contenders(calls, device, rounds)
    return comparison_rows("neighbours", shape, timings, PLAIN, device)


def chamfer_rows(patches: int, device: torch.device, rounds: int) -> list[Row]:
    """The Chamfer distance of `patches` pairs, and its gradients."""
    pair = _clouds(2 * patches, PATCH_POINTS, device).chunk(2)
    ones = torch.ones(patches, device=device)
    calls = {
        OURS: partial(_with_gradients, ops.chamfer_distance, pair, ones),
        PLAIN: partial(_with_gradients, naive_chamfer.chamfer_distance, pair, ones),
    }
    require_close("Chamfer distance", calls[OURS](), calls[PLAIN](), limit=1e-5)
    shape = f"{patches} x {PATCH_POINTS} x {PATCH_POINTS}"
    timings = time_contenders(calls, device, rounds)
    return comparison_rows("Chamfer forward + backward", shape, timings, PLAIN, device)


def _exponentials_seconds(exponentials: int, device: torch.device) -> float | None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return None
    return exponentials / HOPPER_EXPONENTIALS_PER_SECOND


def _clouds(batch: int, points: int, device: torch.device) -> Tensor:
    """Points on a 1/256 grid, as real data is: distances are exact in any order of summing."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randint(-256, 256, (batch, points, 3), generator=generator, device=device) / 256


def _with_gradients(function: Callable[..., Tensor], inputs: Results, cotangent: Tensor) -> Results:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return output.detach(), *torch.autograd.grad(output, leaves, cotangent)
