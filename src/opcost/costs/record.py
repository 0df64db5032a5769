"""`Cost`, the record of what an operator does before a convention turns it into FLOPs."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opcost.errors import CountError


@dataclass(frozen=True)
class Cost:
    """Exact counts of an operator's work. Costs can be added, and multiplied by a whole number.

    Attributes:
        macs: Multiply-accumulates of matrix products, convolutions and attention.
        ops: Plain operations: add, subtract, multiply, divide, compare, min and max.
        special: Calls of each special function, under torch's name for it, such as ``{"exp": 8}``.
        bytes: Bytes read and written. If a rule leaves this as None, each input counts as read once and each
            output as written once.
        masked_macs: The part of ``macs`` that is spent on query-key pairs which attention's mask hides.

    Raises:
        CountError: A count isn't an integer of 0 or more, or ``special`` isn't a mapping from names.
    """

    macs: int = 0
    ops: int = 0
    special: Mapping[str, int] = field(default_factory=dict, hash=False)
    bytes: int | None = None
    masked_macs: int = 0

    def __post_init__(self) -> None:
        """Check the counts, and make them Python integers. Special functions with no calls are dropped."""
        for name in ("macs", "ops", "bytes", "masked_macs"):
            value = getattr(self, name)
            if not ((type(value) is int and value >= 0) or (value is None and name == "bytes")):
                object.__setattr__(self, name, whole_number(value, f"Cost's {name}"))
        if type(self.special) is dict and not self.special:
            object.__setattr__(self, "special", {})
            return
        if not isinstance(self.special, Mapping) or not all(isinstance(name, str) for name in self.special):
            raise CountError(
                f"Cost's special must map names to calls, as in {{'exp': 8}}, not {self.special!r}"
            )
        calls = {name: whole_number(n, f"Cost's special[{name!r}]") for name, n in self.special.items()}
        object.__setattr__(self, "special", {name: calls[name] for name in sorted(calls) if calls[name]})

    def __add__(self, other: Cost) -> Cost:
        return Cost.total((self, other)) if isinstance(other, Cost) else NotImplemented

    def __mul__(self, times: int) -> Cost:
        return Cost(
            macs=self.macs * times,
            ops=self.ops * times,
            special={name: calls * times for name, calls in self.special.items()},
            bytes=None if self.bytes is None else self.bytes * times,
            masked_macs=self.masked_macs * times,
        )

    __rmul__ = __mul__

    @staticmethod
    def total(costs: Iterable[Cost]) -> Cost:
        """Return the sum of ``costs``. Its ``bytes`` is None only if that of every cost is."""
        macs = ops = masked_macs = 0
        traffic: int | None = None
        special: dict[str, int] = {}
        for cost in costs:
            macs += cost.macs
            ops += cost.ops
            masked_macs += cost.masked_macs
            if cost.bytes is not None:
                traffic = (traffic or 0) + cost.bytes
            for name, calls in cost.special.items():
                special[name] = special.get(name, 0) + calls
        return Cost(macs, ops, special, traffic, masked_macs)


def whole_number(value: Any, what: str) -> int:
    """Return ``value`` as a non-negative Python integer, or raise a CountError that calls it ``what``."""
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if number < 0:
        raise CountError(f"{what} must be an integer, 0 or more, not {value!r}")
    return number
