"""Plan a stack of LSTM or GRU layers as a job of matrix products.

For each layer and direction, one product projects all the inputs. Each step is then a product of the last
output with one weight for each gate, whose epilogue is the cell. The steps are one call that the job repeats,
so planning takes the same time for any length.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from opcost.backends.cpu.job import Job, Place
from opcost.backends.cpu.products import machine as machines
from opcost.backends.cpu.products.job_builder import JobBuilder, byte_offset
from opcost.backends.cpu.products.matmul import matmul_job, pack_matmul_weight
from opcost.backends.cpu.products.operands import BoundEpilogue, Epilogue, StridedOperand, WeightGroup
from opcost.compiler.activations import sigmoid
from opcost.compiler.elementary import tanh
from opcost.compiler.layout import ceil_div
from opcost.compiler.program import Program, dense_spec

LSTM_GATES, GRU_GATES = 4, 3
_FLOAT32 = dense_spec("float32", (0,))


class RecurrentShape(NamedTuple):
    """The sizes of a stack of recurrent layers."""

    gates: int
    length: int
    batch: int
    in_features: int
    hidden: int
    layers: int
    directions: int


def pack_recurrent_weight(weight: torch.Tensor, gates: int) -> torch.Tensor:
    """Return a packed copy of a weight, in `gates` parts. An input's weight is packed as one."""
    return pack_matmul_weight(weight.unflatten(0, (gates, -1)).mT)


def recurrent_job(
    shape: RecurrentShape,
    x: StridedOperand,
    state: Sequence[StridedOperand],
    weights: Sequence[StridedOperand],
    packed: bool,
    wanted: Sequence[bool],
) -> Job:
    """Return a job that computes `torch.lstm` or `torch.gru` in float32, with time as the first dimension.

    Its operands are `x`, the initial state and the weights, in torch's order, and then the contiguous results
    that are `wanted`, among the output and the final state. `packed` says that each matrix of weights comes
    from `pack_recurrent_weight`.
    """
    return _Planner(shape, [x, *state, *weights], len(state), packed, wanted).job()


@cache
def _projection(has_bias: bool) -> Epilogue:
    if has_bias:
        return Epilogue(Program((_FLOAT32, _FLOAT32), (_FLOAT32,), (_FLOAT32.leaf(0) + _FLOAT32.leaf(1),)), 1)
    return Epilogue(Program((_FLOAT32,), (_FLOAT32,), (_FLOAT32.leaf(0),)), 1)


@cache
def _cell(gates: int, has_bias: bool) -> Epilogue:
    """Return a step's epilogue.

    Its inputs are each gate's sums, projected input and bias, and then an LSTM's cell or a GRU's last output.
    Its outputs are the step's output and the new state.
    """
    per_gate = 3 if has_bias else 2
    *leaves, last = map(_FLOAT32.leaf, range(per_gate * gates + 1))
    sums, inputs = leaves[:gates], leaves[gates : 2 * gates]
    if has_bias:
        sums = [total + bias for total, bias in zip(sums, leaves[2 * gates :], strict=True)]
    if gates == LSTM_GATES:
        write, keep, new, show = (total + x for total, x in zip(sums, inputs, strict=True))
        cell = sigmoid(keep) * last + sigmoid(write) * tanh(new)
        output = sigmoid(show) * tanh(cell)
        results = [output, output, cell]
    else:
        new = tanh(inputs[2] + sigmoid(inputs[0] + sums[0]) * sums[2])
        results = [(last - new) * sigmoid(inputs[1] + sums[1]) + new] * 2
    return Epilogue(
        Program((_FLOAT32,) * (len(leaves) + 1), (_FLOAT32,) * len(results), tuple(results)), gates
    )


class _Matrix(NamedTuple):
    """A float32 matrix that a step reads or writes, with its strides, and the bytes that it moves by."""

    tensor: int
    offset: int
    strides: tuple[int, ...]
    step: int = 0

    def later(self) -> _Matrix:
        return self._replace(offset=self.offset + self.step)


class _Planner:
    """Adds the calls of each layer and direction to a job."""

    def __init__(
        self,
        shape: RecurrentShape,
        inputs: Sequence[StridedOperand],
        states: int,
        packed: bool,
        wanted: Sequence[bool],
    ) -> None:
        self.shape, self.inputs, self.states, self.packed = shape, inputs, states, packed
        self.builder = builder = JobBuilder(machines.current(), len(inputs) + sum(wanted))
        self.per_direction = (len(inputs) - 1 - states) // (shape.layers * shape.directions)
        self.has_bias, self.width = self.per_direction == 4, shape.directions * shape.hidden
        self.gates = builder.reserve(4 * shape.length * shape.batch * shape.gates * shape.hidden)
        self.output_bytes = 4 * shape.length * shape.batch * self.width
        sizes = [self.output_bytes, *[4 * shape.layers * shape.batch * self.width] * states]
        results = iter(range(len(inputs), builder.operands))
        self.output, *self.final = (
            next(results) if flag else builder.reserve(size) for flag, size in zip(wanted, sizes, strict=True)
        )

    def job(self) -> Job:
        """Plan all the layers, which take turns to write to the output and to a spare buffer."""
        shape = self.shape
        spare = self.builder.reserve(self.output_bytes if shape.layers > 1 else 0)
        source, x, features = 0, self.inputs[0], shape.in_features
        for layer in range(shape.layers):
            output = self.output if (shape.layers - layer) % 2 else spare
            for direction in range(shape.directions):
                number = layer * shape.directions + direction
                self._project(source, x, features, 1 + self.states + number * self.per_direction)
                self._scan(number, direction, output)
            source, features = output, self.width
            x = StridedOperand("float32", (shape.batch * self.width, self.width, 1))
        return self.builder.job()

    def _project(self, source: int, x: StridedOperand, features: int, weight: int) -> None:
        """Add the product of all inputs with the weight that is this operand."""
        shape, columns = self.shape, self.shape.gates * self.shape.hidden
        places, strides = [Place(source), Place(weight)], []
        if self.has_bias:
            places.append(Place(weight + 2))
            strides.append((0, 0, *self.inputs[weight + 2].strides))
        strides.append((shape.batch * columns, columns, 1))
        epilogue = BoundEpilogue(_projection(self.has_bias), (), strides)
        group = WeightGroup(columns, [self._transposed(weight)], self.packed, epilogue)
        job = matmul_job(shape.length, shape.batch, features, x, [group])
        self.builder.include(job, [*places, Place(self.gates)])

    def _transposed(self, weight: int) -> StridedOperand:
        return StridedOperand("float32", (0, *reversed(self.inputs[weight].strides)))

    def _scan(self, number: int, direction: int, output: int) -> None:
        """Add the steps of one direction of a layer. Only the first reads the initial state."""
        shape, hidden = self.shape, self.shape.hidden

        def in_time(tensor: int, width: int, column: int) -> _Matrix:
            step = 4 * shape.batch * width
            offset = 4 * column + direction * (shape.length - 1) * step
            return _Matrix(tensor, offset, (width, 1), -step if direction else step)

        gates = [in_time(self.gates, shape.gates * hidden, gate * hidden) for gate in range(shape.gates)]
        result = in_time(output, self.width, direction * hidden)
        initial = [
            _Matrix(at, byte_offset(self.inputs[at], (number,)), self.inputs[at].strides[1:])
            for at in range(1, 1 + self.states)
        ]
        final = [_Matrix(tensor, 4 * number * shape.batch * hidden, (hidden, 1)) for tensor in self.final]
        weight = 2 + self.states + number * self.per_direction
        self._steps(weight, initial, gates, [result, *final], 1)
        if shape.length > 1:
            later = [matrix.later() for matrix in gates]
            self._steps(weight, [result, *final[1:]], later, [result.later(), *final], shape.length - 1)

    def _steps(
        self, weight: int, state: list[_Matrix], gates: list[_Matrix], outputs: list[_Matrix], count: int
    ) -> None:
        """Add `count` steps that multiply `state[0]` by the weight that is this operand."""
        shape, hidden, panel = self.shape, self.shape.hidden, self.builder.machine.panel
        firsts = range(0, shape.gates * hidden, hidden)
        if self.packed:
            gate_bytes = 4 * ceil_div(hidden, panel) * panel * hidden
            weights = [Place(weight, gate * gate_bytes) for gate in range(shape.gates)]
        else:
            weights = [Place(weight, byte_offset(self.inputs[weight], (first,))) for first in firsts]
        tensors = list(gates)
        if self.has_bias:
            bias = self.inputs[weight + 2]
            tensors += [_Matrix(weight + 2, byte_offset(bias, (at,)), (0, *bias.strides)) for at in firsts]
        tensors += [state[-1], *outputs]
        epilogue = BoundEpilogue(_cell(shape.gates, self.has_bias), (), [(0, *t.strides) for t in tensors])
        group = WeightGroup(hidden, [self._transposed(weight)] * shape.gates, self.packed, epilogue)
        job = matmul_job(1, shape.batch, hidden, StridedOperand("float32", (0, *state[0].strides)), [group])
        first, *rest = (Place(t.tensor, t.offset, t.step) for t in (state[0], *tensors))
        self.builder.include(job, [first, *weights, *rest], count)
