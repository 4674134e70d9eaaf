"""Time this checkout beside a released commit on one CPU thread, and on two threads beside one.

    python benchmarks/against_release.py [PATTERN] [--release COMMIT] [--rounds N]

Each contender has its own process, and they take turns. A row gives each one's best round, since
other work on the machine only ever adds time, and the worst ratio within a round.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
# Sizes that no kernel was tuned at.
ODD = "width=136 depth=3 states=11 points=1500 tokens=90 patch_points=24 embedder_width=40"
_ODD_KEYS = " ".join(f"model.{key}" for key in ODD.split())

_JOBS = [
    "job pretrain tiny 8",
    "job pretrain base 1",
    f"job pretrain tiny 4 {_ODD_KEYS}",
    "job finetune classify-tiny 8",
    "job finetune modelnet40 1",
    f"job finetune classify-tiny 4 {_ODD_KEYS}",
]
_MODELS = {"tiny": 128, "base": 32, "odd": 64}
CASES = [
    *_JOBS,
    "step tiny",
    *(
        f"method {name} {model} {count}"
        for name in ("embed", "predict")
        for model, many in _MODELS.items()
        for count in (1, many)
    ),
    *("long_embed tiny 65536", "long_embed base 65536", "long_embed odd 20000"),
    *(f"probe {model}" for model in _MODELS),
    *(
        f"scan {kind} {shape}"
        for kind in ("mixer", "one-way")
        for shape in ("32x26x192x8", "8x64x768x16", "1x4096x192x16", "5x150x272x11")
    ),
    *("sampling 32x64x1024", "sampling 3x300x7000", "sampling 1x4096x65536"),
    *("neighbours 32x64x1024x32", "neighbours 3x300x3000x20", "neighbours 1x16384x262144x32"),
]
TWO_THREADS = {
    *_JOBS[:2],
    "method embed tiny 128",
    "method embed base 32",
    "long_embed tiny 65536",
    "scan mixer 8x64x768x16",
}


def contenders(case: str, release: Path) -> dict[str, tuple[Path, int, str]]:
    """By name: the code, the threads and the arguments. The first is the yardstick."""
    found = {"release": (release, 1, case), "now": (CHECKOUT, 1, case)}
    if case in _JOBS:
        found["bf16=false"] = CHECKOUT, 1, f"{case} bf16=false"
    if case.startswith("step"):
        found["transformer"] = release, 1, f"{case} transformer"
    if case in TWO_THREADS:
        found["two threads"] = CHECKOUT, 2, case
    peers = {"sampling": ["fpsample", "fpsample-tree"], "neighbours": ["scipy"]}
    return found | {
        peer: (CHECKOUT, 1, f"{case} {peer}") for peer in peers.get(case.split()[0], [])
    }


def compare(case: str, release: Path, rounds: int) -> None:
    with ExitStack() as stack, open("log", "a") as log:
        workers = {}
        for name, (code, threads, arguments) in contenders(case, release).items():
            variables = {"PYTHONPATH": str(code), "OMP_NUM_THREADS": str(threads)}
            workers[name] = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, CHECKOUT / "benchmarks/cpu_cases.py", *arguments.split()],
                    env=os.environ | variables | {"MLFLOW_TRACKING_URI": ""},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                )
            )
            _answer(workers[name])
        turns = [{name: _turn(worker) for name, worker in workers.items()} for _ in range(rounds)]
    print(case.replace(_ODD_KEYS, "odd"))
    best = {name: min(turn[name][0] for turn in turns) for name in workers}
    for name, seconds in best.items():
        worst = min(turn["release"][0] / turn[name][0] for turn in turns)
        ratios = f"{best['release'] / seconds:6.2f}x (worst round {worst:.2f}x)"
        print(
            f"  {name:14}{1e3 * seconds:11.3f} ms {ratios} {turns[-1][name][1]:6.2f} GiB",
            flush=True,
        )


def _turn(worker: subprocess.Popen) -> list[float]:
    print(file=worker.stdin, flush=True)
    return json.loads(_answer(worker))


def _answer(worker: subprocess.Popen) -> str:
    if not (line := worker.stdout.readline()):
        sys.exit(Path("log").read_text()[-4000:])
    return line


def prepare() -> None:
    """Shards of generated shapes, and untrained classifiers, in the working directory."""
    from strumamba_dist.cli.overrides import job_from
    from strumamba_dist.data.generated import write_generated_shapes
    from strumamba_dist.data.sharding import write_shard_set
    from strumamba_dist.model.card import HeadConfig, ModelCard
    from strumamba_dist.model.weights import export_model
    from strumamba_dist.tasks.classify.network import Classifier

    write_generated_shapes("files", count=160, points=2048, seed=0)
    write_shard_set("files", "shards")
    for name in _MODELS:
        preset, keys = ("tiny", _ODD_KEYS.split()) if name == "odd" else (name, [])
        encoder = job_from("pretrain", preset, ["data=-", *keys]).task.model
        card = ModelCard(
            task="classify", encoder=encoder, head=HeadConfig(), label_names=["a", "b"]
        )
        export_model(str(Path(name).absolute()), Classifier(card), card)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="picks cases, as in 'scan|tiny'")
    parser.add_argument("--release", default="416136b")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="strumamba-bench-") as scratch:
        os.chdir(scratch)
        (release := Path(scratch, "release")).mkdir()
        archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", options.release])
        subprocess.run(["tar", "-xC", release], input=archive, check=True)
        prepare()
        for case in filter(re.compile(options.pattern).search, CASES):
            compare(case, release, options.rounds)


if __name__ == "__main__":
    main()
