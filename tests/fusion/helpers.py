"""Holding a fused function to eager torch and to float64."""

import torch

import opcost
from tests.functional.contract import randn


def results_and_gradients(function, tensors, dtype):
    leaves = [t.to(dtype, copy=True).requires_grad_() if t.is_floating_point() else t for t in tensors]
    results = function(*leaves)
    results = list(results) if isinstance(results, tuple) else [results]
    roots, leaves = ([t for t in group if t.requires_grad] for group in (results, leaves))
    if not roots:
        return results
    incoming = [randn(*y.shape, seed=9).bfloat16().to(y.dtype) for y in roots]
    return [*results, *torch.autograd.grad(roots, leaves, incoming, materialize_grads=True)]


def assert_fuses(function, *tensors, dtype=torch.float32):
    """Eager's shapes and dtypes, and an error within float32's rounding or twice eager's."""
    tensors = [t.to(dtype) if t.is_floating_point() else t for t in tensors]
    truth = results_and_gradients(function, tensors, torch.float64)
    eager = results_and_gradients(function, tensors, dtype)
    fused = results_and_gradients(opcost.fuse(function), tensors, dtype)
    for found, true, torchs in zip(fused, truth, eager, strict=True):
        assert (found.shape, found.dtype) == (torchs.shape, torchs.dtype)
        found, true, torchs = (t.detach().double() for t in (found, true, torchs))
        floor = (1e-12 if dtype == torch.float64 else 4e-6) * max(1, true.abs().max())
        assert (found - true).abs().max() <= max(floor, 2 * (torchs - true).abs().max())
