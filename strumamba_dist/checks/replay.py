"""A model's first replayed call against an eager one."""

from collections.abc import Callable

from torch import Tensor

from strumamba_dist.checks.kernels import MismatchError, relative_error
from strumamba_dist.model.acceleration import GraphReplay, Tensors, eagerly

# Compiled bfloat16 rounds in other places than eager bfloat16, which costs about 0.01.
_LIMIT = 0.05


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
            if not (gap := relative_error(got, want)) <= _LIMIT:
                raise MismatchError(
                    f"the model's CUDA graph differs from an eager call on {got.device}, by "
                    f"{gap:.2g} of the result's norm\ndevice=cpu computes without it."
                )
            self._passed = True
        return got
