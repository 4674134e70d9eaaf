"""Register functions as PyTorch operators, and check their arguments."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch


def operator(function: Callable[..., Any]) -> Any:
    """Register `function`, whose first argument is a tensor, as `torch.ops.strumamba.<name>`.

    torch.compile then treats it as one opaque call. It runs on its first argument's device with
    autocast off. `torch.library.custom_op` would import the compiler, and Triton, on first use.
    """
    name = function.__name__.lstrip("_")

    @functools.wraps(function)
    def run(first: torch.Tensor, *rest: Any) -> Any:
        on_device = torch.cuda.device(first.device) if first.is_cuda else nullcontext()
        with on_device, torch.autocast(first.device.type, enabled=False):
            return function(first, *rest)

    schema = torch.library.infer_schema(function, mutates_args=())
    tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    torch.library.define(f"strumamba::{name}", schema, tags=tags)
    torch.library.impl(f"strumamba::{name}", "default", run)
    return getattr(torch.ops.strumamba, name).default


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
