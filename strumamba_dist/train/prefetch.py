"""Batches read ahead in a thread and sent to the device without waiting for it."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

_BATCHES_AHEAD = 4


class Prefetcher:
    def __init__(self, batches: Iterator[dict[str, np.ndarray]], device: torch.device) -> None:
        self._batches, self._device = batches, device
        self._thread = ThreadPoolExecutor(1, "loader")
        self._ahead = deque(self._thread.submit(self._read) for _ in range(_BATCHES_AHEAD))
        self.seconds_waited = 0.0

    def next(self) -> tuple[Tensor, dict[str, Tensor]]:
        """The samples' ids, on the host, and the rest of the batch, on the device."""
        started = time.perf_counter()
        batch = self._ahead.popleft().result()
        self.seconds_waited += time.perf_counter() - started
        self._ahead.append(self._thread.submit(self._read))
        ids = batch.pop("ids")
        return ids, {name: t.to(self._device, non_blocking=True) for name, t in batch.items()}

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _read(self) -> dict[str, Tensor]:
        batch = {name: torch.from_numpy(array) for name, array in next(self._batches).items()}
        if self._device.type != "cuda":
            return batch
        with torch.cuda.device(self._device):  # or this thread opens a context on GPU 0
            return {name: tensor.pin_memory() for name, tensor in batch.items()}
