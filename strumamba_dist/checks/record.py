"""Which checks have passed: an empty file for each, so that ranks need no lock."""

import hashlib
import platform
from contextlib import suppress
from pathlib import Path

import torch

from strumamba_dist.caches import cache_folder
from strumamba_dist.checks.versions import code_digest, installed_version


class Record:
    def __init__(self, device: torch.device, *subject: object) -> None:
        """Of one check on this kind of device and these versions. `subject` counts by its repr."""
        name = hashlib.sha256(repr((_machine(device), subject)).encode()).hexdigest()[:32]
        folder = cache_folder("checks")
        self._file = folder / name if folder else None

    @property
    def passed(self) -> bool:
        return self._file is not None and self._file.exists()

    def mark_passed(self) -> None:
        if self._file:
            with suppress(OSError):  # a full disk only means another check
                self._file.touch()


def _machine(device: torch.device) -> list[str]:
    facts = [code_digest(), platform.python_version(), str(torch.__version__)]
    facts.append(installed_version("triton"))
    if device.type != "cuda":
        return [*facts, platform.machine(), torch.backends.cpu.get_cpu_capability()]
    with suppress(OSError):
        facts.append(Path("/proc/driver/nvidia/version").read_text())
    return [*facts, str(torch.version.cuda), torch.cuda.get_device_name(device)]
