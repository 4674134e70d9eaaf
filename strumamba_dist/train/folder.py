"""Where things are in a run's folder, the `out=` of a job."""

from dataclasses import dataclass
from typing import Literal

from strumamba_dist import storage
from strumamba_dist.stored import StoredDocument

CHECKPOINT_FILE = "checkpoint.json"


class CheckpointRecord(StoredDocument):
    """Written last: a checkpoint exists once this file does."""

    format: Literal["strumamba-checkpoint"] = "strumamba-checkpoint"
    version: Literal[1] = 1
    step: int
    # The last steps' metrics, so that logged means do not depend on where a run was resumed.
    recent_metrics: list[dict[str, float]]
    skipped_in_a_row: int
    sha256: dict[str, str]


@dataclass(frozen=True)
class RunFolder:
    url: str

    def path(self, *names: str) -> str:
        return storage.join(self.url, *names)

    @property
    def model(self) -> str:
        return self.path("model")

    @property
    def result(self) -> str:
        return self.path("result.json")

    @property
    def stop_request(self) -> str:
        return self.path("stop")

    def checkpoint(self, step: int) -> str:
        return self.path("checkpoints", f"step-{step:09d}")

    def checkpoint_steps(self, *, committed: bool = True) -> list[int]:
        """Oldest first. With `committed` off, also those whose writing never finished."""
        numbers = [
            name.removeprefix("step-") for name in storage.list_names(self.path("checkpoints"))
        ]
        return [
            step
            for step in map(int, filter(str.isdecimal, numbers))
            if not committed or storage.exists(storage.join(self.checkpoint(step), CHECKPOINT_FILE))
        ]
