"""Fused kernels for activations, norms, statistics and losses.

Where torch has the function, ours has the same name, signature, defaults and errors.
"""

from opcost.functional.activations import (
    geglu,
    gelu,
    logsigmoid,
    mish,
    quick_gelu,
    sigmoid,
    silu,
    softplus,
    swiglu,
    swish,
    tanh,
)
from opcost.functional.losses import cross_entropy
from opcost.functional.normalisations import (
    add_layer_norm,
    add_rms_norm,
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    log_softmax,
    rms_norm,
    softmax,
)
from opcost.functional.rotary import rotary_embedding
from opcost.functional.statistics import std, std_mean, var, var_mean

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "cross_entropy",
    "geglu",
    "gelu",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "log_softmax",
    "logsigmoid",
    "mish",
    "quick_gelu",
    "rms_norm",
    "rotary_embedding",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "std",
    "std_mean",
    "swiglu",
    "swish",
    "tanh",
    "var",
    "var_mean",
]
