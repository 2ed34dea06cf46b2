"""The precision that intervals, stds and rare indicators require of the draws, beyond the ESS of the moments.

A shortfall is the factor by which the number of draws is too small. It is at most 1 where a requirement is met.
"""

from dataclasses import dataclass, replace

import numpy as np

from bayescli.core.arrays import Array
from bayescli.diagnostics.importance import (
    MAX_MISSED_MASS_FRACTION,
    MAX_MISSED_VARIANCE_FRACTION,
    compute_mass_tolerance,
)
from bayescli.diagnostics.summary import MAX_UNCORRECTED_SIZE, ChainDiagnostics, find_minimum

# The Pareto shapes k of a tail from which its mean, and its variance, cannot be estimated reliably.
MAX_PARETO_K_FOR_MEAN = 0.7
MAX_PARETO_K_FOR_VARIANCE = 0.5
# The errors below hold from this requested ESS. A smaller one loosens their squares in proportion.
REFERENCE_ESS = 1000
# The relative Monte Carlo error of the mass outside an interval. At a level of 0.95 the error of the interval's mass
# is then 0.0058, so that 0.92 is more than four standard errors away even for the skewed distribution of a quantile.
MAX_TAIL_MASS_ERROR = 0.115
# The relative Monte Carlo error of a std: the largest that passes, and the one that is sought while that is cheap.
MAX_STD_ERROR = 0.05
# Without a variance, the largest draws usually keep the relative error of a std above this, even in a long run.
MAX_HEAVY_TAIL_STD_ERROR = 0.025
TARGET_STD_ERROR = 0.03
# While the draws of a light tail still resemble one without a variance, that error is underestimated by about this.
LONG_TAIL_ERROR_FACTOR = 2
# With a fixed number of draws, an interval above this level needs this many effective draws outside it. Up to that
# level, the tail ESS implies as much.
MAX_UNCHECKED_LEVEL = 0.99
MIN_FIXED_OUTSIDE_COUNT = 4
# Multiples of the requested ESS: the most for a std or a rare indicator, and what confirms that a tail is heavy.
MAX_OPTIONAL_ESS_MULTIPLE = 200
TAIL_EVIDENCE_ESS_MULTIPLE = 50
# The worst of the estimates for the n elements of a quantity is worse than their true value by chance. They are
# improved by the factor 1 + this * sqrt(log(n / 10)), about half of the effect that 1,600 independent draws show.
MULTIPLICITY_COEFFICIENT = 0.15


@dataclass(frozen=True)
class ElementProperties:
    """What is known of each reported element without draws."""

    # The number of elements in the quantity that it belongs to.
    quantity_sizes: Array
    has_all_moments: Array
    # Whether it is constant on a region, as an indicator is.
    is_piecewise: Array
    # The width of its range if it is piecewise and bounded. It is 0 otherwise, and for a structural constant.
    step_sizes: Array


@dataclass(frozen=True)
class MissedMass:
    """The fractions of the mass, and of a variance, that lie in a distant region and that the draws lack."""

    mass: float = 0.0
    variance: float = 0.0

    def compute_shortfalls(self, level: float, ess: float | None) -> tuple[float, float]:
        """Return the shortfalls for an interval at `level` and for a std. `ess` is None for a fixed length."""
        factor = min((ess or 0) / REFERENCE_ESS, 1)
        max_mass = MAX_MISSED_MASS_FRACTION * compute_mass_tolerance(level)
        return factor * (self.mass / max_mass) ** 2, factor * (self.variance / MAX_MISSED_VARIANCE_FRACTION) ** 2


def compute_required_interval_ess(level: float, ess: float | None) -> float:
    """Return the ESS that an interval at `level` needs. `ess` is the requested one, or None for a fixed length."""
    if ess is None:
        return MIN_FIXED_OUTSIDE_COUNT / (1 - level) if level > MAX_UNCHECKED_LEVEL else 0.0
    return min(ess / REFERENCE_ESS, 1) * level / (1 - level) / MAX_TAIL_MASS_ERROR**2


class PrecisionTarget:
    """The requirements for intervals at `level`. `ess` is the requested ESS, or None if the draws are fixed."""

    def __init__(self, level: float, ess: float | None, properties: ElementProperties) -> None:
        self.level = level
        self.ess = ess
        self.interval_ess = compute_required_interval_ess(level, ess)
        self._properties = properties
        log_sizes = np.log(np.maximum(properties.quantity_sizes / MAX_UNCORRECTED_SIZE, 1))
        self._allowances = 1 + MULTIPLICITY_COEFFICIENT * np.sqrt(log_sizes)

    def get_tail_shapes(self, diagnostics: ChainDiagnostics) -> Array:
        """Return the Pareto k of each element. It is -inf if it is unknown, or if the element has every moment."""
        is_ignored = self._properties.has_all_moments | np.isnan(diagnostics.pareto_k)
        return np.where(is_ignored, -np.inf, diagnostics.pareto_k)

    def find_heavy_tails(self, diagnostics: ChainDiagnostics) -> Array:
        """Return the mask of the elements whose variance may not exist."""
        return self.get_tail_shapes(diagnostics) >= MAX_PARETO_K_FOR_VARIANCE

    def find_unbounded_stds(self, diagnostics: ChainDiagnostics) -> Array:
        """Return the mask of the elements with heavy tails whose draws do not determine a std either."""
        return self.find_heavy_tails(diagnostics) & ~(diagnostics.relative_std_error <= MAX_HEAVY_TAIL_STD_ERROR)

    def get_ess(self, diagnostics: ChainDiagnostics) -> Array:
        """Return the ESS that `estimator.ess` refers to. Without a variance, only the bulk ESS is defined."""
        return np.where(self.find_heavy_tails(diagnostics), diagnostics.ess_bulk, diagnostics.ess)

    def compute_interval_shortfalls(self, diagnostics: ChainDiagnostics) -> Array:
        """Return the shortfall of each element's interval."""
        return np.nan_to_num(self.interval_ess / (self._allowances * diagnostics.ess_interval))

    def compute_std_shortfalls(self, diagnostics: ChainDiagnostics) -> Array:
        """Return the shortfall of each std. A piecewise element has none, since it may be arbitrarily rare."""
        return np.where(self._properties.is_piecewise, 0, self._compare_std_errors(diagnostics, MAX_STD_ERROR))

    def compute_ess_multiple(self, diagnostics: ChainDiagnostics, draw_count: int) -> float:
        """Return the bulk ESS of `draw_count` draws, as a multiple of the default ESS or of a smaller requested one."""
        return _estimate_common_ess(diagnostics, draw_count) / min(self.ess or REFERENCE_ESS, REFERENCE_ESS)

    def compute_optional_shortfall(self, diagnostics: ChainDiagnostics, draw_count: int) -> float:
        """Return the shortfall of `draw_count` draws for the goals that no check requires.

        These are precise stds, which rare indicators need too, and enough draws to tell a heavy tail from a shoulder.
        """
        if self.ess is None:
            return 0.0
        ess_multiple = self.compute_ess_multiple(diagnostics, draw_count)
        shortfalls = self._compare_std_errors(diagnostics, TARGET_STD_ERROR)
        shortfalls[self._find_unobserved_steps(diagnostics)] = np.inf
        shortfalls[self.find_heavy_tails(diagnostics)] = TAIL_EVIDENCE_ESS_MULTIPLE / ess_multiple
        return min(float(shortfalls.max()), MAX_OPTIONAL_ESS_MULTIPLE / ess_multiple)

    def add_unobserved_errors(self, diagnostics: ChainDiagnostics, draw_count: int) -> ChainDiagnostics:
        """Return `diagnostics` with the errors that one hit would give to each indicator that has had none."""
        is_unobserved = self._find_unobserved_steps(diagnostics)
        step_sizes = self._properties.step_sizes
        ess = _estimate_common_ess(diagnostics, draw_count)
        return replace(
            diagnostics,
            mcse=np.where(is_unobserved, step_sizes / ess, diagnostics.mcse),
            std_mcse=np.where(is_unobserved, step_sizes / np.sqrt(ess), diagnostics.std_mcse),
        )

    def _find_unobserved_steps(self, diagnostics: ChainDiagnostics) -> Array:
        return (diagnostics.mcse == 0) & (self._properties.step_sizes > 0)

    def _compare_std_errors(self, diagnostics: ChainDiagnostics, max_error: float) -> Array:
        """Return the shortfalls for a relative error of `max_error`. They are 0 where no std is defined."""
        if self.ess is None:
            return np.zeros(diagnostics.mcse.shape)
        # The estimate of this error is itself noisy, since it rests on a fourth moment.
        errors = diagnostics.relative_std_error / self._allowances**2
        errors *= np.where(diagnostics.pareto_k >= MAX_PARETO_K_FOR_VARIANCE, LONG_TAIL_ERROR_FACTOR, 1)
        shortfalls = min(self.ess / REFERENCE_ESS, 1) * (errors / max_error) ** 2
        return np.where(self.find_heavy_tails(diagnostics) | np.isnan(errors), 0.0, shortfalls)


def _estimate_common_ess(diagnostics: ChainDiagnostics, draw_count: int) -> float:
    """Return the smallest bulk ESS, or `draw_count` if every element is constant."""
    return find_minimum(diagnostics.ess_bulk, draw_count)
