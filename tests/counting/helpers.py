"""Shorthands for the counter's tests."""

import torch

import opcost


def count(model, *args, **options):
    """A count in which every operator must have a rule."""
    return opcost.count(model, args, strict=True, **options)


def leaf(*shape, **options):
    return torch.randn(*shape, requires_grad=True, **options)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def call_of(op, **named):
    """Positional arguments for a GPU's operator, which can be priced without being run."""
    return op, [named.get(argument.name) for argument in op._schema.arguments], {}, None
