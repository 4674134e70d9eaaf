"""Choosing a backend, refusing bad arguments, tracing and graph capture."""

import os
import subprocess
import sys

import pytest
import torch

from strumamba_dist import ops
from strumamba_dist.ops.backend import resolve
from strumamba_dist.ops.scan import plan
from tests.ops.support import (
    assert_near,
    every_backend,
    every_kernel,
    gated_inputs,
    needs_gpu,
    randn,
    scan_inputs,
    with_gradients,
)


def every_op(points, **scan_arguments):
    picks = ops.farthest_points(points, 3)
    nearest = ops.nearest_neighbours(points[:, :3], points, 2)
    y, h_last = ops.gated_scan(**scan_arguments)
    return ops.chamfer_distance(y[..., :3], points) + picks.sum() + nearest.sum(), h_last


def every_input(tokens=4):
    return {"points": randn(1, 9, 3), **gated_inputs(1, tokens, 8, 4)}


def test_use_backend_sets_only_auto_and_is_undone():
    on_cpu = torch.empty(1)
    with pytest.raises(KeyError), ops.use_backend("triton"):
        assert (resolve("auto", on_cpu), resolve("torch", on_cpu)) == ("triton", "torch")
        raise KeyError
    assert resolve("auto", on_cpu) == "numba"


def test_a_cpu_never_imports_triton_and_refuses_a_forced_kernel():
    script = """
import sys, torch
from strumamba_dist.ops import chamfer_distance
points = torch.randn(1, 4, 3, requires_grad=True)
chamfer_distance(points, points).backward()
print("triton" in sys.modules)
chamfer_distance(points, points, backend="triton")
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert run.stdout.strip() == "False"
    assert "RuntimeError: backend='triton' needs CUDA tensors" in run.stderr


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.farthest_points(randn(1, 4, 3), 2, "cuda"), "backend must be one of"),
        (lambda: ops.farthest_points(randn(1, 4, 2), 2), "points must have"),
        (lambda: ops.farthest_points(randn(1, 0, 3), 2), "non-empty"),
        (lambda: ops.farthest_points(randn(1, 4, 3), 0), "count must be positive"),
        (lambda: ops.nearest_neighbours(randn(1, 4, 3), randn(1, 4, 3), 5), "k must be between"),
        (lambda: ops.chamfer_distance(randn(1, 4, 3), randn(2, 4, 3)), "target must have"),
        (lambda: ops.chamfer_distance(randn(1, 4, 3), randn(1, 4, 3).to("meta")), "is on meta"),
        (lambda: ops.structural_scan(**scan_inputs(1, 2, 3, 4) | {"A": randn(3, 4)}), "A must"),
        (lambda: ops.gated_scan(**gated_inputs(1, 2, 3, 4, directions=3)), "one or two"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@every_backend
def test_ops_compile_as_one_graph(backend):
    inputs = every_input()
    compiled = torch.compile(every_op, fullgraph=True, backend="aot_eager")
    with ops.use_backend(backend):
        assert_near(with_gradients(compiled, inputs), with_gradients(every_op, inputs), 1e-5)


@every_backend
def test_ops_run_on_the_meta_device(backend):
    inputs = {name: tensor.to("meta") for name, tensor in every_input(tokens=300).items()}
    with ops.use_backend(backend):
        results = with_gradients(every_op, inputs)
    assert all(results[f"d {name}"].shape == tensor.shape for name, tensor in inputs.items())


def scan_calls(backend):
    registered = torch.ops.strumamba
    if backend == "numba":
        inputs = *gated_inputs(1, 40, 4, 2).values(), False
        outputs = registered.mixer(*inputs, True)
        return {registered.mixer: (*inputs, True), registered.mixer_backward: (*inputs, *outputs)}
    x, delta, A, B, C, h0 = scan_inputs(1, 3, 4, 2).values()
    scan = x, delta, A[None], torch.stack((B, C), 3), h0, randn(4), False, False
    return {registered.scan: scan, registered.scan_backward: (*registered.scan(*scan), *scan)}


@every_kernel
def test_operators_agree_with_their_declarations(backend, monkeypatch):
    monkeypatch.setattr(plan, "LONGEST_KERNEL_CHUNK", 2)
    clouds = randn(1, 5, 3), randn(1, 4, 3)
    registered = torch.ops.strumamba
    distance, matches = registered.chamfer(*clouds, backend)
    calls = scan_calls(backend) | {
        registered.farthest_points: (clouds[0], 2, backend),
        registered.nearest_neighbours: (*clouds, 2, backend),
        registered.chamfer: (*clouds, backend),
        registered.chamfer_backward: (distance, *clouds, matches, backend),
    }
    for op, arguments in calls.items():
        report = torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(report.values()) == {"SUCCESS"}


@needs_gpu
@pytest.mark.parametrize("tokens", [26, 600])
def test_a_cuda_graph_replays_forward_and_backward_on_new_inputs(tokens):
    inputs = {name: tensor.requires_grad_() for name, tensor in every_input(tokens).items()}

    def step():
        loss = sum(output.square().sum() for output in every_op(**inputs))
        return torch.autograd.grad(loss, list(inputs.values()))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    for name, fresh in every_input(tokens).items():
        inputs[name].data.copy_(fresh)
    graph.replay()
    torch.testing.assert_close(replayed, step())
