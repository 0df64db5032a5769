"""The CUDA back end writes kernels for NVIDIA GPUs as Triton source. Only toolchain.py needs Triton.

As in Triton, a "program" in this package's prose is mostly one instance of a kernel in its grid. A "level" is
a loop's index in the nest, and level 0 is the fastest.
"""
