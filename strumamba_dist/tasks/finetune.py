"""What the tasks that train a head share: freezing, and choosing the weights to export."""

import copy
from typing import ClassVar

import torch
from torch import nn

from strumamba_dist.data.augment import Augmentation
from strumamba_dist.data.samples import Samples
from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.inference.scores import Scores
from strumamba_dist.model.card import HEAD_PREFIX, ModelCard
from strumamba_dist.model.encoder import Encoder
from strumamba_dist.tasks.settings import FinetuneSettings
from strumamba_dist.tasks.splits import Splits
from strumamba_dist.tasks.task import EvaluationContext, Task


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
    model_class: ClassVar[type[PointModel]]
    # The views of the last scoring on the test split.
    votes = 1

    def __init__(self, card: ModelCard, settings: FinetuneSettings, splits: Splits) -> None:
        super().__init__()
        self.card, self.score_test, self.splits = card, settings.score_test, splits
        self.augmentation = Augmentation(settings.augment, normalize=card.encoder.normalize)
        self.encoder = self.model_class.network(card)
        for name, parameter in self.encoder.named_parameters():
            parameter.requires_grad_(name.startswith(HEAD_PREFIX) or not settings.freeze_encoder)
        self.best_on_validation, self.best_on_test = BestScore(), BestScore()
        self.best_encoder = None
        if splits.validation:
            self.best_encoder = copy.deepcopy(self.encoder).requires_grad_(False)

    def evaluate(self, context: EvaluationContext) -> Scores:
        scores, (_, validation, test) = Scores(), self.splits
        if validation and self.best_encoder:
            name, value = self._main_score(self.encoder, validation, context)
            scores.metrics[f"validation_{name}"] = value
            if self.best_on_validation.offer(value, context.step):
                self.best_encoder.load_state_dict(self.encoder.state_dict())
            scores.metrics[f"best_validation_{name}"] = self.best_on_validation.value.item()
            scores.metrics["best_validation_step"] = int(self.best_on_validation.step)
        if test and self.score_test == "always":
            name, value = self._main_score(self.encoder, test, context)
            self.best_on_test.offer(value, context.step)
            scores.metrics[f"current_test_{name}"] = value
            scores.metrics[f"best_on_test_{name}"] = self.best_on_test.value.item()
        if test and context.final and self.score_test != "never":
            final = self._scores(self.exported()[0], test, context, self.votes)
            scores.metrics |= final.metrics
            scores.files |= final.files
        return scores

    def exported(self) -> tuple[Encoder, ModelCard]:
        """The best weights on the validation part if there is one, and else the last."""
        return self.best_encoder or self.encoder, self.card

    def _main_score(
        self, network: Encoder, samples: Samples, context: EvaluationContext
    ) -> tuple[str, float]:
        return next(iter(self._scores(network, samples, context).metrics.items()))

    def _scores(
        self, network: Encoder, samples: Samples, context: EvaluationContext, votes: int = 1
    ) -> Scores:
        model = self.model_class(network, self.card, graphs=False)
        return model.scorer(votes=votes)(samples, context.ranks)
