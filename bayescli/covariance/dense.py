"""Covariances that are specified by a dense covariance, precision or whitening matrix."""

from functools import cached_property
from typing import override

import numpy as np

from bayescli.core.arrays import (
    EPSILON,
    Array,
    build_identity_rows,
    compute_squared_norms,
    iter_blocks,
    multiply_last_axis,
)
from bayescli.core.errors import SpecError
from bayescli.core.limits import check_shape
from bayescli.covariance.base import SYMMETRY_TOLERANCE, Covariance, build_asymmetry_error
from bayescli.linalg.factor import MAX_SAFE_INFLATION, InverseGramFactor, factorise_matrix
from bayescli.linalg.triangular import LowerTriangular, cholesky

# A matrix whose largest variance inflation factor reaches this value is singular in floating-point arithmetic.
_SINGULAR_INFLATION = 1e14
# The nugget is this fraction of each variance for each element, counting at least `_MIN_NUGGET_SIZE` elements.
_NUGGET_PER_ELEMENT = 1e-12
_MIN_NUGGET_SIZE = 100
# In units of the rounding error of the largest eigenvalue: the most negative eigenvalue that is accepted, for each
# row of the matrix, and the smallest eigenvalue that counts toward the rank.
_NEGATIVE_EIGENVALUE_TOLERANCE = 100
_RANK_TOLERANCE = 4
# The number of entries whose symmetry is tested at a time, which bounds temporary memory.
_SYMMETRY_BLOCK_ELEMENT_COUNT = 2**18


class CholeskyCovariance(Covariance):
    """The covariance Γ = `lower` `lower`ᵀ."""

    def __init__(self, lower: LowerTriangular, variance_inflation: float) -> None:
        self.lower = lower
        self.size = lower.size
        self.is_ill_conditioned = variance_inflation > MAX_SAFE_INFLATION

    @override
    def whiten(self, x: Array) -> Array:
        return self.lower.solve(x)

    @override
    def whiten_adjoint(self, w: Array) -> Array:
        return self.lower.solve(w, transposed=True)

    @override
    def colour(self, z: Array) -> Array:
        return self.lower.matvec(z)

    @override
    def colour_adjoint(self, x: Array) -> Array:
        return self.lower.matvec(x, transposed=True)

    @property
    @override
    def log_determinant(self) -> float:
        return 2 * self.lower.log_determinant

    @override
    def build_precision(self) -> Array:
        return self.lower.invert_product()

    @override
    def compute_variances(self) -> Array:
        return compute_squared_norms(self.lower.matrix)


class DensePrecision(Covariance):
    """The covariance whose inverse is `matrix` = `lower` `lower`ᵀ."""

    def __init__(self, matrix: Array, lower: LowerTriangular) -> None:
        self._matrix = matrix
        self._lower = lower
        self.size = lower.size

    @override
    def whiten(self, x: Array) -> Array:
        return self._lower.matvec(x, transposed=True)

    @override
    def whiten_adjoint(self, w: Array) -> Array:
        return self._lower.matvec(w)

    @override
    def colour(self, z: Array) -> Array:
        return self._lower.solve(z, transposed=True)

    @override
    def colour_adjoint(self, x: Array) -> Array:
        return self._lower.solve(x)

    @property
    @override
    def log_determinant(self) -> float:
        return -2 * self._lower.log_determinant

    @override
    def build_precision(self) -> Array:
        return self._matrix.copy("C")


class DenseWhitening(Covariance):
    """The covariance whose inverse is `matrix`ᵀ `matrix`. The matrix may have any number of rows and any rank."""

    def __init__(self, matrix: Array) -> None:
        self._matrix = matrix
        self.size = matrix.shape[1]

    @cached_property
    def _factor(self) -> InverseGramFactor:
        return factorise_matrix(self._matrix)

    @override
    def whiten(self, x: Array) -> Array:
        return multiply_last_axis(self._matrix, x)

    @override
    def whiten_adjoint(self, w: Array) -> Array:
        return multiply_last_axis(self._matrix.T, w)

    @override
    def colour(self, z: Array) -> Array:
        return multiply_last_axis(self._factor.root.T, z)

    @override
    def colour_adjoint(self, x: Array) -> Array:
        return multiply_last_axis(self._factor.root, x)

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
    def whitened_size(self) -> int:
        return len(self._matrix)

    @property
    @override
    def latent_size(self) -> int:
        return len(self._factor.root)

    @override
    def build_precision(self) -> Array:
        return self._matrix.T @ self._matrix

    @override
    def compute_variances(self) -> Array:
        return self._factor.variances


class SingularCovariance(Covariance):
    """The covariance Γ = `factor` `factor`ᵀ of low rank. Its support is the column space of `factor`."""

    can_whiten = False
    is_ill_conditioned = True

    def __init__(self, factor: Array) -> None:
        self._factor = factor
        self.size = len(factor)

    @override
    def whiten(self, x: Array) -> Array:
        raise NotImplementedError("A singular covariance has no whitening operator.")

    @override
    def whiten_adjoint(self, w: Array) -> Array:
        raise NotImplementedError("A singular covariance has no whitening operator.")

    @override
    def colour(self, z: Array) -> Array:
        return multiply_last_axis(self._factor, z)

    @override
    def colour_adjoint(self, x: Array) -> Array:
        return multiply_last_axis(self._factor.T, x)

    @property
    @override
    def log_determinant(self) -> float:
        raise NotImplementedError("A singular covariance has no finite log determinant.")

    @property
    @override
    def latent_size(self) -> int:
        return self._factor.shape[1]


def from_covariance(matrix: Array, must_invert: bool = False) -> Covariance:
    """Factorise a positive semidefinite covariance matrix.

    With `must_invert`, a nugget is added to the diagonal of a matrix that is singular or nearly singular.
    """
    lower, variance_inflation = _factorise(matrix)
    if must_invert and variance_inflation > MAX_SAFE_INFLATION:
        # Free the first factor before the second one is allocated.
        del lower
        nugget = compute_nugget(len(matrix))
        regularised = matrix.copy()
        regularised[np.diag_indices(len(matrix))] *= 1 + nugget
        covariance = from_covariance(regularised)
        covariance.nugget = nugget
        return covariance
    if lower:
        return CholeskyCovariance(lower, variance_inflation)
    return SingularCovariance(_compute_semidefinite_factor(matrix))


def from_precision(matrix: Array) -> Covariance:
    """Factorise a positive semidefinite precision matrix."""
    lower, _ = _factorise(matrix)
    if lower:
        return DensePrecision(matrix, lower)
    return DenseWhitening(_compute_semidefinite_factor(matrix).T)


def marginalise(covariance: Covariance, indices: Array) -> Covariance:
    """Return the marginal covariance of the elements at `indices`."""
    check_shape((len(indices), covariance.size))
    return from_covariance(covariance.matvec(build_identity_rows(indices, covariance.size))[:, indices])


def compute_nugget(size: int) -> float:
    """Return the fraction of each variance that raises the eigenvalues of any covariance above rounding error."""
    return _NUGGET_PER_ELEMENT * max(size, _MIN_NUGGET_SIZE)


def _factorise(matrix: Array) -> tuple[LowerTriangular | None, float]:
    """Return the Cholesky factor, or None if `matrix` is singular, and the largest variance inflation factor."""
    _check_symmetry(matrix)
    lower = cholesky(matrix)
    variance_inflation = lower.estimate_inflation() if lower else np.inf
    return lower if variance_inflation < _SINGULAR_INFLATION else None, variance_inflation


def _compute_diagonal_scales(matrix: Array) -> Array:
    """Return the square roots of the diagonal, with a positive substitute for each entry that is not positive."""
    diagonal = matrix.diagonal()
    substitute = abs(diagonal).max() or 1
    return np.sqrt(np.where(diagonal > 0, diagonal, substitute))


def _check_symmetry(matrix: Array) -> None:
    """Raise a `SpecError` if `matrix` is asymmetric, which Cholesky's method would not detect.

    The tolerance is relative to the diagonal, so a matrix of tiny entries cannot pass by its size alone.
    """
    scales = _compute_diagonal_scales(matrix)
    for rows in iter_blocks(len(matrix), len(matrix), _SYMMETRY_BLOCK_ELEMENT_COUNT):
        columns = slice(rows.stop)
        tolerances = np.outer(SYMMETRY_TOLERANCE * scales[rows], scales[columns])
        is_asymmetric = abs(matrix[rows, columns] - matrix[columns, rows].T) > tolerances
        if is_asymmetric.any():
            row, column = np.argwhere(is_asymmetric)[0]
            raise build_asymmetry_error(matrix, rows.start + int(row), int(column))


def _compute_semidefinite_factor(matrix: Array) -> Array:
    """Return F with F Fᵀ = `matrix`, shaped (size, rank), from the eigenvectors at unit diagonal."""
    scales = _compute_diagonal_scales(matrix)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / np.outer(scales, scales))
    rounding_error = EPSILON * abs(eigenvalues).max()
    min_eigenvalue = eigenvalues[0]
    if min_eigenvalue < -_NEGATIVE_EIGENVALUE_TOLERANCE * len(eigenvalues) * rounding_error or eigenvalues[-1] <= 0:
        raise SpecError(
            "the matrix is not positive definite: scaled to a unit diagonal, it has an eigenvalue of "
            f"{min_eigenvalue:.3g}. Check that every correlation is between -1 and 1, and that the file was saved "
            "at full precision."
        )
    is_retained = eigenvalues > max(_RANK_TOLERANCE * rounding_error, -2 * min_eigenvalue)
    return scales[:, None] * eigenvectors[:, is_retained] * np.sqrt(eigenvalues[is_retained])
