"""Checkpoints: whole float32 tensors by name, so that any worker count and stage can resume."""

from dataclasses import dataclass

from torch import Tensor

from strumamba_dist import storage
from strumamba_dist.errors import UserError
from strumamba_dist.model.weights import read_tensors, write_tensors
from strumamba_dist.stored import NewerFormatError
from strumamba_dist.train.folder import CHECKPOINT_FILE, CheckpointRecord, RunFolder

_TASK_FILE, _OPTIMIZER_FILE = "task.safetensors", "optimizer.safetensors"


@dataclass
class Checkpoint:
    step: int
    recent_metrics: list[dict[str, float]]
    skipped_in_a_row: int
    task: dict[str, Tensor]
    optimizer: dict[str, Tensor]


def write_checkpoint(folder: RunFolder, checkpoint: Checkpoint, keep: int) -> None:
    """Commit it, and only then delete all but the newest `keep`."""
    url = folder.checkpoint(checkpoint.step)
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
    kept = folder.checkpoint_steps()[-keep:]
    for step in folder.checkpoint_steps(committed=False):
        if step not in kept:
            remove_checkpoint(folder, step)


def remove_checkpoint(folder: RunFolder, step: int) -> None:
    # The record goes first, so that a half-deleted checkpoint is not a committed one.
    for url in (storage.join(folder.checkpoint(step), CHECKPOINT_FILE), folder.checkpoint(step)):
        if storage.exists(url):
            storage.remove(url)


def read_checkpoint(url: str) -> Checkpoint:
    record = CheckpointRecord.read(storage.join(url, CHECKPOINT_FILE))
    task, optimizer = (
        read_tensors(storage.join(url, name), record.sha256.get(name, ""))
        for name in (_TASK_FILE, _OPTIMIZER_FILE)
    )
    return Checkpoint(record.step, record.recent_metrics, record.skipped_in_a_row, task, optimizer)


def newest_checkpoint(folder: RunFolder) -> tuple[Checkpoint | None, dict[int, str]]:
    """The newest whole checkpoint, and what is wrong with each newer one."""
    damaged: dict[int, str] = {}
    for step in reversed(folder.checkpoint_steps()):
        try:
            return read_checkpoint(folder.checkpoint(step)), damaged
        except NewerFormatError:
            raise
        except UserError as error:
            damaged[step] = str(error)
    if damaged:
        problems = "\n".join(damaged.values())
        raise UserError(f"{problems}\nNo checkpoint is whole. Restore one, or choose another out=.")
    return None, damaged
