"""The GEMM kernel, which runs a matrix product, or a convolution as an implicit one, block by block.

A thread takes a block of the result, adds up its sums one block of terms at a time, and then runs the
epilogue on it.
"""

from __future__ import annotations

from typing import NamedTuple

from llvmlite import ir

from opcost.backends.cpu.builder import F32, IRValue, size_of
from opcost.backends.cpu.integers import Int, IntLike, IntVariable
from opcost.backends.cpu.job import LINE
from opcost.backends.cpu.memory import Span, Stream
from opcost.backends.cpu.products import prefetch
from opcost.backends.cpu.products.block import BlockArguments
from opcost.backends.cpu.products.epilogue import PREFETCHED, EpilogueArguments, run_epilogue, touched_ranges
from opcost.backends.cpu.products.machine import TILE_ROWS, Machine
from opcost.backends.cpu.products.routine import JobKernelBuilder
from opcost.backends.cpu.products.units import OutputBlock, RowTracker, WorkGrid, merge_units, panel_of


class InputWindows(NamedTuple):
    """Locates each row's segments in the activations, which are the kernel's first tensor.

    A row is an output pixel, and a segment is a tap of its window. A matrix counts as one line of pixels with
    a 1 x 1 window. Strides are in bytes, and `y_step` and `x_step` are the convolution's strides, in pixels.
    """

    batch_stride: IntLike
    image_stride: IntLike
    y_stride: IntLike
    x_stride: IntLike
    height: IntLike
    width: IntLike
    out_height: IntLike
    out_width: IntLike
    kernel_height: IntLike = 1
    kernel_width: IntLike = 1
    y_step: IntLike = 1
    x_step: IntLike = 1
    y_padding: IntLike = 0
    x_padding: IntLike = 0
    y_dilation: IntLike = 1
    x_dilation: IntLike = 1


class Gate(NamedTuple):
    """A tensor with a float32 factor for each image and term, by which the activations are multiplied.

    The sum must have one segment, and no window may reach into the padding.
    """

    tensor: int = 0
    """The index among the kernel's tensors, or 0 if there is no gate."""
    image_stride: int = 0


NO_GATE = Gate()


class GemmPlan(NamedTuple):
    """The start of the GEMM kernel's table, which says how the sum is divided into blocks.

    In the table it is followed by the `InputWindows`, one `WorkGrid` over all groups, a `GroupPlan` for each
    group, and then each group's `WeightPlan`s and epilogue.
    """

    segments: IntLike
    length: IntLike
    block_segments: IntLike
    block_length: IntLike
    segment_step: IntLike
    term_step: IntLike
    """Term t of segment s is term `s * segment_step + t * term_step` of the weights."""
    term_bytes: IntLike
    """The bytes that a term of a row takes. Here a term is a step of the product's format."""
    unrolled: IntLike
    """The number of terms in one step of the inner loop."""
    streams: IntLike
    """Whether there are so few rows that the matrix-vector routines run, and nothing is packed."""
    row_stride: IntLike
    """The bytes between rows of activations, for prefetching, or 0 if the rows aren't evenly spaced."""
    revisits: IntLike
    """Whether a block's activations are too large to stay cached, so that every task prefetches them."""
    zeros: IntLike
    """The size in bytes of the row of zeros that padding reads."""
    sums_stride: IntLike
    accumulator_stride: IntLike
    """The bytes between the rows of a thread's sums, and between the sums for two weights."""
    gate: IntLike
    gate_stride: IntLike
    """The fields of the product's `Gate`."""


class GroupPlan(NamedTuple):
    """The table's record of a weight group. Panels are numbered through all the groups."""

    first_panel: IntLike
    end_panel: IntLike
    columns: IntLike
    accumulators: IntLike
    weights: IntLike
    """The offset in bytes from the `GemmPlan` to the group's `WeightPlan`s, which its epilogue follows."""


class WeightPlan(NamedTuple):
    """The table's record of a weight: its block routine, its tensor's index, and its strides in bytes."""

    routine: IntLike
    tensor: IntLike
    batch_stride: IntLike
    panel_stride: IntLike
    term_stride: IntLike
    column_stride: IntLike
    packed: IntLike
    group: IntLike = 0
    """The number of terms that share a scale, in a scaled weight."""


GROUPS_OFFSET = size_of(GemmPlan) + size_of(InputWindows) + size_of(WorkGrid)


class _GemmTask(NamedTuple):
    """A block of the result for a thread to compute. The block's panels are counted within its group."""

    block: OutputBlock
    group: Int
    """The address of the group's `GroupPlan`."""
    columns: Int

    def select(self, f: JobKernelBuilder, condition: IRValue, other: _GemmTask) -> _GemmTask:
        """Return this task where the condition holds at run time, and `other` where it doesn't."""
        block = OutputBlock(
            *(f.choose(condition, *pair) for pair in zip(self.block, other.block, strict=True))
        )
        group = f.choose(condition, self.group, other.group)
        return _GemmTask(block, group, f.choose(condition, self.columns, other.columns))


class _TermBlock(NamedTuple):
    """The part of one weight that is multiplied in one step: a range of terms, for a task's columns."""

    accumulator: Int
    weight: WeightPlan
    address: Int
    first_segment: Int
    segments: Int
    first_term: Int
    length: Int


def emit_gemm(machine: Machine) -> ir.Module:
    """Emit the GEMM kernel. One kernel serves all sizes, dtypes and epilogues, through its table."""
    return _GemmEmitter(machine).emit()


class _GemmEmitter:
    """Emits the GEMM kernel, and holds the run-time values that its parts share."""

    def __init__(self, machine: Machine) -> None:
        self.f = f = JobKernelBuilder(machine)
        self.plan = plan = f.read_record(GemmPlan, f.table)
        self.grid = f.read_record(WorkGrid, f.table + size_of(GemmPlan) + size_of(InputWindows))
        self.width = machine.panel
        self.length_blocks = plan.length.ceil_div(plan.block_length)
        self.term_blocks = plan.segments.ceil_div(plan.block_segments) * self.length_blocks
        self.cursor = prefetch.idle_cursor(f, 2 + PREFETCHED)

    def emit(self) -> ir.Module:
        """Emit the thread's loop over its tasks.

        Its workspace has a panel, sums, row addresses, zeros, and gated activations with their addresses.
        """
        f, plan = self.f, self.plan
        panel, self.sums, self.addresses, zeros, self.gated, self.gated_addresses = f.workspace(6)
        self.panel = f.choose(plan.streams > 0, 0, panel)
        f.clear(zeros, plan.zeros)
        unit, tracker = IntVariable(f, f.begin), RowTracker(f)
        with f.while_below(unit, f.end) as first:
            task = self._task(first)
            with f.if_then(tracker.moved(task.block.batch, task.block.first_row, task.block.rows)):
                self._fill_row_addresses(task.block.batch, task.block.first_row, task.block.rows, zeros)
            unit.add(task.block.units)
            self._run(task, unit.get())
        return f.finish()

    def _task(self, unit: Int) -> _GemmTask:
        """Find the group that holds `unit`, and return the task that starts at that unit."""
        f, address = self.f, IntVariable(self.f, self.f.table + GROUPS_OFFSET)
        end = IntVariable(f, f.read_record(GroupPlan, address.get()).end_panel)
        with f.while_below(end, panel_of(self.grid, unit) + 1):
            address.add(size_of(GroupPlan))
            end.set(f.read_record(GroupPlan, address.get()).end_panel)
        group = f.read_record(GroupPlan, address.get())
        block = merge_units(f, self.grid, unit, group.end_panel)
        block = block._replace(first_panel=block.first_panel - group.first_panel)
        columns = (block.panels * self.width).at_most(group.columns - block.first_panel * self.width)
        return _GemmTask(block, address.get(), columns)

    def _term_block(self, task: _GemmTask, number: Int) -> _TermBlock:
        """Return a task's block of terms with this number. The numbers run through each weight in turn."""
        f, plan = self.f, self.plan
        accumulator, block = number // self.term_blocks, number % self.term_blocks
        weights = f.table + f.read_record(GroupPlan, task.group).weights
        weight = f.read_record(WeightPlan, weights + accumulator * size_of(WeightPlan))
        segment = block // self.length_blocks * plan.block_segments
        term = block % self.length_blocks * plan.block_length
        address = f.tensor(weight.tensor) + task.block.batch * weight.batch_stride
        address += task.block.first_panel * weight.panel_stride
        address += (segment * plan.segment_step + term * plan.term_step) * weight.term_stride
        segments = (plan.segments - segment).at_most(plan.block_segments)
        length = (plan.length - term).at_most(plan.block_length)
        return _TermBlock(accumulator, weight, address, segment, segments, term, length)

    def _run(self, task: _GemmTask, next_unit: Int) -> None:
        """Emit one task: multiply each block of terms while prefetching the next, then run the epilogue."""
        f, block = self.f, task.block
        group = f.read_record(GroupPlan, task.group)
        epilogue = f.table + group.weights + group.accumulators * size_of(WeightPlan)
        position = block.batch, block.first_row, block.rows, block.first_panel * self.width, task.columns
        sums = EpilogueArguments(
            epilogue, f.tensors, self.sums, self.plan.sums_stride, self.plan.accumulator_stride, *position
        )
        next_task, count = self._task(next_unit.at_most(f.end - 1)), group.accumulators * self.term_blocks
        with f.for_range(0, count) as number:
            terms, last = self._term_block(task, number), number.equals(count - 1)
            with f.if_then(self.plan.streams.equals(0)):
                coming = next_task.select(f, last, task)
                inputs = self._input_ranges(coming, f.choose(last, 0, number + 1))
                more = f.not_(f.and_(last, next_unit.equals(f.end)))
                ranges = [memory.only_if(f, last) for memory in touched_ranges(f, sums)]
                ranges += [memory.only_if(f, more) for memory in inputs]
                steps = block.rows.ceil_div(TILE_ROWS) * block.panels * terms.segments
                steps *= terms.length // self.plan.unrolled
                prefetch.schedule(f, self.cursor, ranges, steps.at_least(1))
            with f.if_then(self.plan.gate > 0):
                self._apply_gate(block, terms)
            f.invoke(terms.weight.routine, self._block_arguments(task, terms))
        run_epilogue(f, sums)

    def _input_ranges(self, coming: _GemmTask, number: Int) -> list[prefetch.PrefetchRange]:
        """Return the weights and activations to prefetch for block of terms `number` of a coming task."""
        f, plan, terms = self.f, self.plan, self._term_block(coming, number)
        activations, windows = f.tensor(0), f.read_record(InputWindows, f.table + size_of(GemmPlan))
        start = activations + coming.block.batch * windows.batch_stride
        start += coming.block.first_row * plan.row_stride + terms.first_term * plan.term_bytes
        rows = prefetch.PrefetchRange(
            start, terms.length * plan.term_bytes, plan.row_stride, coming.block.rows
        )
        cold = f.and_(plan.row_stride > 0, f.or_(coming.block.first_panel.equals(0), plan.revisits > 0))
        return [self._weight_range(coming, terms), rows.only_if(f, cold)]

    def _apply_gate(self, block: OutputBlock, terms: _TermBlock) -> None:
        """Multiply the block's activations for these terms by their gates, and list the copies' addresses."""
        f, plan = self.f, self.plan
        windows, done = f.read_record(InputWindows, f.table + size_of(GemmPlan)), IntVariable(f, 0)
        pixels, offset = windows.out_height * windows.out_width, terms.first_term * 4
        stride = (terms.length * 4).ceil_div(LINE) * LINE
        with f.while_below(done, block.rows) as first:
            image = (block.first_row + first) // pixels
            gates = Stream((f.tensor(plan.gate) + image * plan.gate_stride + offset).pointer, F32)
            done.set(((image + 1) * pixels - block.first_row).at_most(block.rows))
            with f.for_range(first, done.get()) as row:
                source, copy = f.word_at(self.addresses, row) + offset, self.gated + row * stride
                f.write_words(self.gated_addresses + row * 8, [copy])

                def multiply(span: Span) -> None:
                    product = f.fmul(
                        f.memory.load(Stream(source.pointer, F32), span), f.memory.load(gates, span)
                    )
                    f.memory.store(product, Stream(copy.pointer, F32, padded=True), span)

                f.memory.for_spans(terms.length, 2, multiply)

    def _block_arguments(self, task: _GemmTask, terms: _TermBlock) -> BlockArguments:
        """Return the block routine's arguments for one block of terms of a task."""
        f, weight, rows, is_gated = self.f, terms.weight, task.block.rows, self.plan.gate > 0
        return BlockArguments(
            addresses=f.choose(
                is_gated, self.gated_addresses, self.addresses + terms.first_segment * rows * 8
            ),
            offset=f.choose(is_gated, 0, terms.first_term * self.plan.term_bytes),
            rows=rows,
            segments=terms.segments,
            length=terms.length,
            segment_step=self.plan.segment_step,
            term_step=self.plan.term_step,
            weights=terms.address,
            stride=weight.term_stride.at_least(weight.column_stride),
            panel_stride=weight.panel_stride,
            columns=task.columns,
            sums=self.sums + terms.accumulator * self.plan.accumulator_stride,
            sums_stride=self.plan.sums_stride,
            accumulate=terms.first_segment + terms.first_term,
            panel=self.panel,
            cursor=self.cursor,
            tensors=f.tensors + weight.tensor * 8,
            group=weight.group,
        )

    def _weight_range(self, task: _GemmTask, terms: _TermBlock) -> prefetch.PrefetchRange:
        """Return the memory that holds a block of weights, as runs along whichever dimension is adjacent."""
        f, weight, count = self.f, terms.weight, terms.segments * terms.length
        by_panel = count * weight.term_stride, weight.panel_stride, task.block.panels
        by_column = count * weight.term_stride, weight.column_stride, task.columns
        by_term = task.columns * weight.column_stride, weight.term_stride, count
        packed, terms_adjacent = weight.packed > 0, weight.term_stride < weight.column_stride
        shapes = zip(by_panel, by_column, by_term, strict=True)
        length, stride, runs = (f.choose(packed, p, f.choose(terms_adjacent, c, t)) for p, c, t in shapes)
        return prefetch.PrefetchRange(terms.address, length, stride, runs)

    def _fill_row_addresses(self, batch: Int, first_row: Int, rows: Int, zeros: Int) -> None:
        """Write the address of each row's activations for each tap, or `zeros` for a tap in the padding."""
        f = self.f
        w, done = f.read_record(InputWindows, f.table + size_of(GemmPlan)), IntVariable(f, 0)
        with f.while_below(done, rows) as first:
            line, out_x = (first_row + first) // w.out_width, (first_row + first) % w.out_width
            image = f.tensor(0) + batch * w.batch_stride + line // w.out_height * w.image_stride
            top = line % w.out_height * w.y_step - w.y_padding
            count = (rows - first).at_most(w.out_width - out_x)
            with f.for_range(0, w.kernel_height) as tap_y, f.for_range(0, w.kernel_width) as tap_x:
                y, left = top + tap_y * w.y_dilation, out_x * w.x_step - w.x_padding + tap_x * w.x_dilation
                table = self.addresses + ((tap_y * w.kernel_width + tap_x) * rows + first) * 8
                start, width = image + y * w.y_stride, f.choose(y.within(w.height), w.width, 0)
                with f.for_range(0, count) as row:
                    x = left + row * w.x_step
                    f.write_words(table + row * 8, [f.choose(x.within(width), start + x * w.x_stride, zeros)])
            done.add(count)
