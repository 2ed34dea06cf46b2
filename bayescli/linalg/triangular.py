"""Dense Cholesky factorisation and operations with triangular matrices.

Small matrices use NumPy alone, since importing SciPy's LAPACK takes longer than the computation. Large ones use the
triangular routines of BLAS and LAPACK. Those receive the transpose of a C-ordered lower triangle, which is a
Fortran-ordered upper triangle, so nothing is copied.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms, multiply_last_axis
from bayescli.parallel.threads import use_single_blas_thread

# Matrices with up to this many rows use NumPy alone.
MAX_NUMPY_SIZE = 900
# When hundreds of matrices are factorised, importing LAPACK is worthwhile at a size this many times smaller.
_REPEATED_USE_SIZE_RATIO = 6
# The number of random vectors from which a trace is estimated.
_PROBE_COUNT = 8


def _get_routine(name: str) -> Any:
    from scipy.linalg import blas, lapack

    return getattr(lapack if hasattr(lapack, name) else blas, name)


def _call_lapack(name: str, *arguments: Any, **options: Any) -> Array:
    """Return the result of the LAPACK routine `name`. Raise `LinAlgError` if its `info` is not 0."""
    result, info = _get_routine(name)(*arguments, **options)
    if info:
        raise np.linalg.LinAlgError(f"{name} returned info = {info}")
    return result


def cholesky(matrix: Array, overwrite: bool = False) -> LowerTriangular | None:
    """Return L with L @ L.T = `matrix`, or None unless it is positive definite. Only the lower triangle is read."""
    try:
        if len(matrix) > MAX_NUMPY_SIZE:
            return LowerTriangular(_call_lapack("dpotrf", matrix.T, overwrite_a=overwrite).T)
        return LowerTriangular(np.linalg.cholesky(matrix))
    except np.linalg.LinAlgError:
        return None


def build_cholesky_solver(matrix: Array) -> Callable[[Array], Array]:
    """Return a function that solves a system with `matrix`. Raise `LinAlgError` unless that is positive definite."""
    if len(matrix) <= MAX_NUMPY_SIZE // _REPEATED_USE_SIZE_RATIO:
        return LowerTriangular(np.linalg.cholesky(matrix)).invert_product().dot
    # SciPy's BLAS must be loaded before its thread count can be limited.
    _get_routine("dpotrf")
    with use_single_blas_thread():
        upper = _call_lapack("dpotrf", matrix.T, clean=False)
    return partial(_call_lapack, "dpotrs", upper)


def add_gram(total: Array, matrix: Array, weight: float = 1.0) -> None:
    """Add `weight * matrix.T @ matrix` to the lower triangle of `total`, which is C-ordered."""
    if len(total) <= MAX_NUMPY_SIZE:
        total += weight * (matrix.T @ matrix)
    elif matrix.flags.f_contiguous:
        _get_routine("dsyrk")(weight, matrix, beta=1.0, c=total.T, trans=True, overwrite_c=True)
    else:
        _get_routine("dsyrk")(weight, matrix.T, beta=1.0, c=total.T, overwrite_c=True)


def symmetrise_lower(matrix: Array) -> Array:
    """Return the symmetric matrix that has the same lower triangle as `matrix`."""
    return np.tril(matrix) + np.tril(matrix, -1).T


def compute_qr_triangle(rows: Array, weights: Array) -> Array:
    """Return R from the QR factorisation of `rows`.

    The rows are sorted by decreasing `weights`, which keeps Householder QR accurate when their scales differ greatly.
    """
    return np.asarray(np.linalg.qr(rows[np.argsort(-weights, kind="stable")], mode="r"))


class LowerTriangular:
    """An invertible lower triangular matrix L. Products and solves act on the last axis."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = np.ascontiguousarray(matrix)
        self.size = len(matrix)
        self.log_determinant = float(np.log(abs(matrix.diagonal())).sum())

    def matvec(self, x: Array, transposed: bool = False) -> Array:
        """Return L x, or L.T x if `transposed`."""
        if self.size > MAX_NUMPY_SIZE:
            return self._call_blas("dtrmm", x, transposed)
        return multiply_last_axis(self.matrix.T if transposed else self.matrix, x)

    def solve(self, x: Array, transposed: bool = False) -> Array:
        """Return inv(L) x, or inv(L.T) x if `transposed`."""
        if self.size > MAX_NUMPY_SIZE:
            return self._call_blas("dtrsm", x, transposed)
        return multiply_last_axis(self._numpy_inverse.T if transposed else self._numpy_inverse, x)

    def invert_in_place(self) -> Array:
        """Return inv(L). This may overwrite `matrix`, after which only `size` and `log_determinant` are valid."""
        if self.size > MAX_NUMPY_SIZE:
            return _call_lapack("dtrtri", self.matrix.T, overwrite_c=True).T
        return self._numpy_inverse

    def invert_product(self) -> Array:
        """Return an array whose lower triangle is that of inv(L @ L.T)."""
        if self.size > MAX_NUMPY_SIZE:
            return _call_lapack("dpotri", self.matrix.T).T
        return self._numpy_inverse.T @ self._numpy_inverse

    def estimate_inflation(self) -> float:
        """Estimate the trace of the inverse of L @ L.T scaled to a unit diagonal, a proxy for its condition number."""
        row_norms = np.sqrt(compute_squared_norms(self.matrix))
        probes = np.random.default_rng(0).standard_normal((_PROBE_COUNT, self.size)) * row_norms
        return float(compute_squared_norms(self.solve(probes)).mean())

    @cached_property
    def _numpy_inverse(self) -> Array:
        # The LU factorisation of an upper triangle swaps no rows, so this is back substitution.
        return np.linalg.inv(self.matrix.T).T

    def _call_blas(self, name: str, x: Array, transposed: bool) -> Array:
        routine = _get_routine(name)
        rows = x.reshape(-1, self.size)
        if rows.flags.f_contiguous:
            return routine(1.0, self.matrix.T, rows, side=1, trans_a=transposed).reshape(x.shape)
        return routine(1.0, self.matrix.T, rows.T, trans_a=not transposed).T.reshape(x.shape)
