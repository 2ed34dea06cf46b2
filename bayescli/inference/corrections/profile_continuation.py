"""The search for limits by continuation along the profile, which allows for bounds, plateaus and nonsmooth terms.

Each trial minimises the energy plus a stiff quadratic penalty on the distance of the quantity from a target. Any such
minimum lies on the profile, even if it misses the target. The targets follow a safeguarded secant method on the signed
root of the deviance, which is nearly linear in the quantity (Bates and Watts, 1988, chapter 6).
"""

import numpy as np

from bayescli.core.arrays import EPSILON, Array
from bayescli.inference.corrections.profile_region import ConfidenceRegions, Limits, LimitSearches, ProfiledQuantity
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.levenberg_marquardt import LevenbergMarquardt

_MAX_TRIAL_COUNT = 80
# The iteration limit of the descent in one trial, and its tolerance in normalised energy.
_MAX_ITERATIONS = 60
_DESCENT_TOLERANCE = 1e-6
# The width of the penalty relative to the step. A trial then ends within 0.1% of the step from its target.
_PENALTY_WIDTH_FRACTION = 0.01
# A trial has stalled if it covers less than this fraction of its step: the quantity is near its greatest value.
_STALLED_STEP_FRACTION = 0.5
# The next trial then has a penalty that is narrower by this factor. That reveals a limit that is tiny beside the step.
_STALLED_WIDTH_FACTOR = 0.03
_MAX_STALL_COUNT = 4
# A limit is found if the signed root is this close to the critical value, and the secant step to it is below this
# fraction of the distance from the estimate.
_ROOT_TOLERANCE = 0.01
_RELATIVE_LIMIT_TOLERANCE = 2e-3
# A bracket below this fraction of the distance contains a discontinuity, such as the edge of the model's domain.
_MIN_RELATIVE_BRACKET = 1e-7
# Until there is a bracket, a step is at most this multiple of the distance that has been covered.
_MAX_STEP_GROWTH = 3
# A trial beyond the region may have ended in a poor local minimum. It is repeated from the nearer start once its
# bracket has shrunk to this fraction.
_RETRIAL_BRACKET_FRACTION = 0.1
# A limit is infinite if the region extends beyond this many first steps. A black box is not called as far out.
_MAX_DISTANCE_RATIO = 1e6
_MAX_BLACK_BOX_DISTANCE_RATIO = 1e3
# In stds. A descent is blocked if it ends this close to a point at which the energy is undefined. The limit is then
# unknown, or infinite if the search has covered this many first steps, since models fail at extreme values.
_EDGE_DISTANCE = 1e-4
_BLOCKED_DISTANCE_RATIO = 100
# A quantity diverges at the end of a search if its increments between these fractions of the way back to the estimate
# shrink by less than the given ratio, as for a logarithm or a pole. They must exceed this fraction of a first step.
_DIVERGENCE_FRACTIONS = np.array([1e-3, 1e-5, 1e-7])
_MIN_DIVERGENT_INCREMENT_RATIO = 0.9
_MIN_DIVERGENT_INCREMENT = 1e-3
# A normalised energy below minus this shows that the estimate is not the minimum.
MIN_IMPROVEMENT = 0.01


class _PenalisedObjective:
    """The normalised energy plus ((signed element - target) / width)**2 / 2, with a target for each of `searches`.

    The last coordinate of a point is the index of its search.
    """

    is_quadratic = False

    def __init__(
        self,
        objective: Objective,
        regions: ConfidenceRegions,
        quantity: ProfiledQuantity,
        searches: LimitSearches,
        targets: Array,
        widths: Array,
    ) -> None:
        self._objective = objective
        self._regions = regions
        self._quantity = quantity
        self._searches = searches
        self._targets = targets
        self._widths = widths
        self._variances = regions.variances[searches.problems]
        # For each search, the last point at which the energy was undefined.
        self.undefined_points = np.full((len(searches), objective.size), np.nan)
        self.lower = np.append(objective.lower, -np.inf)
        self.upper = np.append(objective.upper, np.inf)
        self.is_bounded = objective.is_bounded
        self.uses_black_box = objective.uses_black_box
        self.resolution = objective.resolution
        self.numerical_error = objective.numerical_error

    def prefetch(self, points: Array) -> None:
        self._objective.prefetch(points[..., :-1])

    def evaluate(self, points: Array) -> Array:
        coordinates, indices = _split_indices(points)
        values = self._quantity.evaluate_elements(self._searches.select(indices), coordinates)
        energies = self._objective.evaluate(coordinates)
        self._record_undefined_points(indices, coordinates, energies)
        return self._add_penalties(indices, energies, values)

    def evaluate_with_gradients(self, points: Array) -> tuple[Array, Array]:
        coordinates, indices = _split_indices(points)
        energies, energy_gradients = self._objective.evaluate_with_gradients(coordinates)
        self._record_undefined_points(indices, coordinates, energies)
        values, value_gradients = self._quantity.differentiate_elements(self._searches.select(indices), coordinates)
        widths = self._widths[indices, None]
        residuals = (values - self._targets[indices])[:, None] / widths
        gradients = np.zeros(points.shape)
        gradients[:, :-1] = energy_gradients / self._variances[indices, None] + residuals * (value_gradients / widths)
        return self._add_penalties(indices, energies, values), gradients

    def compute_hessians(self, points: Array, exact: bool) -> Array:
        coordinates, indices = _split_indices(points)
        _, value_gradients = self._quantity.differentiate_elements(self._searches.select(indices), coordinates)
        jacobians = value_gradients / self._widths[indices, None]
        hessians = np.zeros((*points.shape, points.shape[1]))
        hessians[:, :-1, :-1] = self._objective.compute_hessians(coordinates, exact)
        hessians /= self._variances[indices, None, None]
        hessians[:, :-1, :-1] += jacobians[:, :, None] * jacobians[:, None]
        return hessians

    def estimate_black_box_error(self, points: Array) -> Array:
        coordinates, indices = _split_indices(points)
        return self._objective.estimate_black_box_error(coordinates) / self._variances[indices]

    def estimate_rounding_error(self, points: Array) -> Array:
        coordinates, indices = _split_indices(points)
        return self._objective.estimate_rounding_error(coordinates) / self._variances[indices]

    def _record_undefined_points(self, indices: Array, coordinates: Array, energies: Array) -> None:
        is_undefined = np.isinf(energies) & np.isfinite(coordinates).all(axis=1)
        self.undefined_points[indices[is_undefined]] = coordinates[is_undefined]

    def _add_penalties(self, indices: Array, energies: Array, values: Array) -> Array:
        totals = self._regions.normalise_energies(self._searches.problems[indices], energies)
        totals += ((values - self._targets[indices]) / self._widths[indices]) ** 2 / 2
        return np.where(np.isfinite(totals), totals, np.inf)


def _split_indices(points: Array) -> tuple[Array, Array]:
    return points[:, :-1], np.nan_to_num(points[:, -1]).astype(int)


class ProfileContinuation:
    """Follows the profile of each of `searches` outward from its row of `starts`, which is within the region.

    `first_steps` are the changes of the quantity in the first trials. Each array has an entry for each search.
    """

    def __init__(
        self,
        regions: ConfidenceRegions,
        quantity: ProfiledQuantity,
        searches: LimitSearches,
        starts: Array,
        first_steps: Array,
    ) -> None:
        count = len(searches)
        self._regions = regions
        self._quantity = quantity
        self._searches = searches
        self._critical_values = regions.critical_values[searches.problems]
        self._start_values = quantity.evaluate_elements(searches, starts)
        self._estimates = quantity.evaluate_elements(searches, regions.points[searches.problems])
        distance_ratio = _MAX_BLACK_BOX_DISTANCE_RATIO if regions.objective.uses_black_box else _MAX_DISTANCE_RATIO
        self._max_distances = distance_ratio * first_steps
        # The outermost point within the region, and the derivative of the path there with respect to the quantity.
        self._limits = Limits(np.full(count, np.nan), starts.copy(), np.zeros(count))
        self._inner_values = self._start_values.copy()
        self._tangents = np.zeros(starts.shape)
        # The innermost value beyond the region, and the length of the bracket when it was found.
        self._outer_values = np.full(count, np.inf)
        self._initial_brackets = np.full(count, np.inf)
        # The value and the signed root of the last trial.
        self._last_values = self._start_values.copy()
        self._last_roots = np.zeros(count)
        self._first_steps = first_steps
        self._steps = first_steps.copy()
        self._is_running = np.ones(count, bool)
        self._stall_counts = np.zeros(count)
        # The number of iterations of all descents so far.
        self.iteration_count = 0

    def run(self) -> Limits:
        """Return the limits. A search that finds a better minimum ends there, with a negative energy."""
        indices = np.arange(len(self._searches))
        for _ in range(_MAX_TRIAL_COUNT):
            if not indices.size:
                break
            self._process_trials(indices, *self._minimise(indices))
            indices = np.flatnonzero(self._is_running)
        self._limits.values[self._find_divergent()] = np.inf
        return self._limits

    def _find_divergent(self) -> Array:
        """Return the indices of the searches that ended at a singularity of the quantity, such as log(x) at 0."""
        regions = self._regions
        has_reached_threshold = self._limits.energies > (self._critical_values - _ROOT_TOLERANCE) ** 2 / 2
        indices = np.flatnonzero(~has_reached_threshold & ~np.isinf(self._limits.values))
        searches = self._searches.select(indices)
        points = self._limits.points[indices]
        # A bound that has been reached with a finite value is not the singularity.
        is_on_bound = (points <= regions.objective.lower) | (points >= regions.objective.upper)
        offsets = np.where(is_on_bound, 0, regions.points[searches.problems] - points)
        values = [
            self._quantity.evaluate_elements(searches, points + fraction * offsets)
            for fraction in _DIVERGENCE_FRACTIONS
        ]
        outer_increments, inner_increments = np.diff(values, axis=0)
        is_significant = outer_increments > _MIN_DIVERGENT_INCREMENT * self._first_steps[indices]
        return indices[is_significant & (inner_increments > _MIN_DIVERGENT_INCREMENT_RATIO * outer_increments)]

    def _minimise(self, indices: Array) -> tuple[Array, Array]:
        """Return the point on the profile that the next step of each of the searches `indices` leads to.

        The second result marks the descents that the edge of the objective's domain has blocked.
        """
        regions = self._regions
        steps = self._steps[indices]
        targets = self._inner_values[indices] + steps
        widths = _PENALTY_WIDTH_FRACTION * steps * _STALLED_WIDTH_FACTOR ** self._stall_counts[indices]
        searches = self._searches.select(indices)
        objectives = [
            _PenalisedObjective(objective, regions, self._quantity, searches, targets, widths)
            for objective in regions.smoothed_objectives or (regions.objective,)
        ]
        points = np.column_stack([self._limits.points[indices], np.arange(indices.size)])
        if self._tangents[indices].any():
            extrapolated = points + np.pad(steps[:, None] * self._tangents[indices], [(0, 0), (0, 1)])
            extrapolated = np.clip(extrapolated, objectives[0].lower, objectives[0].upper)
            is_better = objectives[0].evaluate(extrapolated) < objectives[0].evaluate(points)
            points[is_better] = extrapolated[is_better]
        for objective in objectives:
            descent = LevenbergMarquardt(objective, points, use_exact_hessian=False, tolerance=_DESCENT_TOLERANCE)
            points = descent.run(_MAX_ITERATIONS).points
            self.iteration_count += int(descent.iteration_counts.sum())
        points = points[:, :-1]
        undefined_points = objectives[-1].undefined_points
        is_blocked = (abs(undefined_points - points) < _EDGE_DISTANCE * regions.stds[searches.problems]).all(axis=1)
        # A descent can follow an edge that is a bound, and a single coordinate leaves nothing to adjust.
        is_on_bound = (undefined_points <= regions.objective.lower) | (undefined_points >= regions.objective.upper)
        is_blocked &= ~(is_on_bound & (undefined_points != points)).any(axis=1) & (regions.axes.shape[1] > 1)
        return points, is_blocked | ~np.isfinite(descent.values)

    def _process_trials(self, indices: Array, points: Array, is_blocked: Array) -> None:
        """Update the brackets of the searches `indices` with the trials `points`, and end or continue each."""
        searches = self._searches.select(indices)
        critical_values = self._critical_values[indices]
        values = self._quantity.evaluate_elements(searches, points)
        energies = self._regions.normalise_energies(searches.problems, self._regions.objective.evaluate(points))
        roots = np.sqrt(2 * np.maximum(energies, 0))
        is_inside = roots <= critical_values
        advances = values - self._inner_values[indices]
        has_stalled = is_inside & ~(advances >= _STALLED_STEP_FRACTION * self._steps[indices])
        self._stall_counts[indices] = np.where(has_stalled, self._stall_counts[indices] + 1, 0)
        self._update_brackets(indices, points, values, energies, is_inside, has_stalled)

        root_changes = roots - self._last_roots[indices]
        slopes = root_changes / (values - self._last_values[indices])
        secant_values = np.where(slopes > 0, values + (critical_values - roots) / slopes, np.inf)
        self._last_values[indices] = values
        self._last_roots[indices] = roots

        inner_values = self._inner_values[indices]
        distances = abs(values - self._estimates[indices])
        brackets = self._outer_values[indices] - inner_values
        has_converged = (abs(roots - critical_values) < _ROOT_TOLERANCE) & (
            abs(secant_values - values) <= _RELATIVE_LIMIT_TOLERANCE * distances
        )
        is_discontinuous = ~is_inside & (brackets <= _MIN_RELATIVE_BRACKET * distances + 4 * EPSILON * abs(values))
        is_greatest = (self._stall_counts[indices] > 1) & (abs(root_changes) < _ROOT_TOLERANCE)
        is_greatest |= self._stall_counts[indices] >= _MAX_STALL_COUNT
        extents = values - np.maximum(self._start_values, self._estimates)[indices]
        is_unbounded = np.isinf(brackets) & (extents > self._max_distances[indices])
        self._limits.values[indices] = np.select(
            [is_greatest | is_discontinuous, has_converged & ~has_stalled, is_unbounded],
            [inner_values, secant_values, np.inf],
            np.nan,
        )
        # At the edge of the domain, a descent cannot adjust the other coordinates, so the limit may lie further out.
        is_remote = extents > _BLOCKED_DISTANCE_RATIO * self._first_steps[indices]
        has_ended = ~np.isnan(self._limits.values[indices])
        self._limits.values[indices[is_blocked & has_ended]] = np.where(is_remote, np.inf, np.nan)[
            is_blocked & has_ended
        ]
        self._is_running[indices] = ~has_ended & (self._limits.energies[indices] > -MIN_IMPROVEMENT)
        self._steps[indices] = np.where(has_stalled, self._steps[indices], self._choose_steps(indices, secant_values))

    def _update_brackets(
        self, indices: Array, points: Array, values: Array, energies: Array, is_inside: Array, has_stalled: Array
    ) -> None:
        advances = values - self._inner_values[indices]
        has_advanced = is_inside & ((advances >= 0) | (energies < -MIN_IMPROVEMENT))
        inner = indices[has_advanced]
        tangents = (points - self._limits.points[indices]) / advances[:, None]
        self._tangents[inner] = np.where(has_stalled[:, None], 0, tangents)[has_advanced]
        self._limits.points[inner] = points[has_advanced]
        self._limits.energies[inner] = energies[has_advanced]
        self._inner_values[inner] = values[has_advanced]
        is_refuted = is_inside & (self._outer_values[indices] - values < _PENALTY_WIDTH_FRACTION * advances)
        self._outer_values[indices[is_refuted]] = np.inf
        outer = indices[~is_inside]
        self._outer_values[outer] = values[~is_inside]
        self._initial_brackets[outer] = advances[~is_inside]

    def _choose_steps(self, indices: Array, secant_values: Array) -> Array:
        """Return the steps from the inner values: the secant method's, within the bracket or the growth limit."""
        inner_values = self._inner_values[indices]
        brackets = self._outer_values[indices] - inner_values
        steps = secant_values - inner_values
        max_steps = _MAX_STEP_GROWTH * (inner_values - self._start_values[indices])
        open_steps = np.where((steps > 0) & (steps < max_steps), steps, max_steps)
        needs_retrial = brackets < _RETRIAL_BRACKET_FRACTION * self._initial_brackets[indices]
        fallback_steps = np.where(needs_retrial, brackets, brackets / 2)
        bracketed_steps = np.where((steps > 0) & (steps < brackets), steps, fallback_steps)
        return np.where(np.isinf(brackets), open_steps, bracketed_steps)
