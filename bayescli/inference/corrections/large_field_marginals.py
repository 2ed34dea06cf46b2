"""The shift and the change in width of each element's marginal, from the probes of a field.

The limits are calibrated against long chains by tests/benchmarks/fields.py.
"""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from bayescli.core.arrays import Array
from bayescli.problem import Problem
from bayescli.result import Estimate

# In stds. The largest scatter of the part of a draw's correction that is even in the draw.
_MAX_EVEN_SCATTER = 0.35
# The shift of a derived quantity may add up small shifts of many elements, and so be large and yet accurate. Its
# relative error is about the unknowns' nonlinearity, or this minimum. The second number is the largest error in stds.
_MIN_RELATIVE_SHIFT_ERROR = 0.1
_MAX_DERIVED_SHIFT_ERROR = 0.25
_MAX_DERIVED_SCATTER_SHIFT_PRODUCT = 0.3
# The corrected draws have the right moments but not the right skewness, to which a strongly nonlinear quantity is
# sensitive. It gets this lower limit on the nonlinearity.
_MAX_PROPAGATED_NONLINEARITY = 0.25
# The largest of many noisy estimates is too high. So before this many probes, only this multiple of a limit rejects.
_CONCLUSIVE_PROBE_COUNT = 64
_EARLY_REJECTION_FACTOR = 2
# A correction is applied only if the standard errors of the shift in stds, and of the std's ratio, are below these.
_MAX_SHIFT_ERROR = 0.07
_MAX_RATIO_ERROR = 0.02
# The shift in stds and the log of the std's ratio that a marginal may have. Either alone moves the mass of a 95%
# interval by 0.025. A precise correction is applied from this fraction of them.
_SHIFT_TOLERANCE = 0.46
_LOG_RATIO_TOLERANCE = 0.09
_CORRECTED_FRACTION = 0.6
# The floor on the ratio of the exact precision to the Gaussian's. It only keeps a rejected ratio finite.
_MIN_PRECISION_RATIO = 0.01


class Outcome(Enum):
    """What the probes show of a quantity's marginals."""

    ACCURATE = auto()
    CORRECTABLE = auto()
    UNDECIDED = auto()
    REJECTED = auto()


@dataclass(frozen=True)
class ExpansionLimits:
    """The range, in stds, in which the corrections are accurate. They are the leading terms of an expansion."""

    # On the scatter of a draw's correction, with its odd part doubled.
    nonlinearity: float = 0.6
    shift: float = 1.0
    # On the scatter of the even part times the shift, which is about twice the relative error of a corrected std.
    scatter_shift_product: float = 0.1

    @staticmethod
    def create_for_derived(field_nonlinearity: float) -> ExpansionLimits:
        """Return the limits for a function of unknowns whose largest nonlinearity is `field_nonlinearity`."""
        max_shift = _MAX_DERIVED_SHIFT_ERROR / max(field_nonlinearity, _MIN_RELATIVE_SHIFT_ERROR)
        return ExpansionLimits(shift=max_shift, scatter_shift_product=_MAX_DERIVED_SCATTER_SHIFT_PRODUCT)


SMOOTH_LIMITS = ExpansionLimits()
# At a kink the later terms of the expansion are as large as the first, so that only a weak one is acceptable.
NONSMOOTH_LIMITS = ExpansionLimits(nonlinearity=0.15)


@dataclass(frozen=True)
class MarginalChange:
    """The exact marginals relative to those of the Laplace draws, for each element of a quantity."""

    # The change of the mean in stds, and the ratio of the stds.
    shifts: Array
    std_ratios: Array
    # The largest over the elements, as in `ExpansionLimits`.
    nonlinearity: float
    outcome: Outcome

    @property
    def applied_std_ratios(self) -> Array:
        """The ratios of the stds that are written to those of the Laplace approximation."""
        return self.std_ratios if self.outcome is Outcome.CORRECTABLE else np.ones(self.std_ratios.shape)


def measure_marginal_change(
    references: Array,
    values: Array,
    determinant_shifts: Array,
    limits: ExpansionLimits,
    *,
    has_noise: bool,
    is_linearised: bool,
) -> MarginalChange:
    """Compare the `references` at Laplace draws with the `values` at the same draws after their corrections.

    Both are shaped (sign of the draw, probe, element), and `determinant_shifts` is shaped (probe, element). All are in
    stds. The corrections include half of the odd steps, since a change in precision moves a draw half as far as a mode.
    With `has_noise`, the stds include the noise of new data, which the draws lack. With `is_linearised`, the
    references are linear in the draws.
    """
    probe_count = len(determinant_shifts)
    residuals = values - references
    even_parts = residuals.mean(axis=0)
    shift_samples = even_parts + determinant_shifts
    shifts = shift_samples.mean(axis=0)
    shift_errors = shift_samples.std(axis=0, ddof=1) / np.sqrt(probe_count)

    # The regression on the references, a control variate, is exact where a correction only rescales a draw.
    references = references - references.mean(axis=(0, 1))
    residuals -= even_parts.mean(axis=0)
    variances = np.mean(references**2, axis=(0, 1))
    signal_fractions = np.minimum(variances, 1) if has_noise else 1
    variances[variances == 0] = 1
    slopes = np.mean(references * residuals, axis=(0, 1)) / variances
    remainders = residuals - slopes * references
    if is_linearised:
        # These have the second-order terms of a change in precision, which the half steps give only in part.
        variance_ratios = 1 / np.maximum(1 - 2 * slopes, _MIN_PRECISION_RATIO)
        added_variances = remainders.mean(axis=0) ** 2 + (remainders[0] - remainders[1]) ** 2
    else:
        variance_ratios = (1 + slopes) ** 2
        added_variances = np.mean(remainders**2, axis=0)
    std_ratios = np.sqrt(1 + signal_fractions * (variance_ratios - 1) + added_variances.mean(axis=0))
    ratio_samples = signal_fractions * np.mean(references * remainders, axis=0) / variances + added_variances / 2
    ratio_errors = ratio_samples.std(axis=0, ddof=1) / np.sqrt(probe_count)

    even_scatter = even_parts.std(axis=0, ddof=1)
    nonlinearity = np.sqrt(even_scatter**2 + np.mean((residuals[0] - residuals[1]) ** 2, axis=0))
    fractions_of_limits = [
        even_scatter / _MAX_EVEN_SCATTER,
        nonlinearity / (limits.nonlinearity if is_linearised else _MAX_PROPAGATED_NONLINEARITY),
        abs(shifts) / limits.shift,
        even_scatter * abs(shifts) / limits.scatter_shift_product,
    ]
    # It is NaN if the density or the quantity is undefined at a draw.
    excess = np.max(fractions_of_limits, initial=0)
    log_ratios = abs(np.log(std_ratios))
    if not excess <= 1:
        may_be_noise = probe_count < _CONCLUSIVE_PROBE_COUNT and excess < _EARLY_REJECTION_FACTOR
        outcome = Outcome.UNDECIDED if may_be_noise else Outcome.REJECTED
    elif np.all((shift_errors <= _MAX_SHIFT_ERROR) & (ratio_errors <= _MAX_RATIO_ERROR)):
        is_accurate = _compute_discrepancy(shifts, log_ratios) <= _CORRECTED_FRACTION
        outcome = Outcome.ACCURATE if is_accurate else Outcome.CORRECTABLE
    else:
        is_accurate = _compute_discrepancy(abs(shifts) + shift_errors, log_ratios + ratio_errors) <= 1
        outcome = Outcome.ACCURATE if is_accurate else Outcome.UNDECIDED
    return MarginalChange(shifts, std_ratios, float(nonlinearity.max(initial=0)), outcome)


def _compute_discrepancy(shifts: Array, log_ratios: Array) -> float:
    """Return the largest error in the mass of an interval, relative to its tolerance. It is quadratic in a shift."""
    return float(np.max((shifts / _SHIFT_TOLERANCE) ** 2 + log_ratios / _LOG_RATIO_TOLERANCE, initial=0))


def apply_marginal_change(problem: Problem, estimate: Estimate, name: str, shifts: Array, std_ratios: Array) -> None:
    """Shift the interval of the quantity `name` by `shifts` stds, and rescale it, its std and its covariances."""
    marginal = estimate.marginals[name]
    stds = np.asarray(marginal.std)
    offsets = np.array([marginal.lower, marginal.upper]) - marginal.value
    limits = marginal.value + shifts * stds + std_ratios * offsets
    marginal.std = std_ratios * stds
    ratios = std_ratios.ravel(problem.order)
    if marginal.covariance is not None:
        marginal.covariance = marginal.covariance * np.outer(ratios, ratios)
    if name in problem.unknowns:
        unknown = problem.unknowns[name]
        limits = np.clip(limits, unknown.lower.reshape(stds.shape), unknown.upper.reshape(stds.shape))
        if estimate.covariance is not None:
            factors = np.concatenate(
                [ratios if other is unknown else np.ones(other.node.size) for other in problem.unknowns.values()]
            )
            estimate.covariance = estimate.covariance * np.outer(factors, factors)
    marginal.lower, marginal.upper = limits
