"""Small example calls of operators, which `explain` counts to illustrate their rules."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from opcost.lowering.values import dtype_name
from opcost.torch_private.dispatch import Operator, SchemaArgument, overloads_of, schema_of


@dataclass(frozen=True)
class ExampleTensor:
    """The shape and dtype of a tensor argument in an example. It prints as its shape."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    trains: bool = True

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.shape)) or "scalar"
        return shape if self.dtype == torch.float32 else f"{shape}:{dtype_name(self.dtype)}"


@dataclass(frozen=True)
class OperatorExample:
    """A small call of one operator, with an `ExampleTensor` in place of each tensor argument."""

    name: str
    op: Operator
    args: tuple[Any, ...]
    device: str = "cpu"

    def inputs(self, *, backward: bool = False) -> tuple[Any, ...]:
        """Make the arguments, as zeros. With ``backward``, those that can take a gradient require one."""

        def make(value: Any) -> Any:
            if isinstance(value, list):
                return [make(item) for item in value]
            if not isinstance(value, ExampleTensor):
                return value
            tensor = torch.zeros(value.shape, dtype=value.dtype, device=self.device)
            return tensor.requires_grad_(backward and value.trains and tensor.is_floating_point())

        return tuple(map(make, self.args))

    def __str__(self) -> str:
        return f"{self.name.removeprefix('aten.')}({', '.join(map(repr, self.args))})"


def _floats(*shape: int) -> ExampleTensor:
    return ExampleTensor(shape)


def _indices(*shape: int) -> ExampleTensor:
    return ExampleTensor(shape, torch.int64)


def _recurrent(gates: int) -> tuple[Any, ...]:
    """Return the arguments of a recurrent layer with 3 steps, 4 inputs and 8 hidden units."""
    state = _floats(1, 1, 8)
    weights = [_floats(gates * 8, 4), _floats(gates * 8, 8), _floats(gates * 8), _floats(gates * 8)]
    options = True, 1, 0.0, True, False, False  # Biases, layers, dropout, train, bidirectional, batch first.
    return _floats(3, 1, 4), [state, state] if gates == 4 else state, weights, *options


_ROWS, _FEATURES, _IMAGE, _HEADS = _floats(4, 8), _floats(8), _floats(1, 4, 8, 8), _floats(1, 2, 8, 4)
_CHANNELS, _STATISTICS = _floats(4), ExampleTensor((4,), trains=False)

# These operators' arguments have to fit each other, so they can't be guessed from the schema.
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "linear": (_ROWS, _floats(16, 8), _floats(16)),
    "addmm": (_floats(16), _ROWS, _floats(8, 16)),
    "mm": (_ROWS, _floats(8, 16)),
    "matmul": (_ROWS, _floats(8, 16)),
    "mv": (_ROWS, _FEATURES),
    "addmv": (_CHANNELS, _ROWS, _FEATURES),
    "einsum": ("ik,kj->ij", [_ROWS, _floats(8, 16)]),
    "bilinear": (_ROWS, _ROWS, _floats(2, 8, 8), _floats(2)),
    "conv1d": (_floats(1, 4, 8), _floats(4, 4, 3), _CHANNELS),
    "conv2d": (_IMAGE, _floats(4, 4, 3, 3), _CHANNELS),
    "convolution": (_IMAGE, _floats(4, 4, 3, 3), _CHANNELS, [1, 1], [0, 0], [1, 1], False, [0, 0], 1),
    "conv3d": (_floats(1, 4, 8, 8, 8), _floats(4, 4, 3, 3, 3), _CHANNELS),
    "conv_transpose1d": (_floats(1, 4, 8), _floats(4, 4, 3), _CHANNELS),
    "conv_transpose2d": (_IMAGE, _floats(4, 4, 3, 3), _CHANNELS),
    "conv_transpose3d": (_floats(1, 4, 8, 8, 8), _floats(4, 4, 3, 3, 3), _CHANNELS),
    "scaled_dot_product_attention": (_HEADS, _HEADS, _HEADS),
    "lstm": _recurrent(4),
    "gru": _recurrent(3),
    "rnn_tanh": _recurrent(1),
    "rnn_relu": _recurrent(1),
    "softmax": (_FEATURES, -1),
    "log_softmax": (_FEATURES, -1),
    "layer_norm": (_ROWS, [8], _FEATURES, _FEATURES),
    "rms_norm": (_ROWS, [8], _FEATURES),
    "group_norm": (_IMAGE, 2, _CHANNELS, _CHANNELS),
    "batch_norm": (_IMAGE, _CHANNELS, _CHANNELS, _STATISTICS, _STATISTICS, False, 0.1, 1e-5, False),
    "instance_norm": (_IMAGE, _CHANNELS, _CHANNELS, None, None, True, 0.1, 1e-5, False),
    "dropout": (_ROWS, 0.1, True),
    "glu": (_ROWS,),
    "clamp": (_floats(1), -1, 1),
    "embedding": (_floats(100, 8), _indices(4)),
    "embedding_bag": (_floats(100, 8), _indices(4), _indices(1)),
    "index_select": (_ROWS, 0, _indices(2)),
    "index": (_ROWS, [_indices(2)]),
    "index_add": (_ROWS, 0, _indices(2), _floats(2, 8)),
    "index_put": (_ROWS, [_indices(2)], _floats(2, 8)),
    "gather": (_ROWS, 1, _indices(4, 2)),
    "scatter": (_ROWS, 1, _indices(4, 2), _floats(4, 2)),
    "scatter_add": (_ROWS, 1, _indices(4, 2), _floats(4, 2)),
    "where": (ExampleTensor((4, 8), torch.bool), _ROWS, _ROWS),
    "masked_fill": (_ROWS, ExampleTensor((4, 8), torch.bool), 0),
    "view": (_ROWS, [32]),
    "reshape": (_ROWS, [32]),
    "permute": (_ROWS, [1, 0]),
    "cross_entropy_loss": (_ROWS, _indices(4)),
    "nll_loss": (_ROWS, _indices(4)),
    "max_pool2d": (_IMAGE, [2, 2]),
    "avg_pool2d": (_IMAGE, [2, 2]),
    "adaptive_avg_pool2d": (_IMAGE, [2, 2]),
    "adaptive_max_pool2d": (_IMAGE, [2, 2]),
    "upsample_nearest2d": (_IMAGE, [16, 16]),
    "upsample_bilinear2d": (_IMAGE, [16, 16], False),
    "upsample_bicubic2d": (_IMAGE, [16, 16], False),
    "grid_sampler": (_IMAGE, _floats(1, 4, 4, 2), 0, 0, False),
    "fft_fft": (ExampleTensor((8,), torch.complex64),),
    "fft_rfft": (_FEATURES,),
    "cdist": (_ROWS, _ROWS),
    "pdist": (_ROWS,),
}
_SHAPES = [(4, 4), (4,), (2, 4, 4), (1, 2, 4, 4), (1, 2, 4, 4, 4)]
_BY_TYPE = {"number": 2, "float": 0.5, "bool": False, "int": 1, "List[int]": [2]}


def written_examples() -> dict[str, OperatorExample]:
    """Return the examples of `_ARGUMENTS`, by the operator's qualified name."""
    return {
        f"aten.{name}": OperatorExample(name, getattr(torch.ops.aten, name), args)
        for name, args in _ARGUMENTS.items()
    }


def guessed_examples(name: str, *, elementwise: bool) -> Iterator[OperatorExample]:
    """Yield calls that fit an operator's schema. They may be invalid, so they use meta tensors."""
    shapes = [(1,), *_SHAPES] if elementwise else _SHAPES
    for shape in shapes:
        for op in overloads_of(name):
            required = [parameter for parameter in schema_of(op).parameters if parameter.required]
            args = tuple(_guess(parameter, shape) for parameter in required)
            has_tensor = any("Tensor" in parameter.type for parameter in required)
            if has_tensor and ... not in args and not any(p.keyword_only for p in required):
                yield OperatorExample(name, op, args, "meta")


def _guess(parameter: SchemaArgument, shape: tuple[int, ...]) -> Any:
    """Guess a value for one argument from its type and name, or return ``...`` if there is no guess."""
    if parameter.type == "Tensor":
        return ExampleTensor(shape)
    if parameter.type == "List[Tensor]":
        return [ExampleTensor(shape)] * 2
    if parameter.name.startswith("dim"):
        return [-1] if "List" in parameter.type else -1
    return None if parameter.type.startswith("Optional") else _BY_TYPE.get(parameter.type, ...)
