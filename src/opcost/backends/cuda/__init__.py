"""Kernels for NVIDIA GPUs, as Triton source. Only toolchain.py needs Triton itself."""
