"""Choose between an op's PyTorch reference and its Triton kernel."""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Literal, get_args

import torch

Backend = Literal["auto", "torch", "triton"]

_BACKENDS = get_args(Backend)
_TRITON_INSTALLED = importlib.util.find_spec("triton") is not None
# A plain global, not a ContextVar: torch.compile can read it and guard on it.
_default = "auto"


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Make `backend="auto"` mean `name` inside the block, for the whole process."""
    global _default
    _check_name(name)
    previous, _default = _default, name
    try:
        yield
    finally:
        _default = previous


def resolve(backend: str, tensor: torch.Tensor) -> str:
    """Return "torch" or "triton" for a call on `tensor`."""
    _check_name(backend)
    if backend == "auto":
        backend = _default
    if backend == "auto":
        return "triton" if tensor.is_cuda and _TRITON_INSTALLED else "torch"
    return backend


def implementation(op: str, backend: str, tensor: torch.Tensor) -> ModuleType:
    """Return the `reference` or `kernel` module of `op`, importing Triton only for a kernel."""
    if backend == "torch":
        return importlib.import_module(f"{__package__}.{op}.reference")
    if not _TRITON_INSTALLED:
        raise RuntimeError("backend='triton' needs the triton package")
    import triton

    if not (tensor.is_cuda or triton.knobs.runtime.interpret):
        raise RuntimeError(
            f"backend='triton' needs CUDA tensors, not {tensor.device.type} ones "
            "(TRITON_INTERPRET=1 runs the kernels on a CPU, slowly)"
        )
    return importlib.import_module(f"{__package__}.{op}.gpu")


def _check_name(backend: str) -> None:
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {_BACKENDS}, not {backend!r}")
