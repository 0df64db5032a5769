"""Fit the polynomials of the kernels, and write src/opcost/compiler/coefficients.py.

    python tools/fit_polynomials.py

Each fit minimises the largest weighted error on Chebyshev points, by Lawson's reweighted least
squares in mpmath. float32 coefficients are rounded one at a time, the others refitted after each.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import mpmath as mp

mp.mp.dps = 70
TARGET = Path(__file__).parents[1] / "src/opcost/compiler/coefficients.py"
POINTS = 120
HALF_LN2 = 0.3468  # This is a little over ln 2 / 2, since the range reduction rounds.


@dataclass
class Fit:
    """A fit approximates target(x) by (first + x^skip top(x)) / (1 + x bottom(x)).

    `top` and `bottom` are the polynomials that are fitted. The error is taken relative to scale(x).
    """

    names: tuple[str, ...]
    identity: str
    target: Callable
    scale: Callable
    intervals: tuple
    """`intervals` has the range of x for float32, and that for float64."""
    terms: tuple
    """`terms` has the numbers of coefficients of (top, bottom) for float32, and those for float64."""
    first: float = 0
    skip: int = 0
    last: float | None = None
    """If `last` is given, the last float32 coefficient is fixed to it."""
    float32_target: Callable | None = None


def polynomial_fit(name, identity, target, scale, interval, terms):
    """Describe a fit with no denominator, on the same interval for both precisions."""
    return Fit((name,), identity, target, scale, (interval, interval), tuple((n, 0) for n in terms))


def mills(a):
    """Return Phi(-a) exp(a^2 / 2), which is Mills's ratio up to a constant factor."""
    return mp.ncdf(-a) * mp.exp(a * a / 2)


def to_float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def mills_with_drift(a):
    """Return `mills(a)`, corrected for the kernel's reducing exp(-a^2 / 2) by a rounded ln 2."""
    return mills(a) * mp.exp(-a * a / 2 * (to_float32(mp.ln2) / mp.ln2 - 1))


ERF_SPLIT = 0.9375
FITS = [
    polynomial_fit(
        "EXP",
        "exp(r) = 1 + r + r^2 p(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: mp.expm1(r) / r**2,
        (-HALF_LN2, HALF_LN2),
        (5, 11),
    ),
    polynomial_fit(
        "EXP_SHORT",
        "exp(r) = 1 + r p(r)",
        lambda r: mp.expm1(r) / r,
        lambda r: mp.exp(r) / r,
        (-HALF_LN2, HALF_LN2),
        (5, 11),
    ),
    polynomial_fit(
        "EXP2", "2^r = 1 + r p(r)", lambda r: (2**r - 1) / r, lambda r: 2**r / r, (-0.501, 0.501), (5, 11)
    ),
    polynomial_fit(
        "LOG",
        "log(1 + f) = f - f^2 / 2 + f^3 p(f)",
        lambda f: (mp.log1p(f) - f + f * f / 2) / f**3,
        lambda f: mp.log1p(f) / f**3,
        (-0.293, 0.4143),
        (8, 20),
    ),
    polynomial_fit(
        "LOG1P",
        "log(1 + e) = e + e^2 p(e)",
        lambda e: (mp.log1p(e) - e) / e**2,
        lambda e: mp.log1p(e) / e**2,
        (0, 1),
        (8, 20),
    ),
    polynomial_fit(
        "TANH",
        "tanh(a) = a + a s p(s), with s = a^2",
        lambda s: (mp.tanh(mp.sqrt(s)) / mp.sqrt(s) - 1) / s,
        lambda s: mp.tanh(mp.sqrt(s)) / s**1.5,
        (0, 0.875**2),
        (6, 14),
    ),
    polynomial_fit(
        "ERF",
        "erf(a) = a + a p(s), with s = a^2",
        lambda s: mp.erf(mp.sqrt(s)) / mp.sqrt(s) - 1,
        lambda s: mp.erf(mp.sqrt(s)) / mp.sqrt(s),
        (0, ERF_SPLIT**2),
        (7, 12),
    ),
    Fit(
        ("ERF_TAIL",),
        f"erf(a) = 1 - exp(a p(t) - a), with t = a - {ERF_SPLIT}",
        lambda t: mp.log(mp.erfc(t + ERF_SPLIT)) / (t + ERF_SPLIT) + 1,
        lambda t: 1 / (mp.erfc(t + ERF_SPLIT) * (t + ERF_SPLIT)),
        ((0, 4 - ERF_SPLIT), (0, 6 - ERF_SPLIT)),
        ((7, 0), (19, 0)),
    ),
    Fit(
        ("MILLS_TOP", "MILLS_BOTTOM"),
        "Phi(-a) = exp(-a^2 / 2) (1/2 + a top(a)) / (1 + a bottom(a))",
        mills,
        mills,
        ((0, 13.15), (0, 37.7)),
        ((4, 5), (9, 10)),
        first=0.5,
        skip=1,
        last=2**-7,
        float32_target=mills_with_drift,
    ),
]


def evaluate(spec, top, coefficients, x):
    """Return a fit's numerator and denominator at x. The first `top` coefficients are the numerator's."""
    numerator = spec.first + x**spec.skip * mp.polyval(coefficients[:top][::-1], x)
    return numerator, 1 + x * mp.polyval(coefficients[top:][::-1], x)


def lawson(spec, top, bottom, points, fixed):
    """Return the coefficients with the least worst error, keeping those in `fixed`.

    A rational fit is made linear by taking its denominator from the round before.
    """
    targets = [spec.target(x) for x in points]
    scales = [abs(spec.scale(x)) for x in points]
    rows = [
        [x ** (spec.skip + k) for k in range(top)] + [-y * x ** (k + 1) for k in range(bottom)]
        for x, y in zip(points, targets, strict=True)
    ]
    free = [k for k in range(top + bottom) if k not in fixed]
    rest = [
        y - spec.first - sum(row[k] * c for k, c in fixed.items())
        for row, y in zip(rows, targets, strict=True)
    ]
    emphasis, denominators = [1] * len(points), [1] * len(points)
    for round_ in range(20):
        weights = [mp.sqrt(e) / (s * d) for e, s, d in zip(emphasis, scales, denominators, strict=True)]
        columns = [[row[k] * w for row, w in zip(rows, weights, strict=True)] for k in free]
        right = [y * w for y, w in zip(rest, weights, strict=True)]
        normal = mp.matrix([[mp.fdot(a, b) for b in columns] for a in columns])
        found = (
            dict(zip(free, mp.lu_solve(normal, [mp.fdot(a, right) for a in columns]), strict=True)) | fixed
        )
        coefficients = [found[k] for k in range(top + bottom)]
        values = [evaluate(spec, top, coefficients, x) for x in points]
        denominators = [d for _, d in values]
        if round_ >= 3:
            errors = [abs(n / d - y) / s for (n, d), y, s in zip(values, targets, scales, strict=True)]
            worst = max(errors)
            emphasis = [e * (error / worst + 0.05) for e, error in zip(emphasis, errors, strict=True)]
    return coefficients


def solve(spec, precision):
    """Return the rounded coefficients, their worst error in exact arithmetic, and the x that gives it.

    `precision` is 0 for float32 and 1 for float64.
    """
    (low, high), (top, bottom) = spec.intervals[precision], spec.terms[precision]

    def chebyshev(count):
        return [low + (high - low) * (1 - mp.cospi((k + mp.mpf(0.5)) / count)) / 2 for k in range(count)]

    points = chebyshev(POINTS)
    if precision:
        coefficients = [float(c) for c in lawson(spec, top, bottom, points, {})]
    else:
        spec = replace(spec, target=spec.float32_target or spec.target)
        fixed = {top + bottom - 1: spec.last} if spec.last else {}
        for k in sorted(range(top + bottom), key=lambda k: k if k < top else k - top):
            fixed[k] = fixed.get(k) or to_float32(lawson(spec, top, bottom, points, fixed)[k])
        coefficients = [fixed[k] for k in range(top + bottom)]

    def error(x):
        numerator, denominator = evaluate(spec, top, coefficients, x)
        return abs((numerator / denominator - spec.target(x)) / spec.scale(x))

    worst = max(chebyshev(1000), key=error)
    return [coefficients[:top], coefficients[top:]], float(error(worst)), float(worst)


def main():
    lines = [
        '"""These coefficients, constant term first, are written by tools/fit_polynomials.py. '
        "Don't edit them.",
        "",
        "Each error is the fit's own, relative to the left side. tools/worst_inputs.json has the kernels'.",
        '"""',
        "",
        "# fmt: off",
        "Coefficients = dict[str, tuple[float, ...]]",
    ]
    for spec in FITS:
        results = [solve(spec, precision) for precision in (0, 1)]
        lines += ["", f"# {spec.identity}"]
        for compute_dtype, (low, high), (_, error, x) in zip(
            ("f32", "f64"), spec.intervals, results, strict=True
        ):
            lines.append(f"# {compute_dtype} on [{low:g}, {high:g}]: worst error {error:.1e}, at {x:.4g}")
        print(*lines[-3:], sep="\n")
        for part, name in enumerate(spec.names):
            lines.append(f"{name}: Coefficients = {{")
            for compute_dtype, (parts, _, _) in zip(("f32", "f64"), results, strict=True):
                numbers = [f"{c!r}," for c in parts[part]]
                rows = [" " * 8 + " ".join(numbers[k : k + 4]) for k in range(0, len(numbers), 4)]
                lines += [f'    "{compute_dtype}": (', *rows, "    ),"]
            lines.append("}")
    TARGET.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
