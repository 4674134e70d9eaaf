"""What this machine has: cores, GPUs and a Ray cluster. Found without importing Ray or PyTorch."""

import ctypes
import os
import socket
import sys
from importlib import metadata
from pathlib import Path

import loky

# More threads than this do not speed up one worker's small operations.
MOST_THREADS = 8
EMBEDDED_VARIABLE = "STRUMAMBA_EMBEDDED_RAY"


def users_threads() -> int | None:
    """What `OMP_NUM_THREADS` asks for. Of a list, the first number is the outer level's."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdecimal() else None


def local_threads() -> int:
    """For a lone training worker: as many as a private Ray would give it."""
    return users_threads() or min(loky.cpu_count(), MOST_THREADS)


def local_gpu_count(device: str) -> int:
    # Importing PyTorch takes two seconds, and without a driver or in its CPU build it finds none.
    if device == "cpu" or not _has_gpu_driver() or metadata.version("torch").endswith("+cpu"):
        return 0
    import torch

    return torch.cuda.device_count()


def _has_gpu_driver() -> bool:
    # NVIDIA's, that of Windows under WSL, and AMD's.
    if any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd"))):
        return True
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def has_ray() -> bool:
    """Whether this process is connected to Ray, or could join a running cluster."""
    return _is_connected() or running_cluster() is not None


def is_embedded() -> bool:
    """Whether this driver or worker belongs to a private, one-machine cluster."""
    return EMBEDDED_VARIABLE in os.environ


def will_embed() -> bool:
    """Whether a session opened now would be on the private cluster."""
    return is_embedded() or not has_ray()


def running_cluster() -> str | None:
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    # `ray start` leaves its address file behind when the machine goes down.
    file = address_file()
    return address if file.exists() and answers(address := file.read_text().strip()) else None


def address_file() -> Path:
    """Where `ray start` writes its cluster's address."""
    folder = os.environ.get("RAY_TMPDIR", os.environ.get("TMPDIR", "/tmp"))
    return Path(folder, "ray", "ray_current_cluster")


def answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError):
        return False
    return True


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()
