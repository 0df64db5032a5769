"""Ways to turn a cost record into one number of FLOPs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches

from opcost.compiler.work import executed
from opcost.costs.record import Cost, whole_number
from opcost.errors import CountError

CONVENTIONS = ("standard", "matmul", "executed")

# Every special function that a built-in rule counts, under torch's name. "random" is one random draw.
SPECIAL_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "sqrt", "rsqrt"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("erf", "erfc", "erfcx", "erfinv", "ndtri", "log_ndtr"),
    *("lgamma", "digamma", "polygamma", "igamma", "igammac", "zeta"),
    *("bessel", "airy_ai", "polynomial", "gcd", "random"),
)


@dataclass(frozen=True)
class Convention:
    """A named set of weights, which give the FLOPs of each kind of work in a `Cost`.

    Attributes:
        name: "standard", "matmul", "executed", or "custom" for a user's weights.
        weights: The FLOPs for ``"macs"``, for ``"ops"``, and for each special function whose weight isn't the
            usual 1. Under "matmul", special functions weigh 0.
    """

    name: str = "standard"
    weights: Mapping[str, int] = field(default_factory=lambda: {"macs": 2, "ops": 1}, hash=False)

    @staticmethod
    def of(choice: ConventionLike, also_known: Iterable[str] = ()) -> Convention:
        """Make a convention from a user's choice.

        Args:
            choice: A convention, the name of one, or a mapping of weights that override the standard ones.
            also_known: Special functions from users' rules, which the mapping may name too.

        Returns:
            The convention.

        Raises:
            CountError: A name is unknown, or a weight isn't an integer of 0 or more.
        """
        if isinstance(choice, Convention):
            return choice
        if isinstance(choice, Mapping):
            return Convention("custom", {**_STANDARD, **_checked_weights(choice, also_known)})
        if choice == "standard":
            return Convention()
        if choice == "matmul":
            return Convention("matmul", {"macs": 2, "ops": 0})
        if choice == "executed":
            return Convention("executed", {**_STANDARD, **_executed_weights()})
        raise CountError(
            f"unknown convention {choice!r}: use {', '.join(map(repr, CONVENTIONS))} "
            "or a mapping of weights such as {'exp': 17}"
        )

    def flops(self, cost: Cost) -> int:
        """Return the FLOPs of ``cost`` under this convention."""
        unlisted = 0 if self.name == "matmul" else 1
        special = sum(self.weights.get(name, unlisted) * calls for name, calls in cost.special.items())
        return self.weights["macs"] * cost.macs + self.weights["ops"] * cost.ops + special

    def __str__(self) -> str:
        if self.name != "custom":
            return self.name
        changed = (f"{name}={n}" for name, n in self.weights.items() if n != _STANDARD.get(name, 1))
        return f"custom ({', '.join(changed) or 'as standard'})"


ConventionLike = str | Mapping[str, int] | Convention

_STANDARD = Convention().weights


def _checked_weights(weights: Mapping[str, int], also_known: Iterable[str]) -> dict[str, int]:
    """Validate a user's weights, and return them as Python integers."""
    known = list(dict.fromkeys((*_STANDARD, *SPECIAL_FUNCTIONS, *also_known)))
    for name in weights:
        if name not in known:
            close = get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the names are {', '.join(known)}"
            raise CountError(f"the convention gives a weight to {name!r}, which opcost doesn't count; {hint}")
    return {name: whole_number(weight, f"the weight of {name!r}") for name, weight in weights.items()}


def _executed_weights() -> dict[str, int]:
    """Return the operations that our kernel runs for each special function, if it has a kernel."""
    return {name: weight for name in SPECIAL_FUNCTIONS if (weight := executed(name)) is not None}
