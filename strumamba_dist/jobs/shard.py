"""`strumamba shard`: files or a data set layout to shards."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from strumamba_dist import storage
from strumamba_dist.data.shard_config import ShardConfig
from strumamba_dist.data.shard_set import ShardSet
from strumamba_dist.data.sharding import write_shard_set
from strumamba_dist.errors import UserError
from strumamba_dist.jobs.config import resolve_config
from strumamba_dist.jobs.inspect import say_shard_set
from strumamba_dist.jobs.progress import progress_bar

__all__ = ["ShardConfig", "shard", "shard_command"]


def shard(
    source: storage.Location, destination: storage.Location, config: ShardConfig | None = None
) -> ShardSet:
    """Ray starts only once the source and the destination are checked, and there is work."""
    config = config or ShardConfig()
    map_tasks = partial(_map_with_bar, storage.absolute(source), config.workers)
    return write_shard_set(source, destination, config, map_tasks)


def shard_command(source: str, destination: str, overrides: list[str]) -> None:
    say_shard_set(shard(source, destination, resolve_config(ShardConfig, None, overrides)))


def _map_with_bar(
    source: str, workers: int | None, function: Callable[[int], int], tasks: Sequence[int]
) -> Iterator[int]:
    from strumamba_dist.cluster.sharding import map_on_ray

    def run_task(task: int) -> int:
        # Such a node would report its share of the files as unreadable, and they would be left out.
        if not storage.exists(source):
            raise UserError(f"it cannot see {source}; on a cluster, it must be on shared storage")
        return function(task)

    with progress_bar("Sharding", len(tasks)) as bar:
        start, samples = time.monotonic(), 0
        for done, written in enumerate(map_on_ray(run_task, tasks, workers=workers), 1):
            samples += written
            bar.update(done, f"{samples:,} samples, {samples / (time.monotonic() - start):,.0f}/s")
            yield written
