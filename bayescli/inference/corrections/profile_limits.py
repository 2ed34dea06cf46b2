"""The profile-likelihood intervals of one vector quantity, for a batch of problems.

Each limit is first sought by Newton's method with the Hessian of the minimum (Venzon and Moolgavkar, 1988). It starts
at the Wald limit, so it is also the test of that limit, and it needs one to three gradients if the likelihood is nearly
Gaussian. The limits that it does not find are left to `ProfileContinuation`.
"""

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.inference.corrections.profile_continuation import MIN_IMPROVEMENT, ProfileContinuation
from bayescli.inference.corrections.profile_region import ConfidenceRegions, Limits, LimitSearches, ProfiledQuantity

# The Wald interval passes its test if each profile limit is within this fraction of its half-width. The probability of
# each tail of a 95% interval is then between 2.3% and 2.7%.
WALD_TOLERANCE = 0.02
_MAX_NEWTON_ITERATIONS = 8
# In stds. Newton's method has converged after a step below the first length, which leaves an error of about its square.
# It is abandoned after a step above the second, or one that is not shorter than the last by the given factor.
_CONVERGED_STEP_LENGTH = 0.05
_MAX_STEP_LENGTH = 3.0
_MAX_STEP_RATIO = 0.8
# The normalised energy must also be this close to the threshold.
_MAX_CONVERGED_MARGIN = 0.3
# The typical numbers of Newton iterations, and of descent iterations in a continuation, for one limit.
_EXPECTED_NEWTON_ITERATIONS = 2
_EXPECTED_DESCENT_ITERATIONS = 25
# The nanoseconds of the products with the axes in a Newton iteration, for each of their elements.
_NS_PER_AXIS_ELEMENT = 0.25
# The nanoseconds of a dense solve divided by size**3, and the number of solves in a descent step within bounds.
_SOLVE_NS_PER_CUBED_SIZE = 0.1
_BOUNDED_SOLVE_COUNT = 4
# The number of elements of the Hessians of all searches in one block.
_BLOCK_ELEMENT_COUNT = 2**21
# The number of other minima from which every limit is sought.
_MAX_FOLLOWED_MINIMA = 4
# A point of a region is remote if a coordinate is more than this many Wald half-widths from the estimate.
_REMOTE_DISTANCE = 2.5


class ProfileIntervals:
    """The intervals of `quantity` in each of `regions`, within `budget_ns`. Elements in `skipped_mask` are constant."""

    def __init__(
        self, regions: ConfidenceRegions, quantity: ProfiledQuantity, skipped_mask: Array, budget_ns: float
    ) -> None:
        self._regions = regions
        self._quantity = quantity
        self._shape = (len(regions.points), quantity.size, 2)
        problems, elements, sides = np.indices(self._shape).reshape(3, -1)
        self._searches = LimitSearches(problems, elements, 2.0 * sides - 1)
        self._estimates = self._searches.signs * quantity.evaluate(regions.points).repeat(2)
        self._limits = Limits(np.full(problems.size, np.nan), regions.points[problems], np.zeros(problems.size))
        self._is_varying = ~skipped_mask[elements]
        self._limits.values[~self._is_varying] = self._estimates[~self._is_varying]
        self._budget_ns = budget_ns
        self._wald_half_widths = np.zeros(problems.size)
        # The counted work so far in nanoseconds.
        self.cost_ns = 0.0

    @property
    def bounds(self) -> Array:
        """The lower and upper limits, shaped (problem, element, side). A limit that was not found is NaN."""
        return (self._searches.signs * self._limits.values).reshape(self._shape)

    @property
    def points(self) -> Array:
        """The points of the regions at which the limits are reached, shaped (problem, limit, coordinate)."""
        return self._limits.points.reshape(self._shape[0], 2 * self._shape[1], -1)

    @property
    def energies(self) -> Array:
        """The normalised energies at `points`, shaped (problem, limit)."""
        return self._limits.energies.reshape(self._shape[0], -1)

    @property
    def has_better_minimum(self) -> Array:
        """For each problem, whether a search found a point that is significantly better than the estimate."""
        return np.asarray((self.energies <= -MIN_IMPROVEMENT).any(axis=1))

    @property
    def passes_wald_test(self) -> Array:
        """For each problem, whether every limit is close to the Wald limit."""
        errors = abs(self._limits.values - self._estimates - self._wald_half_widths)
        is_close = errors <= WALD_TOLERANCE * self._wald_half_widths
        return is_close.reshape(self._shape[0], -1).all(axis=1) & self._regions.is_regular

    def solve(self, known_points: Array, minimum_count: int) -> bool:
        """Find the limits, and return False if a step was not begun because it would have exceeded the budget.

        `known_points`, shaped (problem, point, coordinate), are within the regions, and the intervals are extended to
        cover them. The first `minimum_count` are other minima, around which a region may have separate parts.
        """
        gradient_ns = self._regions.objective.gradient_program.cost_ns + self._quantity.gradient_program.cost_ns
        axis_ns = _NS_PER_AXIS_ELEMENT * self._regions.axes[0].size
        newton_cost_ns = len(self._searches) * _EXPECTED_NEWTON_ITERATIONS * (gradient_ns + axis_ns)
        if newton_cost_ns > self._budget_ns:
            return False
        self.cost_ns += newton_cost_ns
        pending = np.flatnonzero(np.isnan(self._limits.values))
        for span in iter_blocks(pending.size, self._regions.objective.size, _BLOCK_ELEMENT_COUNT):
            self._run_newton(pending[span])
        unresolved = np.flatnonzero(np.isnan(self._limits.values))
        minimum_count = min(minimum_count, _MAX_FOLLOWED_MINIMA)
        if (
            self.cost_ns + (unresolved.size + minimum_count * pending.size) * self._estimate_search_cost()
            > self._budget_ns
        ):
            return False
        self._limits.update(unresolved, self._run_continuation(unresolved, self._limits.points[unresolved]))
        for minimum_index in range(minimum_count):
            self._extend(pending, known_points[self._searches.problems[pending], minimum_index])
        self.extend_to_points(known_points)
        return True

    def clip(self, lower: Array, upper: Array) -> None:
        """Move each limit that is beyond the known range of its element, such as an infinite one, to that range."""
        searches = self._searches
        max_values = np.where(searches.signs > 0, upper[searches.elements], -lower[searches.elements])
        np.minimum(self._limits.values, max_values, out=self._limits.values)

    def extend_to_points(self, points: Array) -> None:
        """Continue each search from the furthest of `points`, shaped as in `solve`, if that is beyond its limit."""
        problem_count, point_count, size = points.shape
        if not point_count:
            return
        values = self._quantity.evaluate(points.reshape(-1, size)).reshape(problem_count, point_count, -1)
        signed_values = np.stack([-values, values], axis=-1).reshape(problem_count, point_count, -1)
        signed_values = np.where(np.isfinite(signed_values), signed_values, -np.inf)
        margins = WALD_TOLERANCE * (self._limits.values - self._estimates)
        indices = np.flatnonzero((signed_values.max(axis=1).ravel() > self._limits.values + margins) & self._is_varying)
        self._extend(indices, points[self._searches.problems[indices], signed_values.argmax(axis=1).ravel()[indices]])

    def explore(self, points: Array) -> None:
        """Repeat the searches of a problem from the most remote of its `points`, which may be on another branch."""
        regions = self._regions
        half_widths = regions.critical_values[:, None] * regions.stds
        distances = (abs(points - regions.points[:, None]) / half_widths[:, None]).max(axis=2)
        problems = self._searches.problems
        starts = points[np.arange(len(points)), distances.argmax(axis=1)][problems]
        is_new = np.isfinite(self._limits.values) & (starts != self._limits.points).any(axis=1)
        indices = np.flatnonzero((distances.max(axis=1) > _REMOTE_DISTANCE)[problems] & is_new & self._is_varying)
        if self.cost_ns + indices.size * self._estimate_search_cost() > self._budget_ns:
            return
        limits = self._run_continuation(indices, starts[indices])
        is_further = (limits.values > self._limits.values[indices]) | (limits.energies <= -MIN_IMPROVEMENT)
        self._limits.update(indices[is_further], limits, is_further)

    def _run_newton(self, indices: Array) -> None:
        """Set the Wald half-widths of the searches `indices`, and the limits that Newton's method converges to."""
        regions = self._regions
        searches = self._searches.select(indices)
        points = regions.points[searches.problems]
        critical_values = regions.critical_values[searches.problems]
        directions = regions.project_gradients(
            searches.problems, self._quantity.differentiate_elements(searches, points)[1]
        )
        stds = _compute_norms(directions)
        self._wald_half_widths[indices] = critical_values * stds
        steps = (critical_values / stds)[:, None] * directions
        max_lengths = np.full(len(indices), _MAX_STEP_LENGTH)
        is_running = regions.is_regular[searches.problems]
        for _ in range(_MAX_NEWTON_ITERATIONS):
            points = points + regions.combine_axes(self._searches.problems[indices], steps)
            is_running = is_running & regions.objective.contains(points)
            indices, points, max_lengths = (array[is_running] for array in (indices, points, max_lengths))
            if not indices.size:
                return
            steps, limits = self._compute_newton_steps(self._searches.select(indices), points)
            lengths = np.linalg.norm(steps, axis=1)
            has_converged = (lengths < _CONVERGED_STEP_LENGTH) & regions.objective.contains(limits.points)
            self._limits.update(indices[has_converged], limits, has_converged)
            is_running = ~has_converged & (lengths < max_lengths)
            max_lengths = _MAX_STEP_RATIO * lengths

    def _compute_newton_steps(self, searches: LimitSearches, points: Array) -> tuple[Array, Limits]:
        """Return the steps along the axes to the limits of a linear quantity in a quadratic, and those limits."""
        regions = self._regions
        energies, gradients = regions.objective.evaluate_with_gradients(points)
        slopes = regions.project_gradients(searches.problems, gradients) / regions.variances[searches.problems, None]
        values, value_gradients = self._quantity.differentiate_elements(searches, points)
        directions = regions.project_gradients(searches.problems, value_gradients)
        thresholds = regions.critical_values[searches.problems] ** 2 / 2
        margins = thresholds - regions.normalise_energies(searches.problems, energies)
        radii = np.sqrt(2 * margins + np.vecdot(slopes, slopes))
        steps = (radii / _compute_norms(directions))[:, None] * directions - slopes
        # Far from the threshold, a step can be short merely because the energy is much steeper than at the minimum.
        is_short = np.linalg.norm(steps, axis=1) < _CONVERGED_STEP_LENGTH
        steps[is_short & (abs(margins) > _MAX_CONVERGED_MARGIN)] = np.nan
        return steps, Limits(
            values + np.vecdot(directions, steps), points + regions.combine_axes(searches.problems, steps), thresholds
        )

    def _estimate_search_cost(self) -> float:
        """Return the predicted nanoseconds of the continuation for one limit."""
        pass_count = len(self._regions.smoothed_objectives) or 1
        return pass_count * _EXPECTED_DESCENT_ITERATIONS * self._estimate_iteration_cost()

    def _estimate_iteration_cost(self) -> float:
        objective = self._regions.objective
        gradient_ns = objective.gradient_program.cost_ns + 2 * self._quantity.gradient_program.cost_ns
        # A black box computes its Jacobian for the gradient, and a quadratic has a constant Hessian.
        has_free_hessian = objective.uses_black_box or objective.is_quadratic
        hessian_ns = 0 if has_free_hessian else objective.size * objective.program.cost_ns
        solve_count = _BOUNDED_SOLVE_COUNT if objective.is_bounded else 1
        return gradient_ns + hessian_ns + solve_count * _SOLVE_NS_PER_CUBED_SIZE * objective.size**3

    def _extend(self, indices: Array, starts: Array) -> None:
        """Repeat the searches `indices` from `starts`, and keep each limit that is further out or was not found."""
        limits = self._run_continuation(indices, starts)
        is_further = ~(limits.values <= self._limits.values[indices]) & ~np.isnan(self._limits.values[indices])
        self._limits.update(indices[is_further], limits, is_further)

    def _run_continuation(self, indices: Array, starts: Array) -> Limits:
        """Return the limits that the searches `indices` reach by continuation from `starts`."""
        searches = self._searches.select(indices)
        limits = Limits(self._quantity.evaluate_elements(searches, starts), starts.copy(), np.zeros(indices.size))
        for span in iter_blocks(indices.size, starts.shape[1] ** 2, _BLOCK_ELEMENT_COUNT):
            first_steps = self._choose_first_steps(indices[span])
            # An element that no axis changes is a constant.
            varying = span.start + np.flatnonzero(first_steps > 0)
            continuation = ProfileContinuation(
                self._regions, self._quantity, searches.select(varying), starts[varying], first_steps[first_steps > 0]
            )
            limits.update(varying, continuation.run())
            self.cost_ns += continuation.iteration_count * self._estimate_iteration_cost()
        return limits

    def _choose_first_steps(self, indices: Array) -> Array:
        """Return the Wald half-widths, or the largest change at the end of an axis if the linearisation misses that."""
        regions = self._regions
        objective = regions.objective
        searches = self._searches.select(indices)
        problems, positions = np.unique(searches.problems, return_inverse=True)
        offsets = regions.critical_values[problems, None, None] * regions.axes[problems]
        probes = regions.points[problems, None] + np.concatenate([offsets, -offsets], axis=1)
        probes = np.clip(probes, objective.lower, objective.upper)
        values = self._quantity.evaluate(probes.reshape(-1, objective.size)).reshape(*probes.shape[:2], -1)
        changes = abs(
            searches.signs[:, None] * values[positions, :, searches.elements] - self._estimates[indices, None]
        )
        largest_changes = np.nan_to_num(changes, posinf=0).max(axis=1)
        half_widths = np.nan_to_num(self._wald_half_widths[indices], posinf=0)
        return np.where(half_widths > WALD_TOLERANCE * largest_changes, half_widths, largest_changes)


def _compute_norms(vectors: Array) -> Array:
    """Return the length of each row, even if its square would overflow or underflow."""
    return np.hypot.reduce(vectors, axis=1, initial=0)
