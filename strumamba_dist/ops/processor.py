"""What this machine's processor is good at."""

from functools import cache

import torch


def supports_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" or has_bfloat16()


@cache
def has_bfloat16() -> bool:
    """Whether it has instructions for bfloat16 products. Without them float32 is faster."""
    return _has_onednn() and torch.cpu._is_avx512_bf16_supported()


@cache
def prefers_onednn() -> bool:
    """For float32 products. PyTorch's default, MKL, uses AVX-512 only on Intel's processors."""
    from llvmlite.binding import get_host_cpu_name

    return _has_onednn() and get_host_cpu_name().startswith("znver")


def product_type(tensor: torch.Tensor) -> torch.dtype:
    """The type in which a matrix product on a CPU would take `tensor`."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else tensor.dtype


def _has_onednn() -> bool:
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_wide and torch.backends.mkldnn.is_available()
