"""The kernel for depthwise convolutions and narrow groups, whose vector lanes run along the channels.

A block is a rectangle of output pixels, for a few vectors of channels. The inner loop holds one row of the
filter and a run of outputs in registers, and loads each input once for all the taps that use it. It checks no
bounds, as it finds the inputs in a ring buffer of addresses, in which the padding's point at zeros. An input
whose dtype or strides don't suit that is copied first, one line at a time.

A group that fits in a vector takes one *turn* for each of its channels. A turn is a depthwise convolution,
and the sums rotate by one lane within each group between turns, so each meets every input of its group.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from llvmlite import ir

from opcost.backends.cpu.builder import F32, F64, I64, SCALAR, IRValue, constant, indices, size_of
from opcost.backends.cpu.integers import Int, IntLike, IntVariable
from opcost.backends.cpu.memory import Span, Stream
from opcost.backends.cpu.products.blocking import even_block
from opcost.backends.cpu.products.epilogue import EpilogueArguments, run_epilogue
from opcost.backends.cpu.products.machine import FEW_BLOCKS, Machine
from opcost.backends.cpu.products.operands import ConvolutionShape, StridedOperand
from opcost.backends.cpu.products.repack import widen_rows
from opcost.backends.cpu.products.routine import JobKernelBuilder, compile_routine, table_head
from opcost.compiler.layout import ceil_div

CHANNELS = 80  # the most channels in a block
PIXEL_BYTES = 4 * CHANNELS  # in the workspace; an odd number of lines uses every cache set
CROWDED_STRIDE = 1024  # pixels a multiple of this many bytes apart would compete for a few cache sets
RUN = 8  # the most neighbouring outputs that are summed in registers at once
TAPS = 7  # the most filter weights that are held in registers at once
BLOCK_WIDTH = 64  # the most output pixels across a block, and about as many as the epilogue takes at once
BLOCK_HEIGHT = 16  # the most output lines in a block
CHAINS = 4  # the float32 sums that share the pixels of one epilogue call, for a mean


class _DepthwisePlan(NamedTuple):
    """The depthwise kernel's table, which the epilogue's table follows. Strides are in bytes."""

    channels: IntLike
    height: IntLike
    width: IntLike
    out_height: IntLike
    out_width: IntLike
    kernel_height: IntLike
    y_step: IntLike
    y_dilation: IntLike
    y_padding: IntLike
    x_padding: IntLike
    copies: IntLike
    """Whether the input is copied, and not read in place."""
    slices: IntLike
    """The number of blocks along the channels."""
    bands: IntLike
    """The number of blocks down the output's height."""
    block_width: IntLike
    run: IntLike
    image_stride: IntLike
    channel_stride: IntLike
    y_stride: IntLike
    x_stride: IntLike
    weight_channel_stride: IntLike
    weight_turn_stride: IntLike
    """In a weight that isn't packed, this is the stride of the input channels."""
    weight_y_stride: IntLike
    weight_x_stride: IntLike
    averaged: IntLike
    parts: IntLike
    """These two are the fields of `Means`."""
    divisor: IntLike


class Means(NamedTuple):
    """The indices among the kernel's tensors of an output to average over each image, and of the results."""

    averaged: int = 0
    """A dense, channels-last float32 tensor, or 0 for none."""
    parts: int = 0
    """A dense float32 tensor of (image, rectangle, channel), which gets each block's sums. If an image is one
    rectangle, it gets the means.
    """


NO_MEANS = Means()


class FilterRow(NamedTuple):
    """The filter's width, stride and dilation along a line. The kernel is compiled for each combination."""

    taps: int
    step: int
    dilation: int
    turns: int = 1
    """The number of channels in a group."""

    @property
    def runs(self) -> range:
        """The numbers of neighbouring outputs that the inner loop is compiled for. The plan picks one."""
        return range(RUN // 2 + 1 if self.taps <= TAPS else RUN, RUN + 1)

    def inputs(self, outputs: IntLike) -> IntLike:
        """Return the number of input pixels that this many neighbouring outputs span."""
        return (outputs - 1) * self.step + (self.taps - 1) * self.dilation + 1


def has_narrow_groups(machine: Machine, in_channels: int, out_channels: int, groups: int) -> bool:
    """Return whether this kernel takes a convolution: whole groups fill a vector, and keep their width."""
    width = in_channels // groups
    return in_channels == out_channels and machine.lanes % width == 0 and (groups > 1 or width == 1)


def pack_turns(weight: torch.Tensor) -> torch.Tensor:
    """Return a copy of an (o, i, kh, kw) weight, as (turn, kh, kw, input channel)."""
    channels, width = torch.arange(weight.shape[0], device=weight.device), weight.shape[1]
    inner = channels % width
    turns = [weight.detach()[channels - inner + (inner + turn + 1) % width, inner] for turn in range(width)]
    return torch.stack(turns).permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)


def depthwise_table(
    machine: Machine,
    shape: ConvolutionShape,
    x: StridedOperand,
    weight: StridedOperand,
    packed: bool,
    epilogue_cycles: int,
    means: Means,
) -> tuple[list[int], int]:
    """Choose the block sizes. Return the table without the epilogue's part, and an image's rectangles."""
    line = FilterRow(shape.kernel[1], shape.stride[1], shape.dilation[1], shape.in_channels // shape.groups)
    total, taps = shape.in_channels, shape.kernel[0] * line.taps
    if packed:
        weight = StridedOperand(weight.dtype, (1, taps * total, line.taps * total, total))
    out_height, out_width = shape.out_size
    is_readable = x.dtype == "float32" and x.strides[1] == 1 and total >= machine.lanes
    copies = not is_readable or x.byte_strides[3] % CROWDED_STRIDE == 0
    slices = ceil_div(total, CHANNELS)
    block_width = even_block(out_width, BLOCK_WIDTH)
    others = shape.batch * slices * ceil_div(out_width, block_width)
    bands = ceil_div(out_height, BLOCK_HEIGHT)
    while others * bands < FEW_BLOCKS and out_height >= 2 * bands * shape.kernel[0]:
        bands *= 2
    if others * bands % 2 and bands < out_height and others * bands < FEW_BLOCKS // 2:
        bands += 1
    run = max(even_block(block_width, RUN), line.runs[0])
    sizes = total, *shape.size, out_height, out_width
    window = shape.kernel[0], shape.stride[0], shape.dilation[0], *shape.padding
    strides = *x.byte_strides, *weight.byte_strides
    rectangles = bands * ceil_div(out_width, block_width)
    divisor = out_height * out_width if rectangles == 1 else 1
    words = *sizes, *window, copies, slices, bands, block_width, run, *strides, *means, divisor
    vectors = out_height / bands * block_width * ceil_div(total, machine.lanes) / slices
    kernel = compile_routine(
        emit_depthwise, machine, x.dtype, weight.dtype, line, line.turns > 1 and not packed
    )
    cycles = vectors * (taps * line.turns / 2 + epilogue_cycles)
    slots = (shape.kernel[0] - 1) * shape.dilation[0] + 1
    ring = slots * line.inputs(block_width + RUN)
    pixels = ring if copies else 0, 1, taps * line.turns, 2 * BLOCK_WIDTH + RUN
    buffers = (
        *(count * PIXEL_BYTES for count in pixels),
        8 * (ring + slots * RUN),
        16 * shape.kernel[0],
        8 * CHANNELS,
    )
    table = [*table_head(kernel, others * bands, cycles, buffers), *_DepthwisePlan(*words)]
    return table, rectangles


def emit_depthwise(
    machine: Machine, dtype: str, weight_dtype: str, line: FilterRow, gathers: bool = False
) -> ir.Module:
    """Emit the kernel for these dtypes and this filter row. It `gathers` each turn from unpacked weights."""
    return _DepthwiseEmitter(machine, dtype, weight_dtype, line, gathers).emit()


class _DepthwiseBlock(NamedTuple):
    """The output pixels and channels of one image that a thread computes at once."""

    image: Int
    first_y: Int
    end_y: Int
    first_x: Int
    width: Int
    first_channel: Int
    channels: Int


class _DepthwiseEmitter:
    """Emits the depthwise kernel. Its ring buffer has a slot for each input line that the filter spans."""

    def __init__(
        self, machine: Machine, dtype: str, weight_dtype: str, line: FilterRow, gathers: bool
    ) -> None:
        self.f = f = JobKernelBuilder(machine)
        self.plan = plan = f.read_record(_DepthwisePlan, f.table)
        self.dtype, self.weight_dtype, self.line, self.gathers = dtype, weight_dtype, line, gathers
        self.turn_bytes = plan.kernel_height * (line.taps * PIXEL_BYTES)
        self.slots = (plan.kernel_height - 1) * plan.y_dilation + 1
        self.slot_pixels = line.inputs(plan.block_width + RUN)

    def emit(self) -> ir.Module:
        f = self.f
        self.copy, self.zeros, self.weights, self.sums, self.ring, self.pairs, self.totals = f.workspace(7)
        # Idle lanes would otherwise compute on leftovers, which may be subnormal and slow.
        f.clear(self.copy, self.sums - self.copy)
        with f.for_range(f.begin, f.end) as number:
            block = self._block(number)
            f.store_at(constant(F64, 0, CHANNELS), self.totals)
            self._run(block)
            with f.if_then(self.plan.averaged > 0):
                self._store_totals(block, number // self.plan.slices)
        return f.finish()

    def _block(self, number: Int) -> _DepthwiseBlock:
        """Return the block with this number. Channels vary fastest, then columns, lines and images."""
        plan, lanes = self.plan, self.f.lanes
        blocks_across, vectors = plan.out_width.ceil_div(plan.block_width), plan.channels.ceil_div(lanes)
        channel, end = ((number % plan.slices + at) * vectors // plan.slices * lanes for at in (0, 1))
        number = number // plan.slices
        x, number = number % blocks_across * plan.block_width, number // blocks_across
        first_y, end_y = ((number % plan.bands + at) * plan.out_height // plan.bands for at in (0, 1))
        width = (plan.out_width - x).at_most(plan.block_width)
        channels = end.at_most(plan.channels) - channel
        return _DepthwiseBlock(number // plan.bands, first_y, end_y, x, width, channel, channels)

    def _run(self, block: _DepthwiseBlock) -> None:
        """Emit one block: widen its weights, and for each output line list inputs, convolve and finish.

        The epilogue runs on the pending sums when another line might not fit, and at the block's end.
        """
        f, plan = self.f, self.plan
        self._widen_weights(block)
        listed, pending = IntVariable(f, 0), IntVariable(f, 0)
        with f.for_range(block.first_y, block.end_y) as out_y:
            top = out_y * plan.y_step - plan.y_padding
            with f.for_range(top.at_least(listed.get()), (top + self.slots).at_most(plan.height)) as y:
                self._list_pixels(block, y)
            listed.set((top + self.slots).at_least(0))
            self._convolve_line(block, self._list_lines(top), self.sums + pending.get() * PIXEL_BYTES)
            pending.add(block.width)
            # Whole lines follow each other in the result, so short ones share an epilogue call.
            due = f.or_(pending.get() > BLOCK_WIDTH - block.width, block.width < plan.out_width)
            with f.if_then(f.or_(due, out_y.equals(block.end_y - 1))):
                end = (block.image * plan.out_height + out_y) * plan.out_width + block.first_x + block.width
                self._finish(block, end - pending.get(), pending.get())
                pending.set(0)

    def _finish(self, block: _DepthwiseBlock, first: Int, count: Int) -> None:
        """Run the epilogue on the sums of `count` pixels, from pixel `first` of the whole result."""
        f, table = self.f, self.f.table + size_of(_DepthwisePlan)
        position = first, count, block.first_channel, block.channels
        run_epilogue(f, EpilogueArguments(table, f.tensors, self.sums, PIXEL_BYTES, 0, 0, *position))
        with f.if_then(self.plan.averaged > 0):
            self._add_outputs(block, first, count)

    def _add_outputs(self, block: _DepthwiseBlock, first: Int, count: Int) -> None:
        """Add the outputs that the epilogue has just stored to the block's float64 totals."""
        f, stride = self.f, self.plan.channels * 4
        start = f.tensor(self.plan.averaged) + first * stride + block.first_channel * 4

        def add(span: Span) -> None:
            chains = [f.zeros(f.lanes) for _ in range(CHAINS)]
            for pixel, pixels in f.strip_mine(count, [CHAINS, 1]):
                for at, chain in enumerate(chains[:pixels]):
                    value = f.memory.load(Stream((start + (pixel + at) * stride).pointer, F32), span)
                    f.store(f.fadd(f.get(chain), value), chain)
            address = self.totals + span.start * 8
            total = f.load_at(address, f.lanes, F64)
            for chain in chains:
                total = f.fadd(total, f.primitives.convert(f.get(chain), F64))
            f.store_at(total, address)

        f.memory.for_spans(block.channels, 0, add)

    def _store_totals(self, block: _DepthwiseBlock, rectangle: Int) -> None:
        """Store the block's totals over the plan's divisor. `rectangle` counts through all images."""
        f, plan = self.f, self.plan
        start = f.tensor(plan.parts) + (rectangle * plan.channels + block.first_channel) * 4
        share = f.fdiv(constant(F64, 1), f.sitofp(plan.divisor, F64))

        def store(span: Span) -> None:
            mean = f.fmul(f.load_at(self.totals + span.start * 8, f.lanes, F64), f.splat(share, f.lanes))
            f.memory.store(f.primitives.convert(mean, F32), Stream(start.pointer, F32), span)

        f.memory.for_spans(block.channels, 0, store)

    def _widen_weights(self, block: _DepthwiseBlock) -> None:
        """Copy the weights of the block's channels to the workspace, as `pack_turns` orders them."""
        f, plan, taps, width = self.f, self.plan, self.line.taps, self.line.turns
        with f.for_range(0, width) as turn, f.for_range(0, plan.kernel_height) as y:
            start = f.tensor(1) + block.first_channel * plan.weight_channel_stride + y * plan.weight_y_stride
            copy = self.weights + turn * self.turn_bytes + y * (taps * PIXEL_BYTES)
            if not self.gathers:
                start += turn * plan.weight_turn_stride
                strides = plan.weight_x_stride, plan.weight_channel_stride
                widen_rows(f, self.weight_dtype, start, strides, taps, block.channels, copy, PIXEL_BYTES)
                return
            with f.for_range(0, block.channels) as channel:
                inner = channel & (width - 1)
                output = channel - inner + ((inner + turn + 1) & (width - 1))
                row = start + output * plan.weight_channel_stride + inner * plan.weight_turn_stride
                for tap in range(taps):
                    value = f.load_floats(row + plan.weight_x_stride * tap, SCALAR, self.weight_dtype)
                    f.store_at(value, copy + channel * 4, tap * PIXEL_BYTES)

    def _slot(self, y: Int) -> Int:
        """Return the address of the ring buffer's slot for input line `y`."""
        address: Int = self.ring + y % self.slots * (self.slot_pixels + RUN) * 8
        return address

    def _list_pixels(self, block: _DepthwiseBlock, y: Int) -> None:
        """Write the addresses of the block's pixels in input line `y`, or of their copies, to its slot."""
        f, plan, slot = self.f, self.plan, self._slot(y)
        left = block.first_x * self.line.step - plan.x_padding
        first, end = (0 - left).at_least(0), (plan.width - left).at_most(self.line.inputs(block.width))
        start = f.tensor(0) + block.image * plan.image_stride + block.first_channel * plan.channel_stride
        start += y * plan.y_stride + left * plan.x_stride
        copy = self.copy + y % self.slots * self.slot_pixels * PIXEL_BYTES
        with f.if_then(plan.copies > 0):
            source, target = start + first * plan.x_stride, copy + first * PIXEL_BYTES
            strides = plan.x_stride, plan.channel_stride
            widen_rows(f, self.dtype, source, strides, end - first, block.channels, target, PIXEL_BYTES)
        start = f.choose(plan.copies > 0, copy, start)
        step = f.choose(plan.copies > 0, PIXEL_BYTES, plan.x_stride)
        count, lanes = (end - first).at_least(0), indices(range(RUN), I64)
        steps = f.mul(lanes, f.splat(step, RUN))
        with f.for_range(0, self.slot_pixels, RUN) as x:
            inside = f.icmp_unsigned("<", f.add(f.splat(x - first, RUN), lanes), f.splat(count, RUN))
            addresses = f.add(f.splat(start + x * step, RUN), steps)
            f.store_at(f.select(inside, addresses, f.splat(self.zeros, RUN)), slot + x * 8)

    def _list_lines(self, top: Int) -> Int:
        """List an (input slot, weights) pair for each filter row inside the image, and return the list's end.

        `top` is the input line under the filter's first row.
        """
        f, plan = self.f, self.plan
        end = IntVariable(f, self.pairs)
        with f.for_range(0, plan.kernel_height) as tap:
            y = top + tap * plan.y_dilation
            with f.if_then(y.within(plan.height)):
                f.write_words(end.get(), [self._slot(y), self.weights + tap * (self.line.taps * PIXEL_BYTES)])
                end.add(16)
        return end.get()

    def _convolve_line(self, block: _DepthwiseBlock, pairs_end: Int, sums: Int) -> None:
        """Compute one output line of the block from the listed pairs, and store it at `sums`."""
        f = self.f
        # The last vector overlaps the one before it, so that it reads nothing beyond the channels.
        last = (block.channels - f.lanes).at_least(0) * 4
        for run in self.line.runs:
            width = f.choose(self.plan.run.equals(run), block.width, 0)
            with f.for_range(0, width, run) as x, f.for_range(0, block.channels * 4, 4 * f.lanes) as start:
                totals, offset = [f.zeros(f.lanes) for _ in range(run)], start.at_most(last)
                with self._turns(totals) as turn, f.for_range(self.pairs, pairs_end, 16) as pair:
                    pixels = f.word_at(pair) + x * (self.line.step * 8)
                    self._add_taps(totals, pixels, offset, f.word_at(pair, 1) + (offset + turn))
                address = (sums + x * PIXEL_BYTES + offset).pointer
                for at, total in enumerate(totals):
                    f.store_at(f.get(total), address, at * PIXEL_BYTES)

    @contextmanager
    def _turns(self, totals: list[IRValue]) -> Iterator[IntLike]:
        """Emit the loop over turns, and yield the offset of each one's weights."""
        f, width = self.f, self.line.turns
        if width == 1:
            yield 0
            return
        rotation = indices([lane - lane % width + (lane + 1) % width for lane in range(f.lanes)])
        with f.for_range(0, self.turn_bytes * width, self.turn_bytes) as offset:
            for total in totals:
                f.store(f.shuffle_vector(f.get(total), f.get(total), rotation), total)
            yield offset

    def _add_taps(self, totals: list[IRValue], pixels: Int, offset: Int, weights: Int) -> None:
        """Add the products of one filter row to a run of neighbouring outputs, which `totals` holds.

        Their inputs lie `offset` bytes past the addresses that are listed at `pixels`.
        """
        f, line = self.f, self.line
        for first in range(0, line.taps, TAPS):
            taps = range(first, min(first + TAPS, line.taps))
            loaded = {tap: f.load_at(weights, f.lanes, offset=tap * PIXEL_BYTES) for tap in taps}
            uses: dict[int, list[tuple[int, int]]] = {}
            for output in range(len(totals)):
                for tap in taps:
                    uses.setdefault(output * line.step + tap * line.dilation, []).append((output, tap))
            # Pixels a filter's width apart feed different outputs, so in this order no add waits on the last.
            for _, pixel in sorted((pixel % (len(taps) * line.dilation), pixel) for pixel in uses):
                value = f.load_at(f.word_at(pixels, pixel), f.lanes, offset=offset)
                for output, tap in uses[pixel]:
                    f.accumulate(totals[output], value, loaded[tap])
