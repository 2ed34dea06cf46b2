"""Minimisation of a smooth function of a few log-hyperparameters, from as few function values as possible.

All distances are in natural logarithms, and the function is an energy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np

from bayescli.core.arrays import Array

type ScalarFunction = Callable[[Array], float]

# No hyperparameter moves farther than this from its start, which is a factor of 1e13.
_SEARCH_RANGE = 30.0
# A wide scan tries these shifts, nearest first.
_WIDE_SCAN_SHIFTS = sorted(np.arange(-14.0, 15), key=abs)
# A line search starts with this step, and multiplies it by this factor up to this limit.
_INITIAL_SEARCH_STEP = 1.2
_SEARCH_STEP_GROWTH = 1.5
_MAX_SEARCH_STEP = 4.0
# It continues while each step lowers the energy by this much.
_MIN_SEARCH_DECREASE = 1e-4

_MAX_NEWTON_ITERATIONS = 60
_MAX_NEWTON_STEP = 2
_NEWTON_STEP_FRACTIONS = (1, 0.3, 0.05)
# The length of a finite difference in stds, for an exact and for a noisy function.
_DIFFERENCE_STDS = 0.03
_NOISY_DIFFERENCE_STDS = 0.7
# The search converges when the Newton step is shorter than a finite difference by this factor.
_CONVERGENCE_RATIO = 10
# The longest finite difference, and the largest factor by which one shrinks in an iteration.
_MAX_DIFFERENCE_STEP = 0.3
_MAX_DIFFERENCE_REDUCTION = 300
# Lower bounds on a curvature and on a step length that are used as divisors.
_MIN_CURVATURE = 1e-9
_MIN_STEP_LENGTH = 1e-300

# A coordinate with a curvature up to the first, or an eigenvector with one below the second, may be unbounded.
_MAX_WEAK_AXIS_CURVATURE = 2
_MAX_WEAK_EIGENVALUE = 0.05
# It is unbounded if a step of this length, a factor of 20, raises the energy by less than this.
_UNBOUNDED_TEST_STEP = 3
_MIN_ENERGY_INCREASE = 1e-3
# A hyperparameter takes part in an unbounded unit direction if its entry exceeds this.
_MIN_DIRECTION_ENTRY = 0.3

_MAX_FIXED_POINT_ITERATIONS = 20
_MAX_FIXED_POINT_STEP = 1.5
# The fixed-point iteration is abandoned if a misfit or a number of degrees of freedom is below this.
_MIN_DOFS = 30
# It converges when each step is below the first, or below the second divided by sqrt(degrees of freedom).
_FIXED_POINT_TOLERANCE = 0.01
_FIXED_POINT_STD_TOLERANCE = 0.1


@dataclass
class HyperparameterMinimum:
    """The end of a search over log-hyperparameters."""

    point: Array
    value: float
    hessian: Array
    # For each hyperparameter, -1 or 1 if the function does not rise in that direction and so has no minimum; else 0.
    unbounded_directions: Array
    is_converged: bool
    # Whether the search ended at the edge of its range, so that another one from there may still find a minimum.
    is_at_range_limit: bool = False


def minimise_by_differences(
    function: ScalarFunction,
    start: Array,
    wide_scan_mask: Array,
    is_noisy: bool,
    curvatures: Array | None = None,
    initial_point: Array | None = None,
) -> HyperparameterMinimum:
    """Find a basin by line searches along the axes, and then its minimum by Newton's method with finite differences.

    The axes in `wide_scan_mask` are first scanned over 12 orders of magnitude. `is_noisy` selects longer differences.
    `curvatures` is the Hessian's diagonal at a start that is known to be near the minimum, and skips the searches.
    With `initial_point` the searches begin there, and `start` is only the centre of their range.
    """

    @cache
    def evaluate_cached(point: tuple[float, ...]) -> float:
        return function(np.array(point)) if abs(point - start).max(initial=0) <= _SEARCH_RANGE else np.inf

    def evaluate(point: Array) -> float:
        return evaluate_cached(tuple(point))

    difference_stds = _NOISY_DIFFERENCE_STDS if is_noisy else _DIFFERENCE_STDS
    difference_steps = np.full(start.size, _MAX_DIFFERENCE_STEP)
    if curvatures is None:
        point = _search_axes(evaluate, start if initial_point is None else initial_point, wide_scan_mask)
    else:
        point = start
        difference_steps = np.fmin(difference_steps, difference_stds / np.sqrt(curvatures))
    point, hessian, is_converged = _run_newton(evaluate, point, difference_steps, difference_stds)
    return HyperparameterMinimum(
        point,
        evaluate(point),
        hessian,
        _find_unbounded_directions(evaluate, point, hessian, start),
        is_converged,
        is_at_range_limit=bool(abs(point - start).max(initial=0) > _SEARCH_RANGE - _MAX_SEARCH_STEP),
    )


def solve_mackay_fixed_point(
    estimate_misfits_and_dofs: Callable[[Array], tuple[Array, Array] | None], start: Array
) -> HyperparameterMinimum | None:
    """Return the log scales at which each term's misfit equals its residual degrees of freedom (MacKay, 1992).

    Broyden's method accelerates the iteration. Return None unless the result is clearly a minimum, so that the
    general search can diagnose the problem.
    """
    point = start
    inverse_jacobian = np.eye(start.size)
    previous: tuple[Array, Array] | None = None
    for _ in range(_MAX_FIXED_POINT_ITERATIONS):
        estimates = estimate_misfits_and_dofs(point)
        if estimates is None:
            return None
        misfits, dofs = estimates
        if min(min(misfits), min(dofs)) < _MIN_DOFS:
            return None
        residual = np.log(misfits / dofs) / 2
        if previous is not None:
            previous_point, previous_residual = previous
            last_step = point - previous_point
            predicted_step = inverse_jacobian @ (previous_residual - residual)
            correction = np.outer(last_step - predicted_step, last_step @ inverse_jacobian)
            inverse_jacobian += correction / (last_step @ predicted_step)
        step = inverse_jacobian @ residual
        is_descent_direction = step @ (dofs * residual) > 0
        if not is_descent_direction:
            step = residual
            inverse_jacobian = np.eye(start.size)
        tolerances = np.maximum(_FIXED_POINT_TOLERANCE, _FIXED_POINT_STD_TOLERANCE / np.sqrt(dofs))
        if previous is not None and np.all(abs(step) < tolerances):
            return HyperparameterMinimum(
                point + step, np.nan, np.diag(2 * dofs), np.zeros(start.size), is_converged=True
            )
        previous = point, residual
        point = point + step / max(abs(step).max() / _MAX_FIXED_POINT_STEP, 1)
    return None


def minimise_along_axis(function: ScalarFunction, point: Array, axis: Array) -> Array:
    """Return a point near a minimum along `axis`, from a line search and one parabola. `function` should be cached."""
    point = _search_line(function, point, axis)
    backward, forward = (function(point + sign * _INITIAL_SEARCH_STEP * axis) - function(point) for sign in (-1, 1))
    if not _MIN_SEARCH_DECREASE < backward + forward < np.inf:
        return point
    fraction = np.clip((backward - forward) / (backward + forward) / 2, -1, 1)
    return min(point, point + fraction * _INITIAL_SEARCH_STEP * axis, key=function)


def _search_axes(evaluate: ScalarFunction, point: Array, wide_scan_mask: Array) -> Array:
    """Return the point after two sweeps of coordinate descent, or after one if there is a single coordinate."""
    for _ in range(min(point.size, 2)):
        for axis, needs_wide_scan in zip(np.eye(point.size), wide_scan_mask, strict=True):
            if needs_wide_scan:
                point = min((point + shift * axis for shift in _WIDE_SCAN_SHIFTS), key=evaluate)
            point = _search_line(evaluate, point, axis)
    return point


def _search_line(evaluate: ScalarFunction, point: Array, axis: Array) -> Array:
    """Take growing steps along `axis` while they lower the function, forward or else backward."""
    for step in (_INITIAL_SEARCH_STEP, -_INITIAL_SEARCH_STEP):
        has_moved = False
        while evaluate(point + step * axis) < evaluate(point) - _MIN_SEARCH_DECREASE:
            point = point + step * axis
            step = np.clip(_SEARCH_STEP_GROWTH * step, -_MAX_SEARCH_STEP, _MAX_SEARCH_STEP)
            has_moved = True
        if has_moved:
            break
    return point


def _run_newton(
    evaluate: ScalarFunction, point: Array, difference_steps: Array, difference_stds: float
) -> tuple[Array, Array, bool]:
    """Return the final point, the last Hessian, and whether the iteration converged."""
    if not point.size:
        return point, np.eye(0), True
    for _ in range(_MAX_NEWTON_ITERATIONS):
        gradient, hessian = compute_differences(evaluate, point, difference_steps)
        if not np.isfinite(hessian).all():
            break
        # Absolute eigenvalues make it a descent direction at a saddle too.
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        step = -eigenvectors @ (eigenvectors.T @ gradient / np.maximum(abs(eigenvalues), _MIN_CURVATURE))
        inverse_stds = np.sqrt(np.maximum(hessian.diagonal(), _MIN_CURVATURE))
        ideal_steps = np.minimum(difference_stds / inverse_stds, _MAX_DIFFERENCE_STEP)
        are_differences_accurate = np.all(difference_steps < 4 * ideal_steps)
        difference_steps = np.maximum(ideal_steps, difference_steps / _MAX_DIFFERENCE_REDUCTION)
        is_near_minimum = -gradient @ step < (difference_stds / _CONVERGENCE_RATIO) ** 2
        step *= min(1, _MAX_NEWTON_STEP / max(abs(step).max(), _MIN_STEP_LENGTH))
        trials = point + np.outer(_NEWTON_STEP_FRACTIONS, step)
        lower_point = next((trial for trial in trials if evaluate(trial) < evaluate(point)), None)
        if lower_point is not None:
            point = lower_point
        if are_differences_accurate and (is_near_minimum or lower_point is None):
            return point, hessian, bool(is_near_minimum or -gradient @ step < 1)
    return point, hessian, False


def compute_differences(evaluate: ScalarFunction, point: Array, steps: Array) -> tuple[Array, Array]:
    """Return the gradient and the Hessian by central differences."""
    offsets = np.diag(steps)
    value = evaluate(point)
    forward = np.array([evaluate(point + offset) for offset in offsets]) - value
    backward = np.array([evaluate(point - offset) for offset in offsets]) - value
    second_differences = np.diag(forward + backward)
    for row, column in combinations(range(point.size), 2):
        offset = offsets[row] + offsets[column]
        diagonal_difference = sum(evaluate(point + sign * offset) - value for sign in (1, -1))
        mixed = (diagonal_difference - second_differences[row, row] - second_differences[column, column]) / 2
        second_differences[row, column] = mixed
        second_differences[column, row] = mixed
    return (forward - backward) / (2 * steps), second_differences / np.outer(steps, steps)


def _find_unbounded_directions(evaluate: ScalarFunction, point: Array, hessian: Array, start: Array) -> Array:
    """Return -1, 0 or 1 for each coordinate, by taking a long step along each direction of weak curvature."""
    signs = np.zeros(point.size)
    is_finite = np.isfinite(hessian).all()
    is_constrained = (hessian.diagonal() > _MAX_WEAK_AXIS_CURVATURE) & np.isfinite(hessian.diagonal())
    directions = list(np.eye(point.size)[~is_constrained])
    if is_finite and point.size > 1:
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        directions += list(eigenvectors.T[eigenvalues < _MAX_WEAK_EIGENVALUE])
    for direction in directions:
        increases = [evaluate(point + sign * _UNBOUNDED_TEST_STEP * direction) - evaluate(point) for sign in (-1, 1)]
        # At the edge of the computable range, the descent continues on the side that is not finite.
        is_open_backward, is_open_forward = (
            increase < _MIN_ENERGY_INCREASE or (not is_finite and np.isinf(increase)) for increase in increases
        )
        if not (is_open_backward or is_open_forward):
            continue
        # If both sides are open, the one toward which the search has moved is reported.
        is_backward = is_open_backward and (not is_open_forward or (point - start) @ direction < 0)
        side = -1 if is_backward else 1
        signs = np.where(abs(direction) > _MIN_DIRECTION_ENTRY, np.sign(direction) * side, signs)
    return signs
