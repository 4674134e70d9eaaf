"""What a contender must do before it is timed: run, and give the right results."""

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from strumamba_dist.checks.kernels import MismatchError, relative_error


def require_close(work: str, got: Sequence[Tensor], want: Sequence[Tensor], limit: float) -> None:
    for index, pair in enumerate(zip(got, want, strict=True)):
        if not (error := relative_error(*pair)) <= limit:
            raise MismatchError(
                f"{work} is wrong: result {index} is off by {error:.2g} of its norm"
            )


@contextmanager
def optional_mamba(part: str) -> Iterator[None]:
    """Import mamba-ssm and call it in here: built without its extension, it fails at the call."""
    try:
        yield
    except Exception as error:
        _say_once(f"  mamba-ssm's {part} is left out: {error!r}")


@functools.cache
def _say_once(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
