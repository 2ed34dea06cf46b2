"""Covariances that are specified by a sparse matrix. The matrix is factorised only when a factor is needed."""

from functools import cached_property
from typing import override

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.covariance.base import SYMMETRY_TOLERANCE, Covariance, build_asymmetry_error
from bayescli.linalg.multifrontal import MultifrontalCholesky
from bayescli.linalg.operators import SparseArray, SparseOperator

# The relative rounding error that the test for diagonal dominance allows in a row sum.
_DOMINANCE_TOLERANCE = 1e-12


def symmetrise(matrix: SparseArray) -> SparseOperator:
    """Return the mean of `matrix` and its transpose. Raise a `SpecError` if they differ by more than rounding."""
    scales = np.sqrt(abs(matrix.diagonal()))
    difference = (matrix - matrix.T).tocoo()
    is_asymmetric = abs(difference.data) > SYMMETRY_TOLERANCE * scales[difference.row] * scales[difference.col]
    if is_asymmetric.any():
        raise build_asymmetry_error(matrix, difference.row[is_asymmetric][0], difference.col[is_asymmetric][0])
    return SparseOperator((matrix + matrix.T) / 2)


def _factorise(matrix: SparseArray) -> MultifrontalCholesky:
    try:
        return MultifrontalCholesky(matrix)
    except np.linalg.LinAlgError:
        message = "the matrix is not positive definite. Check the signs and magnitudes of its entries."
        raise SpecError(message) from None


class SparsePrecision(Covariance):
    """The covariance whose inverse is the sparse matrix P = F Fᵀ. The whitening operator Fᵀ is applied as F⁻¹ P."""

    has_fast_matvec = False
    has_known_rank = False

    def __init__(self, precision: SparseOperator) -> None:
        self.size = precision.shape[0]
        self._precision = precision
        # Diagonal dominance proves that the matrix is positive semidefinite. Otherwise the factorisation must prove it.
        row_sums = abs(precision.array).sum(axis=1)
        if np.any(2 * precision.array.diagonal() < (1 - _DOMINANCE_TOLERANCE) * row_sums):
            self._factor = _factorise(precision.array)

    @cached_property
    def _factor(self) -> MultifrontalCholesky:
        return _factorise(self._precision.array)

    @override
    def whiten(self, x: Array) -> Array:
        return self._factor.colour_adjoint(self.solve(x))

    @override
    def whiten_adjoint(self, w: Array) -> Array:
        return self.solve(self._factor.colour(w))

    @override
    def colour(self, z: Array) -> Array:
        return self._factor.colour(z)

    @override
    def colour_adjoint(self, x: Array) -> Array:
        return self._factor.colour_adjoint(x)

    @property
    @override
    def log_determinant(self) -> float:
        return -self._factor.log_determinant

    @property
    @override
    def rank(self) -> int:
        return self._factor.rank

    @property
    @override
    def nonzeros_per_row(self) -> float:
        return self._precision.nonzeros_per_row

    @property
    @override
    def cost_ns(self) -> float:
        return self.size * (self.nonzeros_per_row + 4)

    @override
    def solve(self, x: Array) -> Array:
        return self._precision.matvec(x)

    @override
    def build_sparse_precision(self) -> SparseArray:
        return self._precision.array

    @override
    def build_precision(self) -> Array:
        return self.build_sparse_precision().toarray(order="C")

    @override
    def compute_variances(self) -> Array:
        return self._factor.variances


class SparseWhitening(SparsePrecision):
    """The covariance whose inverse is LᵀL, for a sparse matrix L with any number of rows and any rank."""

    def __init__(self, whitening: SparseOperator) -> None:
        self.size = whitening.shape[1]
        self._whitening = whitening

    @cached_property
    def _precision(self) -> SparseOperator:  # type: ignore[override]
        return SparseOperator(self._whitening.array.T @ self._whitening.array)

    @override
    def whiten(self, x: Array) -> Array:
        return self._whitening.matvec(x)

    @override
    def whiten_adjoint(self, w: Array) -> Array:
        return self._whitening.rmatvec(w)

    @property
    @override
    def whitened_size(self) -> int:
        return self._whitening.shape[0]

    @property
    @override
    def nonzeros_per_row(self) -> float:
        return min(1 + self._whitening.nonzeros_per_row**2 * self.whitened_size / self.size, self.size)


class SparseCovariance(Covariance):
    """The sparse covariance Γ = F Fᵀ. The colouring operator F is applied as Γ F⁻ᵀ."""

    def __init__(self, matrix: SparseOperator) -> None:
        self.size = matrix.shape[0]
        self._matrix = matrix
        self._factor = _factorise(matrix.array)
        if self._factor.is_singular:
            raise SpecError("a sparse covariance cannot be singular. Add a small term to its diagonal.")

    @override
    def whiten(self, x: Array) -> Array:
        return self._factor.colour_adjoint(x)

    @override
    def whiten_adjoint(self, w: Array) -> Array:
        return self._factor.colour(w)

    @override
    def colour(self, z: Array) -> Array:
        return self.matvec(self._factor.colour(z))

    @override
    def colour_adjoint(self, x: Array) -> Array:
        return self._factor.colour_adjoint(self.matvec(x))

    @property
    @override
    def log_determinant(self) -> float:
        return self._factor.log_determinant

    @property
    @override
    def cost_ns(self) -> float:
        return self._factor.solve_cost_ns

    @override
    def matvec(self, x: Array) -> Array:
        return self._matrix.matvec(x)

    @override
    def compute_variances(self) -> Array:
        return self._matrix.array.diagonal()
