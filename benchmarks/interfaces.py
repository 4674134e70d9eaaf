"""Every command and Python function as users call it, cold and warm, on a small and a large input.

A cold command is the first in a folder with no MLflow store. A cold function is the first call in
its process, with the imports that it sets off.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import laspy
import numpy as np
import torch

from strumamba_dist.data.generated import write_generated_shapes
from strumamba_dist.data.sharding import write_shard_set
from strumamba_dist.experiments.bench.rows import Row, figure_rows, show_rows
from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.jobs.config import job_config
from strumamba_dist.model.card import EncoderConfig, HeadConfig, ModelCard
from strumamba_dist.model.weights import export_model
from strumamba_dist.tasks.classify.model import ClassifierModel
from strumamba_dist.tasks.segment.model import SegmenterModel


class Size(NamedTuple):
    files: int
    scan_points: int
    steps: int


SIZES = {"small": Size(50, 7000, 2), "large": Size(4500, 3_000_000, 60)}
_FILE_POINTS = 1500

# Those with a {field} are run at each size.
_COMMANDS = {
    "--help": "--help",
    "a configuration error": "pretrain base data=small/shards stpes=1",
    "doctor": "doctor",
    "inspect, a model": "inspect encoder",
    "inspect, a scan": "inspect {size}/scan.laz",
    "inspect, shards": "inspect {size}/shards",
    "shard": "shard {size}/files out",
    "pretrain": "pretrain PRESET data={size}/shards out=out steps={steps} probe.samples=0",
    "finetune": "finetune classify-tiny encoder=encoder data={size}/shards out=out steps={steps}",
    "probe": "probe encoder data={size}/shards out=out",
    "evaluate": "evaluate classifier data={size}/shards out=out",
    "embed": "embed encoder {size}/files -o out/vectors.npz",
    "predict": "predict classifier {size}/files -o out/labels.csv",
    "predict, a scan's parts": "predict segmenter {size}/scan.laz -o out/parts.ply",
    "ablate, one variant": "ablate ablations-tiny data=small/shards out=out only=[full] "
    "pretrain.preset=PRESET pretrain.steps=2 finetune.steps=2",
    "scaling size=smoke": "scaling size=smoke out=out",
}
_SCAN = "scan = sd.read_points('{size}/scan.laz'); "
_CLOUDS = "clouds = list(map(sd.read_points, sorted(glob.glob('{size}/files/test/*/*')))); "
# What comes before, and what is timed.
_FUNCTIONS = {
    "read_points": ("", "sd.read_points('{size}/scan.laz')"),
    "load": ("", "sd.load('encoder')"),
    "model.embed, the test files": (_CLOUDS + "m = sd.load('encoder')", "m.embed(clouds)"),
    "model.embed, a scan": (_SCAN + "m = sd.load('encoder')", "m.embed([scan])"),
    "model.embed, tokens=4096": (_SCAN + "m = sd.load('encoder')", "m.embed([scan], 4096)"),
    "model.predict, votes=10": (_SCAN + "m = sd.load('classifier')", "m.predict([scan], votes=10)"),
    "model.segment": (_SCAN + "m = sd.load('segmenter')", "m.segment([scan])"),
}
_TIMER = """
import glob, timeit, strumamba_dist as sd
{}
print(timeit.repeat(lambda: {}, number=1, repeat=2))
"""


def interface_rows(
    preset: str,
    scale: float = 1.0,
    only: Sequence[str] = (*_COMMANDS, *_FUNCTIONS),
) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="strumamba-bench-") as scratch:
        folder = Path(scratch)
        _write_models(folder, job_config("pretrain", preset, {"data": "-"}).task.model)
        for size in SIZES:
            _write_inputs(folder / size, SIZES[size], scale)
        for name in only:
            text = _COMMANDS.get(name) or _TIMER.format(*_FUNCTIONS[name])
            for size in SIZES if "{size}" in text else ["small"]:
                own = text.format(size=size, steps=SIZES[size].steps)
                if name in _COMMANDS:
                    arguments = [word.replace("PRESET", preset) for word in own.split()]
                    cold, warm = _time_command(arguments, folder)
                else:
                    cold, warm = json.loads(_run(["-c", own], folder))
                seconds = {"cold, seconds": cold, "warm, seconds": warm}
                yield from figure_rows(name, size, seconds, torch.device("cpu"))


def _write_inputs(folder: Path, size: Size, scale: float) -> None:
    files = max(SIZES["small"].files, round(size.files * scale))
    write_generated_shapes(folder / "files", count=files, points=_FILE_POINTS, seed=8)
    write_shard_set(folder / "files", folder / "shards")
    random = np.random.default_rng(8)
    x, y = random.uniform(0, 300, (2, max(1, round(size.scan_points * scale))))
    scan = laspy.create(point_format=3)
    scan.xyz = np.stack([x, y, 9 * np.sin(x / 17) * np.cos(y / 23)], 1)
    scan.write(folder / "scan.laz")


def _write_models(folder: Path, model: EncoderConfig) -> None:
    """Untrained, as the weights' values cost no time."""
    classes = ["box", "cone", "cylinder", "pyramid", "sphere", "torus"]
    cards = {
        "encoder": ModelCard(task="pretrain", encoder=model),
        "classifier": ModelCard(
            task="classify", encoder=model, head=HeadConfig(), label_names=classes
        ),
        "segmenter": ModelCard(
            task="segment",
            encoder=model,
            head=HeadConfig(width=64),
            label_names=["survey"],
            part_names=["ground", "building"],
            category_parts=[[0, 1]],
        ),
    }
    for (name, card), kind in zip(
        cards.items(), (PointModel, ClassifierModel, SegmenterModel), strict=True
    ):
        export_model(str(folder / name), kind.network(card), card)


def _time_command(arguments: list[str], folder: Path) -> Iterator[float]:
    (folder / "mlflow.db").unlink(missing_ok=True)
    for _ in range(2):
        shutil.rmtree(folder / "out", ignore_errors=True)
        start = time.perf_counter()
        _run(["-m", "strumamba_dist", *arguments], folder, fails="stpes=1" in arguments)
        yield time.perf_counter() - start


def _run(arguments: list[str], folder: Path, *, fails: bool = False) -> str:
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"MLFLOW_TRACKING_URI": "", "RAY_ADDRESS": "local"},
        capture_output=True,
        text=True,
    )
    if bool(done.returncode) != fails:
        raise RuntimeError(f"{arguments} gave {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", default=[*_COMMANDS, *_FUNCTIONS])
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the large input")
    options = parser.parse_args()
    show_rows(list(interface_rows(options.preset, options.scale, options.calls)))
