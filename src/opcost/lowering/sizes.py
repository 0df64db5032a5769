"""Sizes that vary from call to call.

A symbolic size is a whole number times some factors, each of which is Python source over a graph's symbols.
That is all the algebra that reshapes need, and it is far quicker than a computer algebra system's.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import total_ordering
from math import prod
from typing import NamedTuple, TypeAlias, overload


class Factor(NamedTuple):
    """One factor of a symbolic size: Python source over the graph's symbols, such as `s0` or `(s0 + 1)`."""

    source: str
    hint: float
    """The factor's value in the call that was traced."""


@total_ordering
@dataclass(frozen=True, slots=True)
class Symbolic:
    """A size that varies from call to call, as an integer coefficient times some factors.

    Two sizes that compare equal are equal in every call. But `<` compares only the traced values, so use it
    for choices that affect speed alone. The `repr` is Python source that computes the size.
    """

    coefficient: int
    factors: tuple[Factor, ...]

    @staticmethod
    def of(source: str, hint: float) -> Symbolic:
        """Return the size that `source` computes, whose value in the traced call is `hint`."""
        return Symbolic(1, (Factor(source if source.isidentifier() else f"({source})", hint),))

    def __repr__(self) -> str:
        parts = [factor.source for factor in self.factors]
        if self.coefficient != 1:
            parts.insert(0, str(self.coefficient))
        return parts[0] if len(parts) == 1 else f"({'*'.join(parts)})"

    def __lt__(self, other: Size) -> bool:
        return hint(self) < hint(other)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Symbolic):
            return _product(self.coefficient * other.coefficient, self.factors + other.factors)
        return _product(self.coefficient * other, self.factors) if isinstance(other, int) else NotImplemented

    __rmul__ = __mul__

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else Symbolic.of(f"{self} + {other}", hint(self) + hint(other))

    __radd__ = __add__

    def __floordiv__(self, other: Size) -> Size:
        exact = quotient(self, other)
        return Symbolic.of(f"{self} // {other}", hint(self) // hint(other)) if exact is None else exact


Size: TypeAlias = "int | Symbolic"


def _product(coefficient: int, factors: Iterable[Factor]) -> Size:
    ordered = tuple(sorted(factors))
    return Symbolic(coefficient, ordered) if coefficient and ordered else coefficient


@overload
def hint(size: Size) -> int: ...  # type: ignore[overload-overlap]
@overload
def hint(size: float | Symbolic) -> float: ...
def hint(size: float | Symbolic) -> float:
    """Return a size's or a number's value in the call that was traced."""
    if isinstance(size, Symbolic):
        return size.coefficient * prod(factor.hint for factor in size.factors)
    return size


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def _terms(size: Size) -> tuple[int, Counter[Factor]]:
    """Return a size's coefficient and its factors."""
    if isinstance(size, Symbolic):
        return size.coefficient, Counter(size.factors)
    return size, Counter()


def quotient(size: Size, divisor: Size) -> Size | None:
    """Return the exact quotient, or None unless the divisor divides the size in every call."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and not size % divisor else None
    top, above = _terms(size)
    bottom, below = _terms(divisor)
    if not bottom or top % bottom or below - above:
        return None
    return _product(top // bottom, (above - below).elements())
