"""A segmenter's training step."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional

from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.card import ModelCard
from strumamba_dist.tasks.finetune import FinetuneTask
from strumamba_dist.tasks.segment.model import SegmenterModel
from strumamba_dist.tasks.segment.network import Segmenter
from strumamba_dist.tasks.settings import FinetuneSettings
from strumamba_dist.tasks.splits import Splits


class PartLoss(FusedRegion):
    def forward(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Means over each cloud's labelled points."""
        counts = (labels >= 0).sum(1).clamp_min(1)
        losses = functional.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), reduction="none", ignore_index=-1
        )
        right = (logits.argmax(-1) == labels).sum(1)
        loss = losses.view_as(labels).sum(1) / counts
        return {"loss": loss, "train_accuracy": 100 * right / counts}


class SegmentTask(FinetuneTask):
    model_class = SegmenterModel
    encoder: Segmenter

    def __init__(self, card: ModelCard, settings: FinetuneSettings, splits: Splits) -> None:
        super().__init__(card, settings, splits)
        self.loss = PartLoss()

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        seeds, categories = batch["seeds"], batch["labels"]
        points = self.augmentation(batch["points"], seeds)
        summary, positions = self.encoder.summarise(points, categories, seeds=seeds)
        logits = self.encoder.head(summary, positions, points, categories, seeds)
        return self.loss(logits, batch["point_labels"])
