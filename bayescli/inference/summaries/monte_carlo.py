"""Monte Carlo estimates of the unknowns and the derived quantities, from draws of the coordinates."""

from collections.abc import Callable

import numpy as np

from bayescli.checkpoint import Tree
from bayescli.core.arrays import Array, format_element_name
from bayescli.core.deadline import pause_deadline
from bayescli.core.limits import MAX_PLOT_ELEMENTS
from bayescli.diagnostics.convergence import compute_interval
from bayescli.diagnostics.precision import PrecisionTarget
from bayescli.diagnostics.summary import ChainDiagnostics, find_minimum, map_element_blocks, sort_pooled_draws
from bayescli.graph import make_constant, substitute
from bayescli.inference.summaries.chain_checks import ChainChecker, create_length_check
from bayescli.inference.summaries.intervals import IntervalMethod
from bayescli.inference.summaries.moment_existence import QuantityAnalysis
from bayescli.inference.summaries.multimodality import report_separate_modes
from bayescli.inference.summaries.quantity_map import QuantityMap
from bayescli.inference.summaries.uncertainty import ALL_UNKNOWNS, requires_derived_covariance
from bayescli.result import Estimate, Marginal
from bayescli.solvers.mcmc.draw_accumulator import DrawAccumulator
from bayescli.solvers.mcmc.driver import ChainDriver, Chains, SamplingInterrupted
from bayescli.solvers.mcmc.kernel import ChainState, TransitionKernel
from bayescli.solvers.mcmc.metropolis_hastings import WeightedProposalKernel
from bayescli.solvers.mcmc.stopping import ConvergenceMonitor, StoppingRule

# The number of nearly independent draws that are needed is known, however expensive they are. The budget is therefore
# raised by this multiple of their cost, for at least this many draws in each chain.
_BUDGET_FACTOR = 10
_MIN_BUDGETED_DRAW_COUNT = 200
# The number of chains, and of draws from each, that are stored for plots at most.
_MAX_PLOTTED_CHAIN_COUNT = 4
_MAX_PLOTTED_DRAW_COUNT = 250


class QuantityEvaluator(QuantityMap):
    """A `QuantityMap` that also runs chains, and summarises their draws."""

    def sample_from_proposals(
        self, kernel: WeightedProposalKernel, stopping_rule: StoppingRule, chain_count: int
    ) -> Estimate:
        """Return the estimate from an independence sampler whose weights are equal or nearly so.

        Each proposal of `kernel` consists of the coordinates followed by the unknown scales.
        """
        context = self._task.context
        size = self._task.posterior.size
        driver = ChainDriver(self._task.create_rng("draws"), context.progress, context.deadline, context.checkpoint)
        draw_count = max(stopping_rule.draw_count or 0, stopping_rule.ess / chain_count, _MIN_BUDGETED_DRAW_COUNT)
        driver.budget_ns += _BUDGET_FACTOR * kernel.estimate_step_cost(chain_count) * draw_count
        driver.limit_budget(self._task.sampling_budget_ns)
        starts, log_weights = kernel.propose(driver.rng, chain_count)

        def evaluate(points: Array, rng: np.random.Generator) -> Array:
            return self(points[..., :size], rng, points.reshape(-1, points.shape[-1])[:, size:])

        return self.sample(driver, kernel, Chains(ChainState(starts, -log_weights)), stopping_rule, evaluate)

    def sample(
        self,
        driver: ChainDriver,
        kernel: TransitionKernel,
        chains: Chains,
        stopping_rule: StoppingRule,
        evaluate: Callable[[Array, np.random.Generator], Array],
        encoded_setup: Tree = None,
    ) -> Estimate:
        """Advance `chains` until `stopping_rule` is met, and return the estimate with its checks.

        `evaluate` maps the points of `kernel` to the quantities. `encoded_setup` is stored in each checkpoint.
        """
        task = self._task
        unknowns = task.posterior.problem.unknowns
        unknown_size = sum(unknowns[name].node.size for name in self._quantities if name in unknowns)
        covariance_spans = {name: span for name, span in self._spans.items() if requires_derived_covariance(task, name)}
        if self._has_all_quantities and task.estimator.requires_covariance(unknown_size):
            covariance_spans[ALL_UNKNOWNS] = slice(unknown_size)
        spill = task.context.checkpoint.append_draws if task.estimator.type == "MCMC" else None
        snapshot = driver.resumed_snapshot.accumulator if driver.resumed_snapshot else None
        chain_count = chains.state.chain_count
        # Exact and independent draws come from a Gaussian.
        analysis = QuantityAnalysis(task.posterior.problem, is_gaussian=stopping_rule.is_independent)
        target = PrecisionTarget(
            task.estimator.level, task.sampling_options.ess, analysis.describe_elements(self._spans)
        )
        accumulator = DrawAccumulator(
            chain_count, self.size, list(covariance_spans.values()), spill, snapshot, target.interval_ess
        )
        monitor = ConvergenceMonitor(stopping_rule, target, accumulator)
        try:
            diagnostics = driver.sample(
                kernel, chains, monitor, lambda points: evaluate(points, driver.rng), encoded_setup
            )
        except SamplingInterrupted:
            # The summary is recorded as the partial result.
            self._summarise(monitor, monitor.compute_diagnostics(), chains, list(covariance_spans))
            raise
        estimate = self._summarise(monitor, diagnostics, chains, list(covariance_spans))
        if self._has_all_quantities:
            estimate.predictions = self._predict_at_mean(estimate)
        return estimate

    @pause_deadline()
    def _summarise(
        self, monitor: ConvergenceMonitor, diagnostics: ChainDiagnostics, chains: Chains, covariance_names: list[str]
    ) -> Estimate:
        """Return the moments, credible intervals and checks of the draws, and record them as the partial result."""
        task = self._task
        accumulator = monitor.accumulator
        diagnostics = monitor.target.add_unobserved_errors(
            diagnostics, accumulator.draw_count * accumulator.chain_count
        )
        mean, std, matrices = accumulator.compute_moments()
        has_no_variance = monitor.target.find_unbounded_stds(diagnostics)
        std, std_mcse = np.where(has_no_variance, np.inf, [std, diagnostics.std_mcse])
        covariances = dict(zip(covariance_names, matrices, strict=True))
        for name, matrix in covariances.items():
            indices = np.flatnonzero(has_no_variance[self._spans.get(name, slice(len(matrix)))])
            matrix[indices, indices] = np.inf
        retained_draws = accumulator.retained_draws
        lower, upper = map_element_blocks(
            lambda block: compute_interval(sort_pooled_draws(block), task.estimator.level), retained_draws
        )
        lower = lower + accumulator.origin
        upper = upper + accumulator.origin
        plotted_draws = _thin_for_plots(retained_draws) + accumulator.origin
        samples = self._get_samples(accumulator) if task.estimator.type == "MCMC" else None
        estimate = Estimate({}, covariance=covariances.get(ALL_UNKNOWNS))
        for name, quantity in self._quantities.items():
            parts = (mean, std, lower, upper, diagnostics.mcse, std_mcse)
            marginal = Marginal(*(self._extract_quantity(name, part) for part in parts))
            if name in covariances:
                marginal.covariance = quantity.mask_missing_covariance(covariances[name], self._order)
            estimate.marginals[name] = marginal
            estimate.draws[name] = self._extract_quantity(name, plotted_draws)
            if samples is not None:
                estimate.samples[name] = self._extract_quantity(name, samples)
        self._add_diagnostics_and_checks(monitor, diagnostics, chains, estimate)
        task.context.partial_result.estimate = estimate
        return estimate

    def _report_separate_modes(self, accumulator: DrawAccumulator, estimate: Estimate) -> None:
        """Look for separate modes in the draws of the unknowns, beginning with the smallest unknown."""
        spans = [span for name, span in self._spans.items() if name in self._task.posterior.problem.unknowns]
        indices = np.concatenate(sorted((np.arange(span.start, span.stop) for span in spans), key=len))
        origin = np.zeros(self.size) + accumulator.origin
        report_separate_modes(estimate, accumulator.retained_draws, origin, indices, self._format_name)

    def _get_samples(self, accumulator: DrawAccumulator) -> Array:
        """Return all draws shaped (chain, draw, element), mapped from the checkpoint if they did not fit in memory."""
        if not accumulator.has_spilled:
            return accumulator.retained_draws
        shape = (accumulator.draw_count, accumulator.chain_count, self.size)
        return self._task.context.checkpoint.map_draws(shape).transpose(1, 0, 2)

    def _add_diagnostics_and_checks(
        self, monitor: ConvergenceMonitor, diagnostics: ChainDiagnostics, chains: Chains, estimate: Estimate
    ) -> None:
        accumulator = monitor.accumulator
        stopping_rule = monitor.rule
        estimate.diagnostics = {
            "interval": IntervalMethod.SAMPLING,
            "chains": accumulator.chain_count,
            "draws": accumulator.draw_count,
            "ess_min": find_minimum(monitor.target.get_ess(diagnostics)),
            "ess_bulk_min": find_minimum(diagnostics.ess_bulk),
            "ess_tail_min": find_minimum(diagnostics.ess_tail),
            "ess_interval_min": find_minimum(diagnostics.ess_interval),
            "rhat_max": -find_minimum(-diagnostics.rhat),
            "mcse_max": find_minimum(diagnostics.ess_mean) ** -0.5,
            "pareto_k_max": -find_minimum(-diagnostics.pareto_k),
        }
        is_heavy = monitor.target.find_heavy_tails(diagnostics)
        if is_heavy.any():
            estimate.diagnostics["no_variance"] = [name for name, span in self._spans.items() if is_heavy[span].any()]
        checker = ChainChecker(diagnostics, monitor.target, self._task.sampling_options, self._format_name)
        if stopping_rule.is_independent:
            estimate.checks += checker.list_precision_failures()[:1]
        else:
            acceptance_rates = chains.state.statistics.accepted / chains.state.step_count
            estimate.diagnostics |= {"acceptance_rate": acceptance_rates.mean(), "thin": stopping_rule.thin}
            estimate.checks += checker.check_mixing(accumulator.retained_draws, acceptance_rates)
            if self._has_all_quantities:
                self._report_separate_modes(monitor.accumulator, estimate)
        if stopping_rule.draw_count and accumulator.draw_count < stopping_rule.draw_count:
            estimate.checks.append(create_length_check(accumulator.draw_count, stopping_rule.draw_count))
        checker.add_tail_check(estimate)

    def _predict_at_mean(self, estimate: Estimate) -> list[Array]:
        """Return the prediction of each observation at the posterior mean of the unknowns."""
        problem = self._task.posterior.problem
        unknowns = [unknown for unknown in problem.unknowns.values() if not unknown.is_promoted]
        means = {unknown.node: make_constant(estimate.marginals[unknown.name].value) for unknown in unknowns}
        predictions = []
        for observation in problem.observations:
            (node,) = substitute([observation.prediction.node], means)
            predictions.append(observation.prediction.mask_missing(np.asarray(node.value)))
        return predictions

    def _extract_quantity(self, name: str, values: Array) -> Array:
        """Return the part of the last axis of `values` that belongs to the quantity `name`, in its shape."""
        quantity = self._quantities[name]
        shape = values.shape[:-1] + quantity.node.shape
        return quantity.mask_missing(values[..., self._spans[name]].reshape(shape, order=self._order))

    def _format_name(self, index: int) -> str:
        name, span = next((name, span) for name, span in self._spans.items() if index < span.stop)
        return format_element_name(name, self._quantities[name].node.shape, index - span.start, self._order)


def _thin_for_plots(draws: Array) -> Array:
    """Return evenly spaced draws of the first chains, from `draws` shaped (chain, draw, element)."""
    _, draw_count, size = draws.shape
    plotted_count = int(np.clip(MAX_PLOT_ELEMENTS // (_MAX_PLOTTED_CHAIN_COUNT * size), 1, _MAX_PLOTTED_DRAW_COUNT))
    stride = -(-draw_count // plotted_count)
    return draws[:_MAX_PLOTTED_CHAIN_COUNT, ::stride]
