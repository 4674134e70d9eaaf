"""Run sharding tasks on Ray Data."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import ray.data

from strumamba_dist.cluster.session import ray_session


def map_on_ray(
    function: Callable[[int], int], tasks: Sequence[int], *, workers: int | None = None
) -> Iterator[int]:
    """Yield the results as tasks finish. Only numbers pass through Ray, never points."""
    numbers = np.array(tasks)

    def run_tasks(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"result": np.array([function(task) for task in numbers[batch["id"]].tolist()])}

    with ray_session():
        blocks = ray.data.range(len(tasks), override_num_blocks=len(tasks))
        compute = ray.data.TaskPoolStrategy(size=workers)
        results = blocks.map_batches(run_tasks, batch_size=None, compute=compute)
        for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
            yield from batch["result"].tolist()
