"""Whole training steps and embedding, beside a Transformer and a Mamba. Needs a process group."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from strumamba_dist.experiments.baselines import Baseline
from strumamba_dist.experiments.bench.rows import (
    OURS,
    Row,
    Timing,
    comparison_rows,
    figure_rows,
    optional_mamba,
    require_close,
    time_contenders,
)
from strumamba_dist.experiments.workload import Workload
from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.model.encoder import pool_tokens
from strumamba_dist.ops import use_backend
from strumamba_dist.ops.backend import supports_bfloat16
from strumamba_dist.tasks.task import Task
from strumamba_dist.train.engine import Engine

TRANSFORMER, MAMBA = "transformer", "mamba-ssm"
# What a peer would gain from this project's graphs and fusion, with none of its model.
TRANSFORMER_HERE = "transformer on this engine"

_LEARNING_RATE = 1e-5
_PROFILED_KERNELS = 25
# The definitions keep every token's state for their gradient.
_CHECKED_CLOUDS = 8
_FLOAT32_LIMIT, _BFLOAT16_LIMIT = 0.01, 0.03


def step_rows(workload: Workload, device: torch.device, rounds: int) -> Iterator[Row]:
    """Forward, backward and the optimizer, with the batch already on the device."""
    batch, on_gpu = workload.batch(device), device.type == "cuda"
    task = workload.task()
    engine = Engine(task, workload.config, device)
    _check_loss(engine, workload, batch, device)
    _check_gradients(workload, batch, device)
    steps: dict[str, Callable[[], object]] = {OURS: lambda: engine.step(batch, _LEARNING_RATE)}
    steps |= _working_baselines(
        lambda name: _eager_step(workload.task(name).to(device), batch, device), device
    )
    if on_gpu:
        peer = Engine(workload.task("transformer"), workload.config, device)
        steps[TRANSFORMER_HERE] = lambda: peer.step(batch, _LEARNING_RATE)
    # In a row, the host prepares one step while the device runs the one before, as in a job.
    timings = _time_in_a_row(steps, device, rounds, calls=10 if on_gpu else 1)
    yield from _rows(workload.name, workload.shape, timings, workload.config.batch, device)

    encoder, points = task.exported()[0], batch["points"]
    tokenize = time_contenders({OURS: lambda: encoder.tokenize(points)}, device, rounds)
    share = 100 * tokenize[OURS].median / timings[OURS].median
    yield from figure_rows(
        workload.name, workload.shape, {"sampling and neighbours, % of the step": share}, device
    )
    if on_gpu:
        yield from figure_rows(workload.name, workload.shape, _kernel_times(steps[OURS]), device)


def embedding_rows(workload: Workload, device: torch.device, rounds: int) -> Iterator[Row]:
    """From arrays on the host to embeddings on the host, in bulk and for one cloud."""
    on_gpu, points = device.type == "cuda", workload.model.points
    encoder, card = workload.task().exported()
    encoder.to(device).eval()
    clouds = np.random.default_rng(0).normal(size=(2048 if on_gpu else 32, points, 3))
    clouds = clouds.astype(np.float32)
    with use_backend("torch"):
        want = PointModel(encoder, card, bf16=False, graphs=False).embed(clouds[:8])
    model = PointModel(encoder, card)
    if on_gpu:
        model.compile()
    got = torch.from_numpy(model.embed(clouds[:8]))
    require_close("the embedding", [got], [torch.from_numpy(want)], _BFLOAT16_LIMIT)

    def peer(some: np.ndarray, name: Baseline) -> Callable[[], object]:
        network = workload.task(name).exported()[0].to(device).eval()
        return partial(_eager_embed, network, some, device)

    for some in (clouds, clouds[:1]):
        calls: dict[str, Callable[[], object]] = {OURS: partial(model.embed, some)}
        calls |= _working_baselines(partial(peer, some), device)
        timings = time_contenders(calls, device, rounds, capture=False)
        shape = f"{len(some):,} x {points:,} points, width {workload.model.width}"
        yield from _rows("embedding", shape, timings, len(some), device)


def _working_baselines(
    build: Callable[[Baseline], Callable[[], object]], device: torch.device
) -> dict[str, Callable[[], object]]:
    calls = {TRANSFORMER: build("transformer")}
    if device.type == "cuda":
        with optional_mamba("block"):
            # Without this the block takes a slow path, which would flatter us.
            importlib.import_module("causal_conv1d")
            (call := build("mamba-ssm"))()
            calls[MAMBA] = call
    return calls


def _check_gradients(workload: Workload, batch: dict[str, Tensor], device: torch.device) -> None:
    """The kernels under the engine against the definitions, both eager and in float32.

    Correct bfloat16 gradients can be a quarter off. The engine checks its own compiled step.
    """
    few = {name: tensor[:_CHECKED_CLOUDS] for name, tensor in batch.items()}
    reference = workload.task().to(device)
    reference.begin_step()
    with use_backend("torch"):
        reference(few)["loss"].mean().backward()
    plain = {"bf16": False, "compile": False, "cuda_graphs": False, "accumulation": 1}
    config = workload.config.model_copy(update=plain | {"batch": len(few["points"])})
    engine = Engine(workload.task(), config, device)
    engine.step(few, _LEARNING_RATE)()
    # After one step, Adam's first moment is a multiple of the gradient.
    moments = engine.optimizer_state()
    pairs = [
        (moments[f"exp_avg/{name}"].flatten(), parameter.grad.flatten())
        for name, parameter in reference.named_parameters()
        if parameter.grad is not None
    ]
    got, want = (torch.cat(side) for side in zip(*pairs, strict=True))
    require_close("the gradient", [got / got.norm()], [want / want.norm()], _FLOAT32_LIMIT)


def _check_loss(
    engine: Engine, workload: Workload, batch: dict[str, Tensor], device: torch.device
) -> None:
    """The first step of the engine that is timed, against the definitions in float32."""
    reference = workload.task().to(device)
    reference.begin_step()
    with use_backend("torch"), torch.no_grad():
        want = reference(batch)["loss"].mean().cpu()
    got = torch.tensor(engine.step(batch, _LEARNING_RATE)().metrics["loss"])
    require_close("the loss", [got], [want], _BFLOAT16_LIMIT)


def _eager_step(task: Task, batch: dict[str, Tensor], device: torch.device) -> Callable[[], None]:
    """As the peers' scripts train, sped up with bfloat16 and fused AdamW."""
    adam = torch.optim.AdamW(task.parameters(), _LEARNING_RATE, fused=True)

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16, supports_bfloat16(device)):
            loss = task(batch)["loss"].mean()
        loss.backward()
        adam.step()
        adam.zero_grad()

    return step


@torch.no_grad()
def _eager_embed(encoder: Any, clouds: np.ndarray, device: torch.device) -> Tensor:
    embeddings = []
    for points in torch.from_numpy(clouds).split(128):
        with torch.autocast(device.type, torch.bfloat16, supports_bfloat16(device)):
            embeddings.append(pool_tokens(encoder(encoder.tokenize(points.to(device))).tokens))
    return torch.cat(embeddings).cpu()


def _time_in_a_row(
    steps: Mapping[str, Callable[[], object]], device: torch.device, rounds: int, calls: int
) -> dict[str, Timing]:
    runs = {name: lambda step=step: [step() for _ in range(calls)] for name, step in steps.items()}
    timings = time_contenders(runs, device, rounds, capture=False)
    return {name: Timing(t.median / calls, t.spread / calls) for name, t in timings.items()}


def _rows(
    work: str, shape: str, timings: dict[str, Timing], clouds: int, device: torch.device
) -> Iterator[Row]:
    fastest_peer = min(timings.keys() & {TRANSFORMER, MAMBA}, key=lambda name: timings[name].median)
    yield from comparison_rows(work, shape, timings, fastest_peer, device, items=clouds)
    if MAMBA not in timings:
        yield from comparison_rows(work, shape, {}, MAMBA, device)


def _kernel_times(step: Callable[[], object]) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = [k for k in profile.key_averages() if k.self_device_time_total > 0]
    kernels.sort(key=lambda kernel: -kernel.self_device_time_total)
    return {
        "launches": sum(kernel.count for kernel in kernels),
        "GPU busy, µs": sum(kernel.self_device_time_total for kernel in kernels),
        **{
            f"{k.key[:60]} x {k.count}, µs": k.self_device_time_total
            for k in kernels[:_PROFILED_KERNELS]
        },
    }
