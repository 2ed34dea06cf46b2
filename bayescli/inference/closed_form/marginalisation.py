"""The posterior of a linear-Gaussian problem, integrated over its `auto` values and its unknown scales.

Conditional on the hyperparameters the posterior is Gaussian, so its marginal is a mixture with one Gaussian for each
node of a rule.
"""

from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import format_list
from bayescli.graph import find_variables
from bayescli.inference.applicability import DEFAULT_CHAIN_COUNT
from bayescli.inference.closed_form.hyperparameter_density import HyperparameterDensity
from bayescli.inference.closed_form.hyperparameter_model import ConditionalSolution
from bayescli.inference.closed_form.laplace_rule import LaplaceRule
from bayescli.inference.closed_form.mixture import MixtureSummariser, classify_quantities
from bayescli.inference.closed_form.quadrature import FAILED_SOLVE_MESSAGE, QuadratureRule
from bayescli.inference.closed_form.rule_selection import select_components
from bayescli.inference.summaries.intervals import IntervalMethod
from bayescli.inference.summaries.propriety import ProprietyFindings, check_vanishing_scales, list_improper_scales
from bayescli.inference.summaries.uncertainty import (
    GaussianUncertainty,
    attach_lazy_draws,
    compute_critical_value,
    evaluate_nodes,
    requires_derived_covariance,
)
from bayescli.inference.task import Task
from bayescli.result import Check, Estimate, Marginal

# The relative change of a conditional std is at most that of the scales, and its second derivative in their logarithms
# at most about 2. Up to this std of each logarithm, the average conditional std is therefore within 0.5% of the one at
# the tuned values. A length may change a std as fast as its power `_LENGTH_SENSITIVITY`.
_MAX_NARROW_LOG_STD = 0.04
_LENGTH_SENSITIVITY = 3
# The integration is skipped if the variation of the conditional means also raises no std by this fraction.
_MAX_SKIPPED_STD_CHANGE = 0.005
# Offsets in the logarithm of a scale, at which its marginal density is tested for a plateau.
_LOG_OFFSETS = np.array([4.0, 8, 12, 16])
# A density whose logarithm falls by less than this for each unit of offset has infinite mass.
_MIN_LOG_SLOPE = 1e-2
# The predicted cost of one proposal: a constant in nanoseconds, and a number of products with the covariance.
_PROPOSAL_OVERHEAD_NS = 2000
_PRODUCTS_PER_PROPOSAL = 10


def is_narrow(density: HyperparameterDensity, rule: LaplaceRule) -> bool:
    """Return whether all hyperparameters are `auto`, and so precise that the conditional stds are nearly constant."""
    if density.has_unknown_scales or not rule.is_within_bounds:
        return False
    sensitivities = np.where(density.model.is_length, _LENGTH_SENSITIVITY, 1)
    return bool(np.max(sensitivities * rule.log_stds) < _MAX_NARROW_LOG_STD)


class ScaleQuadrature:
    """The moments, the intervals and the draws of the mixture that `rule` defines."""

    def __init__(self, task: Task, density: HyperparameterDensity, rule: QuadratureRule) -> None:
        self._task = task
        self._density = density
        self._rule = rule

    @cached_property
    def centre_solution(self) -> ConditionalSolution:
        """The conditional posterior at the centre of the rule."""
        centre = self._rule.centre
        if self._density.has_common_factor and centre.any():
            return self._density.model.solve(self._density.compute_values(centre[None])[0])
        return self._density.get_solution(centre)

    def check_convergence(self) -> Check:
        """Return the check `quadrature`."""
        density = self._density
        failure = self._rule.explain_failure()
        # The density of an unknown noise level can rise toward 0 until rounding error ends that.
        is_negligible = density.marginal_posterior.find_negligible_noise(
            density.compute_values(self._rule.centre[None])
        )
        if np.any(is_negligible & ~density.model.is_auto):
            failure = FAILED_SOLVE_MESSAGE
        message = failure or f"the scales are integrated over {len(self._rule.points):,} nodes"
        return Check("quadrature", failure is None, message, self._rule.figures)

    def compute_moments(self) -> Estimate:
        """Return the estimate of the quantities that are linear or depend only on the scales."""
        task = self._task
        estimator = task.estimator
        linear_names = tuple(classify_quantities(task)[0])
        key = ("mixture", self._rule, linear_names, estimator.level, estimator.std_error, estimator.covariance)
        shared, summariser = task.get_or_compute(key, self._summarise_mixture)
        estimate = replace(
            shared,
            marginals={name: replace(marginal) for name, marginal in shared.marginals.items()},
            diagnostics=shared.diagnostics | {"interval": IntervalMethod.QUADRATURE},
            checks=list(shared.checks),
            notes=[],
        )
        if estimator.type != "MAP" and summariser.names_without_mean:
            message = (
                f"the scales are so poorly determined that {format_list(sorted(summariser.names_without_mean))} has "
                "no posterior mean. Use MAP for the credible interval, or give each scale a number or a proper prior "
                "with lighter tails."
            )
            estimate.checks.append(Check("tails", False, message))
        self._check_propriety(estimate).add_to(estimate)
        return estimate

    def add_mean_variation(self, estimate: Estimate) -> None:
        """Add the variance of the conditional means to the linear quantities of `estimate`, unless it is negligible.

        `estimate` is conditional on the tuned values, and the rule must be narrow there.
        """
        task = self._task
        posterior = task.posterior
        density = self._density
        points, weights = self._components
        groups = density.group_by_solve(points)
        group_weights = np.array([weights[group].sum() for group in groups])
        means = np.array([density.get_solution(points[group[0]]).gaussian.mean for group in groups])
        nodes, _ = classify_quantities(task)
        values = dict(zip(nodes, evaluate_nodes(task, list(nodes.values()), means), strict=True))
        averages = {name: np.tensordot(group_weights, rows, 1) for name, rows in values.items()}
        variances = {
            name: np.tensordot(group_weights, (rows - averages[name]) ** 2, 1) for name, rows in values.items()
        }
        max_ratio = (1 + _MAX_SKIPPED_STD_CHANGE) ** 2 - 1
        stds = {name: np.asarray(estimate.marginals[name].std) for name in nodes}
        if not any(np.any((variances[name] > max_ratio * std**2) & (std > 0)) for name, std in stds.items()):
            return

        def compute_covariance(names: list[str]) -> Array:
            order = posterior.problem.order
            deviations = np.array(
                [
                    np.concatenate([(values[name][row] - averages[name]).ravel(order) for name in names])
                    for row in range(len(groups))
                ]
            )
            return (group_weights * deviations.T) @ deviations

        critical_value = compute_critical_value(task.estimator.level, None)
        for name in nodes:
            conditional = estimate.marginals[name]
            mean = posterior.quantities[name].mask_missing(averages[name])
            std = np.sqrt(stds[name] ** 2 + variances[name])
            value = conditional.value if task.estimator.type == "MAP" else mean
            estimate.marginals[name] = Marginal(value, std, mean - critical_value * std, mean + critical_value * std)
            if requires_derived_covariance(task, name):
                estimate.marginals[name].covariance = conditional.covariance + compute_covariance([name])
        if estimate.covariance is not None:
            estimate.covariance = estimate.covariance + compute_covariance(list(posterior.problem.unknowns))
        estimate.diagnostics["interval"] = IntervalMethod.QUADRATURE

    def sample(self, draw_counts: tuple[int, int], names: list[str] | None = None) -> Estimate:
        """Return the Monte Carlo estimate of the quantities `names`, by default all.

        Unknown scales are proposed from the rule and accepted by their exact density. If there are only `auto` values,
        the draws from the mixture are independent, and `draw_counts` is the number of chains and of draws in each.
        """
        from bayescli.inference.summaries.monte_carlo import QuantityEvaluator
        from bayescli.solvers.mcmc.metropolis_hastings import WeightedProposalKernel
        from bayescli.solvers.mcmc.stopping import StoppingRule

        task = self._task
        density = self._density
        options = task.sampling_options
        proposal_cost_ns = _PROPOSAL_OVERHEAD_NS + _PRODUCTS_PER_PROPOSAL * self.centre_solution.gaussian.cost_ns
        chain_count = options.chains or DEFAULT_CHAIN_COUNT
        stopping_rule = StoppingRule(options.ess or 0, options.draws)
        if self._requires_exact_scales(names):
            # A basis that the solver reuses for all scales is most accurate if it is computed at the mode.
            density.model.solve(density.compute_solved_values(self._rule.centre))
            propose = self._propose_with_exact_weights
            if not density.model.draws_in_batches:
                proposal_cost_ns += density.model.solve_cost.cost_ns
        else:
            density.cache_solutions(self._components[0])
            propose = self._draw_from_mixture
            # The check on the tails of linear quantities is made only for draws that may be dependent.
            if not (self._rule.may_have_heavy_tails and density.heavy_tails):
                chain_count, draws_per_chain = draw_counts
                stopping_rule = StoppingRule(0, draws_per_chain, is_independent=True)
        auto_keys = [density.model.format_key(*pair) for pair in density.model.auto_hyperparameters]
        task.context.checkpoint.set_sampled_keys(auto_keys)
        kernel = WeightedProposalKernel(propose, proposal_cost_ns)
        estimate = QuantityEvaluator(task, names, auto_keys).sample_from_proposals(kernel, stopping_rule, chain_count)
        if names is None:
            self._check_propriety(estimate).add_to(estimate)
        return estimate

    def attach_plot_draws(self, estimate: Estimate) -> None:
        """Let `estimate` draw for plots, from the conditional posterior at the centre of the rule."""
        gaussian = self.centre_solution.gaussian
        scales = self._density.compute_scales(self._rule.centre[None])[0]
        attach_lazy_draws(self._task, gaussian.mean, GaussianUncertainty(gaussian), scales, estimate)

    def _requires_exact_scales(self, names: list[str] | None) -> bool:
        """Return whether the draws for the quantities `names` have unknown scales that lie between the nodes.

        Each such draw of a length needs a factorisation, so a quantity that involves no scale uses the mixture.
        """
        density = self._density
        if not density.has_unknown_scales or names is None or not density.model.is_length.any():
            return density.has_unknown_scales
        posterior = self._task.posterior
        quantities = [posterior.quantities[name] for name in names]
        variables = find_variables(*(quantity.node for quantity in quantities))
        return posterior.scale_coordinates.x in variables or any(quantity.noise for quantity in quantities)

    @cached_property
    def _components(self) -> tuple[Array, Array]:
        return select_components(self._task, self._density, self._rule)

    def _summarise_mixture(self) -> tuple[Estimate, MixtureSummariser]:
        summariser = MixtureSummariser(self._task, self._density, self._rule)
        return summariser.summarise(*self._components), summariser

    def _append_hyperparameters(self, coordinates: Array, points: Array) -> Array:
        """Return each row of `coordinates` followed by the unknown scales and the `auto` values of its point."""
        density = self._density
        auto_values = density.compute_values(points)[:, density.model.is_auto]
        return np.hstack([coordinates, density.compute_scales(points), auto_values])

    def _propose_with_exact_weights(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        density = self._density
        points, log_densities = self._rule.propose(rng, count)
        coordinates, log_marginals = density.model.draw_each(density.compute_values(points), rng)
        log_weights = log_marginals - density.compute_prior_energies(points) - log_densities
        log_weights[~density.is_inside_bounds(points)] = -np.inf
        return self._append_hyperparameters(coordinates, points), log_weights

    def _draw_from_mixture(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        density = self._density
        nodes, weights = self._components
        points = nodes[rng.choice(weights.size, count, p=weights)]
        factors = np.exp(density.compute_log_factors(points))
        coordinates = np.empty((count, self._task.posterior.size))
        for group in density.group_by_solve(points):
            gaussian = density.get_solution(points[group[0]]).gaussian
            coordinates[group] = gaussian.mean + factors[group, None] * gaussian.draw_deviations(rng, group.size)
        return self._append_hyperparameters(coordinates, points), np.zeros(count)

    def _check_propriety(self, estimate: Estimate) -> ProprietyFindings:
        """Look for infinite mass beyond the rule, along each unknown scale whose prior may be improper."""
        density = self._density
        findings = ProprietyFindings()
        if not density.has_unknown_scales:
            return findings
        if not density.model.is_cheap:
            return check_vanishing_scales(self._task, estimate)
        scales = self._task.posterior.scale_coordinates
        centre = self._rule.centre
        centre_energy = density.compute_energies(centre[None])[0]
        plateau_energies = np.full(scales.x.size, np.inf)
        indices = np.flatnonzero(scales.get_mask(list_improper_scales(self._task.posterior.problem)))
        for index, sign in product(indices.tolist(), (-1, 1)):
            points = centre + np.outer(sign * _LOG_OFFSETS, density.get_scale_axis(index))
            energies = density.compute_energies(points) - centre_energy
            offsets = _LOG_OFFSETS[~np.isnan(energies)]
            energies = energies[~np.isnan(energies)]
            if offsets.size > 1 and np.isfinite(energies[-2:]).all():
                slope = (energies[-1] - energies[-2]) / (offsets[-1] - offsets[-2])
                if slope < _MIN_LOG_SLOPE:
                    plateau_energies[index] = min(plateau_energies[index], energies[-1] - slope * offsets[-1])
        findings.add_divergence(plateau_energies, lambda mask: format_list(np.array(scales.list_element_names())[mask]))
        return findings
