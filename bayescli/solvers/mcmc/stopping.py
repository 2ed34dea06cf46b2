"""The decision whether sampling has met its requirements, should continue, or cannot succeed within its budget.

A shortfall is the factor by which the chains are too short.
"""

import math
from dataclasses import dataclass

import numpy as np

from bayescli.diagnostics.precision import MissedMass, PrecisionTarget
from bayescli.diagnostics.summary import MIN_RELIABLE_ESS, RHAT_THRESHOLD, ChainDiagnostics, find_minimum
from bayescli.solvers.mcmc.draw_accumulator import DrawAccumulator

# The shortfall from R-hat has this margin, since R-hat must be strictly below its threshold, and this finite maximum.
RHAT_MARGIN = 1.001
MAX_RHAT_SHORTFALL = 1e6
# The shortfall of chains that have not moved, whose diagnostics are undefined.
UNMOVED_SHORTFALL = 2
# The shortfall of chains that miss distant mass, for which no length can be projected.
MISSED_MASS_SHORTFALL = 2
# The costs of the diagnostics, for each retained number.
MOMENT_ESS_NS = 60
FULL_DIAGNOSTICS_NS = 300
# Chains that have not mixed are ended if they are projected to need this many budgets.
FUTILE_BUDGET_MULTIPLE = 5
# In a long tail, the projected cost of a precise std grows with each extreme draw. That std is therefore pursued only
# up to this cost of sampling, but within these multiples of the requested ESS in any case.
MAX_STD_COST_NS = 2e10
MIN_STD_ESS_MULTIPLE = 20
MAX_STD_ESS_MULTIPLE = 1e4
# One extreme draw inflates the projection for a while, so it ends a run only if it exceeds those limits by this factor.
STD_PROJECTION_MARGIN = 10
# The goals that no check requires are pursued up to this cost of sampling, and this fraction of the budget.
MAX_OPTIONAL_COST_NS = 2e9
MAX_OPTIONAL_BUDGET_FRACTION = 0.5
# A smaller extension for those goals is not worth another round of diagnostics.
MIN_OPTIONAL_SHORTFALL = 1.3


@dataclass
class StoppingRule:
    """The condition that ends sampling: `draw_count` draws per chain if that is set, or else an ESS of `ess`.

    Unless the spec fixes the number of draws, sampling then continues until its `PrecisionTarget` is met too.
    """

    ess: float
    draw_count: int | None
    # The number of steps for each retained draw.
    thin: int = 1
    # Whether the draws are exact and independent, so that convergence needs no check.
    is_independent: bool = False


@dataclass(frozen=True)
class BudgetUsage:
    """The counted costs of a run in nanoseconds."""

    # It is infinite if a deadline replaces the budget.
    budget_ns: float
    spent_ns: float
    # The part of `spent_ns` that the steps after warm-up took.
    chain_cost_ns: float
    # The fraction of the budget, or of the time to the deadline, that has been used.
    spent_fraction: float
    # Whether the run is long enough to be ended although the chains have not mixed.
    may_be_futile: bool


@dataclass(frozen=True)
class Verdict:
    """The outcome of one check of the stopping rule."""

    shortfall: float
    # The cost of the check.
    cost_ns: float
    # The diagnostics of all draws if sampling is to end, and otherwise None.
    final_diagnostics: ChainDiagnostics | None = None


@dataclass(frozen=True)
class ConvergenceMonitor:
    """Compares the draws in `accumulator` with `rule` and `target`."""

    rule: StoppingRule
    target: PrecisionTarget
    accumulator: DrawAccumulator

    @property
    def can_retain_intervals(self) -> bool:
        """Whether enough draws for the intervals fit in memory."""
        return self.target.interval_ess <= self.accumulator.capacity * self.accumulator.chain_count

    def count_initial_draws(self) -> int | None:
        """Return the draws per chain before the first check, if the rule determines them."""
        if self.rule.draw_count and self.target.ess and self.can_retain_intervals:
            return max(self.rule.draw_count, math.ceil(self.target.interval_ess / self.accumulator.chain_count))
        return self.rule.draw_count

    def compute_diagnostics(self) -> ChainDiagnostics:
        """Return the diagnostics of all draws."""
        return self.accumulator.compute_diagnostics(self.rule.is_independent, self.target.level)

    def evaluate(self, usage: BudgetUsage, has_moved: bool, missed: MissedMass) -> Verdict:
        """Return whether sampling ends, and by which factor it falls short."""
        rule = self.rule
        number_count = self.accumulator.retained_draws.size
        is_spent = usage.spent_fraction >= 1
        cost_ns = 0
        if not (rule.draw_count or usage.may_be_futile or is_spent):
            cost_ns += MOMENT_ESS_NS * number_count
            shortfall = rule.ess / find_minimum(self.accumulator.compute_moment_ess(), np.inf)
            if shortfall > 1:
                return Verdict(shortfall, cost_ns)
        diagnostics = self.compute_diagnostics()
        if self.target.ess is None:
            return Verdict(1, cost_ns, diagnostics)
        cost_ns += FULL_DIAGNOSTICS_NS * number_count
        mixing_shortfall = 1.0
        if not rule.draw_count:
            mixing_shortfall = self._measure_mixing_shortfall(diagnostics) if has_moved else UNMOVED_SHORTFALL
        shortfall = max(mixing_shortfall, self._measure_precision_shortfall(diagnostics, usage, missed))
        is_futile = mixing_shortfall > 1 and self._is_futile(diagnostics, mixing_shortfall, usage)
        return Verdict(shortfall, cost_ns, diagnostics if shortfall <= 1 or is_spent or is_futile else None)

    def _measure_mixing_shortfall(self, diagnostics: ChainDiagnostics) -> float:
        # R-hat**2 - 1 is inversely proportional to the length of the chains.
        max_rhat = -find_minimum(-diagnostics.rhat, -1)
        return max(
            self.rule.ess / find_minimum(self.target.get_ess(diagnostics), np.inf),
            min(self.rule.ess, MIN_RELIABLE_ESS) / find_minimum(diagnostics.ess_tail, np.inf),
            min((max_rhat**2 - 1) / (RHAT_THRESHOLD**2 - 1) * RHAT_MARGIN, MAX_RHAT_SHORTFALL),
        )

    def _measure_precision_shortfall(
        self, diagnostics: ChainDiagnostics, usage: BudgetUsage, missed: MissedMass
    ) -> float:
        """Return the largest shortfall of `target` among those that the budget and the memory allow to remove."""
        target = self.target
        accumulator = self.accumulator
        draw_count = accumulator.draw_count * accumulator.chain_count
        # Where steps are cheap, evaluating and diagnosing the quantities dominates.
        sampling_cost_ns = usage.chain_cost_ns + MOMENT_ESS_NS * draw_count * accumulator.size
        affordable_shortfall = 1 + (usage.budget_ns - usage.spent_ns) / sampling_cost_ns
        ess_multiple = target.compute_ess_multiple(diagnostics, draw_count)
        max_std_shortfall = np.clip(
            MAX_STD_COST_NS / sampling_cost_ns, MIN_STD_ESS_MULTIPLE / ess_multiple, MAX_STD_ESS_MULTIPLE / ess_multiple
        )
        std_shortfall = float(target.compute_std_shortfalls(diagnostics).max())
        required = []
        if std_shortfall <= STD_PROJECTION_MARGIN * max_std_shortfall and max_std_shortfall > 1:
            required.append(min(std_shortfall, float(max_std_shortfall)))
        if max(missed.compute_shortfalls(target.level, target.ess)) > 1:
            required.append(min(MISSED_MASS_SHORTFALL, float(max_std_shortfall), affordable_shortfall))
        if self.can_retain_intervals:
            required.append(float(target.compute_interval_shortfalls(diagnostics).max()))
        optional = min(
            target.compute_optional_shortfall(diagnostics, draw_count),
            MAX_OPTIONAL_COST_NS / (sampling_cost_ns + FULL_DIAGNOSTICS_NS * accumulator.retained_draws.size),
            MAX_OPTIONAL_BUDGET_FRACTION / max(usage.spent_fraction, 1e-9),
        )
        affordable = [shortfall for shortfall in required if shortfall <= affordable_shortfall]
        return max([optional if optional >= MIN_OPTIONAL_SHORTFALL else 0.0, *affordable])

    def _is_futile(self, diagnostics: ChainDiagnostics, shortfall: float, usage: BudgetUsage) -> bool:
        """Return whether the budget is far too small, or the chains have mixed and show tails too heavy for a mean."""
        if not usage.may_be_futile:
            return False
        has_mixed = find_minimum(diagnostics.ess_bulk) > MIN_RELIABLE_ESS
        has_no_mean = has_mixed and self.target.get_tail_shapes(diagnostics).max() > 1
        return bool(has_no_mean or usage.chain_cost_ns * shortfall > FUTILE_BUDGET_MULTIPLE * usage.budget_ns)
