"""From a user's arrays to batches on the device, and from results back to the host."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Axis, Cloud
from strumamba_dist.model.tokenizer import Patches

# Large clouds end a batch early, so that memory does not grow with the batch size.
_BATCH_INPUT_POINTS = 1 << 22

Clouds = Iterable[ArrayLike | Cloud]


def checked_clouds(clouds: Clouds, up_axis: Axis) -> Iterator[Cloud]:
    """Finite and upright, with `rows` and `dropped` that refer to the points as given."""
    if up_axis not in ("x", "y", "z"):
        raise UserError(f"up_axis={up_axis} must be x, y or z")
    if isinstance(clouds, str) or not isinstance(clouds, Iterable):
        raise UserError("pass a list of (n, 3) arrays; strumamba_dist.read_points reads a file")
    return (_checked(cloud, up_axis, f"cloud {n}") for n, cloud in enumerate(clouds))


def _checked(given: Any, up_axis: Axis, name: str) -> Cloud:
    cloud = given if isinstance(given, Cloud) else Cloud(_coordinates(given, name))
    cloud = replace(cloud, rows=range(len(cloud.points)), dropped=0)
    if cloud.flaw() and (flaw := (cloud := cloud.finite()).flaw()):
        raise UserError(f"{name} {flaw}")
    return cloud.upright(None if up_axis == "z" else up_axis)


def _coordinates(cloud: Any, name: str) -> np.ndarray:
    if hasattr(cloud, "detach"):  # a tensor, on any device and of any type
        cloud = cloud.detach().cpu().double().numpy()
    try:
        points = np.asarray(cloud)
    except ValueError:
        raise UserError(f"{name} has rows of unequal length") from None
    if points.dtype.kind not in "fiu":
        raise UserError(
            f"{name} is not an array of numbers; strumamba_dist.read_points reads a file"
        )
    if points.ndim != 2 or points.shape[1] != 3:
        raise UserError(f"{name} has the shape {points.shape}: pass a list of (n, 3) arrays")
    # A copy, since a generator may fill one buffer again and again.
    return points.astype(np.float32 if points.dtype == np.float32 else np.float64)


def batched(clouds: Iterable[Cloud], size: int) -> Iterator[list[Cloud]]:
    batch, points = [], 0
    for cloud in clouds:
        batch.append(cloud)
        points += len(cloud.points)
        if len(batch) == size or points >= _BATCH_INPUT_POINTS:
            yield batch
            batch, points = [], 0
    if batch:
        yield batch


def padded_batches(clouds: Iterable[Patches], tokens: int) -> Iterator[Patches]:
    """Single clouds of any lengths, in order, in batches of at most `tokens` with their padding."""
    batch: list[Patches] = []
    longest = 0
    for cloud in clouds:
        length = cloud.offsets.shape[1]
        if batch and (len(batch) + 1) * max(longest, length) > tokens:
            yield Patches.join(batch)
            batch, longest = [], 0
        batch.append(cloud)
        longest = max(longest, length)
    if batch:
        yield Patches.join(batch)


def stacks(batch: list[Cloud], device: torch.device) -> list[Tensor]:
    """The batch in order, with neighbours of one size and type as one (clouds, n, 3) tensor."""
    stacked = []
    arrays = (cloud.points for cloud in batch)
    for (shape, dtype), run in itertools.groupby(arrays, lambda array: (array.shape, array.dtype)):
        members = list(run)
        # Pinned, the copy does not wait for the previous batch. One huge cloud is not worth it.
        pinned = device.type == "cuda" and shape[0] <= _BATCH_INPUT_POINTS
        host = torch.empty(
            len(members), *shape, dtype=getattr(torch, dtype.name), pin_memory=pinned
        )
        np.stack(members, out=host.numpy())
        stacked.append(host.to(device, non_blocking=pinned))
    return stacked


def collect(results: Iterable[Tensor], columns: int) -> np.ndarray:
    """Join batches (clouds, columns) on the host. Each is awaited only after the next is queued."""
    arrays = [np.empty((0, columns), np.float32)]
    in_flight = itertools.chain(map(_start_copy, results), [None])
    for copy, _ in itertools.pairwise(in_flight):
        assert copy
        on_host, arrived = copy
        if arrived is not None:
            arrived.synchronize()
        arrays.append(on_host.numpy().copy())  # frees the pinned memory
    return np.concatenate(arrays)


def _start_copy(result: Tensor) -> tuple[Tensor, torch.cuda.Event | None]:
    if not result.is_cuda:
        return result.cpu(), None
    on_host = result.to("cpu", non_blocking=True)
    return on_host, torch.cuda.current_stream(result.device).record_event()
