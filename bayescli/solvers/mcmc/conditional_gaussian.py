"""A posterior that is Gaussian conditional on latent weights.

Both exp(-|v|) and Student's t density are scale mixtures of the Gaussians exp(-weight * v**2 / 2).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.distributions.potentials import Potential
from bayescli.distributions.terms import GaussianTerm
from bayescli.linalg.jacobian import linearise
from bayescli.linalg.operators import LinearOperator, SelectionOperator, SparseArray, multiply_sparse
from bayescli.linalg.triangular import symmetrise_lower
from bayescli.posterior.objective import Objective, linearise_terms
from bayescli.posterior.system import LinearGaussianSystem

# Up to this number of elements, the precision matrix is formed as a dense array.
MAX_DENSE_SIZE = 1500
# A matrix entry below this fraction of its scale is rounding error, and is set to zero to expose the band.
ROUNDING_THRESHOLD = 1e-14
# The relative error within which a Kronecker product must reproduce the precision matrix.
KRONECKER_TOLERANCE = 1e-11
# A row is faster in a dense product if its nonzeros exceed both this fraction of the elements and this number.
MIN_DENSE_ROW_FRACTION = 0.25
MIN_DENSE_ROW_NONZEROS = 16


@dataclass(frozen=True)
class KroneckerPrecision:
    """The precision matrix kron(`row_factor`, `column_factor`) + diag(`diagonal`) of an image."""

    row_factor: Array
    column_factor: Array
    # In the shape of the image.
    diagonal: Array


@dataclass(frozen=True)
class _WeightedTerm:
    """A scale-mixture potential of `operator` @ x + `offset`, whose weights have the indices `span`."""

    operator: LinearOperator
    offset: Array
    potential: Potential
    span: slice


class ConditionalGaussian:
    """The energy x @ precision @ x / 2 - rhs @ x + sum(weights * (matrix @ x + offset)**2) / 2.

    The methods take and return arrays with a row for each chain.
    """

    def __init__(self, objective: Objective) -> None:
        self.size = objective.size
        origin = np.zeros(objective.size)
        self.system = LinearGaussianSystem(linearise_terms(objective.terms, objective.x, origin), [], self.size)
        self.rhs = self.system.compute_negative_gradient(origin)
        self.weight_count = 0
        self._terms: list[_WeightedTerm] = []
        # By the index of a term of `objective`: its weights, or else its gradient if the bounds make it linear.
        self.weight_spans: dict[int, slice] = {}
        self.linear_gradients: dict[int, Array] = {}
        for index, term in enumerate(objective.terms):
            if isinstance(term, GaussianTerm):
                continue
            potential = term.potential
            assert potential
            offset, operator = linearise(potential.argument, objective.x, origin)
            signs = _find_fixed_signs(operator, offset, objective) if potential.is_l1_norm else None
            if signs is None:
                span = slice(self.weight_count, self.weight_count + offset.size)
                self._terms.append(_WeightedTerm(operator, offset, potential, span))
                self.weight_spans[index] = span
                self.weight_count += offset.size
            else:
                # Within the bounds, this L1 norm is linear.
                self.linear_gradients[index] = operator.rmatvec(signs)
                self.rhs -= self.linear_gradients[index]
        self.offset = np.concatenate([np.zeros(0), *(term.offset for term in self._terms)])
        # The number of products that form matrix.T @ diag(weights) @ matrix.
        self.product_count = sum(
            term.operator.shape[0] * min(term.operator.nonzeros_per_row, self.size) ** 2 for term in self._terms
        )

    @cached_property
    def matrix(self) -> SparseArray:
        """The stacked operators of the weighted terms, shaped (weight, element)."""
        from scipy import sparse

        parts = [
            term.operator.to_sparse()
            if term.operator.nonzeros_per_row < np.inf
            else _drop_rounding_errors(term.operator.to_dense())
            for term in self._terms
        ]
        return sparse.vstack([sparse.csr_array((0, self.size)), *map(sparse.csr_array, parts)], format="csr")

    @cached_property
    def precision(self) -> Array:
        """The dense precision matrix of the Gaussian terms."""
        precision = symmetrise_lower(self.system.build_precision())
        scales = np.sqrt(precision.diagonal())
        return np.where(abs(precision) > ROUNDING_THRESHOLD * np.outer(scales, scales), precision, 0)

    @cached_property
    def diagonal_offsets(self) -> Array:
        """The distances from the main diagonal of the diagonals to which the weights contribute."""
        rows, columns = (abs(self.matrix).T @ abs(self.matrix)).tocoo().coords
        return np.union1d([0], abs(rows - columns))

    def compute_arguments(self, points: Array) -> Array:
        """Return matrix @ x + offset for each point x."""
        return np.hstack([points[:, :0], *(term.operator.matvec(points) + term.offset for term in self._terms)])

    def draw_weights(self, arguments: Array, rng: np.random.Generator) -> Array:
        """Draw the weights from their distribution conditional on `arguments`."""
        weights = np.empty(arguments.shape)
        for term in self._terms:
            weights[:, term.span] = term.potential.draw_mixture_weights(arguments[:, term.span], rng)
        return weights

    def compute_rhs(self, weighted_arguments: Array) -> Array:
        """Return rhs - matrix.T @ row for each row of `weighted_arguments`."""
        rhs = self.rhs[None].repeat(len(weighted_arguments), axis=0)
        for term in self._terms:
            rhs -= term.operator.rmatvec(weighted_arguments[:, term.span])
        return rhs

    def compute_conditional_rhs(self, weights: Array) -> Array:
        """Return the product of the conditional precision matrix and the conditional mean."""
        if self.offset.any():
            return self.compute_rhs(weights * self.offset)
        return self.rhs[None].repeat(len(weights), axis=0)

    def find_kronecker_precision(self, shape: Shape) -> KroneckerPrecision | None:
        """Return the precision of an image of `shape` in Kronecker form, which a separable blur or no blur has."""
        row_count, column_count = shape
        row_factor = np.eye(row_count)
        column_factor = np.zeros((column_count, column_count))
        diagonal = np.zeros(shape)
        coupled_terms = []
        for term in self.system.terms:
            if isinstance(term.matrix, SelectionOperator) and term.covariance.nonzeros_per_row == 1:
                diagonal += term.apply_precision(np.ones(self.size)).reshape(shape)
            else:
                coupled_terms.append(term)

        def apply_precision(image: Array) -> Array:
            products = (term.apply_precision(image.ravel()) for term in coupled_terms)
            return sum(products, np.zeros(self.size)).reshape(shape)

        if coupled_terms:
            middle_column = np.eye(column_count)[column_count // 2]
            middle_row = np.eye(row_count)[row_count // 2]
            row_factor = np.array(
                [apply_precision(np.outer(unit, middle_column)) @ middle_column for unit in np.eye(row_count)]
            )
            column_factor = np.array(
                [middle_row @ apply_precision(np.outer(middle_row, unit)) for unit in np.eye(column_count)]
            )
            column_factor = _drop_rounding_errors(column_factor / (middle_row @ row_factor @ middle_row))
            row_factor = _drop_rounding_errors(row_factor)
        probe = np.random.default_rng(0).standard_normal(shape)
        expected = apply_precision(probe)
        errors = abs(row_factor @ probe @ column_factor - expected)
        if np.all(errors <= KRONECKER_TOLERANCE * abs(expected).max()) and row_factor.diagonal().all():
            return KroneckerPrecision(row_factor, column_factor, diagonal)
        return None


class WeightedDiagonals:
    """The linear map from weights to the subdiagonals `offsets` of matrix.T @ diag(weights) @ matrix."""

    def __init__(self, matrix: SparseArray, offsets: Array) -> None:
        from scipy import sparse

        size = matrix.shape[1]
        self._is_dense_row = np.diff(matrix.indptr) > max(MIN_DENSE_ROW_FRACTION * size, MIN_DENSE_ROW_NONZEROS)
        self._dense_rows = matrix[self._is_dense_row].toarray()
        sparse_rows = matrix.multiply(~self._is_dense_row[:, None]).tocsr()
        sparse_rows.eliminate_zeros()
        shifted_rows = (sparse_rows @ sparse.eye_array(size, k=-int(offset), format="csr") for offset in offsets)
        self._sparse_map = sparse.vstack([sparse_rows.multiply(shifted).T for shifted in shifted_rows], format="csr")
        rows = offsets[:, None] + np.arange(size)
        self._is_inside = rows < size
        self._flat_indices = np.minimum(rows, size - 1) * size + np.arange(size)

    def __call__(self, weights: Array) -> Array:
        """Return the diagonals for `weights`, shaped (chain, offset, column)."""
        diagonals = multiply_sparse(self._sparse_map, weights).reshape(len(weights), *self._flat_indices.shape)
        if self._dense_rows.size:
            for chain_diagonals, roots in zip(diagonals, np.sqrt(weights[:, self._is_dense_row]), strict=True):
                scaled = roots[:, None] * self._dense_rows
                chain_diagonals += np.where(self._is_inside, (scaled.T @ scaled).take(self._flat_indices), 0)
        return diagonals


def _drop_rounding_errors(matrix: Array) -> Array:
    """Zero the entries that a transform has left at rounding level.

    Each is compared with its column, because columns have the units of their unknowns.
    """
    return np.where(abs(matrix) > ROUNDING_THRESHOLD * abs(matrix).max(axis=0), matrix, 0)


def _find_fixed_signs(operator: LinearOperator, offset: Array, objective: Objective) -> Array | None:
    """Return the signs of `operator` @ x + `offset`, if the bounds on x determine all of them."""
    if not isinstance(operator, SelectionOperator):
        return None
    extremes = operator.matvec(np.array([objective.lower, objective.upper])) + offset
    signs = np.where((extremes >= 0).all(axis=0), 1.0, np.where((extremes <= 0).all(axis=0), -1.0, 0))
    return signs if signs.all() else None
