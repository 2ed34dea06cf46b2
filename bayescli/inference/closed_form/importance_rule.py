"""Adaptive importance sampling of the hyperparameters, where they are too many for a lattice and not Gaussian.

Each point is weighted against the mixture of all proposals so far (Cornuet, Marin, Mira and Robert, 2012).
"""

from typing import override

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.inference.closed_form.hyperparameter_density import MIN_DECAY_RATE, HyperparameterDensity
from bayescli.inference.closed_form.quadrature import (
    FAILED_SOLVE_MESSAGE,
    NO_CONVERGENCE_MESSAGE,
    SLOW_DECAY_MESSAGE,
    QuadratureRule,
    bound_hessians,
    compute_variance_distances,
)

# The degrees of freedom of a proposal, whose tails are then heavier than any exponential tail of the density.
_PROPOSAL_DOF = 5
# A first proposal has at most this std in each direction, in log units.
_MAX_INITIAL_STD = 1.5
# The number of points that are drawn from each proposal, and the limit on the number of proposals.
BATCH_SIZE = 400
_MAX_PROPOSAL_COUNT = 25
# Sampling ends at the first effective sample size, and the check accepts the second. At the second, the mass of an
# interval for a scale has a standard error of 0.015, and that for any other quantity a far smaller one.
_TARGET_ESS = 800
_MIN_ESS = 200
# The solve may fail at no more than this fraction of the points.
_MAX_FAILURE_FRACTION = 0.02
# An adapted covariance counts the previous one as this many effective points.
_PREVIOUS_COVARIANCE_WEIGHT = 10


class StudentProposal:
    """A multivariate Student's t distribution."""

    def __init__(self, centre: Array, scale_matrix: Array) -> None:
        self.centre = centre
        self.scale_matrix = scale_matrix
        self._factor = np.linalg.cholesky(scale_matrix)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Return `count` independent points as rows."""
        radii = np.sqrt(_PROPOSAL_DOF / rng.chisquare(_PROPOSAL_DOF, (count, 1)))
        return self.centre + radii * rng.standard_normal((count, self.centre.size)) @ self._factor.T

    def compute_log_densities(self, points: Array) -> Array:
        """Return the log density at each row of `points`, up to a constant that depends only on the dimension."""
        squared_distances = compute_squared_norms(np.linalg.solve(self._factor, (points - self.centre).T).T)
        power = (_PROPOSAL_DOF + self.centre.size) / 2
        return -power * np.log1p(squared_distances / _PROPOSAL_DOF) - np.log(self._factor.diagonal()).sum()


class ImportanceRule(QuadratureRule):
    """Random points from one proposal at each mode, and then from proposals that match the weighted moments."""

    def __init__(self, density: HyperparameterDensity, rng: np.random.Generator) -> None:
        self._density = density
        self.centre = density.modes[0].point
        self._proposals = [
            StudentProposal(mode.point, np.linalg.inv(bound_hessians([mode], _MAX_INITIAL_STD)))
            for mode in density.modes
        ]
        points = np.vstack([proposal.draw(rng, BATCH_SIZE) for proposal in self._proposals])
        while True:
            energies = np.where(density.is_inside_bounds(points), density.compute_energies(points), np.inf)
            log_weights = np.nan_to_num(-energies - self._compute_log_densities(points), nan=-np.inf, neginf=-np.inf)
            weights = np.exp(log_weights - log_weights.max())
            weights /= weights.sum()
            # The points must represent the integrand of the variance as well as the density.
            targets = weights * np.exp(np.nan_to_num(compute_variance_distances(density, points), posinf=0))
            targets /= targets.sum()
            self._ess = float(1 / max(weights @ weights, targets @ targets))
            if self._ess >= _TARGET_ESS or len(self._proposals) >= _MAX_PROPOSAL_COUNT:
                break
            self._proposals.append(self._fit_proposal(points, targets))
            points = np.vstack([points, self._proposals[-1].draw(rng, BATCH_SIZE)])
        self._failure_fraction = float(np.isnan(energies).mean())
        self.points = points[weights > 0]
        self.weights = weights[weights > 0]
        self.figures = {"nodes": len(self.points), "ess": self._ess}

    @override
    def explain_failure(self) -> str | None:
        if any(tail.decay_rate < MIN_DECAY_RATE for tail in self._density.heavy_tails):
            return SLOW_DECAY_MESSAGE
        if self._failure_fraction > _MAX_FAILURE_FRACTION:
            return FAILED_SOLVE_MESSAGE
        return None if self._ess >= _MIN_ESS else NO_CONVERGENCE_MESSAGE

    @override
    def propose(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        choices = rng.integers(len(self._proposals), size=count)
        points = np.empty((count, self.centre.size))
        for index, proposal in enumerate(self._proposals):
            points[choices == index] = proposal.draw(rng, int(np.sum(choices == index)))
        return points, self._compute_log_densities(points)

    def _compute_log_densities(self, points: Array) -> Array:
        return np.logaddexp.reduce([proposal.compute_log_densities(points) for proposal in self._proposals])

    def _fit_proposal(self, points: Array, weights: Array) -> StudentProposal:
        """Return the proposal with the weighted moments of `points`, shrunk toward the last one if they are few."""
        centre = weights @ points
        covariance = (weights * (points - centre).T) @ (points - centre)
        fraction = _PREVIOUS_COVARIANCE_WEIGHT / (_PREVIOUS_COVARIANCE_WEIGHT + 1 / (weights @ weights))
        return StudentProposal(centre, fraction * self._proposals[-1].scale_matrix + (1 - fraction) * covariance)
