"""The quick test under `interval: gaussian`: whether the true density has the Gaussian's width, and its mean."""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.inference.summaries.uncertainty import GaussianUncertainty, compute_jacobian
from bayescli.inference.task import Task
from bayescli.posterior.objective import Objective
from bayescli.result import Estimate, Note, NoteCode

# The range of the true density's width, relative to the Gaussian's, that needs no note.
_MIN_WIDTH_RATIO = 0.7
_MAX_WIDTH_RATIO = 1.4
# Distances between mean and mode in std: the rms over an unknown, and the maximum over its elements. 95% intervals that
# are shifted by these cover 94% and 92%.
_MAX_RMS_SHIFT = 0.3
_MAX_ELEMENT_SHIFT = 0.5
# The second differences of the gradient are taken at this fraction of a draw's deviation from the mode.
_STEP_FRACTION = 0.5
# The time for those differences in nanoseconds, and the range of the number of antithetic pairs that it allows.
_SKEW_BUDGET_NS = 5e6
_MIN_PAIR_COUNT = 4
_MAX_PAIR_COUNT = 64
# The relative tolerance of the product with the covariance.
_SOLVE_TOLERANCE = 0.03


def add_reliability_note(estimate: Estimate, note: Note) -> None:
    """Add `note` to `estimate`, and mark its std and intervals as unreliable."""
    estimate.notes.append(note)
    estimate.diagnostics["doubtful"] = True


def check_laplace_approximation(
    task: Task,
    objective: Objective,
    point: Array,
    uncertainty: GaussianUncertainty,
    width_ratios: Array,
    has_curvature: bool,
    estimate: Estimate,
) -> None:
    """Add a note to `estimate` if the Gaussian at the mode `point` is a poor approximation of the density.

    `width_ratios` are the widths of the density relative to the Gaussian's, along several lines through the mode.
    """
    worst_ratio = width_ratios.flat[abs(np.log(width_ratios)).argmax()]
    if not (_MIN_WIDTH_RATIO < worst_ratio < _MAX_WIDTH_RATIO and has_curvature):
        if np.isfinite(worst_ratio):
            discrepancy = f"in one direction the true density is {worst_ratio:.2g} times as wide"
        else:
            discrepancy = "in one direction the true density does not decay"
    else:
        shift = 0.0 if objective.is_quadratic else _estimate_mean_shift(task, objective, point, uncertainty, estimate)
        if not shift:
            return
        discrepancy = f"the true density is skewed, so that its mean lies about {shift:.2g} std from the mode"
    message = (
        "the std and intervals are unreliable: they come from the Laplace approximation, a Gaussian fitted at the "
        f"mode, and {discrepancy}. Remove `interval: gaussian` to correct them."
    )
    add_reliability_note(estimate, Note(NoteCode.LAPLACE_INACCURATE, message))


def _estimate_mean_shift(
    task: Task, objective: Objective, point: Array, uncertainty: GaussianUncertainty, estimate: Estimate
) -> float:
    """Return the distance in std between the mean and the mode, or 0 if it is negligible.

    Skewness that no single line reveals can add up over many elements. To first order, the shift is minus the
    covariance times the gradient averaged over the Gaussian. The product of two independent estimates of the shift is
    an unbiased estimate of its square.
    """
    gaussian = uncertainty.gaussian
    pair_cost_ns = objective.gradient_program.cost_ns + gaussian.cost_ns
    pair_count = int(np.clip(_SKEW_BUDGET_NS / pair_cost_ns, _MIN_PAIR_COUNT, _MAX_PAIR_COUNT))
    steps = (
        _STEP_FRACTION
        * uncertainty.factor
        * gaussian.draw_approximate_deviations(task.create_rng("skew"), 2 * pair_count)
    )
    points = np.vstack([point + steps, point - steps, point])
    values, gradients = objective.evaluate_with_gradients(np.clip(points, objective.lower, objective.upper))
    gradients[~(np.isfinite(values) & objective.contains(points))] = np.nan
    second_differences = gradients[: 2 * pair_count] + gradients[2 * pair_count : -1] - 2 * gradients[-1]
    mean_differences = np.nan_to_num(second_differences).reshape(2, pair_count, -1).mean(axis=1)
    mean_gradients = mean_differences / (2 * _STEP_FRACTION**2)
    shifts = uncertainty.factor**2 * gaussian.apply_covariance(mean_gradients, _SOLVE_TOLERANCE)
    squared_shifts = [np.zeros(1)]
    for name in task.posterior.problem.unknowns:
        std = estimate.marginals[name].std
        if std is not None:
            first, second = compute_jacobian(task, task.posterior.quantities[name].node, point).matvec(
                shifts
            ) / np.ravel(std)
            squared_shifts.append(np.nan_to_num(first * second, posinf=0, neginf=0))
    rms_shift = max(squares.mean() for squares in squared_shifts) ** 0.5
    # Noise inflates the largest of many products by about as much as it puts the smallest below 0.
    max_shift = max(squares.max() + min(squares.min(), 0) for squares in squared_shifts) ** 0.5
    if rms_shift > _MAX_RMS_SHIFT or max_shift > _MAX_ELEMENT_SHIFT:
        return float(max(rms_shift, max_shift))
    return 0
