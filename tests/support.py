"""What the tests of whole jobs share."""

import os
import subprocess
import sys
import time
from pathlib import Path

from safetensors.torch import load_file

from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.runs.journal import Journal

CHECKOUT = Path(__file__).parents[1]

# From before the shared Ray session adds its variables.
_ENVIRONMENT = dict(os.environ)

# A model with every part, as small as it goes.
MICRO = [
    *("batch=8", "log.every=1", "optimizer.warmup=0.2", "objective.teacher_decay=0.8"),
    *("model.width=16", "model.depth=2", "model.states=4", "model.drop_path=0.2"),
    *("model.points=64", "model.tokens=8", "model.patch_points=8", "model.patch_radius=0.4"),
    *("model.embedder_width=8", "model.geometry_width=4", "device=cpu"),
]


def environment(**changes):
    return {**_ENVIRONMENT, **{k: str(v) for k, v in changes.items()}}


def start(*arguments, cwd, program=("-m", "strumamba_dist"), **variables):
    """`strumamba ARGUMENTS` in a process group of its own, with both outputs in `stdout`."""
    return subprocess.Popen(
        [sys.executable, *map(str, (*program, *arguments))],
        cwd=cwd,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, timeout=600):
    """The exit status and the output."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return process.returncode, output


def succeed(*arguments, **options):
    status, output = finish(start(*arguments, **options))
    assert status == 0, output
    return output


def wait_until(condition, process=None, timeout=300):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert process is None or process.poll() is None, finish(process)[1]
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def logged(out, metric="loss"):
    entries = Journal(RunFolder(str(out))).after(0)
    return {entry.step: entry.metrics[metric] for entry in entries if metric in entry.metrics}


def saved_step(out):
    return max(RunFolder(str(out)).checkpoint_steps(), default=0)


def last_weights(out):
    """The newest checkpoint's student, decoder and teacher."""
    return load_file(f"{RunFolder(str(out)).checkpoint(saved_step(out))}/task.safetensors")
