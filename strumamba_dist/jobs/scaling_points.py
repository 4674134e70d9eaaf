"""The points of each scaling experiment. Each is measured on a worker, and gives rows."""

import itertools
import json
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil

from strumamba_dist import storage
from strumamba_dist.data.shard_format import digest
from strumamba_dist.errors import UserError
from strumamba_dist.jobs.pretrain import PretrainConfig
from strumamba_dist.jobs.scaling_config import LengthConfig, TransferConfig, WorkersConfig
from strumamba_dist.jobs.training import resolve_job
from strumamba_dist.jobs.workloads import workload
from strumamba_dist.tasks.splits import probe_samples, train_and_validation
from strumamba_dist.train.folder import RunFolder
from strumamba_dist.train.group import Placement, process_group
from strumamba_dist.train.watchdog import START_UP_SECONDS

Rows = list[dict[str, Any]]
OUT_OF_MEMORY: Rows = [{"status": "out of memory"}]

_HELD_OUT = 0.2


@dataclass(frozen=True)
class Point:
    experiment: str
    # The columns that say which point this is.
    labels: dict[str, Any]
    job: PretrainConfig
    # What the result depends on besides the job.
    options: dict[str, Any]
    measure: Callable[["Point", Any, Placement], Rows]
    sweep: RunFolder

    @property
    def name(self) -> str:
        """Other settings give another name, so a sweep reuses only its own results."""
        job = self.job.model_dump(mode="json")
        return f"{self.experiment}-{digest([self.labels, job, self.options])[:16]}"

    @property
    def url(self) -> str:
        return self.sweep.path("points", f"{self.name}.json")

    def run(self, placement: Placement) -> Rows:
        from strumamba_dist.bench.rows import hardware

        with process_group(placement, START_UP_SECONDS) as device:
            try:
                rows = [
                    {"status": "measured", **row} for row in self.measure(self, device, placement)
                ]
            except (RuntimeError, MemoryError) as error:
                if not _ran_out_of_memory(error):
                    raise
                rows = OUT_OF_MEMORY
            return [row | {"hardware": hardware(device)} for row in rows]

    def run_and_save(self, placement: Placement) -> None:
        rows = self.run(placement)
        if placement.rank == 0:
            self.save(rows)

    def save(self, rows: Rows) -> None:
        storage.write_bytes(self.url, json.dumps([self.labels | row for row in rows]).encode())


def _ran_out_of_memory(error: Exception) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    messages = ("out of memory", "can't allocate memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(text in str(error) for text in messages)


def _job(preset: str, common: list[str], *keys: str) -> PretrainConfig:
    return resolve_job(PretrainConfig, preset, [*common, "probe.samples=0", *keys])


def length_points(config: LengthConfig, common: list[str], sweep: RunFolder) -> Iterator[Point]:
    model = _job(config.preset, common).model
    for part, tokens in itertools.product(config.parts, sorted(config.tokens)):
        if part != "transformer" or tokens <= config.longest_attention:
            points = max(model.patch_points, tokens * model.points // model.tokens)
            job = _job(config.preset, common, f"model.tokens={tokens}", f"model.points={points}")
            labels = {"part": part, "tokens": tokens, "points": points}
            yield Point("length", labels, job, {"limit": config.memory_limit_gib}, _length, sweep)


def _length(point: Point, device: Any, placement: Placement) -> Rows:
    from strumamba_dist.bench.lengths import measure_part

    measure = partial(measure_part, point.labels["part"], workload("length", point.job), device)
    with _memory_limit(point.options["limit"], device):
        return [measure()]


@contextmanager
def _memory_limit(gib: float | None, device: Any) -> Iterator[None]:
    import torch

    before = resource.getrlimit(resource.RLIMIT_DATA)
    if gib and device.type == "cuda":  # Ray gives each GPU task a new process
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, gib * 2**30 / total), device)
    elif gib:
        limit = psutil.Process().memory_info().data + int(gib * 2**30)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def transfer_points(config: TransferConfig, common: list[str], sweep: RunFolder) -> Iterator[Point]:
    variants = {
        "adaptive update and consistency": (),
        "adaptive update only": ("objective.consistency_weight=0",),
        "consistency only": ("model.adaptive_update=false",),
        "neither": ("objective.consistency_weight=0", "model.adaptive_update=false"),
    }
    short = (f"model.tokens={config.tokens}", f"steps={config.steps}", f"validation={_HELD_OUT}")
    for (variant, keys), seed in itertools.product(variants.items(), config.seeds):
        job = _job(config.preset, common, *short, f"seed={seed}", *keys)
        if not job.training_samples().label_names:
            raise UserError(f"the transfer experiment needs classes, and data={job.data} has none")
        options = {"multiples": config.multiples, "samples": config.probe_samples}
        options["data"] = job.training_samples().fingerprint
        yield Point("transfer", {"variant": variant, "seed": seed}, job, options, _transfer, sweep)


def _transfer(point: Point, device: Any, placement: Placement) -> Rows:
    import torch

    from strumamba_dist.inference.probe import linear_probe
    from strumamba_dist.loading import load
    from strumamba_dist.train.loop import Trainer

    job, folder = point.job, RunFolder(point.sweep.path("pretraining", point.name))
    samples, held_out = train_and_validation(job.data or {}, job.validation)
    torch.manual_seed(job.seed)
    Trainer(job.build_task(samples), samples, job, folder, device).run({})
    model, rows = load(folder.model, str(device)), []
    if not (probed := probe_samples(samples, held_out, point.options["samples"])):
        raise UserError(f"data={job.data} has too few labelled samples for a probe")
    for multiple in point.options["multiples"]:
        tokens = multiple * job.model.tokens
        scores = linear_probe(model, *probed, tokens=tokens)
        accuracy = (
            {"probe_accuracy": scores.metrics["accuracy"]} if scores else {"status": "not finite"}
        )
        rows.append({"tokens": tokens, **accuracy})
    return rows


def worker_points(
    config: WorkersConfig, counts: list[int], common: list[str], sweep: RunFolder
) -> Iterator[Point]:
    for workers, stage in itertools.product(counts, config.stages):
        keys = (f"workers={workers}", f"zero={stage}", f"batch={workers * config.batch_per_worker}")
        labels = {"stage": f"ZeRO {stage}", "workers": workers}
        yield Point("workers", labels, _job(config.preset, common, *keys), {}, _workers, sweep)


def _workers(point: Point, device: Any, placement: Placement) -> Rows:
    from strumamba_dist.bench.ranks import measure_ranks

    return [measure_ranks(workload("workers", point.job), device, placement.node)]
