"""The tasks' settings. Checking them needs no PyTorch."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from strumamba_dist.settings import Settings


class ObjectiveConfig(Settings):
    mask_ratio: float = Field(default=0.6, gt=0, lt=1)
    decoder_depth: PositiveInt = 4
    # At the paper's λ = 2 the states learn to ignore the tokens. See docs/results.md.
    consistency_weight: NonNegativeFloat = 0.0005
    teacher_decay: float = Field(default=0.996, ge=0, le=1)

    def masked_tokens(self, tokens: int) -> int:
        return int(self.mask_ratio * tokens)


class ProbeConfig(Settings):
    # How many labelled clouds each review's linear probe uses; 0 turns it off.
    samples: NonNegativeInt = 3000


class FewShotConfig(Settings):
    ways: int = Field(default=5, ge=2)
    shots: PositiveInt = 10
    # Test samples of each class.
    queries: PositiveInt = 20
    episodes: PositiveInt = 10
    # Run only this one, counted from zero.
    episode: NonNegativeInt | None = None


class SupervisionConfig(Settings):
    """How a head is trained and scored."""

    freeze_encoder: bool = False
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    # Above one, `voted_accuracy` is reported too: from the mean logits of this many views.
    votes: PositiveInt = 1
    # `always` scores at every review, and also reports the best of these as `best_on_test_*`.
    score_test: Literal["end", "never", "always"] = "end"
