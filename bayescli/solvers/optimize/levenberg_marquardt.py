"""The Levenberg-Marquardt method with bounds, for a batch of starting points.

The damping is scaled by the diagonal of the Hessian (Marquardt, 1963) and updated by the rule of Nielsen (1999).
"""

from typing import Protocol

import numpy as np

from bayescli.core.arrays import Array
from bayescli.posterior.numerical_error import NumericalError
from bayescli.solvers.optimize.quadratic import minimise_in_box, solve_batch

# The damping is relative to the Hessian's diagonal. It starts lower if the quadratic model is exact to second order.
_MIN_DAMPING = 1e-15
_MAX_DAMPING = 1e25
_INITIAL_DAMPING = 1e-3
_INITIAL_NEWTON_DAMPING = 1e-8
# The damping is multiplied by these after a negligible step, and after one whose gain ratio exceeds the last.
_NEGLIGIBLE_STEP_DAMPING_FACTOR = 1e-4
_ACCURATE_STEP_DAMPING_FACTOR = 0.1
_ACCURATE_GAIN_RATIO = 0.99
# It is multiplied by the first after a shortened step, and by a power of the second after consecutive failures.
_BACKTRACK_DAMPING_FACTOR = 3
_FAILURE_DAMPING_FACTOR = 4
# The fractions of a rejected step that are tried.
_BACKTRACK_FRACTIONS = np.array([0.4, 0.1, 0.02])
# With a black box, a step changes no element by more than this multiple of its magnitude.
_MAX_RELATIVE_STEP = 5
# A step is negligible if it changes no element by more than this fraction.
_MIN_RELATIVE_STEP = 4e-16
# A step onto a bound is lengthened by this factor and then clipped, so that it lands exactly on the bound.
_BOUND_OVERSHOOT = 1 + 1e-15
# A rejected step that predicted less than this decrease, 0.3 std from a mode, may have been lost in rounding errors.
_MAX_ROUNDED_DECREASE = 0.05

# A change of the energy is noise if it is below this fraction of it, plus these multiples of its errors.
RELATIVE_ENERGY_NOISE = 1e-14
BLACK_BOX_ERROR_MARGIN = 3
ROUNDING_ERROR_MARGIN = 5


class DescentObjective(Protocol):
    """The members of `posterior.objective.Objective` that a descent uses."""

    lower: Array
    upper: Array
    is_bounded: bool
    is_quadratic: bool
    uses_black_box: bool
    resolution: float
    numerical_error: NumericalError

    def prefetch(self, points: Array) -> None:
        """Announce that values and derivatives will be requested at some of `points`."""

    def evaluate(self, points: Array) -> Array:
        """Return the energy at each row of `points`."""

    def evaluate_with_gradients(self, points: Array) -> tuple[Array, Array]:
        """Return the energy and its gradient at each row of `points`."""

    def compute_hessians(self, points: Array, exact: bool) -> Array:
        """Return the Hessian at each row of `points`, or its Gauss-Newton approximation unless `exact`."""

    def estimate_black_box_error(self, points: Array) -> Array:
        """Return the error that black-box models cause in the energy at each row of `points`."""

    def estimate_rounding_error(self, points: Array) -> Array:
        """Return the rounding error of the energy at each row of `points`."""


def find_active_bounds(objective: DescentObjective, points: Array, gradients: Array) -> Array:
    """Return a mask of the elements that lie on a bound with the negative gradient pointing outward."""
    return ((points <= objective.lower) & (gradients > 0)) | ((points >= objective.upper) & (gradients < 0))


class LevenbergMarquardt:
    """Independent descents from the rows of `starts`. Each array attribute has one entry for each of these members.

    A member stops when no step can lower the objective by more than `tolerance` plus its numerical error. The
    Hessian is the Gauss-Newton approximation unless `use_exact_hessian` is true. The elements in `fixed_mask` keep
    their starting values.
    """

    def __init__(
        self,
        objective: DescentObjective,
        starts: Array,
        use_exact_hessian: bool,
        tolerance: float,
        fixed_mask: Array | None = None,
    ) -> None:
        count = len(starts)
        self.objective = objective
        self.use_exact_hessian = use_exact_hessian
        self.tolerance = max(tolerance, objective.resolution)
        self.points = np.array(starts)
        self._fixed_mask = fixed_mask
        # These limit the steps of a black box, which a step along a plateau would call with extreme values.
        self._start_magnitudes: Array | None = None
        if objective.numerical_error.black_boxes:
            self._start_magnitudes = np.where(starts == 0, np.inf, abs(starts))
        objective.prefetch(self.points)
        self.values, self._gradients = self._evaluate(self.points)
        self.objective_errors = objective.estimate_black_box_error(self.points)
        # A caller may clear an entry to stop that member.
        self.is_running = np.isfinite(self.values)
        # Whether the member met a stopping rule of this class.
        self.has_terminated = np.zeros(count, bool)
        self.iteration_counts = np.zeros(count, int)
        # The decrease that the last step predicted, or inf if that step was not accepted in full.
        self.predicted_decreases = np.full(count, np.inf)
        is_newton = use_exact_hessian or objective.is_quadratic
        self._damping = np.full(count, _INITIAL_NEWTON_DAMPING if is_newton else _INITIAL_DAMPING)
        self._failure_counts = np.zeros(count)
        # NaN until a member needs it, which is rare.
        self._rounding_errors = np.full(count, np.nan)
        # A decaying maximum of each element's curvature. It scales the damping, so that units do not matter.
        self._curvatures = np.zeros(self.points.shape)

    def run(self, max_iterations: int) -> LevenbergMarquardt:
        """Advance the running members by up to `max_iterations` iterations, and return this object."""
        for _ in range(max_iterations):
            if not self.is_running.any():
                break
            self._iterate(np.flatnonzero(self.is_running))
        return self

    def _evaluate(self, points: Array) -> tuple[Array, Array]:
        """Return values and gradients. The value is inf if a gradient is not finite, unless a bound is active there."""
        values, gradients = self.objective.evaluate_with_gradients(points)
        if not np.isfinite(gradients.sum()):
            is_harmless = find_active_bounds(self.objective, points, gradients) & np.isinf(gradients)
            gradients = np.where(is_harmless, np.sign(gradients), gradients)
            values = np.where(np.isfinite(gradients).all(axis=1), values, np.inf)
        return values, gradients

    def _iterate(self, members: Array) -> None:
        """Try one step for each of the members with these indices."""
        points = self.points[members]
        values = self.values[members]
        steps, slopes, predicted = self._propose_steps(members, points)
        trials = self._project(points + steps)
        if self.objective.uses_black_box:
            self.objective.prefetch(np.vstack([trials, *self._shorten_steps(points, steps)]))
        trial_values, trial_gradients = self._evaluate(trials)

        noise = RELATIVE_ENERGY_NOISE * abs(values) + self.tolerance
        noise += BLACK_BOX_ERROR_MARGIN * self.objective_errors[members]
        is_suspect = (trial_values >= values) & (predicted > noise) & (predicted < _MAX_ROUNDED_DECREASE)
        noise += ROUNDING_ERROR_MARGIN * self._get_rounding_errors(members, is_suspect)
        is_negligible = (abs(predicted) <= noise) | (abs(steps) <= _MIN_RELATIVE_STEP * abs(points)).all(axis=1)
        # A negligible step is accepted too, since the gradient stays accurate below the noise in the values.
        is_accepted = ((trial_values < values) & (predicted > 0)) | (is_negligible & (trial_values <= values + noise))
        has_moved = is_accepted.copy()
        retried = np.flatnonzero(~is_accepted & ~is_negligible & (slopes < 0))
        if retried.size:
            trials[retried] = self._backtrack(points[retried], steps[retried])
            trial_values[retried], trial_gradients[retried] = self._evaluate(trials[retried])
            has_moved[retried] = trial_values[retried] < values[retried]

        moved_members = members[has_moved]
        self.points[moved_members] = trials[has_moved]
        self.values[moved_members] = trial_values[has_moved]
        self._gradients[moved_members] = trial_gradients[has_moved]
        self.objective_errors[moved_members] = self.objective.estimate_black_box_error(trials[has_moved])
        self.iteration_counts[members] += 1
        self.predicted_decreases[members] = np.where(is_accepted, predicted, np.inf)
        gain_ratios = np.clip((values - trial_values) / predicted, 0, 1)
        self._update_damping(members, gain_ratios, is_accepted, has_moved, is_negligible)

    def _propose_steps(self, members: Array, points: Array) -> tuple[Array, Array, Array]:
        """Return the steps, the directional derivatives along them, and the decreases that the model predicts."""
        gradients = self._gradients[members]
        hessians = self.objective.compute_hessians(points, self.use_exact_hessian)
        hessians[~np.isfinite(hessians)] = 0
        if self._fixed_mask is not None:
            gradients = np.where(self._fixed_mask, 0, gradients)
            hessians = np.where(self._fixed_mask | self._fixed_mask[:, None], 0, hessians)
        curvatures = np.maximum(0.5 * self._curvatures[members], abs(hessians.diagonal(0, 1, 2)))
        self._curvatures[members] = curvatures
        scales = np.sqrt(np.where(curvatures > 0, curvatures, 1))
        steps = self._minimise_models(points, gradients, hessians, scales, self._damping[members])
        if self._start_magnitudes is not None:
            magnitudes = np.maximum(abs(points), self._start_magnitudes[members])
            relative_lengths = np.nan_to_num(abs(steps) / magnitudes, posinf=0).max(axis=1)
            steps /= np.maximum(relative_lengths / _MAX_RELATIVE_STEP, 1)[:, None]
        slopes = np.einsum("pi,pi->p", gradients, steps)
        predicted = -slopes - np.einsum("pi,pi->p", steps, (hessians @ steps[..., None])[..., 0]) / 2
        return steps, slopes, predicted

    def _minimise_models(
        self, points: Array, gradients: Array, hessians: Array, scales: Array, damping: Array
    ) -> Array:
        """Return the steps that minimise the damped quadratic models within the bounds."""
        damped = hessians / scales[:, :, None] / scales[:, None, :]
        damped += damping[:, None, None] * np.eye(points.shape[1])
        if not self.objective.is_bounded:
            return solve_batch(damped, -gradients / scales) / scales
        min_steps = self.objective.lower - points
        max_steps = self.objective.upper - points
        scaled_lower = min_steps * scales
        scaled_upper = max_steps * scales
        scaled_steps = minimise_in_box(damped, gradients / scales, scaled_lower, scaled_upper)
        steps = np.where(scaled_steps >= scaled_upper, max_steps * _BOUND_OVERSHOOT, scaled_steps / scales)
        return np.where(scaled_steps <= scaled_lower, min_steps * _BOUND_OVERSHOOT, steps)

    def _update_damping(
        self, members: Array, gain_ratios: Array, is_accepted: Array, has_moved: Array, is_negligible: Array
    ) -> None:
        """Adapt the damping to the outcome of the steps, and stop the members that can make no more progress."""
        damping = self._damping[members]
        failure_counts = self._failure_counts[members]
        nielsen_factors = np.maximum(1 / 3, 1 - (2 * gain_ratios - 1) ** 3)
        reductions = np.where(gain_ratios > _ACCURATE_GAIN_RATIO, _ACCURATE_STEP_DAMPING_FACTOR, nielsen_factors)
        reductions = np.where(is_negligible, _NEGLIGIBLE_STEP_DAMPING_FACTOR, reductions)
        failure_factors = _FAILURE_DAMPING_FACTOR * _FAILURE_DAMPING_FACTOR**failure_counts
        increases = np.where(has_moved, _BACKTRACK_DAMPING_FACTOR, failure_factors)
        new_damping = damping * np.where(is_accepted, reductions, increases)
        self._damping[members] = np.maximum(new_damping, _MIN_DAMPING)
        self._failure_counts[members] = np.where(has_moved, 0, failure_counts + 1)
        has_converged = is_negligible & (~is_accepted | (failure_counts > 0) | (damping <= _MIN_DAMPING))
        is_running = ~has_converged & (new_damping < _MAX_DAMPING)
        self.is_running[members] = is_running
        self.has_terminated[members] = ~is_running

    def _get_rounding_errors(self, members: Array, is_needed: Array) -> Array:
        """Return each member's rounding error, which is 0 until the first time that it is needed."""
        missing = members[is_needed & np.isnan(self._rounding_errors[members])]
        if missing.size:
            self._rounding_errors[missing] = self.objective.estimate_rounding_error(self.points[missing])
        return np.fmax(self._rounding_errors[members], 0)

    def _project(self, points: Array) -> Array:
        return np.clip(points, self.objective.lower, self.objective.upper) if self.objective.is_bounded else points

    def _shorten_steps(self, points: Array, steps: Array) -> Array:
        """Return the points of the backtracking search, shaped (member, fraction, element)."""
        return self._project(points[:, None] + _BACKTRACK_FRACTIONS[:, None] * steps[:, None])

    def _backtrack(self, points: Array, steps: Array) -> Array:
        """Return each member's lowest point among its shortened steps."""
        trials = self._shorten_steps(points, steps)
        values = self.objective.evaluate(trials.reshape(-1, points.shape[1])).reshape(trials.shape[:2])
        return trials[np.arange(len(points)), values.argmin(axis=1)]
