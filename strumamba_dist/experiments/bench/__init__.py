"""Check, then time, each op and each whole job beside its baseline."""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import closing
from functools import partial
from typing import Literal

from pydantic import Field, PositiveFloat

from strumamba_dist.cluster.worker_process import WorkerProcess
from strumamba_dist.common.console import say
from strumamba_dist.common.errors import UserError
from strumamba_dist.common.process import in_daemon_thread
from strumamba_dist.common.settings import Settings

_COMPILES = "On a GPU it first compiles, for a minute or two."
# In the order in which they run: the less a suite needs, the earlier.
SUITES = {
    "loader": "training batches from shards, beside webdataset's reader.",
    "ops": "each op beside its baseline.",
    "embed": f"embedding, beside a Transformer. {_COMPILES}",
    "pretrain": f"a pretraining step, beside a Transformer. {_COMPILES}",
    "finetune": f"a finetuning step, beside a Transformer. {_COMPILES}",
    "job": f"the whole pretraining job, read from its journal. {_COMPILES}",
}


class BenchConfig(Settings):
    out: str = "runs/bench.jsonl"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    # The model: by default `base` on a GPU and `tiny` on a CPU.
    preset: str | None = None
    rounds: int = Field(default=15, ge=2)
    # Multiplies the amount of data in the `loader` suite.
    scale: PositiveFloat = 1.0
    # Seconds after which a suite is ended.
    timeout: PositiveFloat = 1800


def bench(names: Sequence[str], config: BenchConfig) -> None:
    """The named suites, or else all. One that fails does not stop the others."""
    if unknown := set(names) - set(SUITES):
        raise UserError(f"there is no suite '{min(unknown)}'. The suites are {', '.join(SUITES)}.")

    from strumamba_dist.experiments.bench.rows import read_rows, show_rows, write_rows
    from strumamba_dist.experiments.bench.suites import run_suite
    from strumamba_dist.inference.point_model import chosen_device

    on_gpu, failed = chosen_device(config.device).type == "cuda", []
    write_rows([], config.out)  # an earlier run's rows must not pass for this one's
    with tempfile.TemporaryDirectory(prefix="strumamba-bench-") as scratch:
        for name in (name for name in SUITES if name in names or not names):
            say(f"{name} (at most {config.timeout:g} s): {SUITES[name]}")
            first = len(read_rows(config.out))
            try:
                run_apart(partial(run_suite, name, config, scratch, on_gpu=on_gpu), config.timeout)
            except UserError as error:
                failed.append(name)
                say(f"{name} FAILED: {error}")
            if rows := read_rows(config.out)[first:]:
                show_rows(rows)
    say(f"The rows, with hardware and versions, are in {config.out}")
    if failed:
        raise UserError(f"these suites failed: {', '.join(failed)}")


def run_apart(work: Callable[[], None], timeout: float) -> None:
    """In a process of its own: only that survives a crash, a hang or a spoilt CUDA context."""
    with closing(WorkerProcess()) as worker:
        running, _ = in_daemon_thread(partial(worker.call, work, "", timeout), "suite")
        if not wait([running], timeout).done:
            raise UserError(f"not finished after {timeout:g} s. timeout= allows more.")
        running.result()
