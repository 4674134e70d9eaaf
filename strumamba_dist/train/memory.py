"""How much memory this process has needed."""

import ctypes
import gc
import re
from pathlib import Path

import torch


def peak_memory_gib(device: torch.device) -> float:
    """On a GPU, all that PyTorch has reserved, graphs included. On a CPU, the resident set."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**30
    (kibibytes,) = re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return int(kibibytes) / 2**20


def reset_peak_memory(device: torch.device) -> None:
    """Give back what is free, and make the present use the peak."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def keep_freed_memory() -> None:
    """glibc returns each large freed tensor to the kernel, and every step faults it in again."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    for option, megabytes in ((trim_threshold, 512), (top_pad, 128), (mmap_threshold, 32)):
        ctypes.CDLL(None).mallopt(option, megabytes << 20)
