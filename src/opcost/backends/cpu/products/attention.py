"""Scaled dot-product attention in tiles, as in FlashAttention: only one tile of scores exists at a time.

A block is a range of one head's queries. Both of its products run block.py's routine, with the keys and then
the values as the weights. Few queries with many keys, as in generating after a long context, would leave
threads idle, so their keys are cut into chunks, and a second stage merges the chunks' sums.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from llvmlite import ir

from opcost.backends.cpu.builder import F32, F64, IRValue, constant, size_of
from opcost.backends.cpu.integers import Int, IntLike
from opcost.backends.cpu.job import CONTEXT_STAGE, Job
from opcost.backends.cpu.memory import Access, Span, Stream
from opcost.backends.cpu.primitives import STORAGE
from opcost.backends.cpu.products import machine as machines
from opcost.backends.cpu.products import prefetch, softmax
from opcost.backends.cpu.products.block import BlockArguments
from opcost.backends.cpu.products.blocking import (
    NARROW_SIDE,
    SHORT_TERMS,
    even_block,
    plain_weight,
    weight_layout,
)
from opcost.backends.cpu.products.gemm import WeightPlan
from opcost.backends.cpu.products.gemv import FEW_ROWS
from opcost.backends.cpu.products.job_builder import JobBuilder
from opcost.backends.cpu.products.machine import FEW_BLOCKS, TILE_ROWS, Machine
from opcost.backends.cpu.products.microkernel import unrolled
from opcost.backends.cpu.products.operands import AttentionShape, StridedOperand
from opcost.backends.cpu.products.repack import widen_rows
from opcost.backends.cpu.products.routine import (
    JobKernelBuilder,
    compile_routine,
    float_bits,
    table_head,
)
from opcost.compiler.layout import ceil_div

LONG_SEQUENCE = 512  # with more queries, even large causal blocks waste little work on masked scores
STREAMED_KEYS = 1024  # the most keys in a tile, where few queries use the matrix-vector routines
CHUNK_KEYS = 256  # where few queries see more than twice as many keys, threads share out chunks of this many
MOST_CHUNKS = 64
SOFTMAX_TERMS = 24  # a score's softmax takes as long as this many multiplications
_DtypeAndAccess = tuple[str, Access]


class _AttentionPlan(NamedTuple):
    """The start of the attention kernel's table: an `AttentionShape`, and then the block sizes.

    In the table it is followed by an `_AttentionTensor` for each of q, k, v, the mask and the output, and a
    `WeightPlan` for each of k and v.
    """

    batch: IntLike
    heads: IntLike
    kv_heads: IntLike
    queries: IntLike
    keys: IntLike
    width: IntLike
    value_width: IntLike
    scale: IntLike
    causal: IntLike
    block_queries: IntLike
    block_keys: IntLike
    block_width: IntLike
    streams: IntLike
    chunks: IntLike
    chunk_keys: IntLike
    partials: IntLike
    """The index of the tensor that holds the sums and the softmax state of each row of each chunk."""


class _AttentionTensor(NamedTuple):
    """A tensor's index among the kernel's tensors, and its strides in bytes."""

    tensor: IntLike
    batch: IntLike
    head: IntLike
    row: IntLike
    column: IntLike


def attention_job(
    shape: AttentionShape,
    q: StridedOperand,
    k: StridedOperand,
    v: StridedOperand,
    out: StridedOperand,
    mask: StridedOperand | None,
) -> Job:
    """Return a job that computes torch's `scaled_dot_product_attention`. A fully masked row gives zeros.

    Strides run along (batch, head, position, feature), and the mask's along (batch, head, query, key). The
    mask is added to the scores. Each tensor is float32, bfloat16 or float16. The job's operands are `q`, `k`,
    `v`, the mask if there is one, and `out`.
    """
    machine = machines.current()
    builder = JobBuilder(machine, 5 if mask else 4)
    tensors = list(range(builder.operands))
    tensors[1], k = _readable(builder, 1, k, (shape.batch, shape.kv_heads, shape.keys, shape.width))
    tensors[2], v = _readable(builder, 2, v, (shape.batch, shape.kv_heads, shape.keys, shape.value_width))
    streams = shape.queries <= FEW_ROWS
    if shape.queries == 1 and not shape.causal:
        # The heads that share their keys become the queries of one head, which reads those keys less often.
        group = shape.heads // shape.kv_heads
        q, out = _heads_as_rows(q, group), _heads_as_rows(out, group)
        if mask:
            mask = _heads_as_rows(mask, group)
        shape = shape._replace(heads=shape.kv_heads, queries=group)
    chunk_keys = _chunk_keys(shape, streams)
    chunks = ceil_div(shape.keys, chunk_keys)
    queries = _block_queries(shape, streams, chunks)
    keys = even_block(chunk_keys, STREAMED_KEYS if streams else machine.depth, machine.panel)
    width = SHORT_TERMS if shape.keys < NARROW_SIDE and not streams else machine.depth
    kernel = compile_routine(
        emit_attention, machine, q.dtype, _dtype_and_access(mask) if mask else None, _dtype_and_access(out)
    )
    products = max(queries, FEW_ROWS) * chunk_keys * (shape.width + shape.value_width + SOFTMAX_TERMS)
    blocks = shape.batch * shape.heads * ceil_div(shape.queries, queries) * chunks
    plan = _AttentionPlan(
        *shape._replace(scale=float_bits(shape.scale)),
        queries,
        keys,
        width,
        streams,
        chunks,
        chunk_keys,
        len(tensors),
    )
    buffers = [queries * stride for stride in _row_strides(machine, plan)]
    if chunks > 1:
        tensors.append(builder.reserve(blocks * queries * _partial_bytes(machine, plan)))
    buffers.append(max(keys, shape.width) * 4 * machine.panel)
    stages = 2 if chunks > 1 else 1
    table = [*table_head(kernel, blocks, products / (2 * machine.lanes), buffers, stages=stages), *plan]
    for index, matrix in zip((0, 1, 2, 3, builder.operands - 1), (q, k, v, mask or out, out), strict=True):
        table += index, *matrix.byte_strides
    table += plain_weight(machine, 1, StridedOperand(k.dtype, (0, k.strides[3], k.strides[2]))).plan
    table += plain_weight(machine, 2, StridedOperand(v.dtype, (0, *v.strides[2:]))).plan
    builder.call(table, tensors)
    return builder.job()


def _row_strides(machine: Machine, plan: _AttentionPlan) -> list[IntLike]:
    """Return the bytes for one query in each of a thread's buffers, to the planner and to the emitter."""
    panel, widths = machine.panel, (plan.width, plan.block_keys, plan.value_width)
    strides = [((width + (panel - 1)) // panel | 1) * (4 * panel) for width in widths]
    return [*strides, softmax.state_bytes(machine.lanes), 4 * machine.lanes, 8, 8]


def _partial_bytes(machine: Machine, plan: _AttentionPlan) -> IntLike:
    """Return the size of one row of one chunk's results: its softmax state, and then its sums."""
    lanes = machine.lanes
    return softmax.state_bytes(lanes) + (plan.value_width + (lanes - 1)) // lanes * (4 * lanes)


def _chunk_keys(shape: AttentionShape, streams: bool) -> int:
    """Return the number of keys in a chunk. It depends on their number alone, and so do the result's bits."""
    if not streams or shape.causal or shape.keys <= 2 * CHUNK_KEYS:
        return shape.keys
    return even_block(shape.keys, max(CHUNK_KEYS, ceil_div(shape.keys, MOST_CHUNKS)), 16)


def _heads_as_rows(matrix: StridedOperand, group: int) -> StridedOperand:
    """View a tensor that has one row for each head as one with a row for each of `group` adjacent heads."""
    batch, head, _, column = matrix.strides
    return StridedOperand(matrix.dtype, (batch, head * group, head, column))


def _block_queries(shape: AttentionShape, streams: bool, chunks: int) -> int:
    """Return the number of queries in a block."""
    heads = shape.batch * shape.heads
    if streams:
        # These routines treat each row alike, so the number of threads doesn't change the result's bits.
        share = heads * shape.queries * chunks // torch.get_num_threads()
        return even_block(shape.queries, max(1, min(FEW_ROWS, share)))
    queries = even_block(shape.queries, 32 if shape.causal and shape.queries <= LONG_SEQUENCE else 128)
    if heads * ceil_div(shape.queries, queries) < FEW_BLOCKS and queries > 64:
        return even_block(shape.queries, 64)
    return queries


def _readable(
    builder: JobBuilder, index: int, matrix: StridedOperand, sizes: Sequence[int]
) -> tuple[int, StridedOperand]:
    """Return the index and strides of the keys or values, or of a copy if they can't be read in place."""
    if weight_layout(StridedOperand(matrix.dtype, matrix.strides[1:])):
        return index, matrix
    return builder.repack(index, matrix, sizes)


def _dtype_and_access(matrix: StridedOperand) -> _DtypeAndAccess:
    return matrix.dtype, "contiguous" if matrix.strides[3] == 1 else "strided"


def emit_attention(
    machine: Machine, query_dtype: str, mask: _DtypeAndAccess | None, out: _DtypeAndAccess
) -> ir.Module:
    """Emit the attention kernel for these dtypes of the queries, the mask and the output."""
    return _AttentionEmitter(machine, query_dtype, mask, out).emit()


class _RowBuffer(NamedTuple):
    """Evenly spaced rows in memory, with the stride in bytes."""

    start: Int
    stride: Int

    def at(self, row: Int) -> Int:
        return self.start + self.stride * row


class _QueryBlock(NamedTuple):
    """A range of one head's queries, the number of keys that they see, and its address in each tensor."""

    first: Int
    rows: Int
    keys: Int
    q: Int
    k: Int
    v: Int
    mask: Int
    out: Int


class _AttentionEmitter:
    """Emits the attention kernel, and holds the run-time values that its parts share."""

    def __init__(
        self, machine: Machine, query_dtype: str, mask: _DtypeAndAccess | None, out: _DtypeAndAccess
    ) -> None:
        self.f = f = JobKernelBuilder(machine)
        self.query_dtype, self.mask_use, self.out_use = query_dtype, mask, out
        self.plan, address = f.read_record(_AttentionPlan, f.table), f.table + size_of(_AttentionPlan)
        self.scale = f.fptrunc(f.bitcast(self.plan.scale, F64), F32)
        self.q, self.k, self.v, self.mask, self.out = (
            f.read_record(_AttentionTensor, address + at * size_of(_AttentionTensor)) for at in range(5)
        )
        address += 5 * size_of(_AttentionTensor)
        self.keys, self.values = (
            f.read_record(WeightPlan, address + at * size_of(WeightPlan)) for at in range(2)
        )
        self.cursor = prefetch.idle_cursor(f, 4)

    def emit(self) -> ir.Module:
        """Emit the attention kernel: lay out a thread's workspace, and loop over its blocks of queries."""
        f, plan = self.f, self.plan
        strides = _row_strides(f.machine, plan)
        *blocks, panel_buffer = f.workspace(len(strides) + 1)
        self.queries, self.scores, self.sums, *others = map(_RowBuffer, blocks, strides)
        self.states, self.peaks, self.query_list, self.score_list = others
        self.panel = f.choose(plan.streams > 0, 0, panel_buffer)
        with f.for_range(0, plan.block_queries) as row:
            f.write_words(self.query_list.at(row), [self.queries.at(row)])
            f.write_words(self.score_list.at(row), [self.scores.at(row)])
        merges = f.word_at(f.context, CONTEXT_STAGE) > 0
        with f.for_range(f.begin, f.end) as number:
            block = self._query_block(number)
            with f.if_then(f.not_(merges)):
                self._run(block, self._query_block((number + 1).at_most(f.end - 1)))
            with f.if_then(f.and_(f.not_(merges), plan.chunks > 1)), f.for_range(0, block.rows) as row:
                self._save_row(row, self._partial(number, row))
            is_merging = f.and_(merges, (number % plan.chunks).equals(0))
            with f.if_then(f.or_(is_merging, plan.chunks.equals(1))), f.for_range(0, block.rows) as row:
                with f.if_then(merges):
                    self._merge_row(row, number)
                self._store_row(row, block.out + row * self.out.row)
        return f.finish()

    def _query_block(self, number: Int) -> _QueryBlock:
        """Return the block with this number. Blocks are ordered by batch and by head, and last by chunk."""
        f, plan = self.f, self.plan
        number, key = number // plan.chunks, number % plan.chunks * plan.chunk_keys
        count = plan.queries.ceil_div(plan.block_queries)
        batch, head, turn = number // count // plan.heads, number // count % plan.heads, number % count
        # Early and late blocks alternate, which evens out the threads' shares of causal work.
        first = f.choose((turn & 1) > 0, count - 1 - turn // 2, turn // 2) * plan.block_queries
        rows, shared = (plan.queries - first).at_most(plan.block_queries), head * plan.kv_heads // plan.heads
        origins = [
            (self.q, head, first),
            (self.k, shared, key),
            (self.v, shared, key),
            (self.mask, head, first),
            (self.out, head, first),
        ]
        starts = [f.tensor(t.tensor) + batch * t.batch + t.head * at + t.row * row for t, at, row in origins]
        keys = f.choose(plan.causal > 0, first + rows, plan.chunk_keys).at_most(plan.keys - key)
        block = _QueryBlock(first, rows, keys, *starts)
        return block._replace(mask=block.mask + key * self.mask.column)

    def _run(self, block: _QueryBlock, following: _QueryBlock) -> None:
        """Emit one block: for each tile of keys, compute scores, take their softmax and add the values."""
        f, plan, rows = self.f, self.plan, block.rows
        widen_rows(f, self.query_dtype, block.q, (self.q.row, self.q.column), rows, plan.width, *self.queries)
        with f.for_range(0, rows) as row:
            softmax.start_row(f, self.states.at(row))
        with f.for_range(0, block.keys, plan.block_keys) as key:
            keys = (block.keys - key).at_most(plan.block_keys)
            with f.if_then(plan.streams.equals(0)):
                self._prefetch(block, following, key, keys)
            with f.for_range(0, plan.width, plan.block_width) as term:
                address = block.k + key * self.k.row + term * self.k.column
                terms = (plan.width - term).at_most(plan.block_width)
                self._multiply(
                    self.query_list, term, rows, terms, self.keys, address, keys, self.scores, term
                )
            masks = _RowBuffer(block.mask + key * self.mask.column, self.mask.row)
            self._softmax_tile(rows, key, keys, f.choose(plan.causal > 0, block.first + 1 - key, keys), masks)
            product = self.values, block.v + key * self.v.row, plan.value_width, self.sums, key
            self._multiply(self.score_list, 0, rows, keys, *product)

    def _partial(self, number: Int, row: Int) -> Int:
        """Return the address of one row's results for the chunk in block `number`."""
        f, plan = self.f, self.plan
        offset: Int = (number * plan.block_queries + row) * _partial_bytes(f.machine, plan)
        return f.tensor(plan.partials) + offset

    def _save_row(self, row: Int, partial: Int) -> None:
        f = self.f
        f.store_at(f.load_at(self.states.at(row), 2 * f.lanes), partial)
        with f.for_range(0, self.plan.value_width * 4, 4 * f.lanes) as offset:
            sums = f.load_at(self.sums.at(row) + offset, f.lanes)
            f.store_at(sums, partial + offset, softmax.state_bytes(f.lanes))

    def _merge_row(self, row: Int, first: Int) -> None:
        """Add up, in order, one row's results for all the chunks from block `first` on."""
        f, sums = self.f, self.sums.at(row)
        softmax.start_row(f, self.states.at(row))
        with f.for_range(0, self.plan.value_width * 4, 4 * f.lanes) as offset:
            f.store_at(constant(F32, 0, f.lanes), sums, offset)
        with f.for_range(first, first + self.plan.chunks) as number:
            partial = self._partial(number, row)
            ours, theirs = softmax.merge_states(f, self.states.at(row), partial)
            with f.for_range(0, self.plan.value_width * 4, 4 * f.lanes) as offset:
                added = f.fmul(
                    f.load_at(partial + offset, f.lanes, F32, softmax.state_bytes(f.lanes)), theirs
                )
                f.store_at(f.multiply_add(f.load_at(sums, f.lanes, F32, offset), ours, added), sums, offset)

    def _prefetch(self, block: _QueryBlock, following: _QueryBlock, key: Int, keys: Int) -> None:
        """Schedule prefetches of the next tile's keys and values.

        In a block's last tile, the block's output and the following block's queries are fetched too.
        """
        f, plan, last = self.f, self.plan, key + keys >= block.keys
        key = f.choose(last, 0, key + keys)
        coming = _QueryBlock(*(f.choose(last, *pair) for pair in zip(following, block, strict=True)))
        count = (coming.keys - key).at_most(plan.block_keys)
        count = f.choose(f.and_(coming.k.equals(block.k), plan.keys < plan.block_keys + 1), 0, count)

        def prefetch_range(t: _AttentionTensor, start: Int, width: Int, rows: Int) -> prefetch.PrefetchRange:
            return prefetch.PrefetchRange(start, width * t.column, t.row, rows).only_if(
                f, t.column.within(t.row)
            )

        ranges = [
            prefetch_range(self.k, coming.k + key * self.k.row, plan.width, count),
            prefetch_range(self.v, coming.v + key * self.v.row, plan.value_width, count),
            prefetch_range(self.out, block.out, plan.value_width, f.choose(last, block.rows, 0)),
            prefetch_range(self.q, following.q, plan.width, f.choose(last, following.rows, 0)),
        ]
        steps = block.rows.ceil_div(TILE_ROWS) * keys * (plan.width + plan.value_width)
        prefetch.schedule(
            f, self.cursor, ranges, (steps // (f.machine.panel * unrolled(f.machine))).at_least(1)
        )

    def _multiply(
        self,
        addresses: _RowBuffer,
        first_term: IntLike,
        rows: Int,
        terms: Int,
        weight: WeightPlan,
        address: Int,
        columns: Int,
        sums: _RowBuffer,
        accumulate: Int,
    ) -> None:
        """Call the block routine on the rows that `addresses` lists, with keys or values as the weights."""
        weights = address, weight.term_stride.at_least(weight.column_stride), weight.panel_stride, columns
        activations = addresses.start, first_term * 4, rows, 1, terms, 0, 1
        self.f.invoke(
            weight.routine, BlockArguments(*activations, *weights, *sums, accumulate, self.panel, self.cursor)
        )

    def _softmax_tile(self, rows: Int, key: Int, keys: Int, first_visible: Int, masks: _RowBuffer) -> None:
        """Turn a tile of scores into unnormalised softmax weights, and rescale each row's output so far.

        The first row sees `first_visible` of the tile's keys, and each later row one more, up to `keys`.
        """
        f = self.f
        # All the maxima come first, so that no row's exponentials have to wait for its maximum.
        with f.for_range(0, rows) as row:

            def adjust(scores: IRValue, span: Span) -> IRValue:
                scale = f.splat(self.scale, span.width)
                if not self.mask_use:
                    return f.fmul(scores, scale)
                dtype, access = self.mask_use
                stream = Stream(masks.at(row).pointer, STORAGE[dtype], access, self.mask.column)
                return f.multiply_add(scores, scale, f.primitives.decode(f.memory.load(stream, span), dtype))

            visible = (first_visible + row).at_least(0).at_most(keys)
            softmax.scale_row(f, self.scores.at(row), visible, adjust, self.peaks.at(row))
        with f.for_range(0, rows) as row:
            visible = (first_visible + row).at_least(0).at_most(keys)
            rescale = softmax.exponentiate_row(
                f, self.scores.at(row), visible, keys, self.peaks.at(row), self.states.at(row)
            )
            with f.if_then(key > 0), f.for_range(0, self.plan.value_width, f.lanes) as column:
                address = self.sums.at(row) + column * 4
                f.store_at(f.fmul(f.load_at(address, f.lanes), rescale), address)

    def _store_row(self, row: Int, address: Int) -> None:
        """Divide one query's sums by its softmax total, and store them in the output's dtype."""
        f, (dtype, access) = self.f, self.out_use
        total = softmax.row_total(f, self.states.at(row))
        stream = Stream(address.pointer, STORAGE[dtype], access, self.out.column)

        def step(span: Span) -> None:
            sums = f.load_at(self.sums.at(row) + span.start * 4, span.width)
            f.memory.store(f.primitives.encode(f.fdiv(sums, f.splat(total, span.width)), dtype), stream, span)

        f.memory.for_spans(self.plan.value_width, 1, step)
