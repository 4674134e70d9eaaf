"""The work that `against_release.py` times. It runs under both versions, so it calls only what
they share. As a program it prepares one case, then times it once for each line of input.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import strumamba_dist as sd
from strumamba_dist import ops
from strumamba_dist.data.samples import open_samples
from strumamba_dist.inference.probe import linear_probe

Work = Callable[[], Any]
# A short call is repeated for about this long.
_SAMPLE_SECONDS = 0.3
# These time themselves, in a process of their own.
_COMMANDS = ("job", "step")


def job(command: str, preset: str, steps: str, *keys: str) -> Work:
    """Seconds a cloud and peak GiB, from the journal. The first of three intervals warms up."""

    def run() -> tuple[float, float]:
        with tempfile.TemporaryDirectory(dir=".") as out:
            settings = f"data=shards out={out} steps={3 * int(steps)} log.every={steps} device=cpu"
            more = ["encoder=none", "votes=1"] if command == "finetune" else ["probe.samples=0"]
            arguments = [command, preset, *settings.split(), "launcher=process", *more, *keys]
            _strumamba(arguments)
            journal = "".join(map(Path.read_text, sorted(Path(out).glob("journal/*.jsonl"))))
        _, *warm = (json.loads(line)["metrics"] for line in journal.splitlines())
        return 1 / max(each["clouds_per_second"] for each in warm), warm[-1]["peak_memory_gib"]

    return run


def step(preset: str, implementation: str = "strumamba") -> Work:
    """Seconds of a pretraining step under the engine, as `strumamba bench` times it."""

    def run() -> tuple[float, float]:
        arguments = ["bench", "pretrain", f"preset={preset}", "rounds=7", "out=rows.jsonl"]
        _strumamba(arguments)
        rows = map(json.loads, Path("rows.jsonl").read_text().splitlines())
        return next(row["median"] for row in rows if row["implementation"] == implementation), 0

    return run


def _strumamba(arguments: list[str]) -> None:
    command = [sys.executable, "-m", "strumamba_dist", *arguments]
    subprocess.run(command, check=True, stdout=sys.stderr)


def uneven_scan(points: int) -> torch.Tensor:
    """(1, points, 3): rolling ground, a hundred times denser near the scanner than at the rim."""
    distance, turn = torch.rand(2, points)
    x, y = 10**distance * (2 * torch.pi * turn).cos(), 10**distance * (2 * torch.pi * turn).sin()
    return torch.stack([x, y, x.sin() * y.cos()], -1)[None] / 10


def method(name: str, model: str, clouds: str) -> Work:
    points = np.random.default_rng(0).normal(size=(int(clouds), 2048, 3)).astype(np.float32)
    return partial(getattr(sd.load(model, "cpu"), name), points)


def long_embed(model: str, tokens: str) -> Work:
    scan = uneven_scan(16 * int(tokens)).numpy()
    return partial(sd.load(model, "cpu").embed, scan, tokens=int(tokens))


def probe(model: str) -> Work:
    splits = (open_samples("shards", split) for split in ("train", "test"))
    return partial(linear_probe, sd.load(model, "cpu", bf16=False), *splits)


def scan(kind: str, shape: str) -> Work:
    batch, tokens, channels, states = map(int, shape.split("x"))
    x, gate, logits = (torch.randn(batch, tokens, channels) for _ in range(3))
    terms = *torch.randn(2, batch, tokens, states), torch.randn(batch, states, channels)
    A, call = -1 - 15 * torch.rand(2, states, channels), ops.structural_scan
    inputs = [x, logits.sigmoid() / tokens, A[0], *terms]
    if kind == "mixer":
        ones = torch.ones(channels)
        inputs, call = [x, gate, logits, A, *terms], partial(ops.gated_scan, skip=ones, tau=ones)
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(call(*leaves), leaves, (x, terms[2]))


def sampling(shape: str, peer: str = "") -> Work:
    batch, count, points = map(int, shape.split("x"))
    clouds = torch.randn(batch, points, 3)
    if not peer:
        return partial(ops.farthest_points, clouds, count)
    import fpsample

    sample = partial(fpsample.fps_sampling, start_idx=0)
    if peer == "fpsample-tree":
        sample = partial(fpsample.bucket_fps_kdline_sampling, h=5 if points < 10_000 else 9)
    return lambda: [sample(cloud, count) for cloud in clouds.numpy()]


def neighbours(shape: str, peer: str = "") -> Work:
    batch, queries, points, k = map(int, shape.split("x"))
    clouds = uneven_scan(batch * points)[0]
    clouds = clouds[torch.randperm(len(clouds))].view(batch, points, 3)
    if not peer:
        return partial(ops.nearest_neighbours, clouds[:, :queries], clouds, k)
    from scipy.spatial import KDTree

    return lambda: [KDTree(c, balanced_tree=False).query(c[:queries], k) for c in clouds.numpy()]


def serve(kind: str, *arguments: str) -> None:
    torch.manual_seed(0)
    work = globals()[kind](*arguments)
    if kind not in _COMMANDS:
        work()
    print(flush=True)
    for _ in sys.stdin:
        print(json.dumps(work() if kind in _COMMANDS else _timed(work)), flush=True)


def _timed(work: Work) -> tuple[float, float]:
    seconds: list[float] = []
    while sum(seconds) < _SAMPLE_SECONDS:
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return float(np.median(seconds)), int(kibibytes) / 2**20


if __name__ == "__main__":
    serve(*sys.argv[1:])
