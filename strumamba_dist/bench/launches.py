"""Count a GPU step's launches and memory traffic on a machine with no GPU.

Each fused region is lowered by Inductor and scheduled with its rules for Triton, but no code is
generated or run. Lowering for a real GPU differs in small ways, so the counts are close, not exact.
This leans on Inductor's internals, and is tested with the Makefile's PyTorch release only.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch._inductor import compile_fx as inductor
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from strumamba_dist.bench.figures import Figure, figures
from strumamba_dist.bench.workload import Workload
from strumamba_dist.model.acceleration import compile_regions
from strumamba_dist.ops import chamfer_distance, use_backend
from strumamba_dist.tasks import pretrain
from strumamba_dist.train.flat import group_by_decay
from strumamba_dist.train.gradients import GradientPass

_PRODUCTS, _OURS, _GLUE = "matrix products", "scan and point ops", "fused glue"
# Calls that only allocate or make a view.
_FREE = {"alias", "as_strided", "detach", "empty_like", "empty_strided", "expand", "expand_as"}
_FREE |= {"flatten", "permute", "reshape", "select", "slice", "t", "transpose", "unflatten"}
_FREE |= {"unsqueeze", "view", "_unsafe_view"}
_LIBRARIES = ("aten::", "strumamba::")


def launch_figures(workload: Workload) -> Iterator[Figure]:
    cpu, tally = torch.device("cpu"), Counter[str]()
    task, batch = workload.task(), workload.batch(cpu)
    run = GradientPass(task, list(group_by_decay(task, 1).values()), bf16=True)
    scheduler: Any = partial(_schedule, tally)
    compile_regions(task, partial(inductor.compile_fx, inner_compile=scheduler), fullgraph=True)
    with (
        torch._inductor.config.patch(cpu_backend="triton", fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        # The GPU's ops are traced. The loss lies outside the regions, so it really runs.
        use_backend("triton"),
        mock.patch.object(pretrain, "chamfer_distance", partial(chamfer_distance, backend="numba")),
    ):
        run(batch)
        tally.clear()
        with torch.profiler.profile() as profile:
            run(batch)
    tally["launches, outside the regions"] = sum(map(_is_launch, profile.events()))
    total = sum(count for name, count in tally.items() if name.startswith("launches"))
    yield from figures(workload.name, {"launches": total, **dict(sorted(tally.items()))}, cpu)


def _is_launch(event: Any) -> bool:
    name, caller = event.name.partition("::")[2], event.cpu_parent
    while caller and not caller.name.startswith(_LIBRARIES):
        caller = caller.cpu_parent
    idle = name in ("to", "contiguous") and not event.cpu_children
    return event.name.startswith(_LIBRARIES) and not (caller or idle or name in _FREE)


def _schedule(tally: Counter, module: Any, inputs: list, **options: Any) -> Callable:
    """Stands in for Inductor's compiler. What it returns adds to `tally` each time it is run."""
    inference, backward = (options.get(name, False) for name in ("is_inference", "is_backward"))
    cost = Counter[str]()
    inductor.view_to_reshape(module)
    with V.set_fake_mode(inductor.fake_tensor_prop(module, inputs)):
        inductor._recursive_record_original_output_strides(module)
        inductor._recursive_post_grad_passes(module, is_inference=inference)
        graph = GraphLowering(module, inputs, is_inference=inference, is_backward=backward)
        with (
            V.set_graph_handler(graph),
            V.set_debug_handler(DebugContext()),
            V.set_extern_kernel_nodes([]),
        ):
            graph.run(*inputs)
            graph.init_wrapper_code()
            graph._update_scheduler()
            for node in graph.scheduler.nodes:
                if kind := _kind(node):
                    cost[f"launches, {kind}"] += 1
                    cost[f"MB moved, {kind}"] += node.get_read_write_buffers_sizes() // 10**6
    outputs = [node and node.meta["val"] for node in module.graph.output_node().args[0]]

    def run(arguments: list) -> list:
        tally.update(cost)
        with torch.profiler.record_function("strumamba::view"):  # not a launch
            return [None if like is None else _blank(like) for like in outputs]

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _kind(node: Any) -> str | None:
    if "Nop" in type(node).__name__ or type(node.node).__name__ == "MultiOutput":
        return None
    name = str(getattr(node.node, "op_overload", ""))
    return _OURS if name.startswith("strumamba") else _PRODUCTS if "mm" in name else _GLUE


def _blank(like: torch.Tensor) -> torch.Tensor:
    blank = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
    if not like.is_floating_point():  # indices are used between the regions
        blank.zero_()
    return blank
