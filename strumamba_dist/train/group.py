"""One worker's place in the job: its process group, its device and its threads."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any


@dataclass(frozen=True)
class Placement:
    """The default is a job of one process."""

    rank: int = 0
    world_size: int = 1
    # A `torch.distributed` init method; unused by a job of one process.
    rendezvous: str = "env://"
    gpu: int | None = None
    threads: int | None = None
    node: str = field(default_factory=socket.gethostname)
    reused: bool = False  # whether this process may have trained before


@contextmanager
def process_group(placement: Placement, timeout: float) -> Iterator[Any]:
    """Join the other ranks. Gives this rank's `torch.device`."""
    import torch
    import torch.distributed as dist

    from strumamba_dist.train.memory import keep_freed_memory

    on_gpu = placement.gpu is not None
    device = torch.device(f"cuda:{placement.gpu}" if on_gpu else "cpu")
    os.environ["DS_ACCELERATOR"] = device.type
    if on_gpu:
        torch.cuda.set_device(device)
    else:
        keep_freed_memory()
    if placement.threads:
        torch.set_num_threads(placement.threads)
    meeting: dict[str, Any] = {"init_method": placement.rendezvous}
    if placement.world_size == 1:
        meeting = {"store": dist.HashStore()}
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        rank=placement.rank,
        world_size=placement.world_size,
        timeout=timedelta(seconds=timeout),
        device_id=device if on_gpu else None,  # or a barrier guesses the GPU, and warns
        **meeting,
    )
    try:
        yield device
    except BaseException:
        # Among others the group stays: they would report a lost peer, and hide this rank's error.
        if placement.world_size == 1:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
