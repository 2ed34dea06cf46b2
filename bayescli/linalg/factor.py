"""Square roots of the inverse of a Gram matrix A.T @ A, by the cheapest of Cholesky, QR and SVD that is accurate."""

from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import EPSILON, Array, compute_squared_norms
from bayescli.linalg.triangular import LowerTriangular, cholesky, compute_qr_triangle

# The largest `inflation` for the normal equations, whose variances have a relative error of up to EPSILON times that.
MAX_SAFE_INFLATION = 1e8
# A linear function is undetermined if more than this fraction of its squared norm lies in the null space.
_MIN_NULL_SPACE_FRACTION = 1e-13
# The range of column norms for which the Gram matrix and its inverse neither underflow nor overflow.
_MIN_COLUMN_NORM = 1e-140
_MAX_COLUMN_NORM = 1e140
# The rank tolerance is at least this multiple of EPSILON.
_MIN_RANK_TOLERANCE_FACTOR = 10


@dataclass(eq=False)
class InverseGramFactor:
    """A matrix `root`, shaped (rank, size), for which `root.T @ root` inverts a precision matrix on its range."""

    root: Array
    # The square roots of the diagonal of the precision matrix.
    scales: Array
    # The name of the factorisation in the summary of a run.
    name: str
    # The log-determinant of the precision matrix.
    log_determinant: float = -np.inf
    # If the matrix is singular, orthonormal rows that span its range, in coordinates multiplied by `scales`.
    range_basis: Array | None = None

    def __post_init__(self) -> None:
        self.rank, self.size = self.root.shape
        self.variances = compute_squared_norms(self.root.T)
        # The sum of the variance inflation factors: the trace of the inverse, after scaling to a unit diagonal.
        self.inflation = float(self.variances @ self.scales**2)

    def find_undetermined_rows(self, rows: Array) -> Array:
        """Return whether each linear function in `rows` varies along the null space of the precision matrix."""
        if self.range_basis is None:
            return np.zeros(len(rows), bool)
        scaled_rows = rows / self.scales
        range_norms = compute_squared_norms(scaled_rows @ self.range_basis.T)
        return range_norms < (1 - _MIN_NULL_SPACE_FRACTION) * compute_squared_norms(scaled_rows)

    def find_undetermined_elements(self) -> Array:
        """Return whether each element varies along the null space of the precision matrix."""
        if self.range_basis is None:
            return np.zeros(self.size, bool)
        return compute_squared_norms(self.range_basis.T) < 1 - _MIN_NULL_SPACE_FRACTION


def factorise_gram(gram: Array) -> InverseGramFactor | None:
    """Factorise `gram` by Cholesky, overwriting its lower triangle. Return None if that loses too many digits."""
    scales = np.sqrt(gram.diagonal())
    if not np.all((scales > _MIN_COLUMN_NORM) & (scales < _MAX_COLUMN_NORM)):
        return None
    lower = cholesky(gram, overwrite=True)
    if lower is None:
        return None
    factor = InverseGramFactor(lower.invert_in_place(), scales, "Cholesky", 2 * lower.log_determinant)
    return factor if factor.inflation < MAX_SAFE_INFLATION else None


def solve_least_squares(system: Array) -> tuple[InverseGramFactor, Array]:
    """Return the factor of A.T @ A and the least-squares solution for `system` = [A, b], which is overwritten.

    QR is tried first, and SVD if A may be rank deficient. The columns are scaled to unit norm beforehand, so that the
    rank does not depend on units. A rank-deficient system gives the minimum-norm solution in those scaled units.
    """
    row_count = len(system)
    size = system.shape[1] - 1
    scales = _normalise_columns(system[:, :size])
    tolerance = EPSILON * max(size, np.sqrt(row_count), _MIN_RANK_TOLERANCE_FACTOR)
    if row_count >= size:
        system = compute_qr_triangle(system, compute_squared_norms(system[:, :size]))[:size]
        if abs(system.diagonal()).min() > tolerance:
            lower = LowerTriangular(system[:, :size].T * scales[:, None])
            factor = InverseGramFactor(lower.invert_in_place(), scales, "QR", 2 * lower.log_determinant)
            if factor.inflation * size * tolerance**2 < 1:
                return factor, system[:, size] @ factor.root
    left_vectors, singular_values, right_vectors = np.linalg.svd(system[:, :size], full_matrices=False)
    rank = int(np.sum(singular_values > tolerance * singular_values.max(initial=0)))
    root = right_vectors[:rank] / singular_values[:rank, None] / scales
    if rank < size:
        factor = InverseGramFactor(root, scales, "SVD", range_basis=right_vectors[:rank])
    else:
        log_determinant = 2 * float(np.log(singular_values).sum() + np.log(scales).sum())
        factor = InverseGramFactor(root, scales, "SVD", log_determinant)
    return factor, system[:, size] @ left_vectors[:, :rank] @ root


def _normalise_columns(matrix: Array) -> Array:
    """Scale each nonzero column of `matrix` to unit norm in place. Return the norms, with 1 for a zero column."""
    # Dividing by the largest entry first prevents overflow and underflow in the squares.
    max_entries = np.maximum(matrix.max(axis=0, initial=0), -matrix.min(axis=0, initial=0))
    is_nonzero = max_entries > 0
    matrix /= np.where(is_nonzero, max_entries, 1)
    norms = np.sqrt(compute_squared_norms(matrix.T))
    matrix /= np.where(is_nonzero, norms, 1)
    return np.where(is_nonzero, max_entries * norms, 1)


def factorise_matrix(matrix: Array) -> InverseGramFactor:
    """Return the factor of `matrix.T @ matrix`, from the normal equations where they are accurate."""
    factor = factorise_gram(matrix.T @ matrix) if len(matrix) >= matrix.shape[1] else None
    if factor is None:
        factor, _ = solve_least_squares(np.column_stack([matrix, np.zeros(len(matrix))]))
    return factor
