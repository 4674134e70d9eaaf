"""Add a folder of generated samples of what users store. Run it when a format's version rises:

python -m tests.stored.write tests/stored/formats-N

The folders that exist are never written again: they stand for users' files.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import strumamba_dist as sd
from strumamba_dist import cli
from strumamba_dist.data.loader import training_batches
from strumamba_dist.data.samples import open_samples
from strumamba_dist.data.sharding import write_shard_set
from tests.support import logged

RUNS = ("pretrain", "classify", "segment")
STORED_STEPS, RESUMED_STEPS = 2, 5
_MODEL = "width=4 depth=1 states=2 points=32 tokens=4 patch_points=4 embedder_width=2"


def cloud(number):
    """Plain arithmetic, since NumPy's generators may change."""
    turns = np.arange(40 + number)[:, None] * [0.37, 0.71 + number / 9, 1.13]
    return np.sin(turns) * [1, 1 + number % 2, 2] + [500_000, 4_000_000, 0]


def train(run, steps):
    """In the working directory, which holds the shards."""
    keys = f"data=shards out={run} steps={steps} batch=4 log.every=1 launcher=process device=cpu"
    keys = [*keys.split(), "optimizer.lr=0.02", "checkpoint.keep=1", "bf16=false"]
    if run == "pretrain":
        model = [f"model.{key}" for key in _MODEL.split()]
        cli.pretrain("tiny", [*keys, *model, "objective.decoder_depth=1", "probe.samples=0"])
    else:
        cli.finetune(f"{run}-tiny", [*keys, "encoder=models:/encoder/1", "head.width=4"])


def shard_contents():
    samples = open_samples("shards", "train")
    batches = training_batches(samples, seed=0, global_batch=4, points=3, start_step=1)
    return {
        "names": [samples.key(index) for index in range(len(samples))],
        "labels": samples.label_names,
        "batch": {name: array.tolist() for name, array in next(batches).items()},
    }


def answers(run):
    model, clouds = sd.load(f"{run}/model", "cpu", bf16=False), [cloud(20), cloud(21)]
    if run == "segment":
        return np.concatenate(model.segment(clouds, category=["even", "odd"])).tolist()
    return (model.embed if run == "pretrain" else model.probabilities)(clouds).tolist()


def resumed_losses(run):
    train(run, RESUMED_STEPS)
    return list(logged(Path(run).absolute()).values())


def write(destination):
    for number in range(8):
        place = Path("files", "train" if number < 6 else "test", ("even", "odd")[number % 2])
        place.mkdir(parents=True, exist_ok=True)
        np.save(place / f"{number}.npy", points := cloud(number))
        np.savetxt(place / f"{number}.seg", 2 * (number % 2) + (points[:, 2] > 0), "%d")
    write_shard_set("files", "shards")
    for run in RUNS:
        train(run, STORED_STEPS)
    for name in ("shards", *RUNS):
        shutil.copytree(name, destination / name, ignore=shutil.ignore_patterns("reviews", "lock"))
    expected = {"shards": shard_contents()}
    expected |= {run: {"answers": answers(run), "losses": resumed_losses(run)} for run in RUNS}
    (destination / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{scratch}/mlflow.db"
        write(target)
