"""Metrics for the primal step of a splitting method.

A metric M is cheap to invert and bounds the sum of s A'A over the split terms, where s is a term's dual step size and
A its operator. If M equals that sum the method is ADMM, and if M is diagonal it is the preconditioned primal-dual
method of Pock and Chambolle (2011).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import override

import numpy as np

from bayescli.core.arrays import Array
from bayescli.geometry.domain import Domain, get_single_grid_shape
from bayescli.linalg.bases import Basis, CosineBasis, FourierBasis
from bayescli.linalg.operators import LinearOperator
from bayescli.linalg.triangular import build_cholesky_solver, symmetrise_lower
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.solvers.preconditioners import MIN_TRANSFORMED_SIZE, BlockBasis

# In elements. Up to this size the metric is a dense matrix.
MAX_DENSE_METRIC_SIZE = 600
# Relative to the diagonal. The first is above the rounding error of a Gram matrix of the largest dense size.
_RIDGES = (1e-11, 1e-8, 1e-4)
# No entry of a diagonal metric is below this fraction of the largest one of the same unknown.
_MIN_RELATIVE_DIAGONAL = 1e-14
# The numbers of power iterations that estimate the inflation of a diagonal metric, at first and after each update.
_INITIAL_POWER_ITERATIONS = 20
_UPDATE_POWER_ITERATIONS = 8
# The norm of the noise that is added to the unit vector in each of them, so that no direction dies out.
_POWER_ITERATION_NOISE = 0.01
# The safety factors on an inflation that the power iteration estimated, and on one that a step revealed.
_ESTIMATED_INFLATION_MARGIN = 1.1
_OBSERVED_INFLATION_MARGIN = 1.2


class SplittingMetric(ABC):
    """A metric M that also absorbs some Gaussian terms, whose precision is then part of the matrix that it inverts.

    The state is the primal point in the coordinates in which the metric works.
    """

    name: str
    absorbed_terms: list[ResidualBlock]

    @property
    def is_exact(self) -> bool:
        """Whether M equals the sum of s A'A, so that no other metric allows longer steps."""
        return True

    @property
    def mean_log_eigenvalue(self) -> float:
        """A score by which alternative metrics are compared. A smaller one allows longer steps."""
        return 0

    @abstractmethod
    def set_operators(self, matrices: Sequence[LinearOperator]) -> None:
        """Prepare for split terms with the operators `matrices`."""

    @abstractmethod
    def set_dual_steps(self, dual_steps: Array) -> None:
        """Update M for the dual step size of each split term."""

    @abstractmethod
    def compute_step(self, state: Array, dual_gradient: Array) -> tuple[Array, Array]:
        """Return the step in the state and in the point, where `dual_gradient` is the sum of A' y over the terms."""

    def to_state(self, point: Array) -> Array:
        """Return a new array with the state that represents `point`."""
        return point.copy()

    def compute_term_norms(self, state_change: Array) -> Array | None:
        """Return the norm of `state_change` under each term's part of M, or None if that part is its A'A."""
        return None

    def ensure_bound(self, state_change: Array, squared_norm: float) -> None:  # noqa: B027
        """Inflate M if it underestimates `squared_norm`, the sum of s |A x|**2 for the step `state_change`."""


class DenseMetric(SplittingMetric):
    """The exact sum of s A'A, factorised by Cholesky. It absorbs every Gaussian term."""

    name = "Cholesky"

    def __init__(self, gaussian_terms: Sequence[ResidualBlock], size: int) -> None:
        self.absorbed_terms = list(gaussian_terms)
        system = LinearGaussianSystem(list(gaussian_terms), [], size)
        self._precision = symmetrise_lower(system.build_precision())
        self._rhs = system.compute_negative_gradient(np.zeros(size))

    @override
    def set_operators(self, matrices: Sequence[LinearOperator]) -> None:
        dense_matrices = (matrix.to_dense() for matrix in matrices)
        self._grams = np.array([matrix.T @ matrix for matrix in dense_matrices]).reshape(-1, *self._precision.shape)

    @override
    def set_dual_steps(self, dual_steps: Array) -> None:
        matrix = self._precision + np.tensordot(dual_steps, self._grams, 1)
        self._scales = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
        self._solve = _build_ridge_solver(matrix / np.outer(self._scales, self._scales))

    @override
    def compute_step(self, state: Array, dual_gradient: Array) -> tuple[Array, Array]:
        step = self._solve((self._rhs - self._precision @ state - dual_gradient) / self._scales) / self._scales
        return step, step


def _build_ridge_solver(matrix: Array) -> Callable[[Array], Array]:
    """Return a solver for `matrix` plus the smallest ridge at which it factorises. `matrix` has a unit diagonal.

    A larger metric only shortens the steps. The last resort, the size times the identity, bounds any such matrix.
    """
    size = len(matrix)
    for ridge in _RIDGES:
        with suppress(np.linalg.LinAlgError):
            return build_cholesky_solver(matrix + ridge * np.eye(size))
    return lambda vector: vector / size


class SpectralMetric(SplittingMetric):
    """A metric that is diagonal in a basis. It absorbs the Gaussian terms that the basis diagonalises.

    For any operator that the basis does not diagonalise, the diagonal of A'A is estimated from random probes. M is
    then inflated until it bounds the true sum.
    """

    def __init__(
        self,
        basis_class: type[Basis],
        gaussian_terms: Sequence[ResidualBlock],
        domains: Sequence[Domain],
        rng: np.random.Generator,
    ) -> None:
        self.name = f"the {basis_class.name} basis"
        self._rng = rng
        self._block_basis = BlockBasis(basis_class, domains)
        size = self._block_basis.size
        shape = get_single_grid_shape(domains)
        self._basis = basis_class(shape) if shape is not None and size >= MIN_TRANSFORMED_SIZE else self._block_basis
        self.absorbed_terms = []
        self._precision = np.zeros(size)
        for term in gaussian_terms:
            spectrum = None if shape is None else term.get_spectrum(self._basis)
            if spectrum is not None:
                self.absorbed_terms.append(term)
                self._precision += np.asarray(spectrum) / term.scale**2
        absorbed_system = LinearGaussianSystem(self.absorbed_terms, [], size)
        self._rhs = self._basis.analyse(absorbed_system.compute_negative_gradient(np.zeros(size)))
        self._eigenvector = rng.standard_normal(size)
        # The operators that are not diagonal in the basis, by their index among the split terms.
        self._nondiagonal_matrices: dict[int, LinearOperator] = {}

    @property
    @override
    def is_exact(self) -> bool:
        return not self._nondiagonal_matrices

    @property
    @override
    def mean_log_eigenvalue(self) -> float:
        return -float(np.log(self._inverse_diagonal).mean())

    @override
    def set_operators(self, matrices: Sequence[LinearOperator]) -> None:
        self._term_diagonals = np.empty((len(matrices), self._block_basis.size))
        self._nondiagonal_matrices = {}
        for index, matrix in enumerate(matrices):
            diagonal = matrix.get_spectrum(self._basis)
            if diagonal is None:
                self._nondiagonal_matrices[index] = matrix
                diagonal = self._block_basis.estimate_diagonal(partial(self._draw_probe, matrix))
            self._term_diagonals[index] = diagonal
        self._power_iteration_count = _INITIAL_POWER_ITERATIONS

    @override
    def set_dual_steps(self, dual_steps: Array) -> None:
        # The absorbed terms also damp the step, by half of their curvature.
        diagonal = dual_steps @ self._term_diagonals + self._precision / 2
        self._diagonal = np.maximum(diagonal, _MIN_RELATIVE_DIAGONAL * self._block_basis.compute_block_maxima(diagonal))
        self._set_inflation(1 if self.is_exact else max(self._estimate_inflation(dual_steps), 1))
        self._power_iteration_count = _UPDATE_POWER_ITERATIONS

    @override
    def compute_step(self, state: Array, dual_gradient: Array) -> tuple[Array, Array]:
        step = self._rhs - self._basis.analyse(dual_gradient)
        if self.absorbed_terms:
            step -= self._precision * state
        step *= self._inverse_diagonal
        return step, self._basis.synthesise(step)

    @override
    def to_state(self, point: Array) -> Array:
        return self._basis.analyse(point).copy()

    @override
    def compute_term_norms(self, state_change: Array) -> Array | None:
        return None if self.is_exact else np.sqrt(self._inflation * self._term_diagonals @ state_change**2)

    @override
    def ensure_bound(self, state_change: Array, squared_norm: float) -> None:
        if not self._nondiagonal_matrices:
            return
        # The power iteration can miss a direction, which then grows until it dominates the steps.
        inflation = squared_norm / (self._diagonal @ state_change**2)
        if inflation > self._inflation:
            direction = np.sqrt(self._diagonal) * state_change
            self._eigenvector = direction / np.linalg.norm(direction)
            self._set_inflation(_OBSERVED_INFLATION_MARGIN * inflation)

    def _draw_probe(self, matrix: LinearOperator) -> Array:
        return matrix.rmatvec(self._rng.choice([-1.0, 1.0], matrix.shape[0]))

    def _set_inflation(self, inflation: float) -> None:
        self._inflation = inflation
        self._inverse_diagonal = 1 / (inflation * self._diagonal + self._precision / 2)

    def _estimate_inflation(self, dual_steps: Array) -> float:
        """Return the largest eigenvalue of the true sum relative to its diagonal, by power iteration, with a margin."""
        is_nondiagonal = np.isin(np.arange(len(dual_steps)), list(self._nondiagonal_matrices))
        exact_part = np.where(is_nondiagonal, 0, dual_steps) @ self._term_diagonals + self._precision / 2
        scales = self._diagonal**-0.5
        for _ in range(self._power_iteration_count):
            point = self._basis.synthesise(scales * self._eigenvector)
            products = (
                dual_steps[index] * matrix.rmatvec(matrix.matvec(point))
                for index, matrix in self._nondiagonal_matrices.items()
            )
            image = scales * self._basis.analyse(np.asarray(sum(products)))
            image += exact_part / self._diagonal * self._eigenvector
            eigenvalue = float(np.linalg.norm(image) / np.linalg.norm(self._eigenvector))
            noise = _POWER_ITERATION_NOISE * self._rng.standard_normal(image.size) / image.size**0.5
            self._eigenvector = image / np.linalg.norm(image) + noise
        return _ESTIMATED_INFLATION_MARGIN * eigenvalue


def build_candidate_metrics(
    gaussian_terms: Sequence[ResidualBlock], domains: Sequence[Domain], size: int, rng: np.random.Generator
) -> list[SplittingMetric]:
    """Return the metrics to compare: a dense one if small, a Fourier one if periodic, or else cosine and identity."""
    if size <= MAX_DENSE_METRIC_SIZE:
        return [DenseMetric(gaussian_terms, size)]
    shape = get_single_grid_shape(domains)
    is_periodic = shape is not None and any(
        term.covariance.nonzeros_per_row > 1 and term.get_spectrum(FourierBasis(shape)) is not None
        for term in gaussian_terms
    )
    basis_classes = [FourierBasis] if is_periodic else [CosineBasis, Basis]
    return [SpectralMetric(basis_class, gaussian_terms, domains, rng) for basis_class in basis_classes]
