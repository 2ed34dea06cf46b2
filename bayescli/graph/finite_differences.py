"""Derivatives and numerical noise of a function, estimated from its values alone."""

from collections.abc import Callable

import numpy as np

from bayescli.core.arrays import EPSILON, Array

# A function from points, one in each row, to their results, with NaN where it is undefined.
type BatchFunction = Callable[[Array], Array]

# Step adaptation. The longest step, as a fraction of the point's magnitude or of 1, whichever is larger.
_MAX_RELATIVE_STEP = 0.3
# A step shrinks if the step that balances its errors is below this fraction of it,
_SHRINK_THRESHOLD = 0.5
# and if its second difference is more than this multiple of that of a typical smooth function.
_CURVATURE_THRESHOLD = 5
# The bounds of the factor by which a step shrinks, and the factor where the function is undefined on both sides.
_MIN_SHRINK_FACTOR = 1e-3
_MAX_SHRINK_FACTOR = 0.5
_UNDEFINED_SHRINK_FACTOR = 0.03
# A step grows if its first difference is at most this fraction of the target change,
_GROWTH_THRESHOLD = 0.03
# and if the step that balances its errors is at least this many times as long.
_MIN_USEFUL_GROWTH = 3
# A growing step is scaled to give this fraction of the target change, by no more than the maximum factor.
_GROWTH_TARGET_FRACTION = 0.3
_MAX_GROWTH_FACTOR = 1e3

# Noise estimation. The spacings of the sample points that are tried in turn, as fractions of the displacements.
_SPACINGS = (1e-10, 1e-7, 1e-5, 1e-3, 3e-2)
# The positions of the sample points. They are uneven, since even steps can round a straight line to a straight line.
_OFFSETS = np.array([31, 113, 247, 319, 471, 523, 683, 797])
_OFFSETS_PER_SPACING = 100
# An output is resolved if it changes between at least this many of the 7 pairs of consecutive sample points.
_MIN_CHANGE_COUNT = 6
# Each element of the sampling direction is a random fraction of its displacement, between this value and 1.
_MIN_RANDOM_FRACTION = 0.3
# A relative error below this counts as that of double precision, and no estimate exceeds the maximum.
_MIN_RELATIVE_ERROR = 1e-12
_MAX_RELATIVE_ERROR = 1e-2
# Jumps are detected by comparing the residuals at these two spacings.
_NEAR_JUMP_SPACING = 1e-3
_FAR_JUMP_SPACING = 4e-3
# Residuals are significantly larger than others from this ratio.
_SIGNIFICANT_RESIDUAL_RATIO = 30
# The bounds of a jump relative to the largest output, and its upper bound relative to the change over the interval.
_MIN_RELATIVE_JUMP = 1e-9
_MAX_RELATIVE_JUMP = 0.01
_MAX_JUMP_FRACTION_OF_CHANGE = 0.1


def compute_central_differences(
    function: BatchFunction, points: Array, displacements: Array, centre_values: Array
) -> tuple[Array, Array]:
    """Return (f(x + h) - f(x - h)) / 2 and f(x + h) - 2 f(x) + f(x - h) for each point x and displacement h.

    Where f is undefined on one side, second-order one-sided differences are used instead.
    """
    values = function(np.vstack([points + displacements, points - displacements]))
    forward, backward = np.split(values - np.vstack([centre_values] * 2), 2)
    first = (forward - backward) / 2
    second = forward + backward
    rows = np.flatnonzero((np.isfinite(forward) != np.isfinite(backward)).any(axis=1))
    if rows.size:
        forward_counts = np.isfinite(forward[rows]).sum(axis=1, keepdims=True)
        is_forward = forward_counts > np.isfinite(backward[rows]).sum(axis=1, keepdims=True)
        signs = np.where(is_forward, 1, -1)
        one_sided = np.where(is_forward, forward[rows], backward[rows])
        curvature = function(points[rows] + 2 * signs * displacements[rows]) - centre_values[rows] - 2 * one_sided
        second[rows] = np.where(np.isfinite(curvature), curvature, 0)
        first[rows] = signs * (one_sided - second[rows] / 2)
    return first, second


def differentiate_adaptively(
    function: BatchFunction,
    points: Array,
    directions: Array,
    centre_values: Array,
    steps: Array,
    relative_error: float,
    trial_count: int,
) -> tuple[Array, Array]:
    """Return the derivative of `function` at each point along its direction, and the final step for each.

    `centre_values` are the values at `points`, and `steps` are the initial steps. In each further trial, a step grows
    if its effect is lost in the `relative_error` of the values, and shrinks if the function is curved within it. The
    result therefore does not depend on units or origins.
    """
    derivatives = np.empty(centre_values.shape)
    rows = np.arange(len(points))
    magnitudes = abs(points * directions).max(axis=1)
    max_steps = _MAX_RELATIVE_STEP * np.maximum(magnitudes, 1)
    value_scales = np.fmax.reduce(abs(centre_values), axis=1)
    has_shrunk = np.zeros(len(points), bool)
    relative_step = relative_error ** (1 / 3)
    for trial in range(trial_count):
        # The step must be exactly the difference of two floating-point numbers, which matters at a large offset.
        steps = np.maximum((magnitudes + steps) - magnitudes, 2 * np.spacing(magnitudes))
        displacements = steps[rows, None] * directions[rows]
        first, second = compute_central_differences(function, points[rows], displacements, centre_values[rows])
        # An output that is also undefined at the centre is a missing datum, or else makes the density zero.
        is_retained = np.isfinite(first) | np.isnan(value_scales[rows, None])
        derivatives[rows] = np.where(is_retained, first, 0) / steps[rows, None]
        if trial == trial_count - 1:
            break
        change = np.fmax.reduce(abs(first), axis=1)
        curvature = np.fmax.reduce(abs(second), axis=1)
        target_change = relative_step * np.maximum(value_scales[rows], change)
        balancing_factors = _compute_balancing_factors(change, curvature, relative_step**2 * target_change)

        is_undefined = np.isnan(change) & np.isfinite(value_scales[rows])
        is_curved = (balancing_factors < _SHRINK_THRESHOLD) & (
            curvature > _CURVATURE_THRESHOLD * relative_step * change
        )
        is_too_long = is_undefined | is_curved
        can_grow = ~(balancing_factors < _MIN_USEFUL_GROWTH) & ~has_shrunk[rows] & (steps[rows] < max_steps[rows])
        is_too_short = (change <= _GROWTH_THRESHOLD * target_change) & can_grow
        has_shrunk[rows[is_too_long]] = True

        shrink = np.maximum(balancing_factors, relative_step * change / curvature)
        shrink = np.clip(np.nan_to_num(shrink, nan=_UNDEFINED_SHRINK_FACTOR), _MIN_SHRINK_FACTOR, _MAX_SHRINK_FACTOR)
        growth = np.fmin(_GROWTH_TARGET_FRACTION * target_change / change, balancing_factors)
        growth = np.fmin(growth, _MAX_GROWTH_FACTOR)
        # A step with no effect at all may be many orders too short, as for an element that is 0 up to rounding.
        growth = np.where(change + curvature == 0, np.maximum(growth, np.sqrt(max_steps[rows] / steps[rows])), growth)
        new_steps = np.where(is_too_long, steps[rows] * shrink, np.minimum(steps[rows] * growth, max_steps[rows]))

        needs_trial = is_too_long | is_too_short
        rows = rows[needs_trial]
        if not rows.size:
            break
        steps[rows] = new_steps[needs_trial]
    return derivatives, steps


def _compute_balancing_factors(change: Array, curvature: Array, noise: Array) -> Array:
    """Return the factor for each step that makes its truncation error equal to its rounding error.

    `change` and `curvature` are the first and second differences. Relative to the derivative, the two errors are about
    (curvature / change)**2 and noise / change, so an offset in the values counts only through their `noise`. The factor
    is infinite where the second difference is within the noise.
    """
    factors = np.maximum(np.cbrt(noise / curvature * change / curvature), np.sqrt(8 * noise / curvature))
    return np.where(curvature <= noise, np.inf, factors)


def estimate_noise(function: BatchFunction, point: Array, displacements: Array) -> tuple[Array, float]:
    """Return the numerical noise in each output near `point`, and the largest noise relative to the largest output.

    The noise is the residual standard deviation of a quadratic fit along a line, over the shortest interval on which
    the outputs change from point to point. `displacements` are signed, so that the line stays within the bounds.
    """
    direction = displacements * np.random.default_rng(0).uniform(_MIN_RANDOM_FRACTION, 1, point.size)

    def evaluate_on_line(spacing: float) -> Array:
        # Integer multiples of one ulp keep the points exactly on a line.
        ulps = np.spacing(abs(point) + abs(direction))
        increment = np.sign(direction) * np.ceil(spacing * abs(direction) / _OFFSETS_PER_SPACING / ulps) * ulps
        return function(point + np.outer(_OFFSETS, increment))

    for spacing in _SPACINGS:
        values = evaluate_on_line(spacing)
        values = np.where(np.isfinite(values).all(axis=0), values, 0)
        change_counts = np.count_nonzero(np.diff(values, axis=0), axis=0)
        is_resolved = change_counts >= _MIN_CHANGE_COUNT
        if is_resolved.any() and 2 * is_resolved.sum() >= np.count_nonzero(change_counts):
            break
    errors = _compute_residual_std(values, degree=2)
    if spacing < _NEAR_JUMP_SPACING:
        errors = _include_jumps(evaluate_on_line, errors)
    # A rounding error is uniform within half a unit either way, so its maximum is about twice its standard deviation.
    max_value = abs(values).max()
    relative_error = 2 * errors.max() / (max_value if max_value else 1)
    if not relative_error > _MIN_RELATIVE_ERROR:
        return errors, float(EPSILON)
    return errors, float(min(relative_error, _MAX_RELATIVE_ERROR))


def _compute_residual_std(values: Array, degree: int) -> Array:
    """Return for each column of `values` the residual standard deviation of a polynomial fit over `_OFFSETS`."""
    basis, _ = np.linalg.qr(np.vander(_OFFSETS / _OFFSETS_PER_SPACING, degree + 1))
    deviations = values - values[0]
    residuals = deviations - basis @ (basis.T @ deviations)
    return np.sqrt((residuals**2).sum(axis=0) / (_OFFSETS.size - degree - 1))


def _include_jumps(evaluate_on_line: Callable[[float], Array], errors: Array) -> Array:
    """Return the errors that are due to jumps in the outputs if there are any, and otherwise `errors`.

    The output of a solver with a loose tolerance is smooth between jumps. Unlike the residuals that curvature causes,
    those of jumps barely grow with the interval.
    """
    values = evaluate_on_line(_NEAR_JUMP_SPACING)
    near_residual = np.nan_to_num(_compute_residual_std(values, degree=4)).max()
    max_value = np.fmax.reduce(abs(values), axis=None)
    if not near_residual > max(_SIGNIFICANT_RESIDUAL_RATIO * errors.max(), _MIN_RELATIVE_JUMP * max_value):
        return errors
    values = evaluate_on_line(_FAR_JUMP_SPACING)
    far_residuals = np.nan_to_num(_compute_residual_std(values, degree=4))
    # A true feature that is narrower than the interval accounts for most of the change over it.
    change = np.nan_to_num(abs(values[-1] - values[0])).max()
    max_jump = min(
        _SIGNIFICANT_RESIDUAL_RATIO * near_residual,
        _MAX_JUMP_FRACTION_OF_CHANGE * change,
        _MAX_RELATIVE_JUMP * max_value,
    )
    return far_residuals if far_residuals.max() < max_jump else errors
