"""The two things that make a step fast on a GPU: fused regions and CUDA graphs."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

Tensors = Mapping[str, Tensor]


class FusedRegion(nn.Module):
    """A module that `compile_regions` compiles whole. All blocks share one compiled graph."""


def compile_regions(module: nn.Module, backend: str | Callable = "inductor") -> None:
    # One graph for each sequence length, grad mode and first or later block.
    torch._dynamo.config.recompile_limit = 64
    for region in module.modules():
        if isinstance(region, FusedRegion):
            region.compile(backend=backend, fullgraph=True, dynamic=False)


class GraphReplay:
    """Run `function` as one CUDA graph, captured at the first call.

    The function must never wait for the device, and running it twice must equal running it once.
    Later inputs must have the first call's shapes. Each call overwrites the previous outputs.
    """

    def __init__(self, function: Callable[[Tensors], Tensor]) -> None:
        self._function = function
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, inputs: Tensors) -> Tensor:
        graph = self._graph or self._capture(inputs)
        for name, captured in self._inputs.items():
            captured.copy_(inputs[name], non_blocking=True)
        graph.replay()
        return self._output

    def _capture(self, inputs: Tensors) -> torch.cuda.CUDAGraph:
        self._inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # Compilation, kernel tuning and cuBLAS's workspace must come before the capture.
            for _ in range(2):
                self._function(self._inputs)
        torch.cuda.current_stream().wait_stream(stream)
        self._graph = torch.cuda.CUDAGraph()
        # The loader's thread and NCCL's watchdog go on calling CUDA during the capture.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._output = self._function(self._inputs)
        return self._graph
