"""Checkpoints: whole float32 tensors by name, so that any worker count and stage can resume."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.common.settings import StoredDocument

if TYPE_CHECKING:
    from torch import Tensor

CHECKPOINT_FILE = "checkpoint.json"
_TASK_FILE, _OPTIMIZER_FILE = "task.safetensors", "optimizer.safetensors"


class CheckpointRecord(StoredDocument):
    """Written last: a checkpoint exists once this file does."""

    format: Literal["strumamba-checkpoint"] = "strumamba-checkpoint"
    version: Literal[1] = 1
    step: int
    # The last steps' metrics, so that logged means do not depend on where a run was resumed.
    recent_metrics: list[dict[str, float]]
    skipped_in_a_row: int
    sha256: dict[str, str]


@dataclass
class Checkpoint:
    step: int
    recent_metrics: list[dict[str, float]]
    skipped_in_a_row: int
    task: dict[str, "Tensor"]
    optimizer: dict[str, "Tensor"]


def write_checkpoint(url: str, checkpoint: Checkpoint) -> None:
    from strumamba_dist.model.weights import write_tensors  # a driver needs only the record

    files = {_TASK_FILE: checkpoint.task, _OPTIMIZER_FILE: checkpoint.optimizer}
    try:
        CheckpointRecord(
            step=checkpoint.step,
            recent_metrics=checkpoint.recent_metrics,
            skipped_in_a_row=checkpoint.skipped_in_a_row,
            sha256={name: write_tensors(storage.join(url, name), files[name]) for name in files},
        ).write(storage.join(url, CHECKPOINT_FILE))
    except OSError as error:
        raise UserError(
            f"cannot write the checkpoint {url}: {error}. Earlier checkpoints are intact; "
            "the same command resumes from the last one."
        ) from error


def read_checkpoint(url: str) -> Checkpoint:
    from strumamba_dist.model.weights import read_tensors

    record = CheckpointRecord.read(storage.join(url, CHECKPOINT_FILE))
    task, optimizer = (
        read_tensors(storage.join(url, name), record.sha256.get(name, ""))
        for name in (_TASK_FILE, _OPTIMIZER_FILE)
    )
    return Checkpoint(record.step, record.recent_metrics, record.skipped_in_a_row, task, optimizer)
