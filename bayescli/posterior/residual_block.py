"""One Gaussian term of a linear problem, as a block of rows of a stacked least-squares system."""

from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.covariance.base import Covariance, DiagonalCovariance
from bayescli.geometry.domain import Domain
from bayescli.geometry.grid import Grid
from bayescli.linalg.bases import Basis, SpectralBasis
from bayescli.linalg.operators import DenseOperator, LinearOperator, SelectionOperator, SparseArray
from bayescli.linalg.triangular import add_gram

# For more unknowns than this, a sparse contribution to a dense precision is computed by sparse products.
_MAX_ALWAYS_DENSE_SIZE = 300


@dataclass(eq=False)
class ResidualBlock:
    """The statement that b - A x is distributed as N(0, `scale`² Γ), for A = `matrix` and b = `target`.

    Its contribution to the posterior precision is AᵀΓ⁻¹A / `scale`².
    """

    matrix: LinearOperator
    target: Array
    covariance: Covariance
    scale: float = 1.0
    # The locations of the rows, if they are the elements of one array in row-major order.
    domain: Domain | None = None

    @property
    def is_on_coordinates(self) -> bool:
        """Whether A selects some of the coordinates without scaling them."""
        return isinstance(self.matrix, SelectionOperator) and self.matrix.has_unit_weights

    @property
    def indices(self) -> Array | slice:
        """The coordinates that A selects. A must be a selection."""
        assert isinstance(self.matrix, SelectionOperator)
        return self.matrix.column_index

    @property
    def max_nonzero_count(self) -> float:
        """An upper bound on the nonzero entries of the contribution to the precision, or inf if it is not sparse."""
        row_count, size = self.matrix.shape
        product_count = row_count * self.matrix.nonzeros_per_row**2 * self.covariance.nonzeros_per_row
        return product_count if np.isinf(product_count) else min(product_count, size**2)

    def restrict_to_grid(self, shape: Shape) -> ResidualBlock | None:
        """Return the same block with b = 0 for an unknown on a smaller grid, or None if it is not stationary."""
        matrix = self.matrix.restrict_to_grid(shape)
        if not matrix:
            return None
        row_shape = shape if matrix.shape[0] == matrix.shape[1] else matrix.shape[:1]
        covariance = self.covariance.restrict_to_grid(row_shape)
        if not covariance:
            return None
        return ResidualBlock(matrix, np.zeros(matrix.shape[0]), covariance, self.scale, Grid.with_unit_cells(row_shape))

    def compute_residual(self, x: Array) -> Array:
        """Return b - A x."""
        return self.target - self.matrix.matvec(x) if x.any() else self.target

    def whiten(self, residual: Array) -> Array:
        """Return L `residual` / `scale`, where LᵀL = Γ⁻¹."""
        return self.covariance.whiten(residual) / self.scale

    def compute_misfit(self, x: Array) -> float:
        """Return the squared norm of the whitened residual at the vector `x`."""
        whitened = self.whiten(self.compute_residual(x))
        return float(whitened @ whitened)

    def apply_weighted_adjoint(self, residual: Array) -> Array:
        """Return AᵀΓ⁻¹ `residual` / `scale`²."""
        return self.matrix.rmatvec(self.covariance.solve(residual)) / self.scale**2

    def compute_negative_gradient(self, x: Array) -> Array:
        """Return the negative gradient of half the misfit at the vector `x`."""
        residual = self.compute_residual(x)
        return self.apply_weighted_adjoint(residual) if residual.any() else np.zeros(x.size)

    def apply_precision(self, x: Array) -> Array:
        """Multiply `x` by the contribution to the precision."""
        return self.apply_weighted_adjoint(self.matrix.matvec(x))

    def apply_precision_factor(self, white_noise: Array) -> Array:
        """Return AᵀLᵀ `white_noise` / `scale`, whose covariance is the contribution to the precision."""
        return self.matrix.rmatvec(self.covariance.whiten_adjoint(white_noise)) / self.scale

    def build_whitened_matrix(self) -> Array:
        """Return the dense matrix L A / `scale`."""
        if isinstance(self.matrix, DenseOperator):
            array = self.matrix.array
            weight = self.matrix.weight
        else:
            array = self.matrix.to_dense()
            weight = 1
        whitened = self.covariance.whiten(array.T).T
        whitened *= weight / self.scale
        return whitened

    def get_spectrum(self, basis: Basis) -> Array | float | None:
        """Return the eigenvalues of AᵀΓ⁻¹A, or None if `basis` does not diagonalise it."""
        matrix = self.matrix
        covariance = self.covariance
        if not isinstance(basis, SpectralBasis):
            if not (isinstance(matrix, SelectionOperator) and isinstance(covariance, DiagonalCovariance)):
                return None
            return matrix.scatter_add((matrix.weights / covariance.std) ** 2)
        if isinstance(covariance, DiagonalCovariance):
            gram_spectrum = None if covariance.common_std is None else matrix.get_spectrum(basis)
            return None if gram_spectrum is None else gram_spectrum / covariance.std[0] ** 2
        squared_weight = matrix.get_spectrum(basis) if isinstance(matrix, SelectionOperator) else None
        if squared_weight is None:
            return None
        precision_spectrum = covariance.get_spectrum(basis)
        if precision_spectrum is None or squared_weight == 1:
            return precision_spectrum
        return squared_weight * precision_spectrum

    def build_sparse_precision(self) -> SparseArray:
        """Return AᵀΓ⁻¹A as a sparse matrix."""
        matrix = self.matrix.to_sparse()
        return matrix.T @ (self.covariance.build_sparse_precision() @ matrix)

    def add_precision(self, total: Array | None) -> Array:
        """Return `total` plus the contribution to the precision, in the lower triangle. `total` is overwritten."""
        matrix = self.matrix
        covariance = self.covariance
        size = matrix.shape[1]
        contribution = self._build_explicit_precision()
        if contribution is not None:
            if self.scale != 1:
                contribution /= self.scale**2
            return contribution if total is None else np.add(total, contribution, out=total)
        if total is None:
            total = np.zeros((size, size))
        diagonal = self.get_spectrum(Basis((size,)))
        if diagonal is not None:
            total[np.diag_indices(size)] += diagonal / self.scale**2
        elif isinstance(matrix, DenseOperator) and isinstance(covariance, DiagonalCovariance) and covariance.common_std:
            # Applying equal weights after the product saves a copy of the matrix.
            add_gram(total, matrix.array, (matrix.weight / self.scale / covariance.common_std) ** 2)
        else:
            add_gram(total, self.build_whitened_matrix())
        return total

    def _build_explicit_precision(self) -> Array | None:
        """Return AᵀΓ⁻¹A as a new dense array, or None unless that is cheaper than a diagonal or a Gram update."""
        size = self.matrix.shape[1]
        covers_all_coordinates = self.is_on_coordinates and isinstance(self.indices, slice)
        if covers_all_coordinates and not isinstance(self.covariance, DiagonalCovariance):
            return self.covariance.build_precision()
        is_sparse = size > _MAX_ALWAYS_DENSE_SIZE and self.max_nonzero_count < size**2 / 2
        if is_sparse and self.get_spectrum(Basis((size,))) is None:
            return self.build_sparse_precision().toarray(order="C")
        return None
