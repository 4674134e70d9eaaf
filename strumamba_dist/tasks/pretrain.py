"""Masked point modelling, with states that must agree with a moving-average teacher's."""

import copy
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from strumamba_dist.data.augment import Augmentation
from strumamba_dist.data.augment_config import AugmentConfig
from strumamba_dist.data.loader import training_batches
from strumamba_dist.data.picture import save_cloud_grid
from strumamba_dist.data.samples import Samples
from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.inference.probe import linear_probe
from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.card import ModelCard
from strumamba_dist.model.config import EncoderConfig
from strumamba_dist.model.decoder import Decoder
from strumamba_dist.model.encoder import Encoder
from strumamba_dist.model.tokenizer import Patches, centre_clouds
from strumamba_dist.ops import chamfer_distance
from strumamba_dist.ops.gather import take
from strumamba_dist.ops.noise import stream_id, uniform
from strumamba_dist.tasks.config import ObjectiveConfig
from strumamba_dist.tasks.task import Review, ReviewContext, Task

_MASK_STREAM = stream_id("mask")
_REVIEWED_POINTS = 16 * 1024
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
    def __init__(
        self,
        model: EncoderConfig,
        objective: ObjectiveConfig,
        augment: AugmentConfig,
        samples: Samples,
        probed: tuple[Samples, Samples] | None = None,
    ) -> None:
        """`probed` are the samples that each review's linear probe is fitted to and scored on."""
        super().__init__()
        self.probed = probed
        self.objective = objective
        self.samples = samples
        self.augmentation = Augmentation(augment, normalize=model.normalize)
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
        distances = chamfer_distance(
            rebuilt.flatten(0, 1), take(patches.offsets, masked).flatten(0, 1)
        )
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

    def review(self, context: ReviewContext) -> Review:
        review, config = Review(), self.encoder.config
        if self.probed:
            model = PointModel(self.encoder, self.exported()[1], bf16=False, graphs=False)
            if scores := linear_probe(model, *self.probed, context.team):
                review.metrics["probe_accuracy"] = scores.metrics["accuracy"]
        if context.rank:
            return review
        count = max(2, _REVIEWED_POINTS // max(config.points, 1024))
        batch = next(
            training_batches(self.samples, seed=0, global_batch=count, points=config.points)
        )
        points, seeds = (torch.from_numpy(batch[k]).to(context.device) for k in ("points", "seeds"))
        points = centre_clouds(points, normalize=config.normalize)
        patches = self.encoder.tokenize(points)
        if config.spatial_states:
            review.metrics["state_sensitivity"] = state_sensitivity(self.encoder, patches)
        review.files["rebuilt.png"] = partial(
            save_cloud_grid,
            self._input_masked_rebuilt(points, patches, seeds),
            column_titles=["input", "masked", "rebuilt"],
        )
        return review

    def exported(self) -> tuple[nn.Module, ModelCard]:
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
