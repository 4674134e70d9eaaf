"""The suites of `strumamba bench`."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, PositiveFloat

from strumamba_dist import storage
from strumamba_dist.data.generated import write_generated_shapes
from strumamba_dist.data.shard_set import is_shard_set
from strumamba_dist.data.sharding import write_shard_set
from strumamba_dist.jobs.finetune import FinetuneConfig
from strumamba_dist.jobs.pretrain import PretrainConfig
from strumamba_dist.jobs.training import resolve_job
from strumamba_dist.jobs.workloads import workload
from strumamba_dist.settings import Settings
from strumamba_dist.train.group import Placement, process_group

if TYPE_CHECKING:
    import torch

    from strumamba_dist.bench.workload import Workload

_COMPILES = "On a GPU it first compiles, for a minute or two."
# In the order in which they run: the less a suite needs, the earlier.
SUITES = {
    "loader": "training batches from shards, beside webdataset's reader.",
    "ops": "each op beside its baseline.",
    "embed": f"embedding, beside a Transformer. {_COMPILES}",
    "pretrain": f"a pretraining step, beside a Transformer. {_COMPILES}",
    "finetune": f"a finetuning step, beside a Transformer. {_COMPILES}",
    "job": f"the whole pretraining job, read from its journal. {_COMPILES}",
    "kernels": "the Triton kernels' registers and instructions. It needs no GPU.",
    "launches": "the launches of a compiled pretraining step. It needs no GPU.",
    "sharding": "`strumamba shard`, beside a plain loop.",
    "interfaces": "every command and Python function, cold and warm.",
}
USUAL_SUITES = ("loader", "ops", "embed", "pretrain", "finetune", "job")


class BenchConfig(Settings):
    out: str = "runs/bench.jsonl"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    # The model: by default `base` on a GPU and `tiny` on a CPU.
    preset: str | None = None
    rounds: int = Field(default=15, ge=2)
    # Multiplies the amount of data in the `loader`, `interfaces` and `sharding` suites.
    scale: PositiveFloat = 1.0
    # Seconds after which a suite is ended.
    timeout: PositiveFloat = 1800


def suite_rows(name: str, config: BenchConfig, scratch: str, *, on_gpu: bool) -> Iterator[Any]:
    with process_group(Placement(gpu=0 if on_gpu else None), 600) as device:
        yield from getattr(Suites(config, device, scratch), name)()


class Suites:
    """One method for each suite. Each imports only what it needs."""

    def __init__(self, config: BenchConfig, device: "torch.device", scratch: str) -> None:
        self._config, self._device, self._scratch = config, device, scratch
        preset = config.preset or ("base" if device.type == "cuda" else "tiny")
        self._preset = storage.absolute(preset) if os.path.isfile(preset) else preset

    def job(self) -> Iterator[Any]:
        from strumamba_dist.bench.whole_job import job_figures

        batch = self._pretraining().config.batch
        arguments = [self._preset, f"data={self._data}", "probe.samples=0"]
        return job_figures(arguments, batch, self._device)

    def interfaces(self) -> Iterator[Any]:
        from strumamba_dist.bench.interfaces import interface_figures

        model = resolve_job(PretrainConfig, self._preset, ["data=-"]).model
        return interface_figures(self._preset, model, self._device, self._config.scale)

    def ops(self) -> Iterator[Any]:
        from strumamba_dist.bench.ops import op_rows

        return op_rows(self._device, self._config.rounds)

    def pretrain(self) -> Iterator[Any]:
        from strumamba_dist.bench.steps import step_rows

        return step_rows(self._pretraining(), self._device, self._config.rounds)

    def finetune(self) -> Iterator[Any]:
        from strumamba_dist.bench.steps import step_rows

        return step_rows(self._finetuning(), self._device, self._config.rounds)

    def embed(self) -> Iterator[Any]:
        from strumamba_dist.bench.steps import embedding_rows

        return embedding_rows(self._finetuning(), self._device, self._config.rounds)

    def loader(self) -> Iterator[Any]:
        from strumamba_dist.bench.loader import loader_rows

        return loader_rows(self._config.scale, self._config.rounds)

    def sharding(self) -> Iterator[Any]:
        from strumamba_dist.bench.sharding import sharding_rows

        return sharding_rows(self._config.scale)

    def kernels(self) -> Iterator[Any]:
        from strumamba_dist.bench.kernel_report import kernel_facts

        return kernel_facts()

    def launches(self) -> Iterator[Any]:
        from strumamba_dist.bench.launches import launch_figures

        return launch_figures(self._pretraining(self._config.preset or "base"))

    @cached_property
    def _data(self) -> str:
        files, shards = f"{self._scratch}/files", f"{self._scratch}/shards"
        if not is_shard_set(shards):  # or an earlier suite made them
            write_generated_shapes(files, count=1280, points=2048, seed=0)
            write_shard_set(files, shards)
        return shards

    def _pretraining(self, preset: str | None = None) -> "Workload":
        keys = [f"data={self._data}", "probe.samples=0"]
        return workload(
            "pretraining step", resolve_job(PretrainConfig, preset or self._preset, keys)
        )

    def _finetuning(self) -> "Workload":
        keys = [f"data={self._data}", "encoder=none", f"architecture={self._preset}"]
        keys += ["model.points=2048", "model.tokens=128"]
        return workload("finetune step", resolve_job(FinetuneConfig, "modelnet40", keys))
