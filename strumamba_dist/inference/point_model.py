"""The object that `strumamba_dist.load` returns."""

import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from numbers import Integral
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from strumamba_dist.checks.kernels import Usage, check_kernels_once
from strumamba_dist.errors import UserError
from strumamba_dist.inference.batches import batched, collect, padded_batches, stacks
from strumamba_dist.inference.canonical import Grid
from strumamba_dist.inference.clouds import Axis, InputCloud, checked_clouds
from strumamba_dist.inference.names import numbers_of
from strumamba_dist.inference.replays import Replays
from strumamba_dist.model.acceleration import compile_regions
from strumamba_dist.model.card import ModelCard
from strumamba_dist.model.encoder import Encoder, pool_tokens
from strumamba_dist.model.heads import Classifier, Segmenter, build_network
from strumamba_dist.model.layers import with_lowered_weights
from strumamba_dist.model.tokenizer import Patches
from strumamba_dist.model.weights import load_strictly, read_model
from strumamba_dist.ops.noise import stream_id, uniform
from strumamba_dist.ops.processor import supports_bfloat16

MOST_TOKENS = 65_536

# A batch holds about this many tokens: what fills a GPU, and what hides Python's work on a CPU.
_GPU_BATCH_TOKENS, _CPU_BATCH_TOKENS = 32_768, 4_096
# A wide model's batch is smaller, so that it stays in a CPU's cache.
_CPU_BATCH_FEATURES = 1_024 * 384
_LABELLED_AT_ONCE = 32_768
_VOTE_SCALES = (0.8, 1.25)


class PointModel:
    def __init__(
        self, encoder: Encoder, card: ModelCard, *, bf16: bool = True, graphs: bool = True
    ) -> None:
        """`bf16` is for `embed` alone, where the device has it. `graphs` counts only on a GPU."""
        self.encoder, self.card, self.bf16 = encoder, card, bf16
        self._replays = Replays() if graphs else None
        self._compiled = False

    @classmethod
    def from_folder(cls, folder: str, device: str | None = None, *, bf16: bool = True) -> Self:
        card, tensors = read_model(folder)
        with torch.random.fork_rng([]):  # loading must not move the caller's random stream
            network = build_network(card)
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
        self,
        clouds: Iterable[ArrayLike],
        tokens: int | Literal["auto"] | None = None,
        *,
        up_axis: Axis = "z",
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

        def embedded(batch: list[InputCloud]) -> Tensor:
            (points,) = self._model_inputs(batch, length)
            return self._run(("embed", bf16), from_points, points, length)

        with self._computing():
            if tokens == "auto":
                each = map(self._patches, checked_clouds(clouds, up_axis))
                results = map(pooled, padded_batches(each, self._batch_size(1)))
            else:
                results = map(embedded, self._batches(clouds, up_axis, length))
            return collect(results, 2 * self.card.encoder.width)

    def predict(
        self,
        clouds: Iterable[ArrayLike],
        tokens: int | None = None,
        *,
        up_axis: Axis = "z",
        votes: int = 1,
        category: str | Sequence[str] | None = None,
    ) -> list[str] | list[np.ndarray]:
        """A classifier gives each cloud's class name. A segmenter gives what `segment` does."""
        if self.card.task == "segment":
            if votes != 1:
                raise UserError("votes is for classifiers, and this model segments")
            return self.segment(clouds, tokens, up_axis=up_axis, category=category)
        if category is not None:
            raise UserError(f"category is for segmenters, and this is a {self.card.task} model")
        probabilities = self.probabilities(clouds, tokens, up_axis=up_axis, votes=votes)
        return [self.card.label_names[label] for label in probabilities.argmax(1)]

    def probabilities(
        self,
        clouds: Iterable[ArrayLike],
        tokens: int | None = None,
        *,
        up_axis: Axis = "z",
        votes: int = 1,
    ) -> np.ndarray:
        """(clouds, classes), in the order of `card.label_names`.

        With `votes`, the logits are the mean over that many resampled and stretched views.
        """
        network, length = self.encoder, self._checked_tokens(tokens)
        if not isinstance(network, Classifier):
            raise self._wrong_task("classes")
        if not isinstance(votes, Integral) or votes < 1:
            raise UserError(f"votes={votes} must be a whole number, at least 1")
        logits = partial(network.logits, tokens=length)
        stretches = _vote_stretches(votes).to(self.device)

        def voted(batch: list[InputCloud]) -> Tensor:
            drawn = self._model_inputs(batch, length, votes)
            views = (points * stretch for points, stretch in zip(drawn, stretches, strict=True))
            each = [self._run("classify", logits, points, length) for points in views]
            return torch.stack(each).mean(0).softmax(-1)

        with self._computing():
            batches = self._batches(clouds, up_axis, length)
            return collect(map(voted, batches), len(self.card.label_names))

    def segment(
        self,
        clouds: Iterable[ArrayLike],
        tokens: int | None = None,
        *,
        up_axis: Axis = "z",
        category: str | Sequence[str] | None = None,
    ) -> list[np.ndarray]:
        """For each cloud, int64 (n,) numbers in `card.part_names`; -1 for a non-finite point.

        `category` names the kind of object: one for all the clouds, or one for each.
        """
        network, length = self.encoder, self._checked_tokens(tokens)
        if not isinstance(network, Segmenter):
            raise self._wrong_task("parts")
        categories = self._categories(category)
        parts: list[np.ndarray] = []
        miscount = UserError("category must be one name, or one for each cloud")
        with self._computing():
            for batch in self._batches(clouds, up_axis, length):
                own = list(itertools.islice(categories, len(batch)))
                if len(own) < len(batch):
                    raise miscount
                labelled = self._label_points(network, batch, own, length)
                parts += map(_with_gaps, labelled, batch)
        if isinstance(category, Iterable) and not isinstance(category, str) and list(categories):
            raise miscount
        return parts

    def _label_points(
        self, network: Segmenter, batch: list[InputCloud], categories: list[int], tokens: int
    ) -> Iterator[np.ndarray]:
        config, count = self.card.encoder, self._points(tokens, len(batch[0].points))
        raw = stacks(batch, self.device)
        groups = [Grid(stack, count, normalize=config.normalize).draw() for stack in raw]
        own = torch.tensor(categories, device=self.device)
        summary, positions = network.summarise(torch.cat([g.points for g in groups]), own, tokens)
        sizes = [len(stack) for stack in raw]
        for group, *known, kinds in zip(
            groups, summary.split(sizes), positions.split(sizes), own.split(sizes), strict=True
        ):
            pieces = group.all_cells.split(max(1, _LABELLED_AT_ONCE // len(kinds)), 1)
            labels = [network.head(*known, group.placed(p), kinds, None).argmax(-1) for p in pieces]
            yield from torch.cat(labels, 1).cpu().numpy()

    def _categories(self, category: str | Sequence[str] | None) -> Iterator[int]:
        names = self.card.label_names
        if category is None:
            if len(names) > 1:
                raise UserError(f"category= is required: one of {', '.join(names)}")
            return itertools.repeat(0)
        if isinstance(category, str) or not isinstance(category, Iterable):
            return itertools.repeat(numbers_of([str(category)], names, "category")[0])
        return iter(numbers_of(list(map(str, category)), names, "category"))

    def _wrong_task(self, wanted: str) -> UserError:
        return UserError(
            f"this is a {self.card.task} model, with no head for {wanted}: "
            "`strumamba finetune` trains one"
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

    def _own_tokens(self, cloud: InputCloud) -> int:
        config = self.card.encoder
        whole = len(cloud.points) * config.tokens // config.points
        return min(max(whole, config.tokens), max(MOST_TOKENS, config.tokens))

    def _patches(self, cloud: InputCloud) -> Patches:
        tokens = self._own_tokens(cloud)
        (points,) = self._model_inputs([cloud], tokens)
        return self.encoder.tokenize(points, tokens)

    def _batch_size(self, tokens: int) -> int:
        on_cpu = min(_CPU_BATCH_TOKENS, _CPU_BATCH_FEATURES // self.card.encoder.width)
        return max(1, (_GPU_BATCH_TOKENS if self.device.type == "cuda" else on_cpu) // tokens)

    def _batches(
        self, clouds: Iterable[ArrayLike], up_axis: Axis, tokens: int
    ) -> Iterator[list[InputCloud]]:
        runs = itertools.groupby(
            checked_clouds(clouds, up_axis), lambda cloud: self._points(tokens, len(cloud.points))
        )
        return (batch for _, run in runs for batch in batched(run, self._batch_size(tokens)))

    def _model_inputs(self, batch: list[InputCloud], tokens: int, views: int = 1) -> list[Tensor]:
        """For each view, the batch's points (clouds, points, 3)."""
        raw, count = stacks(batch, self.device), self._points(tokens, len(batch[0].points))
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


def _vote_stretches(votes: int) -> Tensor:
    """(votes, 3) scales of the axes. The first view is the cloud as it is."""
    low, high = _VOTE_SCALES
    stretches = low + (high - low) * uniform(torch.arange(votes), stream_id("votes"), 3)
    stretches[0] = 1
    return stretches


def _with_gaps(labels: np.ndarray, cloud: InputCloud) -> np.ndarray:
    if cloud.finite is None:
        return labels
    spread = np.full(len(cloud.finite), -1)
    spread[cloud.finite] = labels
    return spread
