"""NVIDIA GPUs: the platform and its timers, `.cu` files, and CUDA kernels."""
