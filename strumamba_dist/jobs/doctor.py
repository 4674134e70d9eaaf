"""What a job needs, checked on every node before a job finds out."""

import os
import platform
import shutil
import socket
import sysconfig
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

from packaging.requirements import Requirement

from strumamba_dist.cluster.machine import will_embed
from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.common.installation import code_digest, give_triton_a_cache, installed_version
from strumamba_dist.common.settings import Settings, digest
from strumamba_dist.data.sharding.reader import SplitReader
from strumamba_dist.data.sharding.shard_set import ShardSet, is_shard_set
from strumamba_dist.tracking.config import check_store, is_private, tracking_uri

_PACKAGE = "strumamba-dist"
_LIBRARIES = ("torch", "numba", "triton", "deepspeed", "ray", "mlflow", "numpy")
_REINSTALL = "Install the same wheel, with the same dependencies, on every node."
_SHARE = "Use a file system that every node mounts, or an object store and credentials on each."
# Checks that must say the same on every node, and the fix when they do not.
_MUST_AGREE = {"versions": _REINSTALL, "data": _SHARE}


class DoctorConfig(Settings):
    data: str | None = None
    out: str | None = None


class CheckResult(NamedTuple):
    status: Literal["ok", "not run", "FAILED"]
    text: str


class _NotRunError(Exception):
    """The check does not apply here, for the reason given."""


def doctor(config: DoctorConfig) -> dict[str, dict[str, CheckResult]]:
    """By node, and then by check."""
    with _marker_in(config.out) as marker:
        data = config.data and storage.absolute(config.data)
        nodes = _examine_nodes(partial(examine, data, marker, tracking_uri()))
    if len(nodes) > 1:
        nodes["between the nodes"] = _compare(nodes, tracking_uri())
    return nodes


def examine(data: str | None, marker: str | CheckResult, store: str) -> dict[str, CheckResult]:
    """Check this machine. `marker` is the file that the driver left in `out=`, or why not."""
    from strumamba_dist.model.checks import OPS

    checks: dict[str, Callable[[], str]] = {"versions": _versions, "devices": _devices}
    checks |= {op: partial(_kernel, op) for op in OPS}
    results = {name: _attempt(check) for name, check in checks.items()}
    results["data"] = _attempt(partial(_data, data), _SHARE)
    results["out"] = _attempt(partial(_out, marker), _SHARE) if isinstance(marker, str) else marker
    results["tracking"] = _attempt(partial(check_store, store))
    return results


def _examine_nodes(
    check: Callable[[], dict[str, CheckResult]],
) -> dict[str, dict[str, CheckResult]]:
    from strumamba_dist.cluster.ray_tasks import on_every_node

    if will_embed():
        return {f"{socket.gethostname()} (no Ray cluster is running)": check()}
    return {
        name: {"start": CheckResult("FAILED", f"{answer}\n{_REINSTALL}")}
        if isinstance(answer, UserError)
        else answer
        for name, answer in on_every_node(check).items()
    }


def _attempt(check: Callable[[], str], fix: str = "") -> CheckResult:
    try:
        return CheckResult("ok", check())
    except _NotRunError as reason:
        return CheckResult("not run", str(reason))
    except Exception as error:  # whatever broke, the other checks still have something to say
        return CheckResult("FAILED", f"{str(error) or repr(error)}\n{fix}".strip())


def _compare(nodes: Mapping[str, Mapping[str, CheckResult]], store: str) -> dict[str, CheckResult]:
    results = {}
    for check, fix in _MUST_AGREE.items():
        passed = {
            name: found[check].text
            for name, found in nodes.items()
            if check in found and found[check].status == "ok"
        }
        first = next(iter(passed), "")
        if others := [name for name in passed if passed[name] != passed[first]]:
            text = f"not the same on {', '.join(others)} as on {first}\n{fix}"
            results[check] = CheckResult("FAILED", text)
        elif len(passed) == len(nodes):
            results[check] = CheckResult("ok", "the same on every node")
    if is_private(store):
        results["tracking"] = CheckResult(
            "FAILED",
            f"{store} is another store on each node\n"
            "Start `mlflow server` and set MLFLOW_TRACKING_URI to its address.",
        )
    return results


def _versions() -> str:
    for requirement in map(Requirement, metadata.requires(_PACKAGE) or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        found = installed_version(requirement.name)
        if not found or not requirement.specifier.contains(found, prereleases=True):
            raise UserError(
                f"{requirement.name} is {found or 'missing'}\n"
                f"Run: pip install '{requirement.name}{requirement.specifier}'"
            )
    package = f"{_PACKAGE} {installed_version(_PACKAGE)} (code {code_digest()})"
    # A CPU build on the head and a CUDA build on the workers go well together.
    libraries = (
        f"{name} {installed_version(name).partition('+')[0] or 'absent'}" for name in _LIBRARIES
    )
    return f"{package}, Python {platform.python_version()}\n{', '.join(libraries)}"


def _devices() -> str:
    import torch

    cpus = f"{os.cpu_count()} CPUs"
    if not (count := torch.cuda.device_count()):
        hidden = "CUDA_VISIBLE_DEVICES" in os.environ
        if any(Path("/dev").glob("nvidia[0-9]*")) and not hidden:
            raise UserError(
                f"this machine has a GPU that torch {torch.__version__} cannot use\n"
                "Install a CUDA build of PyTorch that suits the driver."
            )
        return f"{cpus}, no GPU"
    compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    if not compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise UserError("Triton needs a C compiler and Python's headers\nInstall gcc, python3-dev.")
    for index in range(count):
        torch.ones(1, device=index).add(1).item()
    gpus = map(torch.cuda.get_device_properties, range(count))
    return "\n".join([cpus, *(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus)])


def _kernel(op: str) -> str:
    import torch

    from strumamba_dist.inference.point_model import chosen_device
    from strumamba_dist.model.checks import Usage, check_kernel
    from strumamba_dist.ops.backend import resolve

    give_triton_a_cache()
    device, interpreted = chosen_device("auto"), os.environ.get("TRITON_INTERPRET") == "1"
    backend: Any = "triton" if interpreted else resolve("auto", torch.empty(0, device=device))
    if backend == "torch":
        raise _NotRunError("jobs here use the PyTorch definition")
    check_kernel(op, backend, device, Usage())
    where = "Triton's interpreter" if interpreted else device
    return f"the {backend} kernel equals its definition on {where}"


def _data(url: str | None) -> str:
    if not url:
        raise _NotRunError("give data=")
    if not is_shard_set(url):
        if not storage.exists(url):
            raise UserError(f"cannot see {url}")
        names = storage.list_names(url)
        return f"{url} is not sharded, and holds {len(names):,} names ({digest(names)[:8]})"
    shard_set = ShardSet(url)
    for split in shard_set.splits:
        SplitReader(shard_set, split).read(0, 0)
    samples = sum(shard_set.splits.values())
    return f"{url} has {samples:,} samples ({shard_set.fingerprint[:8]}); read one of each split"


@contextmanager
def _marker_in(out: str | None) -> Iterator[str | CheckResult]:
    """A node that sees this file shares the folder. No folder is made for it."""
    if not out:
        yield CheckResult("not run", "give out=")
        return
    folder = storage.absolute(out)
    while storage.is_local(folder) and not storage.exists(folder):
        folder = os.path.dirname(folder)
    marker = storage.join(folder, f".doctor-{uuid.uuid4().hex}")
    try:
        storage.write_bytes(marker, b"")
    except Exception as error:  # each store has its own errors for keys and connections
        yield CheckResult(
            "FAILED", f"cannot write to {out}: {error}\nCheck its name and permissions."
        )
        return
    try:
        yield marker
    finally:
        storage.remove(marker)


def _out(marker: str) -> str:
    folder = marker.rpartition("/")[0]
    if not storage.exists(marker):
        raise UserError(f"cannot see what the driver wrote to {folder}")
    storage.write_bytes(own := f"{marker}-{uuid.uuid4().hex}", b"")
    storage.remove(own)
    return f"can read, write and delete in {folder}"
