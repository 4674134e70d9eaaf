"""Inputs, definitions and comparisons shared by the ops' tests."""

import pytest
import torch
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On a GPU machine the inputs are CUDA tensors, which Numba's kernels do not take.
KERNELS = ["numba", "triton"] if DEVICE == "cpu" else ["triton"]
every_kernel = pytest.mark.parametrize("backend", KERNELS)
every_backend = pytest.mark.parametrize("backend", ["torch", *KERNELS])
needs_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="the inputs are CUDA tensors")
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a CUDA device")


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def grid_points(batch, count, cells=4):
    """Points on a coarse grid: exact distances, many ties and duplicates."""
    return torch.randint(cells, (batch, count, 3), device=DEVICE) / 256


def scan_inputs(batch, tokens, channels, states, tau=1.0):
    delta = F.softplus(randn(batch, tokens, channels))
    return {
        "x": randn(batch, tokens, channels),
        "delta": tau * delta / delta.sum(1, keepdim=True),
        "A": -1 - 15 * torch.rand(states, channels, device=DEVICE),
        "B": randn(batch, tokens, states),
        "C": randn(batch, tokens, states),
        "h0": randn(batch, states, channels),
    }


def gated_inputs(batch, tokens, channels, states, directions=2):
    """As the model passes them: x, gate, B and C are slices of wider tensors."""
    x, gate = randn(batch, tokens, 2 * channels).chunk(2, -1)
    B, C = randn(batch, tokens, 2 * states).chunk(2, -1)
    return {
        "x": x,
        "gate": gate,
        "delta_logits": randn(batch, tokens, channels),
        "A": -1 - 15 * torch.rand(directions, states, channels, device=DEVICE),
        "B": B,
        "C": C,
        "h0": randn(batch, states, channels),
        "skip": randn(channels),
        "tau": 0.1 + torch.rand(channels, device=DEVICE),
    }


def with_gradients(function, inputs, dtype=None):
    """Return the outputs, and every input's gradient under a fixed random cotangent, by name."""
    leaves = {
        name: tensor.detach().to(dtype).requires_grad_()
        for name, tensor in inputs.items()
        if tensor is not None
    }
    outputs = function(**inputs | leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), seeds)
    results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    return results | {f"d {name}": g for name, g in zip(leaves, gradients, strict=True)}


def assert_near(got, want, limit):
    """Each result's error, relative to its norm, is under `limit`; NaN fails."""
    assert {name: t.shape for name, t in got.items()} == {name: t.shape for name, t in want.items()}
    errors = {
        name: ((got[name] - exact).norm() / exact.norm().clamp_min(1e-30)).item()
        for name, exact in want.items()
    }
    assert all(error < limit for error in errors.values()), errors
