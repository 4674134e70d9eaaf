"""The measurements of each scaling experiment. Each runs on a worker, and gives table rows."""

import itertools
import json
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.common.settings import digest
from strumamba_dist.experiments.scaling.config import LengthConfig, TransferConfig, WorkersConfig
from strumamba_dist.jobs.config import JobConfig, job_config
from strumamba_dist.jobs.load import load
from strumamba_dist.jobs.worker import Job
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.tasks.pretrain.settings import probe_samples
from strumamba_dist.train.group import Placement, process_group
from strumamba_dist.train.watchdog import START_UP_SECONDS

Keys = dict[str, Any]
Records = list[dict[str, Any]]
OUT_OF_MEMORY: Records = [{"status": "out of memory"}]

_HELD_OUT = 0.2


@dataclass(frozen=True)
class Measurement:
    experiment: str
    # The columns that say which measurement this is.
    labels: dict[str, Any]
    # Its `out` is the whole sweep's folder.
    job: JobConfig
    # What the result depends on besides the job.
    options: dict[str, Any]
    measure: Callable[["Measurement", Any, Placement], Records]

    @property
    def name(self) -> str:
        """Other settings give another name, so a sweep reuses only its own results."""
        job = self.job.flat() | {"out": None}
        return f"{self.experiment}-{digest([self.labels, job, self.options])[:16]}"

    @property
    def url(self) -> str:
        return storage.join(self.job.out, "points", f"{self.name}.json")

    def run(self, placement: Placement) -> Records:
        from strumamba_dist.experiments.bench.rows import hardware

        with process_group(placement, START_UP_SECONDS) as device:
            try:
                rows = self.measure(self, device, placement)
            except (RuntimeError, MemoryError) as error:
                if not _ran_out_of_memory(error):
                    raise
                rows = OUT_OF_MEMORY
            return [{"status": "measured", **row, "hardware": hardware(device)} for row in rows]

    def run_and_save(self, placement: Placement) -> None:
        rows = self.run(placement)
        if placement.rank == 0:
            self.save(rows)

    def save(self, rows: Records) -> None:
        storage.write_bytes(self.url, json.dumps([self.labels | row for row in rows]).encode())


def _ran_out_of_memory(error: Exception) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    messages = ("out of memory", "can't allocate memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(text in str(error) for text in messages)


def _job(preset: str, common: Keys, **keys: Any) -> JobConfig:
    return job_config("pretrain", preset, common | keys)


def length_measurements(config: LengthConfig, common: Keys) -> Iterator[Measurement]:
    model = _job(config.preset, common).task.model
    for part, tokens in itertools.product(config.parts, sorted(config.tokens)):
        if part != "transformer" or tokens <= config.longest_attention:
            points = max(model.patch_points, tokens * model.points // model.tokens)
            job = _job(config.preset, common, model={"tokens": tokens, "points": points})
            labels = {"part": part, "tokens": tokens, "points": points}
            yield Measurement("length", labels, job, {"limit": config.memory_limit_gib}, _length)


def _length(measurement: Measurement, device: Any, placement: Placement) -> Records:
    from strumamba_dist.experiments.scaling.costs import measure_part

    with _memory_limit(measurement.options["limit"], device):
        return [measure_part(measurement.labels["part"], measurement.job, device)]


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


def transfer_measurements(config: TransferConfig, common: Keys) -> Iterator[Measurement]:
    # The changes to the model, and to the objective.
    variants: dict[str, tuple[Keys, Keys]] = {
        "adaptive update and consistency": ({}, {}),
        "adaptive update only": ({}, {"consistency_weight": 0}),
        "consistency only": ({"adaptive_update": False}, {}),
        "neither": ({"adaptive_update": False}, {"consistency_weight": 0}),
    }
    short = {"steps": config.steps, "validation": _HELD_OUT}
    for (variant, (model, objective)), seed in itertools.product(variants.items(), config.seeds):
        model = model | {"tokens": config.tokens}
        job = _job(config.preset, common | short, model=model, objective=objective, seed=seed)
        if not (samples := Job(job).splits().train).label_names:
            raise UserError(f"the transfer experiment needs classes, and data={job.data} has none")
        options = {"multiples": config.multiples, "samples": config.probe_samples}
        options["data"] = samples.fingerprint
        yield Measurement("transfer", {"variant": variant, "seed": seed}, job, options, _transfer)


def _transfer(measurement: Measurement, device: Any, placement: Placement) -> Records:
    from strumamba_dist.inference.probe import linear_probe
    from strumamba_dist.runs.writer import RunWriter
    from strumamba_dist.train.loop import Trainer

    job = measurement.job
    folder = RunFolder(storage.join(job.out, "pretraining", measurement.name))
    splits = Job(job).splits()
    Trainer(Job(job).build_task(splits), splits.train, job, RunWriter(folder), device).run({})
    model, rows = load(folder.model, str(device)), []
    probed = probe_samples(splits.train, splits.validation, measurement.options["samples"])
    if not probed:
        raise UserError(f"data={job.data} has too few labelled samples for a probe")
    for multiple in measurement.options["multiples"]:
        tokens = multiple * job.task.model.tokens
        if scores := linear_probe(model, *probed, tokens=tokens):
            rows.append({"tokens": tokens, "probe_accuracy": scores.metrics["accuracy"]})
        else:
            rows.append({"tokens": tokens, "status": "not finite"})
    return rows


def worker_measurements(config: WorkersConfig, gpus: int, common: Keys) -> Iterator[Measurement]:
    counts = config.counts or [2**power for power in range((gpus or 2).bit_length())]
    for workers, stage in itertools.product(counts, config.stages):
        keys = {"workers": workers, "zero": stage, "batch": workers * config.batch_per_worker}
        labels = {"stage": f"ZeRO {stage}", "workers": workers}
        yield Measurement("workers", labels, _job(config.preset, common | keys), {}, _workers)


def _workers(measurement: Measurement, device: Any, placement: Placement) -> Records:
    from strumamba_dist.experiments.scaling.costs import measure_ranks

    return [measure_ranks(measurement.job, device, placement.node)]
