"""The two things that make a step fast on a GPU: fused regions and CUDA graphs."""

import gc
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

Tensors = Mapping[str, Tensor]
Result = TypeVar("Result")


class FusedRegion(nn.Module):
    """A module that `compile_regions` compiles whole. All blocks share one compiled graph."""


def compile_regions(
    module: nn.Module, backend: str | Callable = "inductor", *, fullgraph: bool = False
) -> None:
    """Past the limit on graphs a region runs uncompiled. With `fullgraph` it raises instead."""
    # One graph for each sequence length, grad mode and first or later block.
    torch._dynamo.config.recompile_limit = 64
    for region in module.modules():
        if isinstance(region, FusedRegion):
            region.compile(backend=backend, fullgraph=fullgraph, dynamic=False)


def eagerly() -> AbstractContextManager:
    """Run compiled regions as they are written: for checks, and for shapes that come only once."""
    # The compiler takes seconds to import, and nothing is compiled without it.
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


def capture_graph(function: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """The graph of `function`, and the result that each replay overwrites."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # Compilation, kernel tuning and cuBLAS's workspace must come before the capture.
        for _ in range(2):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    # Freeing a dropped model's graph, or an unused kernel, would spoil the capture.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        # The loader's thread and NCCL's watchdog go on calling CUDA during the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return graph, function()
    finally:
        if was_collecting:
            gc.enable()


class GraphReplay:
    """Run `function` as one CUDA graph, captured at the first call.

    The function must never wait for the device, and running it twice must equal running it once.
    Later inputs must have the first call's shapes. Each call overwrites the previous outputs.
    """

    def __init__(self, function: Callable[[Tensors], Tensor]) -> None:
        self._function = function
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, inputs: Tensors) -> Tensor:
        if self._graph is None:
            # A later caller may be outside inference mode, and must be able to write to these.
            with torch.inference_mode(False):
                self._inputs = {name: tensor.clone() for name, tensor in inputs.items()}
            self._graph, self._output = capture_graph(partial(self._function, self._inputs))
        for name, captured in self._inputs.items():
            captured.copy_(inputs[name], non_blocking=True)
        self._graph.replay()
        return self._output
