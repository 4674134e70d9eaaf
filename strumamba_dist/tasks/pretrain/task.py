"""The pretraining step, and its evaluation: a linear probe, sensitivity and a picture."""

import copy
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from strumamba_dist.data.augment import Augmentation
from strumamba_dist.data.loader import training_batches
from strumamba_dist.data.picture import save_cloud_grid
from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.inference.probe import linear_probe
from strumamba_dist.inference.scores import Scores
from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.card import ModelCard
from strumamba_dist.model.decoder import Decoder
from strumamba_dist.model.encoder import Encoder
from strumamba_dist.model.tokenizer import Patches, centre_clouds
from strumamba_dist.ops import chamfer_distance
from strumamba_dist.ops.noise import stream_id, uniform
from strumamba_dist.ops.tensors import take
from strumamba_dist.tasks.pretrain.settings import PretrainSettings, probe_samples
from strumamba_dist.tasks.splits import Splits
from strumamba_dist.tasks.task import EvaluationContext, Task

_MASK_STREAM = stream_id("mask")
_EVALUATED_POINTS = 16 * 1024
_PICTURED_CLOUDS = 4


class Masking(FusedRegion):
    def __init__(self, tokens: int, masked: int) -> None:
        super().__init__()
        self.tokens, self.masked = tokens, masked

    def forward(self, seeds: Tensor) -> tuple[Tensor, Tensor]:
        """The indices of the visible tokens, in their order, and of the masked ones."""
        shuffled = uniform(seeds, _MASK_STREAM, self.tokens).argsort(dim=1, stable=True)
        return shuffled[:, self.masked :].sort(dim=1).values, shuffled[:, : self.masked]


class PretrainTask(Task):
    def __init__(self, settings: PretrainSettings, splits: Splits) -> None:
        super().__init__()
        model, objective, count = settings.model, settings.objective, settings.probe.samples
        self.objective, self.samples = objective, splits.train
        self.probed = probe_samples(splits.train, splits.validation, count) if count else None
        self.augmentation = Augmentation(settings.augment, normalize=model.normalize)
        self.masking = Masking(model.tokens, objective.masked_tokens(model.tokens))
        self.encoder = Encoder(model)
        self.decoder = Decoder(model, objective.decoder_depth)
        self.teacher = None
        if model.spatial_states and objective.consistency_weight:
            self.teacher = copy.deepcopy(self.encoder).requires_grad_(False)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        seeds = batch["seeds"]
        patches = self.encoder.tokenize(self.augmentation(batch["points"], seeds))
        if self.teacher is not None:
            with torch.no_grad():  # first, so that its activations are gone before the student's
                target_states = self.teacher(patches).states
        visible, masked = self.masking(seeds)
        encoded = self.encoder(patches.select(visible), seeds)
        rebuilt = self.decoder(encoded, patches, visible, masked, seeds)
        hidden = take(patches.offsets, masked)
        distances = chamfer_distance(rebuilt.flatten(0, 1), hidden.flatten(0, 1))
        chamfer = distances.view(masked.shape).mean(1)
        if self.teacher is None:
            return {"loss": chamfer, "chamfer": chamfer}
        gaps = functional.smooth_l1_loss(encoded.states, target_states, reduction="none")
        consistency = gaps.mean((1, 2))
        loss = chamfer + self.objective.consistency_weight * consistency
        return {"loss": loss, "chamfer": chamfer, "consistency": consistency}

    @torch.no_grad()
    def begin_step(self) -> None:
        if self.teacher is not None:
            torch._foreach_lerp_(
                list(self.teacher.parameters()),
                list(self.encoder.parameters()),
                1 - self.objective.teacher_decay,
            )

    def evaluate(self, context: EvaluationContext) -> Scores:
        scores, config = Scores(), self.encoder.config
        if self.probed:
            model = PointModel(self.encoder, self.exported()[1], bf16=False, graphs=False)
            if probe := linear_probe(model, *self.probed, context.ranks):
                scores.metrics["probe_accuracy"] = probe.metrics["accuracy"]
        if context.ranks.rank:
            return scores
        count = max(2, _EVALUATED_POINTS // max(config.points, 1024))
        batches = training_batches(self.samples, seed=0, global_batch=count, points=config.points)
        batch = next(batches)
        points, seeds = (torch.from_numpy(batch[k]).to(context.device) for k in ("points", "seeds"))
        points = centre_clouds(points, normalize=config.normalize)
        patches = self.encoder.tokenize(points)
        if config.spatial_states:
            scores.metrics["state_sensitivity"] = state_sensitivity(self.encoder, patches)
        scores.files["rebuilt.png"] = partial(
            save_cloud_grid,
            self._input_masked_rebuilt(points, patches, seeds),
            column_titles=["input", "masked", "rebuilt"],
        )
        return scores

    def exported(self) -> tuple[Encoder, ModelCard]:
        return self.encoder, ModelCard(task="pretrain", encoder=self.encoder.config)

    def _input_masked_rebuilt(self, points: Tensor, patches: Patches, seeds: Tensor) -> list:
        visible, masked = self.masking(seeds)
        shown = patches.select(visible)
        offsets = self.decoder(self.encoder(shown), patches, visible, masked)
        kept = (shown.offsets + shown.token_positions[:, :, None]).flatten(1, 2)
        made = (offsets + take(patches.token_positions, masked)[:, :, None]).flatten(1, 2)
        columns = (points, kept, torch.cat([kept, made], 1))
        arrays = [column[:_PICTURED_CLOUDS].cpu().numpy() for column in columns]
        return [list(row) for row in zip(*arrays, strict=True)]


def state_sensitivity(encoder: Encoder, patches: Patches) -> float:
    """The relative change of the final states when the tokens are another shape's.

    Near zero, the states ignore the tokens: the consistency loss has found its shortcut.
    """
    swapped = patches._replace(
        token_positions=patches.token_positions.roll(1, 0), offsets=patches.offsets.roll(1, 0)
    )
    own, other = encoder(patches).states, encoder(swapped).states
    return ((other - own).norm() / own.norm()).item()
