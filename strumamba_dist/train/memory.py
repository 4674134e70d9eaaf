"""How much memory this process has needed."""

import resource
import sys

import torch


def peak_memory_gib(device: torch.device) -> float:
    """On a GPU, all that PyTorch has reserved, graphs included. On a CPU, the resident set."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**30
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
