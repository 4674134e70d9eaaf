"""Part segmentation's settings."""

from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator

from strumamba_dist.common.errors import UserError
from strumamba_dist.tasks.settings import FinetuneSettings
from strumamba_dist.tasks.splits import Splits

if TYPE_CHECKING:
    from strumamba_dist.tasks.task import Task


class SegmentSettings(FinetuneSettings):
    # A classifier's keys. Stored runs hold them, and presets may, at these values.
    label_smoothing: float = 0
    votes: int = 1
    few_shot: dict[str, Any] | None = None

    name = "segment"

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.votes != 1 or self.label_smoothing or self.few_shot is not None:
            raise ValueError("votes, label_smoothing and few_shot are for task=classify")
        return self

    def select(self, splits: Splits, seed: int) -> Splits:
        splits = splits.labelled()
        if not splits.train.part_names:
            raise UserError("task=segment needs a label for each point, and the data has none")
        return splits

    def build(self, splits: Splits) -> "Task":
        from strumamba_dist.tasks.segment.task import SegmentTask

        names = ("label_names", "part_names", "category_parts")
        card = self.card(splits, **{name: getattr(splits.train, name) for name in names})
        return SegmentTask(card, self, splits)
