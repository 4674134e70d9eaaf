"""The manual's commands and Python examples run, on generated files and a very small model.

Commands for clusters (`ray`, `torchrun`, `kubectl`) are run by tests/clusters and tests/faults.
"""

import re
import shlex
import shutil
from pathlib import Path

import h5py
import laspy
import numpy as np
import pytest
from typer.testing import CliRunner

from strumamba_dist.cli import app
from strumamba_dist.cli.overrides import settings_from
from strumamba_dist.data.generated import write_generated_shapes
from strumamba_dist.experiments.scaling.config import ScalingConfig
from tests.inference.models import random_cloud, write_parts
from tests.support import CHECKOUT, MICRO

# Later pages use what earlier ones made.
FIRST = ["README.md", "docs/data.md", "docs/training.md", "docs/finetuning.md", "docs/results.md"]
PAGES = list(dict.fromkeys([*(CHECKOUT / page for page in FIRST), *CHECKOUT.glob("docs/*.md")]))

PLACEHOLDERS = {
    **dict.fromkeys(["SHARDS", "MODELNET", "SHAPENET55", "SCANOBJECTNN"], "shards/mine"),
    "PATH": "my-class-folders/",
    "CHAIRS": "parts/files",
    "MODEL": "models:/classifier/1",
}
SHORT = ["steps=2", "batch=8"]
MODEL = [key for key in MICRO if key.startswith("model.")]
FINETUNING = [*SHORT, *MODEL]
HERE = ["launcher=process", "workers=1"]
SHRUNK = {
    "pretrain": [*MICRO, *SHORT, *HERE, "probe.samples=0", "tracking.alias=best"],
    "finetune": [*FINETUNING, *HERE],
    "ablate": [
        *HERE,
        *(f"pretrain.{key}" for key in (*SHORT, *MODEL, "probe.samples=0")),
        *(f"finetune.{key}" for key in (*FINETUNING, "seeds=[]")),
    ],
    "bench": ["loader", "scale=0.01", "rounds=2"],
}
SHRUNK_PRESETS = {
    "few-shot-tiny": ["few_shot={episodes: 2, shots: 2, queries: 1}"],
    "ablations": ["only=[full]"],
    "ablations-tiny": ["only=[no-pretraining]"],
    "token-orders": ["only=[plain-mamba-z]"],
}


def blocks(language):
    fence = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
    found = ((page, match) for page in PAGES for match in fence.finditer(page.read_text()))
    return [(page.name, match[2]) for page, match in found if match[1] == language]


def commands():
    """The arguments of each `strumamba` command, less the optional ones in brackets."""
    for page, block in blocks("sh"):
        for line in block.replace("\\\n", "").splitlines():
            line = re.sub(r"^python launch/(\w+)\.py", r"strumamba \1", line)
            if found := re.match(r"(?:\w+=\S+ )*strumamba (.*)", line):
                text = re.sub(r" \[[^]]*\]|\.\.\.", "", found[1])
                text = re.sub(r"\b[A-Z][A-Z5]+\b", lambda m: PLACEHOLDERS.get(m[0], m[0]), text)
                yield page, shlex.split(text, comments=True)


def write_users_files():
    write_generated_shapes("my-class-folders", count=60, points=128, seed=0)
    for name in ("my-scans", "scans", "survey"):
        shutil.copytree("my-class-folders", name)
    write_parts(Path("parts"))
    for split in ("train", "test"):
        Path("parts/files", split, "post").rename(Path("parts/files", split, "Chair"))
    scan = laspy.create(point_format=6)
    scan.xyz = 10 * random_cloud(500)
    for name in ("scan.laz", "city.laz"):
        scan.write(name)
    with h5py.File("train.h5", "w") as stack:
        stack["data"] = np.stack([random_cloud(64, seed) for seed in range(3)])


def test_the_examples_run(tmp_path, monkeypatch, s3):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    s3.mkdir("bucket")
    write_users_files()
    seen = set()
    for page, (command, *arguments) in commands():
        seen.add(command)
        if command == "ui":  # it replaces the process, and tests/jobs/test_main_job.py runs it
            continue
        if command == "scaling":  # it needs Ray, and tests/jobs/test_scaling.py runs it
            settings_from(ScalingConfig, arguments)
            continue
        if command == "bench":
            arguments = [argument for argument in arguments if "=" in argument]
        if command in ("probe", "evaluate"):
            shutil.rmtree("DIR", ignore_errors=True)
        shrunk = [*SHRUNK.get(command, []), *SHRUNK_PRESETS.get("".join(arguments[:1]), [])]
        result = CliRunner().invoke(app, [command, *arguments, *shrunk])
        assert result.exit_code == 0, (page, command, arguments, result.exception, result.output)
    assert seen == {command.callback.__name__ for command in app.registered_commands}
    for page, block in blocks("python"):
        exec(compile(block, page, "exec"), {})


@pytest.mark.parametrize("page", [*PAGES, CHECKOUT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
