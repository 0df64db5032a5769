"""Cost rules for FFTs and dense linear algebra, by the leading terms of their textbook counts.

The counts are those of Golub and Van Loan's Matrix Computations and of LAPACK's routines. They are plain
operations, not MACs, which are kept for products. A complex factorisation counts four times a real one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import Results, first_tensor, work
from opcost.runtime.tensors import size


def _fft(signal: Tensor, dims: Sequence[int], factor: float, scalings: int) -> Cost:
    """Return the cost of ``factor`` n log2 n for each transform of n points, plus ``scalings``."""
    length = math.prod(signal.size(dim) for dim in dims)
    each = round(factor * length * math.log2(length)) if length else 0
    return work(each * (size(signal) // max(length, 1)) + scalings)


@formula("_fft_c2c", "5 n log2 n for each transform of n points, and the scaling if it is normalised")
def complex_fft(x: Tensor, dims: Sequence[int], normalization: int) -> Cost:
    return _fft(x, dims, 5, 2 * size(x) * bool(normalization))


@formula(
    "_fft_r2c _fft_c2r",
    "2.5 n log2 n for each transform of n real points, and the scaling if it is normalised",
)
def real_fft(x: Tensor, dims: Sequence[int], normalization: int, *, out: Tensor) -> Cost:
    signal = out if x.is_complex() else x
    return _fft(signal, dims, 2.5, size(signal) * bool(normalization))


def _each_matrix(batched: Tensor, operations: int) -> Cost:
    """Return the cost of ``operations`` for each matrix in a batch. A complex operation counts four."""
    return work(math.prod(batched.shape[:-2]) * operations * (4 if batched.is_complex() else 1))


def _factorisation(names: str, words: str, count: Callable[[int, int], int]) -> None:
    """Register a factorisation of ``count(m, n)`` operations, for a longer side m and a shorter side n."""

    @formula(names, f"{words}, for each matrix")
    def _(a: Tensor) -> Cost:
        return _each_matrix(a, count(max(a.shape[-2:]), min(a.shape[-2:])))


def _lu(m: int, n: int) -> int:
    return m * n**2 - n**3 // 3


def _householder(m: int, n: int, reflectors: int) -> int:
    """Count the operations that form n columns of Q from Householder reflectors of length m."""
    return 4 * m * n * reflectors - 2 * (m + n) * reflectors**2 + 4 * reflectors**3 // 3


def _thin_svd(m: int, n: int) -> int:
    return 14 * m * n**2 + 8 * n**3


_factorisation("linalg_cholesky_ex cholesky linalg_ldl_factor_ex", "n^3 / 3", lambda _, n: n**3 // 3)
_factorisation("cholesky_inverse", "2 n^3 / 3", lambda _, n: 2 * n**3 // 3)
_factorisation("linalg_lu linalg_lu_factor_ex", "m n^2 - n^3 / 3 with m >= n, or 2 n^3 / 3 if square", _lu)
_factorisation(
    "_linalg_det _linalg_slogdet", "LU's 2 n^3 / 3, and n for the diagonal", lambda m, n: _lu(m, n) + n
)
_factorisation("linalg_inv_ex", "2 n^3", lambda _, n: 2 * n**3)
_factorisation("geqrf", "2 m n^2 - 2 n^3 / 3 with m >= n", lambda m, n: _householder(m, n, n))
_factorisation("linalg_eig", "25 n^3", lambda _, n: 25 * n**3)
_factorisation("linalg_eigvals _linalg_eigvals", "10 n^3", lambda _, n: 10 * n**3)
_factorisation(
    "linalg_pinv", "a thin SVD and a product of 2 m n^2", lambda m, n: _thin_svd(m, n) + 2 * m * n**2
)
_factorisation(
    "linalg_polar",
    "a thin SVD and products of 2 m n^2 + 2 n^3",
    lambda m, n: _thin_svd(m, n) + 2 * (m + n) * n**2,
)
_factorisation("linalg_matrix_sqrth", "an eigendecomposition's 9 n^3 and a product", lambda _, n: 11 * n**3)
_factorisation(
    "linalg_matrix_exp",
    "the five products of a degree-18 Taylor polynomial, 10 n^3; squarings depend on values and are left out",
    lambda _, n: 10 * n**3,
)


@formula("_linalg_eigh linalg_eigvalsh", "9 n^3 with eigenvectors, 4 n^3 / 3 without, for each matrix")
def symmetric_eigenproblem(a: Tensor, *, compute_v: bool = False) -> Cost:
    n = a.size(-1)
    return _each_matrix(a, 9 * n**3 if compute_v else 4 * n**3 // 3)


@formula(
    "_linalg_svd linalg_svdvals",
    "with m >= n, for each matrix: 4 m n^2 - 4 n^3 / 3 for the values, 14 m n^2 + 8 n^3 with thin factors, "
    "4 m^2 n + 8 m n^2 + 9 n^3 with full ones",
)
def svd(a: Tensor, *, full_matrices: bool = False, compute_uv: bool = False) -> Cost:
    m, n = max(a.shape[-2:]), min(a.shape[-2:])
    if not compute_uv:
        return _each_matrix(a, 4 * m * n**2 - 4 * n**3 // 3)
    return _each_matrix(a, 4 * m**2 * n + 8 * m * n**2 + 9 * n**3 if full_matrices else _thin_svd(m, n))


@formula(
    "linalg_qr", "2 m n^2 - 2 n^3 / 3 with m >= n for R, and as much again for a thin Q, for each matrix"
)
def qr(a: Tensor, mode: str, *, out: Results) -> Cost:
    n = min(a.shape[-2:])
    forming_q = 0 if mode == "r" else _householder(a.size(-2), first_tensor(out).size(-1), n)
    return _each_matrix(a, _householder(max(a.shape[-2:]), n, n) + forming_q)


@formula(
    "linalg_householder_product", "4 m n k - 2 (m + n) k^2 + 4 k^3 / 3 for k reflectors, for each matrix"
)
def householder_product(a: Tensor, tau: Tensor) -> Cost:
    return _each_matrix(a, _householder(a.size(-2), a.size(-1), tau.size(-1)))


@formula("ormqr", "4 m n k - 2 n k^2 to apply k reflectors of length m to n vectors, for each matrix")
def apply_reflectors(a: Tensor, tau: Tensor, other: Tensor, left: bool) -> Cost:
    vectors, k = other.size(-1 if left else -2), tau.size(-1)
    return _each_matrix(other, vectors * (4 * a.size(-2) * k - 2 * k**2))


def _substitutions(triangle: Tensor, solution: Tensor, passes: int) -> Cost:
    """Return the cost of ``passes`` triangular solves, each n^2 for one right-hand side."""
    return work(passes * triangle.size(-1) * size(solution) * (4 if solution.is_complex() else 1))


@formula("linalg_solve_triangular", "n^2 for each right-hand side")
def solve_triangular(a: Tensor, *, out: Tensor) -> Cost:
    return _substitutions(a, out, 1)


@formula("triangular_solve", "n^2 for each right-hand side")
def triangular_solve(b: Tensor, a: Tensor, *, out: Results) -> Cost:
    return _substitutions(a, first_tensor(out), 1)


@formula("linalg_lu_solve linalg_ldl_solve", "2 n^2 for each right-hand side")
def solve_factored(factors: Tensor, *, out: Tensor) -> Cost:
    return _substitutions(factors, out, 2)


@formula("cholesky_solve _cholesky_solve_helper", "2 n^2 for each right-hand side")
def cholesky_solve(b: Tensor, factor: Tensor, *, out: Tensor) -> Cost:
    return _substitutions(factor, out, 2)


@formula("_linalg_solve_ex", "LU's 2 n^3 / 3 for each matrix, and 2 n^2 for each right-hand side")
def solve(a: Tensor, *, out: Results) -> Cost:
    return _each_matrix(a, _lu(a.size(-1), a.size(-1))) + _substitutions(a, first_tensor(out), 2)


@formula("linalg_lstsq", "QR's 2 m n^2 - 2 n^3 / 3 with m >= n, and 4 m n - n^2 for each right-hand side")
def least_squares(a: Tensor, *, out: Results) -> Cost:
    m, n = max(a.shape[-2:]), min(a.shape[-2:])
    sides = size(first_tensor(out)) // max(a.size(-1), 1) * (4 if a.is_complex() else 1)
    return _each_matrix(a, _householder(m, n, n)) + work(sides * (4 * m * n - n**2))
