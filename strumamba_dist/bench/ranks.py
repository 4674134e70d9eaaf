"""Throughput, memory and network traffic of one rank. Needs a process group."""

import time

import psutil
import torch
import torch.distributed as dist

from strumamba_dist.bench.workload import Workload
from strumamba_dist.train.engine import Engine
from strumamba_dist.train.memory import peak_memory_gib

_LEARNING_RATE = 1e-5


def measure_ranks(workload: Workload, device: torch.device, node: str) -> dict[str, float]:
    """The same on every rank. Traffic is what the node sent, so NVLink is not in it."""
    world_size, steps = dist.get_world_size(), 50 if device.type == "cuda" else 3
    batch = {key: t.chunk(world_size)[dist.get_rank()] for key, t in workload.batch(device).items()}
    engine = Engine(workload.task(), workload.config, device)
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
        "clouds_per_second": workload.config.batch / seconds,
        "memory_gib": max(memory for *_, memory in reports),
        "megabytes_sent": sum(sent_by_node.values()) / world_size / steps / 1e6,
    }
