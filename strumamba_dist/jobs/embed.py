"""A vector for each cloud of files and shards, in this process or shared out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from strumamba_dist.cluster.machine import has_ray, local_gpu_count
from strumamba_dist.cluster.mapping import map_tasks
from strumamba_dist.common.console import progress_bar, say
from strumamba_dist.common.errors import UserError
from strumamba_dist.common.tables import write_arrays
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.inputs import InputPart, read_inputs
from strumamba_dist.jobs.files import FilesConfig, checked_inputs, report_problems
from strumamba_dist.jobs.load import load

if TYPE_CHECKING:
    from strumamba_dist.inference.point_model import PointModel

# Below these numbers of clouds, starting workers and compiling take longer than they save.
_CLOUDS_FOR_WORKERS = 4096
_CLOUDS_FOR_COMPILING = 500_000
# A task is a few batches, or fewer files, since each of those may be a large scan.
_TASK_CLOUDS, _TASK_FILES = 1024, 64
# A file that crashes its reader does so every time.
_RETRIES = 3


class EmbedConfig(FilesConfig):
    # `auto` gives each cloud the length that takes in all of its points.
    tokens: PositiveInt | Literal["auto"] | None = None  # type: ignore[assignment]
    launcher: Literal["auto", "ray", "process"] = "auto"
    # By default one for each of the cluster's GPUs, or else for each CPU.
    workers: PositiveInt | None = None
    # Where the device has it.
    bf16: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.launcher == "process" and (self.workers or 1) > 1:
            raise ValueError("launcher=process is one worker")
        return self


class Embedded(NamedTuple):
    keys: list[str]
    embeddings: np.ndarray
    problems: list[str]


@dataclass
class Embedder:
    """Can be pickled before its first call, which moves the model to its device."""

    model: "PointModel"
    config: EmbedConfig
    compiles: bool
    _ready: bool = False

    def __call__(self, parts: Iterable[InputPart]) -> Embedded:
        if not self._ready:
            self.model.move_to(self.config.device)
            if self.compiles:
                self.model.compile()
            self._ready = True
        keys: list[str] = []
        problems: list[str] = []

        def clouds() -> Iterator[Cloud]:
            for cloud in read_inputs(parts, problems):
                keys.append(cloud.name)
                yield cloud

        return Embedded(keys, self.model.embed(clouds(), self.config.tokens), problems)


def embed(model: str, paths: Sequence[str], output: str, config: EmbedConfig) -> None:
    if not output.endswith(".npz"):
        raise UserError(f"-o {output} must end in .npz")
    parts, _ = checked_inputs(paths, output, config)
    total = sum(map(len, parts))
    loaded = load(model, "cpu", bf16=config.bf16)
    loaded.embed([], config.tokens)  # refuses a bad length before Ray starts
    # With `auto`, nearly every cloud has a length of its own, which would be compiled anew.
    compiles = total >= _CLOUDS_FOR_COMPILING and config.tokens != "auto"
    embedder, tasks = Embedder(loaded, config, compiles), list(_tasks(parts))
    results: Iterable[tuple[int, Embedded]] = enumerate(map(embedder, tasks))
    if (place := chosen_place(config, total)) != "process":
        on_ray, workers, device = place == "ray", config.workers, config.device
        results = map_tasks(
            embedder, tasks, on_ray=on_ray, workers=workers, retries=_RETRIES, device=device
        )
    finished, done = {}, 0
    with progress_bar("Embedding", total) as show:
        for index, result in results:
            finished[index] = result
            show(done := done + len(result.keys))
    ordered = [finished[index] for index in sorted(finished)]
    if done:
        keys = np.array([key for result in ordered for key in result.keys])
        embeddings = np.concatenate([result.embeddings for result in ordered])
        write_arrays(output, keys=keys, embeddings=embeddings)
        say(f"Wrote {done:,} embeddings of {embeddings.shape[1]} numbers to {output}")
    report_problems([problem for result in ordered for problem in result.problems], done)


def chosen_place(config: EmbedConfig, clouds: int) -> Literal["ray", "cores", "process"]:
    """A private Ray is slow to start, so `auto` starts one only to share out GPUs."""
    if config.launcher != "auto":
        return config.launcher
    is_bulk = clouds >= _CLOUDS_FOR_WORKERS and ":" not in config.device
    if not (config.workers > 1 if config.workers else is_bulk):
        return "process"
    gpus = local_gpu_count(config.device)
    if has_ray() or gpus > 1 or (gpus and config.workers):
        return "ray"
    return "cores" if config.device in ("auto", "cpu") and not gpus else "process"


def _tasks(parts: Sequence[InputPart]) -> Iterator[list[InputPart]]:
    task: list[InputPart] = []
    for part in parts:
        task.append(part)
        if len(task) == _TASK_FILES or sum(map(len, task)) >= _TASK_CLOUDS:
            yield task
            task = []
    if task:
        yield task
