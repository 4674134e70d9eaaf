"""The object that `strumamba_dist.load` returns. A task's subclass adds what its head can do."""

import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Axis, Cloud
from strumamba_dist.inference import batches
from strumamba_dist.inference.batches import Clouds
from strumamba_dist.inference.canonical import Grid
from strumamba_dist.inference.ranks import Ranks
from strumamba_dist.inference.replays import Replays
from strumamba_dist.inference.scores import Scores
from strumamba_dist.model.acceleration import compile_regions
from strumamba_dist.model.card import ModelCard
from strumamba_dist.model.checks import Usage, check_kernels_once
from strumamba_dist.model.encoder import Encoder, pool_tokens
from strumamba_dist.model.layers import with_lowered_weights
from strumamba_dist.model.tokenizer import Patches
from strumamba_dist.model.weights import load_strictly, read_model
from strumamba_dist.ops.backend import supports_bfloat16

if TYPE_CHECKING:
    from strumamba_dist.data.samples import Samples

MOST_TOKENS = 65_536

# A batch holds about this many tokens: what fills a GPU, and what hides Python's work on a CPU.
_GPU_BATCH_TOKENS, _CPU_BATCH_TOKENS = 32_768, 4_096
# A wide model's batch is smaller, so that it stays in a CPU's cache.
_CPU_BATCH_FEATURES = 1_024 * 384

# Scores samples that all have a label. Every rank must call it.
Scorer = Callable[["Samples", Ranks], Scores]


class PredictionRequest(NamedTuple):
    """What `strumamba predict` asks of a model."""

    groups: Iterable[list[Cloud]]  # read only as they are asked for
    clouds: int
    output: str
    refuse_input: Callable[[str], None]  # call it before writing to any other URL
    tokens: int | None
    votes: int
    category: str | None


class PointModel:
    # What a served model does unless a request says otherwise.
    default_method = "embed"

    def __init__(
        self, encoder: Encoder, card: ModelCard, *, bf16: bool = True, graphs: bool = True
    ) -> None:
        """`bf16` is for `embed` alone, where the device has it. `graphs` counts only on a GPU."""
        self.encoder, self.card, self.bf16 = encoder, card, bf16
        self._replays = Replays() if graphs else None
        self._compiled = False

    @staticmethod
    def network(card: ModelCard) -> Encoder:
        """The network that the card describes, with fresh weights."""
        return Encoder(card.encoder)

    @classmethod
    def from_folder(cls, folder: str, device: str | None = None, *, bf16: bool = True) -> Self:
        card, tensors = read_model(folder)
        with torch.random.fork_rng([]):  # loading must not move the caller's random stream
            network = cls.network(card)
        load_strictly(network, tensors, folder)
        model = cls(network.eval().requires_grad_(False), card, bf16=bf16)
        model.move_to(device)
        return model

    def move_to(self, device: str | None) -> None:
        """A GPU's kernels are checked at their first use."""
        self.encoder.to(chosen_device(device))
        vars(self).pop("_lowered_encoder", None)
        for lowered in sorted({False, self.bf16}):  # labels are always computed in float32
            usage = Usage.of(self.card.encoder, bf16=lowered, gradients=False)
            check_kernels_once(self.device, usage, "device=cpu computes without the GPU's kernels.")

    @property
    def device(self) -> torch.device:
        return self.encoder.stack.token_norm.weight.device

    @cached_property
    def _lowered_encoder(self) -> Encoder:
        """For one cloud on a CPU, casting the weights would take longer than using them."""
        return with_lowered_weights(self.encoder)

    def compile(self) -> Self:
        """Fuse a GPU's kernels, which pays only in bulk work. A CPU's are fused already."""
        if self.device.type == "cpu":
            return self
        compile_regions(self.encoder)
        self._compiled = True
        self._replays = self._replays and Replays()
        return self

    def embed(
        self, clouds: Clouds, tokens: int | Literal["auto"] | None = None, *, up_axis: Axis = "z"
    ) -> np.ndarray:
        """Clouds, each (n, 3) -> float32 (clouds, 2 * width).

        `tokens` sets the sequence length. The number of points drawn grows in proportion.
        With `auto`, each cloud gets the length that takes in all of its points.
        """
        length = self._checked_tokens(None if tokens == "auto" else tokens)
        bf16 = self.bf16 and supports_bfloat16(self.device)

        def pooled(patches: Patches) -> Tensor:
            encoder = self._lowered_encoder if bf16 and patches.offsets.is_cpu else self.encoder
            # Autocast's cache of cast weights would outlive a graph capture.
            with torch.autocast(self.device.type, torch.bfloat16, bf16, cache_enabled=False):
                return pool_tokens(encoder(patches).tokens, patches.padding).float()

        def from_points(points: Tensor) -> Tensor:
            return pooled(self.encoder.tokenize(points, length))

        def embedded(batch: list[Cloud]) -> Tensor:
            (points,) = self._model_inputs(batch, length)
            return self._run(("embed", bf16), from_points, points, length)

        with self._computing():
            if tokens == "auto":
                each = map(self._patches, batches.checked_clouds(clouds, up_axis))
                results = map(pooled, batches.padded_batches(each, self._batch_size(1)))
            else:
                results = map(embedded, self._batches(clouds, up_axis, length))
            return batches.collect(results, 2 * self.card.encoder.width)

    def predict(self, *given: Any, **options: Any) -> list:
        """The head's answer for each cloud."""
        raise self._no_head("")

    def probabilities(self, *given: Any, **options: Any) -> np.ndarray:
        raise self._no_head(" for classes")

    def segment(self, *given: Any, **options: Any) -> list[np.ndarray]:
        raise self._no_head(" for parts")

    def scorer(self, tokens: int | None = None, votes: int = 1) -> Scorer:
        """Refuses options that do not fit the head, before any data is read."""
        raise self._no_head("")

    def write_predictions(self, request: PredictionRequest) -> int:
        """Returns the number of clouds written."""
        raise self._no_head("")

    def _no_head(self, purpose: str) -> UserError:
        return UserError(
            f"this is a {self.card.task} model, with no head{purpose}: "
            "`strumamba finetune` trains one, and `strumamba probe` scores an encoder"
        )

    def _checked_tokens(self, tokens: int | None) -> int:
        config = self.card.encoder
        if tokens is None:
            return config.tokens
        most = max(MOST_TOKENS, config.tokens)
        if not isinstance(tokens, Integral) or not config.states <= tokens <= most:
            raise UserError(
                f"tokens={tokens} must be a whole number from {config.states} "
                f"(the model's states) to {most:,}"
            )
        return int(tokens)

    def _points(self, tokens: int, available: int) -> int:
        """As many points a token as in training. A longer sequence repeats none to get there."""
        config = self.card.encoder
        in_proportion = max(config.patch_points, tokens * config.points // config.tokens)
        return min(in_proportion, max(available, config.points))

    def _own_tokens(self, cloud: Cloud) -> int:
        config = self.card.encoder
        whole = len(cloud.points) * config.tokens // config.points
        return min(max(whole, config.tokens), max(MOST_TOKENS, config.tokens))

    def _patches(self, cloud: Cloud) -> Patches:
        tokens = self._own_tokens(cloud)
        (points,) = self._model_inputs([cloud], tokens)
        return self.encoder.tokenize(points, tokens)

    def _batch_size(self, tokens: int) -> int:
        on_cpu = min(_CPU_BATCH_TOKENS, _CPU_BATCH_FEATURES // self.card.encoder.width)
        return max(1, (_GPU_BATCH_TOKENS if self.device.type == "cuda" else on_cpu) // tokens)

    def _batches(self, clouds: Clouds, up_axis: Axis, tokens: int) -> Iterator[list[Cloud]]:
        checked = batches.checked_clouds(clouds, up_axis)
        for _, run in itertools.groupby(checked, lambda c: self._points(tokens, len(c.points))):
            yield from batches.batched(run, self._batch_size(tokens))

    def _model_inputs(self, batch: list[Cloud], tokens: int, views: int = 1) -> list[Tensor]:
        """For each view, the batch's points (clouds, points, 3)."""
        raw, count = batches.stacks(batch, self.device), self._points(tokens, len(batch[0].points))
        grid = partial(Grid, points=count, normalize=self.card.encoder.normalize)
        # A graph for every input size would never be used twice, so only the model's own has one.
        if views == 1 and len(raw) == 1 and raw[0].shape[1] == count:
            return [self._run("canonical", lambda rows: grid(rows).draw().points, raw[0], tokens)]
        drawn = [[own.draw(view).points for view in range(views)] for own in map(grid, raw)]
        return [torch.cat(view) for view in zip(*drawn, strict=True)]

    def _run(
        self, name: Hashable, function: Callable[[Tensor], Tensor], rows: Tensor, tokens: int
    ) -> Tensor:
        full = self._batch_size(tokens)
        # A sequence that fills the GPU alone is not slowed by kernel launches.
        # Nor is a graph worth keeping for a point count that only one cloud has.
        own_count = rows.shape[1] != self._points(tokens, sys.maxsize)
        if self._replays is None or not rows.is_cuda or full == 1 or own_count:
            return function(rows)
        # Every size is compiled anew.
        sizes = (1, full) if self._compiled else (1, max(1, full // 32), max(1, full // 4), full)
        return self._replays.run((name, tokens), function, rows, sizes)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """No gradients, none of the caller's autocast, and the model's GPU as the current one."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
            yield


def chosen_device(name: str | None) -> torch.device:
    """By default, and for `auto`, a GPU if there is one."""
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"device={name} is not a device: try cpu, cuda or cuda:1") from None
    if device.type == "cuda" and (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise UserError(f"device={name}: this machine has {gpus} GPUs")
    return device
