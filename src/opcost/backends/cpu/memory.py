"""This module emits vector loads and stores that never touch memory outside the lanes in use."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Literal, NamedTuple

from opcost.backends.cpu.builder import (
    I1,
    I32,
    I64,
    SCALAR,
    VOID,
    FunctionBuilder,
    IRType,
    IRValue,
    bits,
    constant,
    element_of,
    indices,
    mangled,
    vector,
    width_of,
)
from opcost.backends.cpu.integers import Int
from opcost.backends.cpu.job import LINE
from opcost.backends.cpu.target import Target

Access = Literal["contiguous", "reversed", "broadcast", "strided"]
"""An access says how an address moves from lane to lane: by 1 element, by -1, by 0, or by any stride."""


class Span(NamedTuple):
    """A span is the `width` lanes that one step of a loop handles, from element `start` on."""

    start: Int
    width: int
    mask: IRValue | None = None
    """In a loop's tail, `mask` marks the lanes that lie before the loop's end."""
    whole: IRValue | None = None
    """In a loop's tail, `whole` says at run time whether `mask` marks every lane."""


class Stream(NamedTuple):
    """A stream is the run of memory that a loop's lanes step along for one operand."""

    pointer: IRValue
    element: IRType
    access: Access = "contiguous"
    stride: Int | None = None
    """`stride` is the distance between lanes in bytes."""
    padded: bool = False
    """`padded` says that this is the kernel's own array, with room for whole vectors, and needs no mask."""
    ahead: Int | None = None
    """`ahead` is the distance in bytes at which the loop prefetches the stream, if it does."""
    streaming: IRValue | None = None
    """`streaming` says at run time whether whole vectors get non-temporal stores. They must be aligned."""


class Memory:
    """This class emits the loads, stores and prefetches of a stream at a span."""

    def __init__(self, builder: FunctionBuilder, target: Target) -> None:
        self.b, self.target = builder, target

    def span(self, start: Int, end: Int) -> Span:
        """Return one vector's range of indices from `start`, with those from `end` on masked off."""
        b, lanes = self.b, self.target.lanes
        left = (end - start).at_most(lanes)
        mask = b.icmp_signed("<", indices(range(lanes)), b.splat(b.trunc(left, I32), lanes))
        return Span(start, lanes, mask, left.equals(lanes))

    def for_spans(self, length: Int, vectors: int, body: Callable[[Span], None]) -> None:
        """Emit `body` over `range(length)`: first `vectors` whole vectors a step, then one masked vector.

        If `vectors` is 0, every step is a masked one.
        """
        b, wide = self.b, vectors * self.target.lanes
        bulk = length & -wide
        if wide:
            with b.for_range(0, bulk, wide) as start:
                body(Span(start, wide))
        with b.for_range(bulk, length, self.target.lanes) as start:
            body(self.span(start, length))

    def load(self, stream: Stream, span: Span) -> IRValue:
        """Load a span of a stream. Where the span has a mask, only the marked lanes are meaningful."""
        b, size = self.b, bits(stream.element)
        vector_type, align = vector(stream.element, span.width), constant(I32, size // 8)
        if span.width == SCALAR:
            return b.read(stream.pointer, span.start, stream.element)
        zero = constant(stream.element, 0, span.width)
        if stream.access == "strided":
            return self._gather(stream, self._addresses(stream, span), self._mask(span))
        if stream.access == "reversed":
            return b.reversed(self.load(*self._mirrored(stream, span)))
        address = b.at(stream.pointer, span.start, stream.element)
        if span.mask is None or stream.padded:
            return b.load(address, typ=vector_type, align=size // 8)
        name = f"llvm.masked.load.{mangled(vector_type)}.p0"
        if self.target.masks(size):
            return b.intrinsic(name, vector_type, address, align, span.mask, zero)
        value = b.variable(zero)
        with b.if_else(span.whole) as (whole, partly):
            with whole:
                b.store(b.load(address, typ=vector_type, align=size // 8), value)
            with partly:
                b.store(b.intrinsic(name, vector_type, address, align, span.mask, zero), value)
        return b.get(value)

    def load_where(
        self, stream: Stream, span: Span, valid: IRValue, offset: IRValue | None = None
    ) -> IRValue:
        """Load only the `valid` lanes, `offset` elements further on. Either may be a scalar."""
        b = self.b
        if offset is not None and not width_of(offset):
            stream, offset = stream._replace(pointer=b.at(stream.pointer, offset, stream.element)), None
        if width_of(valid) and span.mask is not None:
            valid = b.and_(valid, span.mask)
        value = b.variable(constant(stream.element, 0, span.width))
        # A masked load from a page that isn't mapped is harmless, but takes hundreds of cycles.
        with b.if_then(b.across("or", valid)):
            if offset is not None:
                b.store(self._gather(stream, self._addresses(stream, span, offset), valid), value)
            elif stream.access == "broadcast" and span.width != SCALAR:
                b.store(b.splat(b.read(stream.pointer, 0, stream.element), span.width), value)
            else:
                lanes = (
                    Span(span.start, span.width, valid, b.across("and", valid)) if width_of(valid) else span
                )
                b.store(self.load(stream, lanes), value)
        return b.get(value)

    def inside(self, stream: Stream, span: Span, length: Int) -> IRValue:
        """Return the mask of the lanes of a `POSITION` operand whose position lies in [0, length)."""
        b, width = self.b, span.width
        first = b.address(stream.pointer)
        if width == SCALAR:
            return first.within(length)
        if stream.access != "contiguous":
            addresses = b.ptrtoint(self._addresses(stream, span), vector(I64, width))
            return b.icmp_unsigned("<", addresses, b.splat(length, width))
        first, lanes = first + span.start, indices(range(width))
        begin, end = (
            b.splat(b.trunc(bound.at_least(0).at_most(width), I32), width)
            for bound in (first * -1, length - first)
        )
        return b.and_(b.icmp_signed(">=", lanes, begin), b.icmp_signed("<", lanes, end))

    def store(self, value: IRValue, stream: Stream, span: Span) -> None:
        """Store a value to a span of a stream, by a plain, masked, non-temporal or scattering store."""
        b, size = self.b, bits(element_of(value)) // 8
        align = constant(I32, size)
        if span.width != SCALAR and stream.access == "reversed":
            self.store(b.reversed(value), *self._mirrored(stream, span))
            return
        if span.width != SCALAR and stream.access != "contiguous":
            addresses = self._addresses(stream, span)
            name = f"llvm.masked.scatter.{mangled(value.type)}.{mangled(addresses.type)}"
            b.intrinsic(name, VOID, value, addresses, align, self._mask(span))
            return
        address = b.at(stream.pointer, span.start, stream.element)
        if span.mask is None and stream.streaming is not None and span.width != SCALAR:
            with b.if_else(stream.streaming) as (streaming, cached):
                with streaming:
                    store = b.store(value, address, align=min(LINE, size * span.width))
                    store.set_metadata("nontemporal", b.module.add_metadata([constant(I32, 1)]))
                with cached:
                    b.store(value, address, align=size)
            return
        if span.mask is None or stream.padded:
            b.store(value, address, align=size)
            return
        # Masked stores are slow on AMD, and become a branch for each lane on a CPU that has none.
        with b.if_else(span.whole) as (whole, partly):
            with whole:
                b.store(value, address, align=size)
            with partly:
                b.intrinsic(
                    f"llvm.masked.store.{mangled(value.type)}.p0", VOID, value, address, align, span.mask
                )

    def prefetch(self, stream: Stream, span: Span) -> None:
        """Prefetch the cache lines that lie `stream.ahead` bytes beyond the span. A prefetch can't fault."""
        if stream.ahead is None:
            return
        b = self.b
        first = b.at(b.at(stream.pointer, stream.ahead), span.start, stream.element)
        hints = [constant(I32, hint) for hint in (0, 2, 1)]  # This is a read of data into the L2 cache.
        with nullcontext() if stream.streaming is None else b.if_then(b.not_(stream.streaming)):
            for offset in range(0, span.width * bits(stream.element) // 8, LINE):
                b.intrinsic("llvm.prefetch.p0", VOID, b.at(first, offset), *hints)

    def _mask(self, span: Span) -> IRValue:
        return constant(I1, 1, span.width) if span.mask is None else span.mask

    def _mirrored(self, stream: Stream, span: Span) -> tuple[Stream, Span]:
        """Return the forward stream and span that cover the same elements as these reversed ones."""
        b = self.b
        lowest = b.at(stream.pointer, 1 - span.width - span.start, stream.element)
        mask = None if span.mask is None else b.reversed(span.mask)
        return Stream(lowest, stream.element), Span(Int(b, 0), span.width, mask, span.whole)

    def _gather(self, stream: Stream, addresses: IRValue, mask: IRValue) -> IRValue:
        """Load from a vector of addresses. The lanes outside the mask get 0."""
        zero = constant(stream.element, 0, width_of(mask))
        name = f"llvm.masked.gather.{mangled(zero.type)}.{mangled(addresses.type)}"
        return self.b.intrinsic(
            name, zero.type, addresses, constant(I32, bits(stream.element) // 8), mask, zero
        )

    def _addresses(self, stream: Stream, span: Span, elements: IRValue | None = None) -> IRValue:
        """Return a vector of each lane's address, moved on by that lane's count in `elements` if given."""
        b = self.b
        offsets = b.mul(b.splat(stream.stride, span.width), indices(range(span.width), I64))
        if elements is not None:
            offsets = b.add(offsets, b.mul(elements, constant(I64, bits(stream.element) // 8, span.width)))
        addresses = b.at(b.at(stream.pointer, span.start * stream.stride), offsets)
        addresses.type = vector(stream.pointer.type, span.width)
        return addresses
