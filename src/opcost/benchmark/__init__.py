"""Timing our kernels against torch's on this machine."""
