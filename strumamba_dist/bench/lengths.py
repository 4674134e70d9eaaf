"""Time, memory and multiply-adds of one long cloud, part by part."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from strumamba_dist.bench.timing import wall_seconds
from strumamba_dist.bench.workload import Workload
from strumamba_dist.model.acceleration import compile_regions
from strumamba_dist.model.baselines import replace_stacks
from strumamba_dist.model.config import EncoderConfig
from strumamba_dist.model.encoder import Encoder
from strumamba_dist.model.tokenizer import Patches, Tokenizer, centre_clouds
from strumamba_dist.train.memory import peak_memory_gib, reset_peak_memory

# Mamba's own block, on this project's scan so that it runs anywhere.
_PLAIN_MAMBA = {
    "spatial_states": False,
    "token_conv": "causal",
    "bidirectional": False,
    "adaptive_update": False,
}
_SECONDS_OF_TIMING, _MOST_ROUNDS = 2.0, 9


def uneven_scan(points: int, device: torch.device) -> Tensor:
    """(1, points, 3): rolling ground, a hundred times denser near the scanner than at the rim."""
    distance, turn = torch.rand(2, points, generator=torch.Generator().manual_seed(0))
    distance, turn = 10**distance, 2 * torch.pi * turn
    x, y = distance * turn.cos(), distance * turn.sin()
    return centre_clouds(torch.stack([x, y, x.sin() * y.cos()], -1)[None], normalize=True).to(
        device
    )


def measure_part(part: str, workload: Workload, device: torch.device) -> dict[str, float]:
    """`part` is `tokenizer`, `pretraining step`, or an encoder: its forward and backward pass."""
    config, on_gpu = workload.model, device.type == "cuda"
    points = uneven_scan(config.points, device)
    tokenizer = Tokenizer(config)
    if part == "tokenizer":
        return _cost(lambda: tokenizer(points, config.tokens), device)
    inputs: Any
    counts = {}
    if part == "pretraining step":
        module: nn.Module = workload.task().to(device)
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
