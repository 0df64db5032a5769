"""Keeping a CUDA stream busy."""

import torch


def stall_stream(cycles: int) -> None:
    """Queue a kernel that spins for so many cycles of the device's clock."""
    torch.cuda._sleep(cycles)
