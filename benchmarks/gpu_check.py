"""Test and time the GPU path from a checkout, with no Ray, no MLflow and nothing installed.

Part 1 is the GPU tests, `bench ops` and `bench pretrain`. Part 2 is `bench job finetune embed`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from bare_environment import make_bare_environment

CHECKOUT = Path(__file__).resolve().parents[1]
PART_SECONDS = 470
# With what they require, this is all that the check imports.
NEEDS = (
    *("torch", "triton", "numba", "scipy", "scikit-learn", "matplotlib", "safetensors", "pyyaml"),
    *("fsspec", "filelock", "psutil", "xxhash", "rich", "typer", "h5py"),
    *("pytest", "pytest-xdist", "hypothesis"),
    *("deepspeed", "pydantic", "loky", "webdataset"),
)
_CPU_ONLY = ("compiled_kernels", "cpu_kernels", "layers")
# Each group's paths, and its share of the cores.
TESTS = {
    "ops": (["tests/ops", *(f"--ignore=tests/ops/test_{name}.py" for name in _CPU_ONLY)], 1 / 4),
    "checks": (["tests/checks", "tests/bench/test_ops_bench.py"], 1 / 8),
    "engine": (
        [
            "tests/train/test_gpu_engine.py",
            "tests/train/test_equivalence.py::"
            "test_training_through_the_kernels_matches_the_definitions",
            "tests/tasks/test_pretrain.py::test_a_replayed_graph_follows_new_batches_and_weights",
            "tests/inference/test_point_model.py::test_the_gpu_gives_the_cpus_embeddings",
        ],
        1 / 4,
    ),
}
PARTS = {"1": ("ops", "pretrain"), "2": ("job", "finetune", "embed")}
# A step's limit. A rehearsal has none, since a CPU interprets the kernels.
_TEST_SECONDS, _COMPILE_SECONDS, _BENCH_SECONDS = 320, 240, 300
_REHEARSED = ["preset=quickstart", "rounds=2"]


@dataclass(frozen=True)
class Step:
    name: str
    arguments: list[str]
    limit: float


@dataclass(frozen=True)
class Outcome:
    step: str
    status: str
    seconds: float

    @property
    def failed(self) -> bool:
        """What a compiling step has no time for, the timed step does."""
        unfinished = self.status == "TIMED OUT" and self.step.startswith("compile-")
        return self.status != "passed" and not unfinished


def stages(part: str, out: Path, *, rehearse: bool) -> list[list[Step]]:
    """The steps of a stage run at once. Each that is timed has a stage to itself."""

    def bench(name: str, suite: str, limit: float, *keys: str) -> Step:
        keys += (*_REHEARSED, "device=cpu") if rehearse else ("device=cuda",)
        command = ["-m", "strumamba_dist", "bench", suite, f"out={out / name}.jsonl", *keys]
        return Step(name, command, limit)

    def tests(group: str) -> Step:
        paths, share = TESTS[group]
        workers = max(1, round(share * len(os.sched_getaffinity(0))))
        options = ["-q", f"-n{workers}", "--durations=5", f"--junitxml={out}/tests-{group}.xml"]
        return Step(f"tests-{group}", ["-m", "pytest", *paths, *options], _TEST_SECONDS)

    # Compiling keeps one core busy for minutes. These runs fill the caches side by side.
    compiled = ["pretrain" if suite == "job" else suite for suite in PARTS[part] if suite != "ops"]
    untimed = [bench(f"compile-{name}", name, _COMPILE_SECONDS, "rounds=2") for name in compiled]
    if part == "1":
        untimed += map(tests, TESTS)
    return [untimed, *([bench(f"bench-{name}", name, _BENCH_SECONDS)] for name in PARTS[part])]


def run_step(step: Step, python: str, out: Path, deadline: float | None) -> Outcome:
    """Run it in a process group of its own, and leave its log and its outcome in `out`."""
    started = time.monotonic()
    limit = None if deadline is None else max(0, min(step.limit, deadline - started))
    for earlier in out.glob(f"{step.name}.*"):
        earlier.unlink()
    with (out / f"{step.name}.log").open("w") as log:
        process = subprocess.Popen(
            [python, *step.arguments], cwd=CHECKOUT, stdout=log, stderr=log, process_group=0
        )
        _running.add(process.pid)
        try:
            status = "FAILED" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            status = "TIMED OUT"
        _kill_group(process.pid)
        process.wait()
    outcome = Outcome(step.name, status, round(time.monotonic() - started, 1))
    (out / f"{step.name}.json").write_text(json.dumps(asdict(outcome)))
    print(f"{outcome.status:<10}{step.name:<18}{outcome.seconds:>6.0f} s", flush=True)
    return outcome


def run_part(part: list[list[Step]], python: str, out: Path, *, limited: bool) -> list[Outcome]:
    deadline = time.monotonic() + PART_SECONDS if limited else None
    outcomes: list[Outcome] = []
    for stage in part:
        with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as threads:
            try:
                run = partial(run_step, python=python, out=out, deadline=deadline)
                outcomes += threads.map(run, stage)
            finally:  # Ctrl-C does not reach the steps' groups
                threads.shutdown(wait=False, cancel_futures=True)
                for group in list(_running):
                    _kill_group(group)
    return outcomes


_running: set[int] = set()


def _kill_group(group: int) -> None:
    _running.discard(group)
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--only", nargs="+", metavar="STEP", help="such as tests-ops bench-job")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, in a bare environment")
    options = parser.parse_args()
    (out := options.out.resolve()).mkdir(parents=True, exist_ok=True)
    parts = _compiling_once([stages(p, out, rehearse=options.rehearse) for p in options.parts])
    if options.only:
        names = {step.name for part in parts for stage in part for step in stage}
        if unknown := set(options.only) - names:
            parser.error(f"there is no step {min(unknown)}: {', '.join(sorted(names))}")
        parts = [[[s for s in stage if s.name in options.only] for stage in p] for p in parts]

    paths = [str(CHECKOUT), "" if options.rehearse else os.environ.get("PYTHONPATH", "")]
    os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), PYTHONUNBUFFERED="1")
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        python = sys.executable
        if options.rehearse:
            python = make_bare_environment(Path(scratch), NEEDS)
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        elif subprocess.call([python, "-c", "import torch; exit(not torch.cuda.is_available())"]):
            sys.exit("PyTorch finds no GPU. `make gpu-check-rehearsal` runs on a CPU.")
        limited = not options.rehearse
        outcomes = [o for part in parts for o in run_part(part, python, out, limited=limited)]
    print(f"The logs and results are in {out}")
    if failed := [outcome.step for outcome in outcomes if outcome.failed]:
        sys.exit(f"Not passed: {', '.join(failed)}")


def _compiling_once(parts: list[list[list[Step]]]) -> list[list[list[Step]]]:
    """Of several parts, the first compiles for all."""
    untimed = {step.name: step for part in parts for step in part[0]}
    return [[list(untimed.values()), *parts[0][1:]], *(part[1:] for part in parts[1:])]


if __name__ == "__main__":
    main()
