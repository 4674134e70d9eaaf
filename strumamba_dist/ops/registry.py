"""Register functions as PyTorch operators, and check their arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable


def operator(function: Callable[..., Any]) -> Any:
    """Register `function`, whose first argument is a tensor, as `torch.ops.strumamba.<name>`.

    torch.compile then treats it as one opaque call. It runs on its first argument's GPU with
    autocast off. `torch.library.custom_op` would import the compiler, and Triton, on first use.
    """
    name = function.__name__.lstrip("_")

    @functools.wraps(function)
    def run(first: torch.Tensor, *rest: Any) -> Any:
        if not first.is_cuda:
            return function(first, *rest)
        with torch.cuda.device(first.device), torch.autocast("cuda", enabled=False):
            return function(first, *rest)

    schema = torch.library.infer_schema(function, mutates_args=())
    tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    torch.library.define(f"strumamba::{name}", schema, tags=tags)
    torch.library.impl(f"strumamba::{name}", "default", run)
    return getattr(torch.ops.strumamba, name).default


def as_rows(tensor: Any) -> Any:
    """`tensor`, or None, as a CPU kernel reads it: copied only if its type or strides need it."""
    if tensor is None:
        return None
    if tensor.dtype is not torch.float32 and tensor.dtype is not torch.bfloat16:
        tensor = tensor.float()
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def as_matrix(tensor: Any) -> Any:
    """`as_rows`, and contiguous."""
    return None if tensor is None else as_rows(tensor.contiguous())


class KernelFunction(torch.autograd.Function):
    def __init_subclass__(cls) -> None:
        # A kernel's backward pass records no graph, so a second derivative must raise.
        cls.backward = staticmethod(once_differentiable(cls.backward))  # type: ignore[assignment]

    @classmethod
    def run(cls, *arguments: Any) -> Any:
        """`apply`, less autograd's overhead where nothing is recorded. Small inputs feel it."""
        if torch.is_grad_enabled():
            return cls.apply(*arguments)
        return cls.forward(_Unrecorded(), *arguments)


class _Unrecorded:
    def save_for_backward(self, *tensors: Any) -> None:
        pass

    set_materialize_grads = mark_non_differentiable = save_for_backward


def check_shapes(**arguments: tuple[torch.Tensor | None, str]) -> None:
    """Raise ValueError unless each tensor fits its pattern, such as "batch points 3".

    A name stands for the same positive size everywhere, and all tensors share one device.
    """
    sizes: dict[str, int] = {}
    device = None
    for name, (tensor, pattern) in arguments.items():
        if tensor is None:
            continue
        device = tensor.device if device is None else device
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, the other arguments on {device}")
        axes = pattern.split()
        fits = tensor.dim() == len(axes)
        for axis, size in zip(axes, tensor.shape, strict=False):
            expected = int(axis) if axis.isdigit() else sizes.setdefault(axis, size)
            fits = fits and size == expected and size > 0
        if not fits:
            raise ValueError(
                f"{name} must have the non-empty shape ({', '.join(axes)}) with {sizes}, "
                f"not {tuple(tensor.shape)}"
            )
