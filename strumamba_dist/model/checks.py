"""The first-run check of each kernel against its definition, on the user's own device."""

import hashlib
import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from strumamba_dist import ops
from strumamba_dist.common import installation
from strumamba_dist.common.errors import UserError
from strumamba_dist.model.card import EncoderConfig
from strumamba_dist.ops.backend import resolve

OPS = ("scan", "sampling", "neighbours", "chamfer")

# Relative to a result's norm. Indices and gathered distances must be equal.
_LIMITS = {torch.float32: 1e-3, torch.bfloat16: 3e-2}
# One chunk, and several.
_SCAN_TOKENS = (19, 53)
# Past the sizes at which sampling leaves the registers, and a search goes through buckets.
_LARGE_CLOUD = 16_411
_COMPARED_QUERIES = 19
_IN_TRAINING = "kernels=torch trains without the kernels."

Results = dict[str, Tensor]


class MismatchError(UserError):
    """A fast path gave other results than the plain one."""


@dataclass(frozen=True)
class Usage:
    """How a model calls the kernels. Each usage compiles kernels of its own."""

    channels: int = 24
    states: int = 16
    bidirectional: bool = True
    dtype: torch.dtype = torch.float32
    gradients: bool = True

    @classmethod
    def of(cls, model: EncoderConfig, *, bf16: bool, gradients: bool) -> "Usage":
        dtype = torch.bfloat16 if bf16 else torch.float32
        return cls(model.channels, model.states, model.bidirectional, dtype, gradients)


def check_kernels_once(device: torch.device, usage: Usage, way_out: str = _IN_TRAINING) -> None:
    """If ops on `device` run as Triton kernels, check those, unless they have passed before."""
    if resolve("auto", torch.empty(0, device=device)) != "triton":
        return
    installation.give_triton_a_cache()
    if not (record := PassRecord(device, usage)).passed:
        for op in OPS:
            check_kernel(op, "triton", device, usage, way_out)
        record.mark_passed()


def check_kernel(
    op: str, backend: ops.Backend, device: torch.device, usage: Usage, way_out: str = _IN_TRAINING
) -> None:
    """Raise a `MismatchError` that ends with `way_out`, unless the kernel equals its definition."""
    limit = {"scan": _LIMITS[usage.dtype], "chamfer": _LIMITS[torch.float32]}.get(op, 0)
    # The caller may be anywhere: `load` is called under `no_grad`, for one.
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        for case, results in _Cases(device, usage).of(op):
            want = results("torch")
            try:
                got = {name: result.cpu() for name, result in results(backend).items()}
            except Exception as error:  # a kernel that does not compile, or does not launch
                reason = " ".join(str(error).split())[:400]
                raise MismatchError(f"the {op} kernel fails: {reason}\n{way_out}") from error
            for name, result in got.items():
                if not (gap := relative_error(result, want[name].cpu())) <= limit:
                    raise MismatchError(
                        f"the {op} kernel differs from its definition on {device}: for {case}, "
                        f"its {name} is off by {gap:.2g} of its norm\n{way_out}"
                    )


def relative_error(got: Tensor, want: Tensor) -> float:
    """NaN if either holds one, so compare with `not error <= limit`."""
    return ((got.double() - want.double()).norm() / want.double().norm().clamp_min(1e-30)).item()


class _Cases:
    """For each op, fixed inputs of odd sizes, as functions from a backend to results."""

    def __init__(self, device: torch.device, usage: Usage) -> None:
        self._device, self._usage = device, usage
        self._generator = torch.Generator().manual_seed(0)
        # Triton's interpreter would take minutes.
        self._large = [_LARGE_CLOUD] if device.type == "cuda" else []

    def of(self, op: str) -> Iterator[tuple[str, Callable[[ops.Backend], Results]]]:
        if op == "scan":
            for tokens in _SCAN_TOKENS:
                yield f"{tokens} tokens", partial(self._scan, self._scan_inputs(tokens))
        elif op == "chamfer":
            clouds = {"predicted": self._cloud(19), "target": self._cloud(31)}
            yield "two patches", partial(self._differentiated, ops.chamfer_distance, clouds)
        else:
            results = _picks if op == "sampling" else _neighbour_distances
            for points in (301, *self._large):
                yield f"{points:,} points", partial(results, self._cloud(points))

    def _cloud(self, points: int) -> Tensor:
        # On a grid, distances are exact, so that both sides pick the same points.
        cells = torch.randint(256, (2, points, 3), generator=self._generator)
        return (cells / 256).to(self._device)

    def _scan_inputs(self, tokens: int) -> Results:
        usage = self._usage
        channels, states = usage.channels, usage.states

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=self._generator).to(self._device)

        lowered = {name: normal(2, tokens, channels) for name in ("x", "gate", "delta_logits")}
        lowered |= {name: normal(2, tokens, states) for name in ("B", "C")}
        lowered["h0"] = normal(2, states, channels)
        return {name: tensor.to(usage.dtype) for name, tensor in lowered.items()} | {
            "A": -normal(1 + usage.bidirectional, states, channels).exp(),
            "skip": normal(channels),
            "tau": normal(channels).sigmoid(),
        }

    def _scan(self, inputs: Results, backend: ops.Backend) -> Results:
        if backend == "torch":
            inputs = {name: tensor.float() for name, tensor in inputs.items()}
        return self._differentiated(ops.gated_scan, inputs, backend)

    def _differentiated(self, op: Callable, inputs: Results, backend: ops.Backend) -> Results:
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
        with torch.set_grad_enabled(self._usage.gradients):
            outputs = op(**leaves, backend=backend)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        results = dict(zip(("output", "last state"), map(Tensor.detach, outputs), strict=False))
        if not self._usage.gradients:
            return results
        generator = torch.Generator().manual_seed(1)
        cotangents = [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
        gradients = torch.autograd.grad(outputs, list(leaves.values()), cotangents)
        return results | {f"gradient of {n}": g for n, g in zip(leaves, gradients, strict=True)}


def _picks(cloud: Tensor, backend: ops.Backend) -> Results:
    return {"choice of points": ops.farthest_points(cloud, 7, backend)}


def _neighbour_distances(cloud: Tensor, backend: ops.Backend) -> Results:
    """Distances, since a search through buckets breaks ties in its own order."""
    compared = cloud[:, :_COMPARED_QUERIES]
    needs_all = backend != "torch" and cloud.shape[1] == _LARGE_CLOUD
    nearest = ops.nearest_neighbours(cloud if needs_all else compared, cloud, 5, backend)
    found = cloud[:, None].take_along_dim(nearest[:, :_COMPARED_QUERIES, :, None], 2)
    return {"choice of points": (found - compared[:, :, None]).square().sum(-1)}


class PassRecord:
    """Whether a check has passed: an empty file for each, so that ranks need no lock."""

    def __init__(self, device: torch.device, *subject: object) -> None:
        """Of one check on this kind of device and these versions. `subject` counts by its repr."""
        name = hashlib.sha256(repr((_machine(device), subject)).encode()).hexdigest()[:32]
        folder = installation.cache_folder("checks")
        self._file = folder / name if folder else None

    @property
    def passed(self) -> bool:
        return self._file is not None and self._file.exists()

    def mark_passed(self) -> None:
        if self._file:
            with suppress(OSError):  # a full disk only means another check
                self._file.touch()


def _machine(device: torch.device) -> list[str]:
    facts = [installation.code_digest(), platform.python_version(), str(torch.__version__)]
    facts.append(installation.installed_version("triton"))
    if device.type != "cuda":
        return [*facts, platform.machine(), torch.backends.cpu.get_cpu_capability()]
    with suppress(OSError):
        facts.append(Path("/proc/driver/nvidia/version").read_text())
    return [*facts, str(torch.version.cuda), torch.cuda.get_device_name(device)]
