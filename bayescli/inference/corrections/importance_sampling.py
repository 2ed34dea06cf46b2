"""The test of MAP's Laplace approximation by importance sampling, and its correction by the weighted draws."""

import math
from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array
from bayescli.diagnostics.importance import (
    MAX_PARETO_K,
    compute_effective_count,
    compute_mass_tolerance,
    compute_weighted_moments,
    normalise_weights,
    smooth_weights,
)
from bayescli.inference.corrections import gaussian_test
from bayescli.inference.corrections.gaussian_test import GaussianTest
from bayescli.inference.corrections.proposal import Sample
from bayescli.inference.corrections.target import ImportanceTarget
from bayescli.inference.memory import MAX_CORRECTION_DRAW_COUNT, MAX_CORRECTION_VALUE_COUNT
from bayescli.inference.summaries.intervals import IntervalMethod, adopt_uncertainty, omit_imprecise_stds
from bayescli.result import Estimate
from bayescli.solvers.optimize.ridges import MAX_STEP_COUNT, RidgePoints, check_ridge_coverage, follow_ridges

# The cost in nanoseconds of proposing one coordinate of a draw, and the multiplications per nanosecond of its products.
_COORDINATE_COST_NS = 60
_MULTIPLICATIONS_PER_NS = 8
# A proposal is adapted, at most this often, until this fraction of its draws is effective. Each round has this many
# draws, plus the second number for each coordinate.
_MAX_ADAPTATION_COUNT = 4
TARGET_EFFICIENCY = 0.5
_ADAPTATION_DRAW_COUNT = 768
_ADAPTATION_DRAWS_PER_ELEMENT = 128
# A less efficient proposal has the wrong shape, so that it probably misses part of the posterior.
MIN_EFFICIENCY = 0.15
# A few outlying weights among many equal ones give a large Pareto k. Up to this many coordinates, that is tolerated if
# each is below this fraction of the tolerated error in probability.
_MAX_RIDGE_COVERED_SIZE = 5
_MAX_NEGLIGIBLE_WEIGHT_FRACTION = 0.2
# Elements. A larger derived quantity is corrected apart from the others.
_MAX_GROUPED_SIZE = 50
# A correction has as many draws as this cost in nanoseconds allows, within this range of counts. It is extended, with
# this margin over the projected need.
_CORRECTION_COST_NS = 1e7
_MIN_CORRECTION_DRAW_COUNT = 2048
_MAX_FIRST_CORRECTION_DRAW_COUNT = 16384
_EXTENSION_MARGIN = 1.3
# In multiples of the usual limits on the Monte Carlo errors. Once no more draws are affordable, this error is accepted,
# since chains would be no more precise.
_MAX_FINAL_ERROR = 1.2
# The std of a derived quantity is refined to the first of these errors, and is omitted if it remains above the second.
_TARGET_DERIVED_STD_ERROR = 1.5
MAX_STD_ERROR = 2


class ImportanceSampler:
    """Tests and corrects the uncertainty in `estimate`, with draws that cost at most about `budget_ns`."""

    def __init__(self, target: ImportanceTarget, estimate: Estimate, budget_ns: float) -> None:
        self._target = target
        self._task = target.task
        self._estimate = estimate
        self._remaining_ns = budget_ns
        self._proposal = target.proposal
        self._rng = target.task.create_rng("importance sampling")
        self._size = target.proposal.objective.size
        self._point_cost_ns = (
            target.proposal.objective.program.cost_ns
            + _COORDINATE_COST_NS * self._size
            + self._size**2 / _MULTIPLICATIONS_PER_NS
        )
        self._sample = Sample(np.zeros((0, self._size)), np.zeros(0), np.zeros(0))
        self._weights = np.zeros(0)
        self._pareto_k = math.inf

    def run(self) -> list[str]:
        """Keep each Gaussian marginal that passes, correct others in place, and return the names of the rest."""
        all_names = list(self._estimate.marginals)
        names = self._find_inaccurate_names(all_names) if self._target.has_gaussian else all_names
        if not (names and self._adapt_proposal()):
            return names
        unresolved_names = []
        for group in self._group_names(names):
            if not self._correct(group):
                if group[0] in self._task.posterior.problem.unknowns:
                    return names
                unresolved_names += group
        return unresolved_names

    def _group_names(self, names: list[str]) -> list[list[str]]:
        """Return the unknowns and small quantities as one group, and each large quantity, which may fail, alone."""
        posterior = self._task.posterior
        large_names = [
            name
            for name in names
            if name not in posterior.problem.unknowns and posterior.quantities[name].node.size > _MAX_GROUPED_SIZE
        ]
        small_names = [name for name in names if name not in large_names]
        return [group for group in (small_names, *([name] for name in large_names)) if group]

    def _find_inaccurate_names(self, names: list[str]) -> list[str]:
        """Return the quantities whose Gaussian is not shown to be right. The unknowns pass or fail together."""
        task = self._task
        gaussian = self._proposal.components[0]
        tested_names = gaussian_test.list_testable_names(task, self._estimate, names)
        unknown_names = [name for name in names if name in task.posterior.problem.unknowns]
        if not set(unknown_names) <= set(tested_names) or any(map(self._is_interval_out_of_bounds, unknown_names)):
            return names
        if self._limit_draw_count(math.inf, tested_names) < gaussian_test.MIN_TEST_DRAW_COUNT:
            tested_names = unknown_names
        test = GaussianTest(task, self._estimate, tested_names, gaussian.mean)
        count = gaussian_test.choose_first_draw_count(self._estimate_draw_cost(tested_names))
        count = max(self._limit_draw_count(count, tested_names), gaussian_test.MIN_TEST_DRAW_COUNT)
        count *= len(self._proposal.components)
        while True:
            self._extend_sample(count, tested_names)
            points, _, log_densities = self._sample
            gaussian_weights = normalise_weights(-gaussian.compute_squared_distances(points) / 2 - log_densities)
            verdict = test.run(points, self._weights, gaussian_weights, self._target.fixed_mask)
            is_undecided = verdict.is_undecided or (not verdict.rejected_names and self._pareto_k > MAX_PARETO_K)
            next_count = min(gaussian_test.TEST_GROWTH * count, gaussian_test.MAX_TEST_DRAW_COUNT)
            next_count = self._limit_draw_count(next_count, tested_names)
            if not is_undecided or next_count < 2 * count:
                break
            count = next_count
        if set(unknown_names) & set(verdict.rejected_names) or not self._has_reliable_weights():
            return names
        return [name for name in names if name in verdict.rejected_names or name not in tested_names]

    def _is_interval_out_of_bounds(self, name: str) -> bool:
        """Return whether the Gaussian interval of any element of the unknown `name` extends beyond its bounds."""
        unknown = self._task.posterior.problem.unknowns[name]
        marginal = self._estimate.marginals[name]
        lower, upper = (np.ravel(np.asarray(limits)) for limits in (marginal.lower, marginal.upper))
        return bool(np.any((lower < unknown.lower) | (upper > unknown.upper)))

    def _adapt_proposal(self) -> bool:
        """Adapt the proposal as far as necessary, and return whether it is efficient enough for a correction."""
        count = _ADAPTATION_DRAW_COUNT + _ADAPTATION_DRAWS_PER_ELEMENT * self._size
        count *= len(self._proposal.components)
        if self._limit_draw_count(math.inf, []) < max(count, _MIN_CORRECTION_DRAW_COUNT):
            return False
        self._extend_sample(count, [])
        for _ in range(_MAX_ADAPTATION_COUNT):
            if self._efficiency >= TARGET_EFFICIENCY and self._pareto_k <= MAX_PARETO_K:
                break
            proposal = self._proposal.adapt(self._sample)
            if proposal is None or self._remaining_ns < count * self._point_cost_ns:
                break
            self._proposal = proposal
            self._discard_sample()
            self._extend_sample(count, [])
        return self._efficiency >= MIN_EFFICIENCY

    def _correct(self, names: list[str]) -> bool:
        """Replace the uncertainty of `names` by that of the weighted draws. Return whether those suffice."""
        from bayescli.inference.corrections.weighted_summary import WeightedQuantities

        unknowns = self._task.posterior.problem.unknowns
        cheap_count = _CORRECTION_COST_NS / self._estimate_draw_cost(names)
        count = np.clip(cheap_count, _MIN_CORRECTION_DRAW_COUNT, _MAX_FIRST_CORRECTION_DRAW_COUNT)
        if self._weights.size > 2 * count or self._weights.size > self._limit_draw_count(math.inf, names):
            self._discard_sample()
        count = self._limit_draw_count(max(count, self._weights.size), names)
        if count < _MIN_CORRECTION_DRAW_COUNT:
            return False
        while True:
            self._extend_sample(count, names)
            if not self._has_reliable_weights():
                return False
            quantities = WeightedQuantities(self._task, names, self._sample.points, self._weights)
            errors = {name: quantities.get_errors(name) for name in names}
            # An imprecise std of an unknown is a sign of a tail that the proposal does not cover.
            essential_error = np.max([pair if name in unknowns else (pair[0], 0) for name, pair in errors.items()])
            derived_error = np.max([std_error for _, std_error in errors.values()]) / _TARGET_DERIVED_STD_ERROR
            needed_count = _EXTENSION_MARGIN * count * max(essential_error, derived_error) ** 2
            next_count = self._limit_draw_count(needed_count, names)
            if needed_count <= _EXTENSION_MARGIN * count or next_count < _EXTENSION_MARGIN * count:
                break
            count = next_count
        if not essential_error <= _MAX_FINAL_ERROR:
            return False
        estimate = self._estimate
        adopt_uncertainty(estimate, quantities.create_estimate(names))
        estimate.diagnostics["interval"] = IntervalMethod.IMPORTANCE_SAMPLING
        omit_imprecise_stds(self._task, estimate, [name for name in names if not errors[name][1] <= MAX_STD_ERROR])
        estimate.diagnostics.setdefault("interval_draws", self._weights.size)
        estimate.diagnostics.setdefault("interval_ess", float(compute_effective_count(self._weights)))
        return True

    @property
    def _efficiency(self) -> float:
        """The fraction of the draws that is effective."""
        return float(np.nan_to_num(compute_effective_count(self._weights))) / self._weights.size

    def _estimate_draw_cost(self, names: list[str]) -> float:
        return self._point_cost_ns + gaussian_test.estimate_quantity_cost(self._task, names)

    def _limit_draw_count(self, count: float, names: list[str]) -> int:
        """Return the largest even total up to `count` for which the budget and the memory suffice."""
        value_count = self._size + sum(self._task.posterior.quantities[name].node.size for name in names)
        paid_ns = self._weights.size * self._point_cost_ns
        affordable_count = (self._remaining_ns + paid_ns) / self._estimate_draw_cost(names)
        return 2 * int(
            min(count, affordable_count, MAX_CORRECTION_VALUE_COUNT / value_count, MAX_CORRECTION_DRAW_COUNT) / 2
        )

    def _discard_sample(self) -> None:
        self._sample = Sample(*(part[:0] for part in self._sample))
        self._weights = np.zeros(0)

    def _extend_sample(self, count: int, names: list[str]) -> None:
        """Draw until the sample has `count` draws, and charge for them and for the quantities `names` at all draws."""
        new_count = count - self._sample.log_ratios.size
        if new_count > 0:
            self._task.context.progress(f"testing the intervals: {count:,} draws", None)
            self._sample = self._sample.join(self._proposal.draw_sample(self._rng, new_count))
            self._weights, pareto_k = smooth_weights(self._sample.log_ratios)
            self._pareto_k = float(pareto_k)
            self._remaining_ns -= new_count * self._point_cost_ns
        self._remaining_ns -= count * gaussian_test.estimate_quantity_cost(self._task, names)

    def _has_reliable_weights(self) -> bool:
        """Return whether the weights have a light tail, and the draws reach all appreciable mass on the ridges."""
        if self._efficiency < MIN_EFFICIENCY or (self._pareto_k > MAX_PARETO_K and not self._has_negligible_tail()):
            return False
        points, masses, *_ = self._ridge_points
        if not masses.size:
            return True
        log_total = np.logaddexp.reduce(self._sample.log_ratios)
        log_weights = self._proposal.compute_log_ratios(points) - log_total
        mode = self._target.proposal.components[0]

        def standardise(rows: Array) -> Array:
            return (rows - mode.mean) / mode.stds

        is_valid = self._weights > 0
        scores = standardise(self._sample.points[is_valid]).T
        means, variances = compute_weighted_moments(scores, self._weights[is_valid])
        ridge_scores = (standardise(points) - means) / np.sqrt(variances)
        problems = np.zeros(masses.size, int)
        return bool(check_ridge_coverage(masses, log_weights, ridge_scores, problems, 1, self._task.estimator.level)[0])

    def _has_negligible_tail(self) -> bool:
        """Return whether the largest weight is too small to matter, and the ridges can reveal any larger ones."""
        max_weight = _MAX_NEGLIGIBLE_WEIGHT_FRACTION * compute_mass_tolerance(self._task.estimator.level)
        is_efficient = self._efficiency >= TARGET_EFFICIENCY and self._weights.max() <= max_weight
        return bool(is_efficient and self._size <= _MAX_RIDGE_COVERED_SIZE and self._may_minimise_on_ridges)

    @cached_property
    def _may_minimise_on_ridges(self) -> bool:
        """Whether the budget allows the steps on the ridges, which take a Jacobian on each side of each coordinate."""
        step_cost_ns = 2 * self._size * (self._size + 1) * self._point_cost_ns
        return MAX_STEP_COUNT * len(self._proposal.components) * step_cost_ns < self._remaining_ns

    @cached_property
    def _ridge_points(self) -> RidgePoints:
        """The points on the ridges of all modes, with masses that are fractions of the posterior's."""
        objective = self._target.proposal.objective
        modes = self._target.proposal.components
        # The tails of a log-concave density decay at least exponentially, so the draws cover them.
        if objective.is_smooth_convex or objective.is_proximable:
            return RidgePoints.create_empty(self._size)
        means = np.array([mode.mean for mode in modes])
        mode_masses = normalise_weights(np.array([mode.log_determinant for mode in modes]) - objective.evaluate(means))
        ridges = follow_ridges(objective, means, np.array([mode.root for mode in modes]), self._may_minimise_on_ridges)
        return ridges._replace(masses=mode_masses[ridges.mode_indices] * ridges.masses)
