"""A task is a folder: its settings, network, loss, scores and outputs. This is the list of them."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.model.card import CARD_FILE, ModelCard

if TYPE_CHECKING:
    from strumamba_dist.inference.point_model import PointModel
    from strumamba_dist.tasks.settings import TaskSettings

# Each task's settings, and the class of its exported models. They are imported apart: a job's
# driver needs no PyTorch, and a served model no data library. A command's first is its default.
_TASKS = {
    "pretrain": ("tasks.pretrain.settings:PretrainSettings", "inference.point_model:PointModel"),
    "classify": (
        "tasks.classify.settings:ClassifySettings",
        "tasks.classify.model:ClassifierModel",
    ),
    "segment": ("tasks.segment.settings:SegmentSettings", "tasks.segment.model:SegmenterModel"),
}


def tasks_of(command: str) -> dict[str, type["TaskSettings"]]:
    every = (resolve_name(f"strumamba_dist.{settings}") for settings, _ in _TASKS.values())
    return {settings.name: settings for settings in every if settings.command == command}


def open_model(folder: str, device: str | None = None, *, bf16: bool = True) -> "PointModel":
    task = ModelCard.read(storage.join(folder, CARD_FILE)).task
    if task not in _TASKS:
        raise UserError(f"{folder} is a model of the task '{task}', which this release lacks")
    return resolve_name(f"strumamba_dist.{_TASKS[task][1]}").from_folder(folder, device, bf16=bf16)
