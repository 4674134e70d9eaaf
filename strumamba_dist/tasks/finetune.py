"""Classification and part segmentation, from a pretrained encoder or from scratch."""

import copy
import itertools
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from strumamba_dist.data.augment import Augmentation
from strumamba_dist.data.augment_config import AugmentConfig
from strumamba_dist.data.loader import training_batches
from strumamba_dist.data.samples import Samples
from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.inference.scoring import Scores, score
from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.card import ModelCard
from strumamba_dist.model.encoder import pool_tokens
from strumamba_dist.model.heads import HEAD_PREFIX, Classifier, Segmenter, build_network
from strumamba_dist.model.weights import load_strictly
from strumamba_dist.tasks.config import SupervisionConfig
from strumamba_dist.tasks.splits import Splits
from strumamba_dist.tasks.task import Review, ReviewContext, Task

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


class PartLoss(FusedRegion):
    def forward(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Means over each cloud's labelled points."""
        counts = (labels >= 0).sum(1).clamp_min(1)
        losses = functional.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), reduction="none", ignore_index=-1
        )
        right = (logits.argmax(-1) == labels).sum(1)
        return {
            "loss": losses.view_as(labels).sum(1) / counts,
            "train_accuracy": 100 * right / counts,
        }


class BestScore(nn.Module):
    """The highest score so far and its step, as buffers, so that they are in checkpoints."""

    def __init__(self) -> None:
        super().__init__()
        self.value = nn.Buffer(torch.tensor(-1, dtype=torch.float64))
        self.step = nn.Buffer(torch.tensor(0))

    def offer(self, value: float, step: int) -> bool:
        """Whether the value is the new best. Of equal ones the later is."""
        if is_best := value >= self.value.item():
            self.value.fill_(value)
            self.step.fill_(step)
        return is_best


class FinetuneTask(Task):
    def __init__(
        self, card: ModelCard, config: SupervisionConfig, augment: AugmentConfig, splits: Splits
    ) -> None:
        super().__init__()
        self.card, self.config, self.splits = card, config, splits
        self.augmentation = Augmentation(augment, normalize=card.encoder.normalize)
        self.encoder = build_network(card)
        for name, parameter in self.encoder.named_parameters():
            parameter.requires_grad_(name.startswith(HEAD_PREFIX) or not config.freeze_encoder)
        self.loss = PartLoss() if card.task == "segment" else ClassLoss(config.label_smoothing)
        # From the data's class numbers to the model's, which in a few-shot episode are fewer.
        own = {name: label for label, name in enumerate(card.label_names)}
        self.own_labels = nn.Buffer(
            torch.tensor([own.get(name, 0) for name in splits.train.label_names]), persistent=False
        )
        self.best_on_validation, self.best_on_test = BestScore(), BestScore()
        self._has_begun = False
        self.best_encoder = None
        if splits.validation:
            self.best_encoder = copy.deepcopy(self.encoder).requires_grad_(False)

    def start_from(self, tensors: Mapping[str, Tensor], source: str) -> None:
        """Take all of an exported model's encoder. The head stays fresh."""
        body = {name: t for name, t in tensors.items() if not name.startswith(HEAD_PREFIX)}
        head = {k: t for k, t in self.encoder.state_dict().items() if k.startswith(HEAD_PREFIX)}
        load_strictly(self.encoder, body | head, source)

    @torch.no_grad()
    def begin_step(self) -> None:
        """Before a classifier's very first step, standardise its head's input."""
        network, has_begun, self._has_begun = self.encoder, self._has_begun, True
        if has_begun or not isinstance(network, Classifier) or network.head.centre.any():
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
        network, seeds = self.encoder, batch["seeds"]
        points = self.augmentation(batch["points"], seeds)
        labels = self.own_labels[batch["labels"]]
        if isinstance(network, Segmenter):
            summary, positions = network.summarise(points, labels, seeds=seeds)
            logits = network.head(summary, positions, points, labels, seeds)
            return self.loss(logits, batch["point_labels"])
        assert isinstance(network, Classifier)
        return self.loss(network.logits(points, seeds=seeds), labels)

    def review(self, context: ReviewContext) -> Review:
        review, (_, validation, test) = Review(), self.splits
        if validation and self.best_encoder:
            name, value = self._main_score(self.encoder, validation, context)
            review.metrics[f"validation_{name}"] = value
            if self.best_on_validation.offer(value, context.step):
                self.best_encoder.load_state_dict(self.encoder.state_dict())
            review.metrics[f"best_validation_{name}"] = self.best_on_validation.value.item()
            review.metrics["best_validation_step"] = int(self.best_on_validation.step)
        if test and self.config.score_test == "always":
            name, value = self._main_score(self.encoder, test, context)
            self.best_on_test.offer(value, context.step)
            review.metrics[f"current_test_{name}"] = value
            review.metrics[f"best_on_test_{name}"] = self.best_on_test.value.item()
        if test and context.final and self.config.score_test != "never":
            scores = self._scores(self.exported()[0], test, context, self.config.votes)
            review.metrics |= scores.metrics
            review.files |= scores.files
        return review

    def exported(self) -> tuple[nn.Module, ModelCard]:
        """The best weights on the validation part if there is one, and else the last."""
        return self.best_encoder or self.encoder, self.card

    def _main_score(
        self, network: nn.Module, samples: Samples, context: ReviewContext
    ) -> tuple[str, float]:
        return next(iter(self._scores(network, samples, context).metrics.items()))

    def _scores(
        self, network: nn.Module, samples: Samples, context: ReviewContext, votes: int = 1
    ) -> Scores:
        assert isinstance(network, Classifier | Segmenter)
        return score(
            PointModel(network, self.card, graphs=False), samples, context.team, votes=votes
        )
