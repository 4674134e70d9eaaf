"""A Transformer and a Mamba that take the place of the structural blocks, for comparisons."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.geometry import PositionEmbedding
from strumamba_dist.model.stack import Features, Stack

Baseline = Literal["transformer", "mamba-ssm"]

_HEAD_WIDTH = 64


class TransformerBlock(FusedRegion):
    """Pre-norm, with fused attention and a fourfold MLP, as in Point-MAE."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // _HEAD_WIDTH if width % _HEAD_WIDTH == 0 else 1
        self.attention_input = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width, False)
        )
        self.attention_output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        heads = self.attention_input(tokens).unflatten(-1, (3, self.heads, -1))
        attended = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        tokens = tokens + self.attention_output(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class MambaBlock(nn.Module):
    """mamba-ssm's own block, which needs the `mamba` extra and a GPU."""

    def __init__(self, width: int) -> None:
        from mamba_ssm import Mamba

        super().__init__()
        self.mixer = nn.Sequential(nn.LayerNorm(width), Mamba(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.mixer(tokens)


class BaselineStack(nn.Module):
    """Called like a `Stack`. It has no states and no drop path."""

    def __init__(self, block: Callable[[int], nn.Module], width: int, depth: int) -> None:
        super().__init__()
        self.position_embedding = PositionEmbedding(width)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(
        self, tokens: Tensor, token_positions: Tensor, *unused: object, **more: object
    ) -> Features:
        embedding = self.position_embedding(token_positions)
        for block in self.blocks:
            tokens = block(tokens + embedding)
        return Features(self.norm(tokens), None, [])


def replace_stacks(module: nn.Module, baseline: Baseline) -> None:
    """In a module built with `spatial_states=false`, swap in as many of the baseline's blocks."""
    block = TransformerBlock if baseline == "transformer" else MambaBlock
    for name, stack in list(module.named_modules()):
        if isinstance(stack, Stack):
            (width,) = stack.token_norm.normalized_shape
            module.set_submodule(name, BaselineStack(block, width, len(stack.blocks)))
