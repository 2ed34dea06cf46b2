"""The interface of covariance operators, and its diagonal implementation."""

from abc import ABC, abstractmethod
from typing import override

import numpy as np

from bayescli.core.arrays import Array, Shape, compute_squared_norms, iter_blocks
from bayescli.core.errors import SpecError
from bayescli.core.thresholds import DENSE_ENTRIES_PER_NS
from bayescli.linalg.bases import Basis
from bayescli.linalg.conjugate_gradients import solve_conjugate_gradients
from bayescli.linalg.operators import SelectionOperator, SparseArray

# The largest accepted |A[i, j] - A[j, i]|, relative to the geometric mean of A[i, i] and A[j, j].
SYMMETRY_TOLERANCE = 1e-6
# For `solve_regularised`: the ridge as a fraction of each variance, the relative squared residual at which conjugate
# gradients stop, and their iteration limit.
_RELATIVE_RIDGE = 1e-6
_SQUARED_RESIDUAL_TOLERANCE = 1e-8
_MAX_CG_ITERATIONS = 200
# The number of standard normal values that are coloured at a time, which bounds temporary memory.
_DRAW_BLOCK_ELEMENT_COUNT = 2**22


class Covariance(ABC):
    """A covariance Γ, represented by a whitening operator L with LᵀL = Γ⁻¹ and a colouring operator C with CCᵀ = Γ.

    All operators act on the last axis of their argument, and leading axes are batch axes. For an improper Gaussian,
    CCᵀ is a generalised inverse of the precision LᵀL. A singular covariance has no whitening operator.
    """

    size: int
    can_whiten = True
    # Whether whitening loses so many digits that the non-centred parameterisation mean + C z is more accurate.
    is_ill_conditioned = False
    # Whether `matvec` needs no further factorisation.
    has_fast_matvec = True
    # Whether `rank` and `get_null_space` need no further factorisation.
    has_known_rank = True
    # The fraction of each variance that was added as independent noise, to make the covariance invertible.
    nugget = 0.0

    @abstractmethod
    def whiten(self, x: Array) -> Array:
        """Return L x, shaped (..., `whitened_size`)."""

    @abstractmethod
    def whiten_adjoint(self, w: Array) -> Array:
        """Return Lᵀw, shaped (..., `size`)."""

    @abstractmethod
    def colour(self, z: Array) -> Array:
        """Return C z, shaped (..., `size`)."""

    @abstractmethod
    def colour_adjoint(self, x: Array) -> Array:
        """Return Cᵀx, shaped (..., `latent_size`)."""

    @property
    @abstractmethod
    def log_determinant(self) -> float:
        """The log of the determinant of Γ, which must be proper and invertible."""

    @property
    def whitened_size(self) -> int:
        """The number of rows of L."""
        return self.size

    @property
    def latent_size(self) -> int:
        """The number of columns of C."""
        return self.size

    @property
    def factorised(self) -> Covariance:
        """The same covariance with an explicit factor C, which has at most `size` columns."""
        return self

    @property
    def rank(self) -> int:
        """The rank of the precision."""
        return self.size

    @property
    def is_proper(self) -> bool:
        """Whether the precision has full rank, so that the density can be normalised."""
        return self.whitened_size >= self.size and self.rank == self.size

    @property
    def cost_ns(self) -> float:
        """The approximate cost of `matvec` or `solve` for each vector of a batch, in nanoseconds."""
        return self.size**2 / DENSE_ENTRIES_PER_NS

    @property
    def nonzeros_per_row(self) -> float:
        """The approximate number of nonzero entries in a row of the precision, or inf if it is not sparse."""
        return np.inf

    @property
    def whitening_element_count(self) -> float:
        """The number of float64 values that must be allocated before `whiten` or `solve` can be used."""
        return 0

    def compute_log_normaliser(self, scale: float) -> float:
        """Return the log of the factor before exp(-misfit / 2) in the density with the covariance `scale`² Γ.

        For an improper Gaussian, a constant that does not depend on `scale` is omitted.
        """
        log_determinant = self.log_determinant if self.is_proper else 0
        return -log_determinant / 2 - self.rank * float(np.log(np.sqrt(2 * np.pi) * scale))

    def get_null_space(self) -> Array | None:
        """Return rows that span the null space of the precision, or None if it is not known."""
        return np.zeros((0, self.size)) if self.is_proper else None

    def get_spectrum(self, basis: Basis) -> Array | None:
        """Return the eigenvalues of the precision, or None if `basis` does not diagonalise it."""
        return None

    def restrict_to_grid(self, shape: Shape) -> Covariance | None:
        """Return the same random field on a smaller grid, or None if it is not stationary."""
        return None

    def matvec(self, x: Array) -> Array:
        """Return Γ x."""
        return self.colour(self.colour_adjoint(x))

    def solve(self, x: Array) -> Array:
        """Return Γ⁻¹ x."""
        return self.whiten_adjoint(self.whiten(x))

    def solve_regularised(self, x: Array) -> Array:
        """Return a vector y for which Γ y approximates the vector `x`, without inverting Γ.

        A small ridge suppresses the components of `x` that have almost no variance.
        """
        ridge = _RELATIVE_RIDGE * self.compute_variances()
        max_squared_residual = _SQUARED_RESIDUAL_TOLERANCE * x @ x
        solution = solve_conjugate_gradients(
            lambda vectors: self.matvec(vectors) + ridge * vectors,
            lambda vectors: vectors,
            x[None],
            lambda _, squared_residuals, __: squared_residuals <= max_squared_residual,
            _MAX_CG_ITERATIONS,
        )
        return solution.solution[0]

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Draw from N(0, Γ), shaped (`count`, `size`)."""
        spans = iter_blocks(count, self.latent_size, _DRAW_BLOCK_ELEMENT_COUNT)
        shapes = [(span.stop - span.start, self.latent_size) for span in spans]
        return np.concatenate([self.colour(rng.standard_normal(shape)) for shape in shapes])

    def draw_approximately(self, rng: np.random.Generator, count: int) -> Array:
        """Draw from an approximation of N(0, Γ) that is accurate enough to build a preconditioner."""
        return self.draw(rng, count)

    def build_precision(self) -> Array:
        """Return a new dense array whose lower triangle holds Γ⁻¹."""
        whitening_transposed = self.whiten(np.eye(self.size))
        return whitening_transposed @ whitening_transposed.T

    def build_sparse_precision(self) -> SparseArray:
        """Return Γ⁻¹ as a sparse matrix. It is available if `nonzeros_per_row` is finite."""
        raise NotImplementedError

    def compute_variances(self) -> Array:
        """Return the diagonal of Γ."""
        return compute_squared_norms(self.colour_adjoint(np.eye(self.size)))


class DiagonalCovariance(Covariance):
    """The covariance of independent elements with the standard deviations `std`."""

    def __init__(self, std: Array) -> None:
        self.std = std
        self.size = len(std)
        # None unless all elements have the same standard deviation.
        self.common_std = float(std[0]) if std.min() == std.max() else None

    @override
    def whiten(self, x: Array) -> Array:
        return x / self.std

    @override
    def whiten_adjoint(self, w: Array) -> Array:
        return w / self.std

    @override
    def colour(self, z: Array) -> Array:
        return z * self.std

    @override
    def colour_adjoint(self, x: Array) -> Array:
        return x * self.std

    @property
    @override
    def log_determinant(self) -> float:
        return 2 * float(self.size * np.log(self.common_std) if self.common_std else np.log(self.std).sum())

    @property
    @override
    def cost_ns(self) -> float:
        return 2 * self.size

    @property
    @override
    def nonzeros_per_row(self) -> float:
        return 1

    @override
    def restrict_to_grid(self, shape: Shape) -> Covariance | None:
        return DiagonalCovariance(np.full(shape, self.common_std).ravel()) if self.common_std else None

    @override
    def solve(self, x: Array) -> Array:
        return x / self.common_std**2 if self.common_std else x / self.std**2

    @override
    def build_sparse_precision(self) -> SparseArray:
        return SelectionOperator(self.size, None, self.std**-2.0).to_sparse()

    @override
    def compute_variances(self) -> Array:
        return self.std**2


def build_asymmetry_error(matrix: Array, row: int, column: int) -> SpecError:
    """Return the error for a `matrix` whose entry at (`row`, `column`) differs from its transposed entry."""
    return SpecError(
        f"the matrix is not symmetric: element [{row}, {column}] is {matrix[row, column]:g} and [{column}, {row}] is "
        f"{matrix[column, row]:g}. Give the full symmetric matrix, not a triangle or a factor."
    )
