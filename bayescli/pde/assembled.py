"""Direct solvers for a symmetric positive definite matrix whose entries are linear in a coefficient vector.

A factorisation is represented by an array, so that it can be a value in an expression graph. Solutions are NaN unless
every element of the coefficient is positive and finite.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import override

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dpbtrf, dpbtrs

from bayescli.core.arrays import Array, Shape
from bayescli.linalg.operators import SparseArray

# A matrix with more subdiagonals than this is factorised by SuperLU instead of in banded form.
_MAX_BANDWIDTH = 300
# LAPACK uses its faster, blocked algorithm from this many subdiagonals. Narrower bands are padded to that width, if
# they have at least `_MIN_PADDED_BANDWIDTH`.
_BLOCKED_BANDWIDTH = 65
_MIN_PADDED_BANDWIDTH = 57
# SuperLU factorisations are cached up to this total number of matrix rows, but at least two are cached.
_MAX_CACHED_ROWS = 10**5


class StiffnessSolver(ABC):
    """A direct solver for a fixed sparsity pattern, with the nominal costs of one factorisation and of one solve."""

    factor_shape: Shape
    factor_cost_ns: float
    solve_cost_ns: float

    @abstractmethod
    def factorise(self, coefficients: Array) -> Array:
        """Return a factor for each row of `coefficients`, in an array that can be reshaped to (row, *factor_shape)."""

    @abstractmethod
    def solve(self, factor: Array, loads: Array) -> Array:
        """Return the solution for each row of `loads`, which may be overwritten."""


def create_stiffness_solver(assembly: SparseArray, rows: Array, columns: Array) -> StiffnessSolver:
    """Return the solver that suits the matrix's bandwidth.

    `assembly` maps the coefficient vector to the entries of the lower triangle, which are at `rows` and `columns`.
    """
    if (rows - columns).max() <= _MAX_BANDWIDTH:
        return BandedStiffnessSolver(assembly, rows, columns)
    return SuperLuStiffnessSolver(assembly, rows, columns)


class BandedStiffnessSolver(StiffnessSolver):
    """LAPACK's banded Cholesky factorisation. A factor is the transpose of LAPACK's lower band storage."""

    def __init__(self, assembly: SparseArray, rows: Array, columns: Array) -> None:
        size = int(rows.max()) + 1
        diagonal_indices = rows - columns
        bandwidth = int(diagonal_indices.max())
        if _MIN_PADDED_BANDWIDTH <= bandwidth < _BLOCKED_BANDWIDTH:
            bandwidth = _BLOCKED_BANDWIDTH
        diagonal_count = bandwidth + 1
        self._assembly = assembly
        self._storage_indices = columns * diagonal_count + diagonal_indices
        self.factor_shape = (size, diagonal_count)
        # For n rows and b diagonals, the nominal costs are 10⁴ + n (100 + b²/10) ns and n (20 + b) ns.
        self.factor_cost_ns = 1e4 + size * (100 + diagonal_count**2 / 10)
        self.solve_cost_ns = size * (20.0 + diagonal_count)

    @override
    def factorise(self, coefficients: Array) -> Array:
        factors = np.zeros((len(coefficients), *self.factor_shape))
        for factor, coefficient in zip(factors, coefficients, strict=True):
            factor.ravel()[self._storage_indices] = self._assembly @ coefficient
            if not _is_positive_and_finite(coefficient) or dpbtrf(factor.T, lower=1, overwrite_ab=1)[1] != 0:
                factor[:] = np.nan
        return factors

    @override
    def solve(self, factor: Array, loads: Array) -> Array:
        return dpbtrs(factor.T, loads.T, lower=1, overwrite_b=1)[0].T


class SuperLuStiffnessSolver(StiffnessSolver):
    """SuperLU's sparse factorisation. That is not an array, so the "factor" is the coefficient, used as a cache key."""

    def __init__(self, assembly: SparseArray, rows: Array, columns: Array) -> None:
        size = int(rows.max()) + 1
        off_diagonal = np.flatnonzero(rows != columns)
        symmetric_coordinates = (np.append(rows, columns[off_diagonal]), np.append(columns, rows[off_diagonal]))
        # Each entry of this matrix is the index of the lower-triangle entry that supplies its value.
        self._entry_indices = sparse.csc_array((np.append(np.arange(rows.size), off_diagonal), symmetric_coordinates))
        self._assembly = assembly
        self._get_solve_function = lru_cache(max(2, _MAX_CACHED_ROWS // size))(self._build_solve_function)
        self.factor_shape = (1, assembly.shape[1])
        # For n rows, the nominal costs are 10⁵ + 25 n^1.5 ns and 60 n ns.
        self.factor_cost_ns = 1e5 + 25 * size**1.5
        self.solve_cost_ns = 60.0 * size

    @override
    def factorise(self, coefficients: Array) -> Array:
        return coefficients

    @override
    def solve(self, factor: Array, loads: Array) -> Array:
        return self._get_solve_function(factor.tobytes())(loads.T).T

    def _build_solve_function(self, coefficient_bytes: bytes) -> Callable[[Array], Array]:
        from scipy.sparse.linalg import splu

        coefficient = np.frombuffer(coefficient_bytes)
        if _is_positive_and_finite(coefficient):
            pattern = self._entry_indices
            matrix = sparse.csc_array(((self._assembly @ coefficient)[pattern.data], pattern.indices, pattern.indptr))
            # SuperLU raises RuntimeError for a singular matrix.
            with suppress(RuntimeError):
                return splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}).solve
        return lambda loads: loads * np.nan


def _is_positive_and_finite(coefficient: Array) -> bool:
    return bool(coefficient.min() > 0 and coefficient.max() < np.inf)
