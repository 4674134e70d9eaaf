"""CUDA graphs for batches of any size: each is padded to one of a few sizes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from strumamba_dist.model.acceleration import GraphReplay, Tensors, eagerly
from strumamba_dist.model.checks import MismatchError, relative_error

# Compiled bfloat16 rounds in other places than eager bfloat16, which costs about 0.01.
_LARGEST_GAP = 0.05
# Each graph holds its own activations.
_MOST_GRAPHS = 16
# A graph's input and output buffers serve one caller at a time.
_TURN = threading.Lock()

Replay = Callable[[Tensors], Tensor]


class CheckedReplay(GraphReplay):
    """The eager call costs less than the capture, so every graph is checked and none remembered."""

    def __init__(self, function: Callable[[Tensors], Tensor]) -> None:
        super().__init__(function)
        self._passed = False

    def __call__(self, inputs: Tensors) -> Tensor:
        if self._passed:
            return super().__call__(inputs)
        with eagerly():
            want = self._function(inputs)
        # Captured on mirrored clouds, a graph that ignores its new input is caught.
        super().__call__({name: -tensor for name, tensor in inputs.items()})
        got = super().__call__(inputs)
        if want.isfinite().all():
            if not (gap := relative_error(got, want)) <= _LARGEST_GAP:
                raise MismatchError(
                    f"the model's CUDA graph differs from an eager call on {got.device}, by "
                    f"{gap:.2g} of the result's norm\ndevice=cpu computes without it."
                )
            self._passed = True
        return got


class Replays:
    def __init__(self, capture: Callable[[Replay], Replay] = CheckedReplay) -> None:
        self._capture = capture
        self._graphs: OrderedDict[Hashable, Replay] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple]:
        """Graphs cannot be copied, so a copy of a model captures its own."""
        return Replays, (self._capture,)

    def run(
        self,
        name: Hashable,
        function: Callable[[Tensor], Tensor],
        rows: Tensor,
        sizes: Sequence[int],
    ) -> Tensor:
        """`function(rows)`, for a function that treats each row alone.

        `name` must stand for all that the function depends on, besides the shape of its input.
        """
        count = len(rows)
        size = min(size for size in sizes if size >= count)
        if size > count:
            rows = torch.cat([rows, rows[:1].expand(size - count, *rows.shape[1:])])
        key = (name, rows.shape, rows.dtype, rows.device)
        with _TURN:
            graph = self._graphs.pop(key, None)
            if graph is None:
                graph = self._capture(lambda inputs: function(inputs["rows"]))
            result = graph({"rows": rows})[:count].clone()
            self._graphs[key] = graph
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        return result
