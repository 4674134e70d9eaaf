"""Files, or a data set's layout, to shards."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from strumamba_dist.cluster.machine import has_ray
from strumamba_dist.cluster.mapping import map_tasks
from strumamba_dist.common import storage
from strumamba_dist.common.console import printable, progress_bar, say
from strumamba_dist.common.errors import UserError
from strumamba_dist.data.sharding.build import write_shard_set
from strumamba_dist.data.sharding.plan import ShardConfig
from strumamba_dist.data.sharding.shard_set import ShardSet, is_shard_set

# Finding one file that kills its worker takes three tries.
_RETRIES = 20


def shard(
    source: storage.Location,
    destination: storage.Location,
    config: ShardConfig | None = None,
    *,
    use_cluster: bool = True,
) -> ShardSet:
    """On Ray if a cluster is running, and else on this machine's cores."""
    config = config or ShardConfig()
    mapper = partial(_map_with_bar, storage.absolute(source), config.workers, use_cluster)
    return write_shard_set(source, destination, config, mapper)


def as_shard_set(
    data: str, destination: str, config: ShardConfig, *, use_cluster: bool
) -> ShardSet:
    """A job's `data=`: shards as they are, or raw files sharded into `destination`."""
    if is_shard_set(data):
        return ShardSet(data)
    shard_set = shard(data, destination, config, use_cluster=use_cluster)
    for remark in shard_set.remarks():
        say(printable(remark))
    return shard_set


def _map_with_bar(
    source: str,
    workers: int | None,
    use_cluster: bool,
    function: Callable[[int], int],
    tasks: Sequence[int],
) -> Iterator[int]:
    def run_on_node(task: int) -> int:
        # Such a node would report its share of the files as unreadable, and they would be left out.
        if not storage.exists(source):
            raise UserError(f"it cannot see {source}; on a cluster, it must be on shared storage")
        return function(task)

    on_ray = use_cluster and has_ray()
    work = run_on_node if on_ray else function
    finished = map_tasks(work, tasks, on_ray=on_ray, workers=workers, retries=_RETRIES)
    with progress_bar("Sharding", len(tasks)) as show:
        start, samples = time.monotonic(), 0
        for done, (_, written) in enumerate(finished, 1):
            samples += written
            show(done, f"{samples:,} samples, {samples / (time.monotonic() - start):,.0f}/s")
            yield written
