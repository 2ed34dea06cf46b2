"""A mixture distribution that approximates the posterior. It proposes points and shapes random-walk steps."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array, compute_squared_norms, iter_blocks
from bayescli.linalg.triangular import LowerTriangular, cholesky
from bayescli.solvers.mcmc.scale_matrices import DiagonalScale, ScaleMatrix, to_diagonal_scale

# In a refit, the current stds of a diagonal component count as this many draws.
DIAGONAL_PRIOR_COUNT = 3
# In a refit, this fraction of the draws is divided equally among the components, so that none loses all its weight.
UNIFORM_WEIGHT_FRACTION = 0.02
# Each half of a split component moves by about this Mahalanobis distance.
SPLIT_DISTANCE = 0.5
# More components than this, of up to this many elements, are processed in one batch and not in a loop.
MAX_LOOPED_COMPONENT_COUNT = 16
MAX_STACKED_SIZE = 64
# The number of elements in the temporary arrays of such a batch.
STACKED_BLOCK_SIZE = 2**17


@serialisable("mixture")
@dataclass(eq=False)
class Mixture:
    """A mixture whose components are Gaussian, except for a fraction that is Student's t.

    The heavy tails keep an independence sampler from sticking where the target's tails exceed a Gaussian's.
    """

    # Shaped (component,). They are normalised on construction.
    weights: Annotated[Array, Stored("weights")]
    # Shaped (component, element).
    means: Annotated[Array, Stored("means")]
    scale_matrices: Annotated[list[ScaleMatrix], Stored("scale_matrices")]
    student_fraction: Annotated[float, Stored("student_fraction")] = 0
    student_dof: Annotated[float, Stored("student_dof")] = 1

    def __post_init__(self) -> None:
        self.weights = self.weights / self.weights.sum()
        self.size = self.means.shape[1]
        self.component_count = len(self.scale_matrices)

    @staticmethod
    def from_gaussian(mean: Array, scale_matrix: ScaleMatrix) -> Mixture:
        """Return the mixture whose only component is a Gaussian."""
        return Mixture(np.ones(1), mean[None], [scale_matrix])

    @cached_property
    def _stacked_matrices(self) -> tuple[Array, Array] | None:
        """The scale matrices and their inverses, shaped (component, element, element), if batches are faster."""
        if self.component_count <= MAX_LOOPED_COMPONENT_COUNT or self.size > MAX_STACKED_SIZE:
            return None
        identity = np.eye(self.size)
        matrices = [scale_matrix.matvec(identity).T for scale_matrix in self.scale_matrices]
        return np.array(matrices), np.array([scale_matrix.solve(identity).T for scale_matrix in self.scale_matrices])

    @cached_property
    def _log_normalised_weights(self) -> Array:
        return np.log(self.weights) - [scale_matrix.log_determinant for scale_matrix in self.scale_matrices]

    def _with_components(self, weights: Array, means: Array, scale_matrices: list[ScaleMatrix]) -> Mixture:
        return Mixture(weights, means, scale_matrices, self.student_fraction, self.student_dof)

    def select_heaviest(self) -> Mixture:
        """Return the mixture that has only the component of greatest weight."""
        index = self.weights.argmax()
        return self._with_components(np.ones(1), self.means[[index]], [self.scale_matrices[index]])

    def to_diagonal(self) -> Mixture:
        """Return the mixture whose components have the same stds and no correlations."""
        return self._with_components(self.weights, self.means, list(map(to_diagonal_scale, self.scale_matrices)))

    def draw_steps(self, rng: np.random.Generator, count: int) -> Array:
        """Draw zero-mean Gaussian steps with the covariances of random components. The proposal is symmetric."""
        return self._colour(rng.standard_normal((count, self.size)), self._draw_components(rng, count))

    def draw(self, rng: np.random.Generator, count: int, components: Array | None = None) -> Array:
        """Draw `count` points, each from the corresponding index in `components` if that is set."""
        if components is None:
            components = self._draw_components(rng, count)
        white = rng.standard_normal((count, self.size))
        student_rows = np.flatnonzero(rng.random(count) < self.student_fraction)
        white[student_rows] *= np.sqrt(self.student_dof / rng.chisquare(self.student_dof, (student_rows.size, 1)))
        return self.means[components] + self._colour(white, components)

    def _draw_components(self, rng: np.random.Generator, count: int) -> Array:
        if self.component_count == 1:
            return np.zeros(1, int)
        return np.searchsorted(np.cumsum(self.weights[:-1]), rng.random(count))

    def _colour(self, white: Array, components: Array) -> Array:
        """Multiply each row of `white`, which may be overwritten, by the scale matrix of its component."""
        if self.component_count == 1:
            return self.scale_matrices[0].matvec(white)
        if self._stacked_matrices:
            for span in iter_blocks(len(white), self.size**2, STACKED_BLOCK_SIZE):
                white[span] = np.matvec(self._stacked_matrices[0][components[span]], white[span])
            return white
        for component, scale_matrix in enumerate(self.scale_matrices):
            members = np.flatnonzero(components == component)
            white[members] = scale_matrix.matvec(white[members])
        return white

    def compute_log_density(self, points: Array) -> Array:
        """Return the log-density, up to a constant that depends only on the size and on the Student parameters."""
        log_terms = self._compute_log_terms(points)
        if len(log_terms) == 1:
            return log_terms[0]
        maxima = log_terms.max(axis=0)
        return maxima + np.log(np.exp(log_terms - maxima).sum(axis=0))

    def _compute_log_terms(self, points: Array) -> Array:
        """Return the log of the weighted density of each component, shaped (component, point)."""
        size = self.size
        dof = self.student_dof
        squared_distances = self._compute_squared_distances(points)
        log_terms = -squared_distances / 2
        if self.student_fraction:
            log_normaliser = math.lgamma((dof + size) / 2) - math.lgamma(dof / 2) - size / 2 * math.log(dof / 2)
            log_odds = math.log(self.student_fraction / (1 - self.student_fraction))
            log_student = log_odds + log_normaliser - (dof + size) / 2 * np.log(1 + squared_distances / dof)
            log_terms = log_student + np.log(1 + np.exp(log_terms - log_student))
        return log_terms + self._log_normalised_weights[:, None]

    def _compute_squared_distances(self, points: Array) -> Array:
        """Return the squared Mahalanobis distances, shaped (component, point)."""
        if not self._stacked_matrices:
            components = zip(self.means, self.scale_matrices, strict=True)
            return np.array([compute_squared_norms(scale.solve(points - mean)) for mean, scale in components])
        inverses = self._stacked_matrices[1]
        squared_distances = np.empty((self.component_count, len(points)))
        for span in iter_blocks(len(points), self.means.size, STACKED_BLOCK_SIZE):
            squared_distances[:, span] = compute_squared_norms((points[span] - self.means[:, None]) @ inverses.mT)
        return squared_distances

    def refit(self, points: Array, ess: float, iteration_count: int) -> Mixture:
        """Return the mixture after EM iterations on `points`, whose effective sample size is `ess`.

        The current fit counts as a few more points, so that a component that no chain has visited is not lost.
        """
        fit = self
        for _ in range(iteration_count if self.component_count > 1 else 1):
            log_terms = fit._compute_log_terms(points)
            responsibilities = np.exp(log_terms - log_terms.max(axis=0))
            responsibilities *= ess / len(points) / responsibilities.sum(axis=0)
            counts = responsibilities.sum(axis=1)
            means = (responsibilities @ points + self.means) / (counts[:, None] + 1)
            scale_matrices = [
                _refit_scale_matrix(scale_matrix, points - means[index], responsibilities[index], counts[index])
                for index, scale_matrix in enumerate(self.scale_matrices)
            ]
            fit = self._with_components(counts + UNIFORM_WEIGHT_FRACTION * ess / len(counts), means, scale_matrices)
        return fit

    def split_components(self, rng: np.random.Generator) -> Mixture:
        """Split each component into two nearby ones, which `refit` can align with a curved or skewed density."""
        shifts = np.array(
            [
                scale_matrix.matvec(SPLIT_DISTANCE * rng.standard_normal(self.size) / np.sqrt(self.size))
                for scale_matrix in self.scale_matrices
            ]
        )
        means = np.vstack([self.means - shifts, self.means + shifts])
        return self._with_components(np.tile(self.weights, 2), means, 2 * self.scale_matrices)


def _refit_scale_matrix(current: ScaleMatrix, offsets: Array, weights: Array, total_weight: float) -> ScaleMatrix:
    """Fit the weighted covariance of `offsets`, shrunk toward `current`. A low-rank scale matrix is not refitted."""
    # In the whitened coordinates of the current fit, no precision is lost to units or to near-collinearity.
    white = current.solve(offsets) * np.sqrt(weights)[:, None]
    if isinstance(current, DiagonalScale):
        ratios = np.sqrt(
            (compute_squared_norms(white.T) + DIAGONAL_PRIOR_COUNT) / (total_weight + DIAGONAL_PRIOR_COUNT)
        )
        return DiagonalScale(current.stds * ratios)
    if not isinstance(current, LowerTriangular):
        return current
    prior_count = current.size + 2
    change = cholesky((white.T @ white + prior_count * np.eye(current.size)) / (total_weight + prior_count))
    return LowerTriangular(current.matrix @ change.matrix) if change else current
