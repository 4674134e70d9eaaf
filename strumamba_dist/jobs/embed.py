"""`strumamba embed`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from strumamba_dist.errors import UserError
from strumamba_dist.inference.outputs import write_arrays
from strumamba_dist.inference.sources import Piece
from strumamba_dist.jobs.file_commands import FileCommandConfig, parse_inputs, report_problems
from strumamba_dist.jobs.progress import progress_bar, say

if TYPE_CHECKING:
    from strumamba_dist.inference.bulk import Embedded, Embedder

# Below these numbers of clouds, starting Ray and compiling take longer than they save.
_CLOUDS_FOR_RAY = 4096
_CLOUDS_FOR_COMPILING = 500_000
# A task is a few batches, or fewer files, since each of those may be a large scan.
_TASK_CLOUDS, _TASK_FILES = 1024, 64


class EmbedConfig(FileCommandConfig):
    # `auto` gives each cloud the length that takes in all of its points.
    tokens: PositiveInt | Literal["auto"] | None = None  # type: ignore[assignment]
    # `auto` is Ray Data for bulk work or several workers, and else this process.
    launcher: Literal["auto", "ray", "process"] = "auto"
    # By default one for each of the cluster's GPUs, or else for each CPU.
    workers: PositiveInt | None = None
    # On a GPU.
    bf16: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.launcher == "process" and (self.workers or 1) > 1:
            raise ValueError("launcher=process is one worker")
        return self

    def uses_ray(self, clouds: int) -> bool:
        if self.launcher != "auto":
            return self.launcher == "ray"
        if self.workers:
            return self.workers > 1
        return clouds >= _CLOUDS_FOR_RAY and ":" not in self.device


def embed_command(model: str, arguments: list[str], output: str) -> None:
    if not output.endswith(".npz"):
        raise UserError(f"-o {output} must end in .npz")
    pieces, config = parse_inputs(EmbedConfig, arguments, output)
    from strumamba_dist.inference.bulk import Embedder
    from strumamba_dist.loading import load

    total = sum(map(len, pieces))
    loaded = load(model, "cpu", bf16=config.bf16)
    loaded.embed([], config.tokens)  # refuses a bad length before Ray starts
    embedder = Embedder(loaded, config.device, config.tokens, total >= _CLOUDS_FOR_COMPILING)
    results, done = [], 0
    with progress_bar("Embedding", total) as bar:
        for result in _embedded(embedder, list(_tasks(pieces)), config, total):
            results.append(result)
            bar.update(done := done + len(result.keys))
    if done:
        keys = np.array([key for result in results for key in result.keys])
        embeddings = np.concatenate([result.embeddings for result in results])
        write_arrays(output, keys=keys, embeddings=embeddings)
        say(f"Wrote {done:,} embeddings of {embeddings.shape[1]} numbers to {output}")
    report_problems([problem for result in results for problem in result.problems], done)


def _embedded(
    embedder: "Embedder", tasks: list[list[Piece]], config: EmbedConfig, clouds: int
) -> Iterable["Embedded"]:
    if not config.uses_ray(clouds):
        return map(embedder, tasks)
    from strumamba_dist.cluster.embedding import map_on_actors

    return map_on_actors(embedder, tasks, workers=config.workers, device=config.device)


def _tasks(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    task: list[Piece] = []
    for piece in pieces:
        task.append(piece)
        if len(task) == _TASK_FILES or sum(map(len, task)) >= _TASK_CLOUDS:
            yield task
            task = []
    if task:
        yield task
