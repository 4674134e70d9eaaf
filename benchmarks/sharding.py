"""`strumamba shard` beside a plain loop. Each is a whole command, so start-up counts."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import laspy
import numpy as np
import psutil
import torch
import trimesh
import webdataset

from strumamba_dist.data.samples import open_samples
from strumamba_dist.experiments.bench.rows import OURS, Row, hardware, show_rows, versions

PLAIN = "plain loop"
_COMMANDS = {
    PLAIN: [str(Path(__file__).with_name("plain_sharding.py"))],
    OURS: ["-c", "from strumamba_dist.cli import run; run('shard')"],
}
# The other files are hard links to these, so both read from the page cache.
_DISTINCT_FILES = 20
_SECONDS_BETWEEN_MEMORY_SAMPLES = 0.25


def _write_mesh(path: Path, random: np.random.Generator) -> None:
    mesh = trimesh.creation.icosphere(subdivisions=4)
    mesh.vertices *= random.uniform(0.5, 1, 3)
    mesh.export(path)


def _write_survey(points: int, path: Path, random: np.random.Generator) -> None:
    """Airborne scan lines over rolling ground, as LAS 1.4."""
    pulses = np.arange(points)
    survey = laspy.create(point_format=6)
    survey.header.offsets, survey.header.scales = [500_000, 4_000_000, 0], [0.01] * 3
    x, y = pulses / 1000, 100 + 100 * np.sin(pulses / 150)
    survey.x, survey.y = 500_000 + x, 4_000_000 + y
    survey.z = 5 * np.sin(x / 30) * np.cos(y / 40) + random.normal(0, 0.2, len(pulses))
    survey.intensity = random.integers(4096, size=len(pulses))
    survey.classification = random.integers(1, 6, len(pulses))
    survey.gps_time = pulses * 1e-5
    survey.write(path)


def _write_array(path: Path, random: np.random.Generator) -> None:
    np.save(path, random.normal(size=(8192, 3)).astype(np.float32))


class Case(NamedTuple):
    description: str
    usual_files: int
    write: Callable[[Path, np.random.Generator], None]
    tolerance: float  # between the two outputs' moments; mesh points are drawn at random


CASES = {
    "off": Case("meshes of 5,120 faces", 150, _write_mesh, 0.03),
    "laz": Case("LAZ files of 50,000 points", 350, partial(_write_survey, 50_000), 1e-3),
    "npy": Case(".npy files of 8,192 points", 5000, _write_array, 1e-5),
    # LAZ is compressed in chunks of 50,000 points, and laspy gives each chunk a thread. So here
    # the plain loop uses every core too.
    "chunked.laz": Case("LAZ files of 200,000 points", 80, partial(_write_survey, 200_000), 1e-3),
}


class _Run(NamedTuple):
    seconds: float
    driver_memory: float
    total_memory: float


def sharding_rows(
    scale: float = 1.0, formats: Sequence[str] = tuple(CASES), multiples: Sequence[int] = (1, 10)
) -> Iterator[Row]:
    """One run of each at a usual file count times `scale`, and at its `multiples`.

    At full size this needs 6 GB in the temporary folder.
    """
    machine = f"{hardware(torch.device('cpu')).partition(', threads')[0]}, cores: {os.cpu_count()}"
    for suffix in formats:
        case = CASES[suffix]
        for multiple in multiples:
            files = max(1, round(case.usual_files * scale)) * multiple
            runs = _compare(case, suffix, files)
            for name, run in runs.items():
                row = partial(
                    Row, "sharding", f"{files:,} {case.description}", machine, versions(), name
                )
                yield row(
                    median=run.seconds,
                    per_second=files / run.seconds,
                    baseline=PLAIN,
                    baseline_ratio=runs[PLAIN].seconds / run.seconds,
                )
                yield row(measure="first process, MiB", median=run.driver_memory)
                yield row(measure="all processes, MiB", median=run.total_memory)


def _compare(case: Case, suffix: str, files: int) -> dict[str, _Run]:
    with tempfile.TemporaryDirectory(prefix="strumamba-bench-") as folder:
        source, shards = Path(folder, "source"), Path(folder, "shards")
        source.mkdir()
        for number in range(files):
            path = source / f"{number:07d}.{suffix}"
            if number < _DISTINCT_FILES:
                case.write(path, np.random.default_rng(number))
            else:
                path.hardlink_to(source / f"{number % _DISTINCT_FILES:07d}.{suffix}")
        ours = _run([*_COMMANDS[OURS], str(source), str(shards)])
        samples = open_samples(shards, "train")
        if len(samples) != files:
            raise AssertionError(f"{len(samples)} samples were written from {files} files")
        sample = samples.sample(0)
        shutil.rmtree(shards)
        plain = _run([*_COMMANDS[PLAIN], str(source), str(shards)])
        stock = webdataset.WebDataset(str(shards / "000000.tar"), shardshuffle=False).decode()
        twin = next(iter(stock.slice(int(sample.name.partition(".")[0]) % _DISTINCT_FILES, None)))
        np.testing.assert_allclose(
            _moments(sample.points, sample.origin),
            _moments(twin["points.npy"], twin["json"]["origin"]),
            rtol=0,
            atol=case.tolerance,
        )
    return {OURS: ours, PLAIN: plain}


def _moments(points: np.ndarray, origin: Sequence[float]) -> np.ndarray:
    return np.array([len(points), *origin, *points.std(axis=0, dtype=np.float64)])


def _run(arguments: list[str]) -> _Run:
    driver = total = 0
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        command = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=output)
        process = psutil.Process(command.pid)
        while command.poll() is None:
            with suppress(psutil.Error):  # processes come and go
                driver = max(driver, process.memory_info().rss)
                total = max(total, sum(map(_memory, [process, *process.children(recursive=True)])))
            with suppress(subprocess.TimeoutExpired):
                command.wait(_SECONDS_BETWEEN_MEMORY_SAMPLES)
        seconds = time.perf_counter() - start
        if command.returncode:
            output.seek(0)
            raise RuntimeError(f"{arguments} failed:\n{output.read().decode(errors='replace')}")
    return _Run(seconds, driver / 2**20, max(driver, total) / 2**20)


def _memory(process: psutil.Process) -> int:
    """Pages that processes share count once, where the system can tell."""
    memory = process.memory_full_info()
    return getattr(memory, "pss", memory.rss)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the file counts")
    show_rows(list(sharding_rows(parser.parse_args().scale)))
