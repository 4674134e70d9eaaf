"""The tasks' settings. Checking them needs no PyTorch."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from strumamba_dist.settings import Settings


class ObjectiveConfig(Settings):
    mask_ratio: float = Field(0.6, gt=0, lt=1)
    decoder_depth: PositiveInt = 4
    # The paper's λ = 2 against a Chamfer distance counted in thousandths. See docs/model.md.
    consistency_weight: NonNegativeFloat = 0.002
    teacher_decay: float = Field(0.996, ge=0, le=1)

    def masked_tokens(self, tokens: int) -> int:
        return int(self.mask_ratio * tokens)
