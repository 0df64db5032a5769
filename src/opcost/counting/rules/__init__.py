"""The built-in cost rules, a file for each family of operators. Importing this package registers them.

A rule counts the textbook formula, never what some kernel happens to run. Comparing, rounding and a
logical operation are plain operations; a selection, like a copy or a sign change, is free.

These principles hold across the families:

- MACs come from matrix and vector products, convolutions, attention and Euclidean ``cdist``. A convolution's
  products with padding count. A complex MAC counts as four, and a sparse operand counts only its stored
  values. A product with nothing to sum, such as ``outer``, is elementwise and has no MACs.
- An elementwise operator counts over its result's shape, and a complex element counts as one. Adding a bias
  counts. A sum of n values counts n - 1. ``2 / x`` counts 2, as torch runs a reciprocal and a product.
- FFTs and matrix factorisations count the leading terms of their formulas, as plain operations. A random draw
  is one call of the special function "random".
- In bytes, a broadcast input counts once, a view counts 0, and a lookup counts the rows that it takes. A
  grouped product reads only the matrices of the experts that get a token.
- ``scaled_dot_product_attention`` is one operator for FLOPs, bytes and memory, even where torch runs it as
  several, so its matrix of scores takes no memory. Its second-order gradient counts the operators that run.
- The pairs that attention hides come from ``is_causal``, a kernel's window or sequence lengths,
  ``flex_attention``'s ``mask_mod``, or a mask's values, where False, or -1e4 and below, hides a pair. A meta
  mask made from a ``topk`` leaves each query k keys. A meta mask made before the count can't be read, nor can
  the mask of attention that is written as plain products, and a note then says so.
- Where torch packs padded input into nested tensors, the padding isn't counted. This is the one case in which
  MACs depend on how the model runs.
- Models from bitsandbytes, torchao, ``torch.ao.quantization`` and ``torch.jit.freeze`` have the original's
  MACs and parameters, less whatever freezing folds away.

The rules for CUDA's attention and recurrent operators are tested on meta tensors. Those for Apple's operators
haven't been run on its devices.
"""

from opcost.counting.rules import (
    activations,
    attention,
    bitsandbytes,
    collectives,
    convolution,
    detection,
    elementwise,
    experts,
    indexing,
    linalg,
    losses,
    movement,
    norms,
    optimizers,
    pooling,
    products,
    quantized,
    recurrent,
    reductions,
    resampling,
    sampling,
)

__all__ = [
    "activations",
    "attention",
    "bitsandbytes",
    "collectives",
    "convolution",
    "detection",
    "elementwise",
    "experts",
    "indexing",
    "linalg",
    "losses",
    "movement",
    "norms",
    "optimizers",
    "pooling",
    "products",
    "quantized",
    "recurrent",
    "reductions",
    "resampling",
    "sampling",
]
