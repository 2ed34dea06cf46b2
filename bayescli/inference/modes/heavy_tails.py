"""A second descent for objectives with Student-t terms, which have many basins, and a merger of the two results.

A descent from the prior's centre may discard a true feature as outliers, and a heavy-tailed prior may keep it at 0.
The second descent starts from a least-squares fit to the data. Each connected patch in which the two results differ
then takes the values of the better one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

import numpy as np

from bayescli.core.arrays import Array, iter_slices
from bayescli.distributions.terms import build_residuals, has_heavy_tails, has_residual
from bayescli.geometry.domain import Domain
from bayescli.graph import Node
from bayescli.inference.task import Task
from bayescli.linalg.conjugate_gradients import solve_conjugate_gradients
from bayescli.linalg.jacobian import linearise
from bayescli.posterior.objective import Objective
from bayescli.solvers.preconditioners import estimate_unit_weights

# Conjugate-gradient iterations of the least-squares fit: so few that an ill-posed fit does not yet amplify the noise.
_FIT_ITERATION_COUNT = 12
# That fit stops early when the remaining decrease is below this fraction of the decrease so far.
_FIT_TOLERANCE = 1e-12
# Differences in energy: a decrease that justifies a third descent; a barrier that separates two basins; and an increase
# that the greater width of a basin may compensate for.
_MIN_ENERGY_DECREASE = 0.05
_MIN_BARRIER_HEIGHT = 1.0
_MAX_COMPETITIVE_ENERGY = 14.0
# The number of points between the two results at which the energy is compared, to tell whether they share a basin.
_SEGMENT_POINT_COUNT = 5
# The quadrature nodes along that segment. The gradient is steepest near its ends, so they are uniform in the logit.
_PATH_LOGITS = np.linspace(-14, 14, 49)
_PATH_FRACTIONS = 1 / (1 + np.exp(-_PATH_LOGITS))
_PATH_WEIGHTS = _PATH_FRACTIONS * (1 - _PATH_FRACTIONS) * np.gradient(_PATH_LOGITS)
# An element belongs to a patch if its distance exceeds this multiple of the median. That threshold is clipped to these
# fractions of the maximum.
_PATCH_MEDIAN_FACTOR = 10
_MIN_PATCH_FRACTION = 1e-3
_MAX_PATCH_FRACTION = 0.1


class DescentResult(Protocol):
    """The end of a descent."""

    @property
    def point(self) -> Array:
        """The final coordinates."""

    @property
    def value(self) -> float:
        """The objective at `point`."""


@dataclass
class BasinComparison[T: DescentResult]:
    """The best of several descents, and the change in energy between the end points of the first two."""

    best: T
    # Those end points, shaped (2, size), or None if no second basin was found.
    end_points: Array | None = None
    # The indices of the elements that differ between them.
    indices: Array = field(default_factory=lambda: np.zeros(0, int))
    # The cumulative change in energy along the path that is attributed to each, shaped (quadrature node, index).
    energy_changes: Array = field(default_factory=lambda: np.zeros((0, 0)))

    def find_alternative_point(self) -> Array | None:
        """Return the best point with each patch that has a nearly as good second basin moved there, if any has one."""
        if self.end_points is None:
            return None
        origin, destination = self.end_points
        total_changes = self.energy_changes[-1]
        has_barrier = self.energy_changes.max(axis=0) > np.maximum(total_changes, 0) + _MIN_BARRIER_HEIGHT
        is_ambiguous = (abs(total_changes) < _MAX_COMPETITIVE_ENERGY) & has_barrier
        if not is_ambiguous.any():
            return None
        point = self.best.point
        other_basin = np.where(abs(destination - point) > abs(origin - point), destination, origin)
        return np.where(np.bincount(self.indices, is_ambiguous, point.size), other_basin, point)


def compare_basins[T: DescentResult](
    task: Task, objective: Objective, domains: Sequence[Domain], start: Array, descend: Callable[[Array], T]
) -> BasinComparison[T]:
    """Call `descend` from `start` and, if `objective` has heavy tails, from a fit to the data and from their merger."""
    best = descend(start)
    likelihood_keys = {term.key for term in task.posterior.likelihood}
    likelihood = [term for term in objective.terms if term.key in likelihood_keys and has_residual(term)]
    if objective.uses_black_box or not (likelihood and has_heavy_tails(objective.terms)):
        return BasinComparison(best)
    fitted_point = _fit_least_squares(objective, build_residuals(likelihood), best.point, domains)
    if not np.isfinite(objective.evaluate(fitted_point[None])[0]):
        return BasinComparison(best)
    return merge_basins(objective, domains, [best, descend(fitted_point)], descend)


def merge_basins[T: DescentResult](
    objective: Objective, domains: Sequence[Domain], pair: Sequence[T], descend: Callable[[Array], T]
) -> BasinComparison[T]:
    """Compare a `pair` of results, and call `descend` from the point that has the better values in each patch."""
    best, other = sorted(pair, key=attrgetter("value"))
    origin = best.point
    destination = other.point
    if np.ptp(objective.evaluate(np.linspace(origin, destination, _SEGMENT_POINT_COUNT))) < _MIN_ENERGY_DECREASE:
        return BasinComparison(best)
    labels = label_patches(abs(destination - origin), domains)
    indices = np.flatnonzero(labels)
    element_profiles = integrate_energy_contributions(objective, origin, destination, indices)
    patch_profiles = np.array([np.bincount(labels[indices], row)[labels[indices]] for row in element_profiles])

    def merge(profiles: Array) -> Array:
        is_improvement = profiles[-1] < -_MIN_ENERGY_DECREASE
        return np.where(np.bincount(indices, is_improvement, origin.size), destination, origin)

    # The elements of a patch must move jointly, unless they are only weakly coupled.
    profiles = min(patch_profiles, element_profiles, key=lambda option: objective.evaluate(merge(option)[None])[0])
    if (profiles[-1] < -_MIN_ENERGY_DECREASE).any():
        best = min(best, descend(merge(profiles)), key=attrgetter("value"))
    return BasinComparison(best, np.array([origin, destination]), indices, profiles)


def _fit_least_squares(objective: Objective, residuals: Node, point: Array, domains: Sequence[Domain]) -> Array:
    """Return `point` after a truncated Gauss-Newton step on the sum of squares of `residuals`, within the bounds."""
    values, jacobian = linearise(residuals, objective.x, point)
    is_free = objective.lower < objective.upper
    weights = estimate_unit_weights(jacobian, domains)
    step = solve_conjugate_gradients(
        lambda rows: is_free * jacobian.rmatvec(jacobian.matvec(rows)),
        lambda rows: weights * rows,
        -is_free.astype(float) * jacobian.rmatvec(values[None]),
        lambda _, remaining_decrease, total_decrease: remaining_decrease < _FIT_TOLERANCE * total_decrease,
        _FIT_ITERATION_COUNT,
    ).solution[0]
    return np.clip(point + step, objective.lower, objective.upper)


def label_patches(distances: Array, domains: Sequence[Domain]) -> Array:
    """Return a positive label for each connected group of elements with large `distances`, and 0 for the others."""
    from scipy import ndimage

    labels = np.zeros(distances.size, int)
    for domain, span in zip(domains, iter_slices(domain.size for domain in domains), strict=True):
        field_distances = distances[span]
        threshold = np.clip(
            _PATCH_MEDIAN_FACTOR * np.median(field_distances),
            _MIN_PATCH_FRACTION * field_distances.max(),
            _MAX_PATCH_FRACTION * field_distances.max(),
        )
        field_labels = ndimage.label((field_distances > threshold).reshape(domain.grid_shape or domain.size))[0].ravel()
        labels[span] = np.where(field_labels, field_labels + labels.max(), 0)
    return labels


def integrate_energy_contributions(objective: Objective, origin: Array, destination: Array, indices: Array) -> Array:
    """Return the contribution of each element at `indices` to the change in energy along a straight path.

    The result is cumulative and shaped (quadrature node, index). One pass along the path serves all elements.
    """
    step = destination - origin
    gradients = [
        objective.evaluate_with_gradients((origin + fraction * step)[None])[1][0, indices]
        for fraction in _PATH_FRACTIONS
    ]
    return np.cumsum(np.nan_to_num(gradients) * step[indices] * _PATH_WEIGHTS[:, None], axis=0)
