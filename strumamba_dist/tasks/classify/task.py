"""A classifier's training step."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from strumamba_dist.data.loader import training_batches
from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.card import ModelCard
from strumamba_dist.model.encoder import pool_tokens
from strumamba_dist.tasks.classify.model import ClassifierModel
from strumamba_dist.tasks.classify.network import Classifier
from strumamba_dist.tasks.classify.settings import ClassifySettings
from strumamba_dist.tasks.finetune import FinetuneTask
from strumamba_dist.tasks.splits import Splits

_STANDARDISING_BATCHES, _STANDARDISING_BATCH = 8, 16
_LARGE_CLOUD_POINTS = 8192


class ClassLoss(FusedRegion):
    def __init__(self, smoothing: float) -> None:
        super().__init__()
        self.smoothing = smoothing

    def forward(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        loss = functional.cross_entropy(
            logits, labels, reduction="none", label_smoothing=self.smoothing
        )
        return {"loss": loss, "train_accuracy": 100.0 * (logits.argmax(-1) == labels)}


class ClassifyTask(FinetuneTask):
    model_class = ClassifierModel
    encoder: Classifier

    def __init__(self, card: ModelCard, settings: ClassifySettings, splits: Splits) -> None:
        super().__init__(card, settings, splits)
        self.loss, self.votes = ClassLoss(settings.label_smoothing), settings.votes
        # From the data's class numbers to the model's, which in a few-shot episode are fewer.
        own = {name: label for label, name in enumerate(card.label_names)}
        self.own_labels = nn.Buffer(
            torch.tensor([own.get(name, 0) for name in splits.train.label_names]), persistent=False
        )
        self._has_begun = False

    @torch.no_grad()
    def begin_step(self) -> None:
        """Before the very first step, standardise the head's input."""
        network, has_begun, self._has_begun = self.encoder, self._has_begun, True
        if has_begun or network.head.centre.any():
            return
        points, device = self.card.encoder.points, network.head.centre.device
        size = 1 if points > _LARGE_CLOUD_POINTS else _STANDARDISING_BATCH
        batches = training_batches(self.splits.train, seed=0, global_batch=size, points=points)
        embeddings = []
        with torch.compiler.set_stance("force_eager"):  # these shapes never come again
            for batch in itertools.islice(batches, _STANDARDISING_BATCHES):
                given = (torch.from_numpy(batch[name]).to(device) for name in ("points", "seeds"))
                patches = network.tokenize(self.augmentation(*given))
                embeddings.append(pool_tokens(network(patches).tokens))
        network.head.standardise_for(torch.cat(embeddings))

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        seeds = batch["seeds"]
        logits = self.encoder.logits(self.augmentation(batch["points"], seeds), seeds=seeds)
        return self.loss(logits, self.own_labels[batch["labels"]])
