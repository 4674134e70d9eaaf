"""The structural state-space block."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from strumamba_dist.model.acceleration import FusedRegion
from strumamba_dist.model.card import EncoderConfig
from strumamba_dist.model.geometry import BlockGeometry
from strumamba_dist.model.layers import LayerNorm, Linear
from strumamba_dist.ops import gated_scan
from strumamba_dist.ops.channel_map import channel_map
from strumamba_dist.ops.linear import linear
from strumamba_dist.ops.norm import add_and_norm

_CAUSAL_WIDTH = 4


def _log_uniform(size: int, low: float, high: float) -> Tensor:
    return torch.empty(size).uniform_(math.log(low), math.log(high)).exp()


class ChannelMap(nn.Module):
    """φ_c: a scale and a bias for each channel, then SiLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, features: Tensor) -> Tensor:
        return channel_map(features, self.scale, self.bias)


class StructuralBlock(FusedRegion):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width, channels, states = config.width, config.channels, config.states
        self.states = states
        self.delta_rank = math.ceil(width / 16)

        self.token_norm = LayerNorm(width)
        self.token_input = Linear(width, 2 * channels, bias=False)
        self.token_map = ChannelMap(channels)
        self.causal_conv = None
        if config.token_conv == "causal":
            self.causal_conv = nn.Conv1d(
                channels, channels, _CAUSAL_WIDTH, groups=channels, bias=False
            )
        if config.spatial_states:
            self.state_norm = LayerNorm(width)
            self.state_input = Linear(width, channels, bias=False)
            self.state_map = ChannelMap(channels)

        # φ_Δ's narrow half, φ_B and φ_C as one layer.
        self.input_terms = config.input_terms
        selections = self.delta_rank + (2 * states if config.input_terms else 0)
        self.selection = Linear(channels, selections, bias=False)
        self.delta = Linear(self.delta_rank, channels)
        self.delta.bias.data = _log_uniform(channels, 1e-3, 0.1).expm1().log()
        directions = 2 if config.bidirectional else 1
        self.log_decay = nn.Parameter(
            torch.empty(directions, states, channels).uniform_(1, 16).log()
        )
        self.log_tau = None
        if config.adaptive_update:
            self.log_tau = nn.Parameter(_log_uniform(channels, 0.1, 1).log())
        self.skip = nn.Parameter(torch.ones(channels))
        self.output = Linear(channels, width, bias=False)

    def forward(
        self, tokens: Tensor, states: Tensor | None, geometry: BlockGeometry, keep: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Update tokens (batch, n, width) and states (batch, states, width).

        `keep` (batch, 1, 1) scales the update, for drop path.
        """
        norm = self.token_norm
        tokens, normed = add_and_norm(tokens, geometry.position_embedding, norm.weight, norm.bias)
        values, gate = self._values_and_gate(normed, geometry)
        x = self.token_map(values)
        delta_logits, B, C = self._select(x, geometry)
        y, last_state = gated_scan(
            x,
            gate,
            delta_logits,
            -self.log_decay.exp(),
            B,
            C,
            None if states is None else self._initial_state(states, geometry),
            skip=self.skip,
            tau=None if self.log_tau is None else self.log_tau.exp(),
        )
        return (
            self._add_update(tokens, y, keep),
            None if states is None else self._add_update(states, last_state, keep),
        )

    def _values_and_gate(self, tokens: Tensor, geometry: BlockGeometry) -> tuple[Tensor, Tensor]:
        to_values, to_gate = self.token_input.weight.chunk(2)
        # A mean commutes with the linear layer, and before it there are half the channels.
        mixed = tokens if geometry.token_mean is None else geometry.token_mean.of(tokens)
        values = linear(mixed, to_values)
        if self.causal_conv is not None:
            history = functional.pad(values.mT, (_CAUSAL_WIDTH - 1, 0))
            values = self.causal_conv(history).mT.contiguous()
        return values, linear(tokens, to_gate)

    def _select(self, x: Tensor, geometry: BlockGeometry) -> tuple[Tensor, Tensor, Tensor]:
        selected = self.selection(x)
        narrow, terms = selected.split([self.delta_rank, selected.shape[-1] - self.delta_rank], -1)
        if geometry.offset_terms is not None:
            terms = terms + geometry.offset_terms if self.input_terms else geometry.offset_terms
        B, C = terms.chunk(2, -1)
        delta_logits = self.delta(narrow)
        if geometry.padding is not None:  # a step of zero leaves the state and the total alone
            delta_logits = delta_logits.masked_fill(geometry.padding[..., None], -torch.inf)
        return delta_logits, B, C

    def _initial_state(self, states: Tensor, geometry: BlockGeometry) -> Tensor:
        _, states = add_and_norm(states, None, self.state_norm.weight, self.state_norm.bias)
        if geometry.state_mean is not None:
            states = geometry.state_mean.of(states)
        return self.state_map(self.state_input(states))

    def _add_update(self, residual: Tensor, scanned: Tensor, keep: Tensor | None) -> Tensor:
        update = self.output(scanned)
        return residual + (update if keep is None else update * keep)
