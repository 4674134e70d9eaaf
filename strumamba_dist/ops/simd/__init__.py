"""What the CPU kernels are written in: Numba, with explicit vectors and PyTorch's threads."""
