"""Choose between an op's definition, its CPU kernel and its GPU kernel, and by the processor."""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Literal, get_args

import torch

Backend = Literal["auto", "torch", "numba", "triton"]

_BACKENDS = get_args(Backend)
_FORMS = {"torch": "naive", "numba": "cpu", "triton": "gpu"}
_KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.int64)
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
    """Return "torch", "numba" or "triton" for a call on `tensor`."""
    _check_name(backend)
    if backend == "auto":
        backend = _default
    if backend != "auto":
        return backend
    if tensor.is_cpu:
        return "numba"
    return "triton" if tensor.is_cuda and _TRITON_INSTALLED else "torch"


def implementation(op: str, backend: str, tensor: torch.Tensor) -> ModuleType:
    """Return the backend's module of `op`. Numba and Triton are imported only for their own."""
    if backend == "numba" and not tensor.is_cpu:
        raise RuntimeError(f"backend='numba' needs CPU tensors, not {tensor.device.type} ones")
    if backend == "triton":
        if not _TRITON_INSTALLED:
            raise RuntimeError("backend='triton' needs the triton package")
        import triton

        if not (tensor.is_cuda or triton.knobs.runtime.interpret):
            raise RuntimeError(
                f"backend='triton' needs CUDA tensors, not {tensor.device.type} ones "
                "(TRITON_INTERPRET=1 runs the kernels on a CPU, slowly)"
            )
    return _module(op, backend)


def layer(op: str, tensor: torch.Tensor) -> ModuleType | None:
    """The CPU kernel's module of an op with no GPU kernel, or None where its definition runs."""
    if not tensor.is_cpu or _default not in ("auto", "numba") or is_traced():
        return None
    return _module(op, "numba") if tensor.dtype in _KERNEL_TYPES else None


def is_traced() -> bool:
    """A tracer would not see a kernel write to memory. torch.compile fuses a definition itself."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


@cache
def _module(op: str, backend: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{op}.{_FORMS[backend]}")


def _check_name(backend: str) -> None:
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {_BACKENDS}, not {backend!r}")


def supports_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" or has_bfloat16()


@cache
def has_bfloat16() -> bool:
    """Whether it has instructions for bfloat16 products. Without them float32 is faster."""
    return _has_onednn() and torch.cpu._is_avx512_bf16_supported()


@cache
def prefers_onednn() -> bool:
    """For float32 products. PyTorch's default, MKL, uses AVX-512 only on Intel's processors."""
    from llvmlite.binding import get_host_cpu_name

    return _has_onednn() and get_host_cpu_name().startswith("znver")


def product_type(tensor: torch.Tensor) -> torch.dtype:
    """The type in which a matrix product on a CPU would take `tensor`."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else tensor.dtype


def _has_onednn() -> bool:
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_wide and torch.backends.mkldnn.is_available()
