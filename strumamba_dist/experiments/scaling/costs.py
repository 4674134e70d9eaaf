"""What a step costs: for one long cloud part by part, and for a rank among others."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from strumamba_dist.experiments.baselines import replace_stacks
from strumamba_dist.experiments.bench.rows import wall_seconds
from strumamba_dist.experiments.workload import Workload
from strumamba_dist.jobs.config import JobConfig
from strumamba_dist.model.acceleration import compile_regions
from strumamba_dist.model.card import EncoderConfig
from strumamba_dist.model.encoder import Encoder
from strumamba_dist.model.tokenizer import Patches, Tokenizer, centre_clouds
from strumamba_dist.train.engine import Engine
from strumamba_dist.train.memory import peak_memory_gib, reset_peak_memory

# Mamba's own block, on this project's scan so that it runs anywhere.
_PLAIN_MAMBA = {
    "spatial_states": False,
    "token_conv": "causal",
    "bidirectional": False,
    "adaptive_update": False,
}
_SECONDS_OF_TIMING, _MOST_ROUNDS = 2.0, 9
_LEARNING_RATE = 1e-5


def uneven_scan(points: int, device: torch.device) -> Tensor:
    """(1, points, 3): rolling ground, a hundred times denser near the scanner than at the rim."""
    distance, turn = torch.rand(2, points, generator=torch.Generator().manual_seed(0))
    distance, turn = 10**distance, 2 * torch.pi * turn
    x, y = distance * turn.cos(), distance * turn.sin()
    ground = torch.stack([x, y, x.sin() * y.cos()], -1)
    return centre_clouds(ground[None], normalize=True).to(device)


def measure_part(part: str, job: JobConfig, device: torch.device) -> dict[str, float]:
    """`part` is `tokenizer`, `pretraining step`, or an encoder: its forward and backward pass."""
    config, on_gpu = job.task.model, device.type == "cuda"
    points = uneven_scan(config.points, device)
    tokenizer = Tokenizer(config)
    if part == "tokenizer":
        return _cost(lambda: tokenizer(points, config.tokens), device)
    inputs: Any
    counts = {}
    if part == "pretraining step":
        module: nn.Module = Workload("", job).task().to(device)
        inputs = {"points": points, "seeds": torch.zeros(1, dtype=torch.int64, device=device)}
        adam = torch.optim.AdamW(module.parameters(), fused=True)
    else:
        module, inputs = _encoder(part, config).to(device), tokenizer(points, config.tokens)
        counts["giga_multiply_adds"] = _multiply_adds(module, inputs) / 1e9
    if on_gpu:
        torch._dynamo.reset()
        compile_regions(module)

    def run() -> None:
        with torch.autocast(device.type, torch.bfloat16, on_gpu):
            output = module(inputs)
        if part == "pretraining step":
            output["loss"].mean().backward()
            adam.step()
        else:
            output.tokens[..., 0].mean().backward()
        module.zero_grad()

    return _cost(run, device) | counts


def _encoder(name: str, config: EncoderConfig) -> Encoder:
    encoder = Encoder(config if name == "strumamba" else config.model_copy(update=_PLAIN_MAMBA))
    if name == "transformer":
        replace_stacks(encoder, "transformer")
    return encoder


def _cost(run: Callable[[], object], device: torch.device) -> dict[str, float]:
    """The median time, and the memory beyond what was held before."""
    run()  # compiles
    reset_peak_memory(device)
    before, started = peak_memory_gib(device), time.monotonic()
    times: list[float] = []
    while len(times) < _MOST_ROUNDS and time.monotonic() - started < _SECONDS_OF_TIMING:
        times.append(wall_seconds(run, device))
    return {"seconds": statistics.median_low(times), "memory_gib": peak_memory_gib(device) - before}


def _multiply_adds(encoder: nn.Module, patches: Patches) -> int:
    """Of the forward pass: matrix products, attention, and three for each state in the scan."""

    def scan(x: torch.Size, delta: torch.Size, A: torch.Size, *rest: Any, **more: Any) -> int:
        return 2 * 3 * x[0] * x[1] * A.numel()

    def mixer(x: torch.Size, gate: Any, logits: Any, A: torch.Size, *rest: Any, **more: Any) -> int:
        return scan(x, logits, A)

    def attention(*shapes: Any, **more: Any) -> int:
        return sdpa_flop_count(*shapes[:3])

    formulas = {
        torch.ops.strumamba.scan: scan,
        torch.ops.strumamba.mixer: mixer,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
    }
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with FakeTensorMode(allow_non_fake_inputs=True), counter:
        encoder(patches)
    return counter.get_total_flops() // 2


def measure_ranks(job: JobConfig, device: torch.device, node: str) -> dict[str, float]:
    """The same on every rank. Traffic is what the node sent, so NVLink is not in it."""
    workload = Workload("", job)
    world_size, steps = dist.get_world_size(), 50 if device.type == "cuda" else 3
    batch = {key: t.chunk(world_size)[dist.get_rank()] for key, t in workload.batch(device).items()}
    engine = Engine(workload.task(), job, device)
    for _ in range(2):  # ZeRO-3 traces its first step
        engine.step(batch, _LEARNING_RATE)()
    dist.barrier()
    sent, started = psutil.net_io_counters().bytes_sent, time.perf_counter()
    for _ in range(steps):
        outcome = engine.step(batch, _LEARNING_RATE)
    outcome()
    dist.barrier()
    seconds = (time.perf_counter() - started) / steps
    sent = psutil.net_io_counters().bytes_sent - sent
    reports: list = [None] * world_size
    dist.all_gather_object(reports, (node, sent, peak_memory_gib(device)))
    sent_by_node = {name: count for name, count, _ in reports}
    return {
        "clouds_per_second": job.batch / seconds,
        "memory_gib": max(memory for *_, memory in reports),
        "megabytes_sent": sum(sent_by_node.values()) / world_size / steps / 1e6,
    }
