"""`strumamba embed`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from strumamba_dist.cluster.address import has_ray
from strumamba_dist.errors import UserError
from strumamba_dist.inference.outputs import write_arrays
from strumamba_dist.inference.sources import Piece
from strumamba_dist.jobs.file_commands import FileCommandConfig, parse_inputs, report_problems
from strumamba_dist.jobs.progress import progress_bar, say

if TYPE_CHECKING:
    from strumamba_dist.inference.bulk import Embedded, Embedder

# Below these numbers of clouds, starting workers and compiling take longer than they save.
_CLOUDS_FOR_WORKERS = 4096
_CLOUDS_FOR_COMPILING = 500_000
# A task is a few batches, or fewer files, since each of those may be a large scan.
_TASK_CLOUDS, _TASK_FILES = 1024, 64
# A file that crashes its reader does so every time.
_RETRIES = 3


class EmbedConfig(FileCommandConfig):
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

    def place(self, clouds: int) -> Literal["ray", "cores", "process"]:
        """A private Ray is slow to start, so `auto` starts one only to share out GPUs."""
        if self.launcher != "auto":
            return self.launcher
        is_bulk = clouds >= _CLOUDS_FOR_WORKERS and ":" not in self.device
        if not (self.workers > 1 if self.workers else is_bulk):
            return "process"
        from strumamba_dist.jobs.launchers import local_gpu_count

        gpus = local_gpu_count(self.device)
        if has_ray() or gpus > 1 or (gpus and self.workers):
            return "ray"
        return "cores" if self.device in ("auto", "cpu") and not gpus else "process"


def embed_command(model: str, arguments: list[str], output: str) -> None:
    if not output.endswith(".npz"):
        raise UserError(f"-o {output} must end in .npz")
    pieces, config = parse_inputs(EmbedConfig, arguments, output)
    from strumamba_dist.inference.bulk import Embedder
    from strumamba_dist.loading import load

    total = sum(map(len, pieces))
    loaded = load(model, "cpu", bf16=config.bf16)
    loaded.embed([], config.tokens)  # refuses a bad length before Ray starts
    # With `auto`, nearly every cloud has a length of its own, which would be compiled anew.
    compiles = total >= _CLOUDS_FOR_COMPILING and config.tokens != "auto"
    embedder = Embedder(loaded, config.device, config.tokens, compiles)
    finished, done = {}, 0
    with progress_bar("Embedding", total) as bar:
        for index, result in _embedded(embedder, list(_tasks(pieces)), config, total):
            finished[index] = result
            bar.update(done := done + len(result.keys))
    results = [finished[index] for index in sorted(finished)]
    if done:
        keys = np.array([key for result in results for key in result.keys])
        embeddings = np.concatenate([result.embeddings for result in results])
        write_arrays(output, keys=keys, embeddings=embeddings)
        say(f"Wrote {done:,} embeddings of {embeddings.shape[1]} numbers to {output}")
    report_problems([problem for result in results for problem in result.problems], done)


def _embedded(
    embedder: "Embedder", tasks: list[list[Piece]], config: EmbedConfig, clouds: int
) -> Iterable[tuple[int, "Embedded"]]:
    """Each task's place in `tasks` and its result, in any order."""
    place = config.place(clouds)
    if place == "process":
        return enumerate(map(embedder, tasks))
    if place == "cores":
        from strumamba_dist.cluster.processes import map_on_processes

        return map_on_processes(embedder, tasks, workers=config.workers, retries=_RETRIES)
    from strumamba_dist.cluster.embedding import map_on_actors

    return map_on_actors(
        embedder, tasks, workers=config.workers, device=config.device, retries=_RETRIES
    )


def _tasks(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    task: list[Piece] = []
    for piece in pieces:
        task.append(piece)
        if len(task) == _TASK_FILES or sum(map(len, task)) >= _TASK_CLOUDS:
            yield task
            task = []
    if task:
        yield task
