"""Run sharding tasks on Ray Data."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import ray.data

from strumamba_dist.cluster.session import ray_session
from strumamba_dist.errors import UserError


def map_on_ray(
    function: Callable[[int], int], tasks: Sequence[int], *, workers: int | None = None
) -> Iterator[int]:
    """Yield the results as tasks finish. Only numbers pass through Ray, never points."""
    numbers = np.array(tasks)

    def run_tasks(batch: dict[str, np.ndarray]) -> dict[str, list[int] | list[str]]:
        try:
            results = [function(task) for task in numbers[batch["id"]].tolist()]
        except (UserError, OSError) as error:  # as a value, to keep Ray's traceback from the user
            return {"result": [0], "error": [str(error).encode(errors="replace").decode()]}
        return {"result": results, "error": [""] * len(results)}

    with ray_session():
        blocks = ray.data.range(len(tasks), override_num_blocks=len(tasks))
        compute = ray.data.TaskPoolStrategy(size=workers)
        outcomes = blocks.map_batches(run_tasks, batch_size=None, compute=compute)
        for batch in outcomes.iter_batches(batch_size=None, prefetch_batches=0):
            if error := max(batch["error"]):
                raise UserError(f"a sharding worker failed: {error}")
            yield from batch["result"].tolist()
