"""The Laplace approximation in the hyperparameters, as a rule with two sigma points on each axis.

The density at those points tests the approximation and corrects its skew, as in INLA (Rue, Martino and Chopin, 2009).
"""

from functools import cached_property
from typing import override

import numpy as np

from bayescli.core.arrays import Array
from bayescli.inference.closed_form.hyperparameter_density import HyperparameterDensity
from bayescli.inference.closed_form.importance_rule import StudentProposal
from bayescli.inference.closed_form.quadrature import QuadratureRule

# The squared distance of the sigma points in std. It matches the fourth moment of a Gaussian, and is raised to the
# dimension where that is greater, so that the weight of the centre is not negative.
_MIN_SQUARED_RADIUS = 3
# The test passes if the rise of the energy to each sigma point is within this factor of the predicted rise, and the
# mean rise of each pair within the second factor. A plateau at a scale of 0 fails it unless its density is below 1e-4.
_MAX_RISE_RATIO = 1.6
_MAX_MEAN_RISE_RATIO = 1.25
# No hyperparameter may have a larger std in its logarithm, since a ridge would then bend between the sigma points.
_MAX_LOG_STD = 0.35
# The bounds of the `auto` values must be this many std from the centre.
_MIN_BOUND_STD_COUNT = 3
# The number of random points from which the moments and the quantiles of the unknown scales are computed.
_FINE_POINT_COUNT = 50_000


class LaplaceRule(QuadratureRule):
    """The centre, followed by the sigma points on the positive and then on the negative side of each axis."""

    may_have_heavy_tails = False

    def __init__(self, density: HyperparameterDensity, centre: Array, hessian: Array, rng: np.random.Generator) -> None:
        """`hessian` must be positive definite."""
        dimension = density.dimension
        self._density = density
        self._rng = rng
        self._squared_radius = max(_MIN_SQUARED_RADIUS, dimension)
        # The rows are steps of one std. The first is along the first coordinate, which may need no solve.
        self._axes = np.tril(np.linalg.inv(np.linalg.cholesky(hessian)))
        steps = np.sqrt(self._squared_radius) * self._axes
        self.centre = centre
        self.points = centre + np.vstack([np.zeros(dimension), steps, -steps])
        side_weights = np.full(2 * dimension, 0.5 / self._squared_radius)
        self.weights = np.append(1 - dimension / self._squared_radius, side_weights)
        self.figures = {"nodes": len(self.points)}
        # The std on the positive and on the negative side of each axis, in units of that axis.
        self._side_stds = np.ones((2, dimension))

    @cached_property
    def log_stds(self) -> Array:
        """The std of the logarithm of each hyperparameter of the model."""
        log_values = np.log(self._density.compute_values(self.points))
        return np.sqrt(self.weights @ (log_values - log_values[0]) ** 2)

    @property
    def is_within_bounds(self) -> bool:
        """Whether the bounds of the `auto` values cut off a negligible mass."""
        distances = self._density.compute_bound_distances(self.points)
        is_finite = np.isfinite(distances[:, 0])
        distances = distances.transpose(1, 0, 2)[:, is_finite]
        stds = np.sqrt(self.weights @ (distances - distances[0]) ** 2)
        return bool(np.all(distances[0] > _MIN_BOUND_STD_COUNT * stds))

    def correct_skew(self) -> bool:
        """Return whether the density passes the test at the sigma points, and if so weight them by it."""
        if np.linalg.norm(self._axes, axis=0).max() > _MAX_LOG_STD:
            return False
        energies = self._density.compute_energies(self.points)
        ratios = (energies[1:] - energies[0]).reshape(2, -1) / (self._squared_radius / 2)
        is_quadratic = np.all(abs(np.log(ratios)) < np.log(_MAX_RISE_RATIO)) and np.all(
            abs(np.log(ratios.mean(axis=0))) < np.log(_MAX_MEAN_RISE_RATIO)
        )
        if not (is_quadratic and self.is_within_bounds):
            return False
        # These weights give the mean of a density with a cubic term in its energy, to first order in that term.
        self.weights[1:] *= np.exp(_MIN_SQUARED_RADIUS / 2 * (1 - ratios)).ravel()
        self.weights /= self.weights.sum()
        self._side_stds = ratios**-0.5
        return True

    @override
    def explain_failure(self) -> None:
        """Return None, since a rule that fails its test is not used."""

    @override
    def propose(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        proposal = StudentProposal(self.weights @ self.points, self._axes.T @ self._axes)
        points = proposal.draw(rng, count)
        return points, proposal.compute_log_densities(points)

    @override
    def get_fine_points(self) -> tuple[Array, Array]:
        return self._split_normal_points, np.full(_FINE_POINT_COUNT, 1 / _FINE_POINT_COUNT)

    @cached_property
    def _split_normal_points(self) -> Array:
        """Draws whose density along each axis consists of two half Gaussians."""
        shape = (_FINE_POINT_COUNT, self._density.dimension)
        positive_stds, negative_stds = self._side_stds
        is_positive = self._rng.random(shape) < positive_stds / (positive_stds + negative_stds)
        scores = abs(self._rng.standard_normal(shape)) * np.where(is_positive, positive_stds, -negative_stds)
        return self.centre + scores @ self._axes
