"""Estimates for a linear model with Gaussian noise and priors: MAP, CM, Gauss-Markov and independent draws."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.core.errors import SpecError
from bayescli.covariance.kernels import KernelCovariance
from bayescli.graph.derivatives import compute_degrees
from bayescli.inference.applicability import choose_independent_draw_counts
from bayescli.inference.closed_form.hyperparameter_model import ConditionalSolution, HyperparameterModel
from bayescli.inference.closed_form.marginal_likelihood import MarginalPosterior
from bayescli.inference.summaries.checks import (
    add_goodness_of_fit,
    create_uniqueness_check,
    estimate_noise_level,
    list_ill_posedness_notes,
)
from bayescli.inference.summaries.information import (
    add_evidence_and_ratios,
    compute_resolution_matrix,
    compute_signal_dofs,
)
from bayescli.inference.summaries.intervals import adopt_uncertainty, compute_correction_budget, omit_intervals
from bayescli.inference.summaries.uncertainty import GaussianUncertainty, summarise_point
from bayescli.inference.task import Task
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.result import Estimate
from bayescli.solvers.gaussian.base import GaussianPosterior

if TYPE_CHECKING:
    from bayescli.inference.closed_form.marginalisation import ScaleQuadrature
    from bayescli.inference.closed_form.noise_nugget import NoiseNugget

# Beyond this ratio of norms, a misfit that is expanded about 0 keeps fewer than six digits.
_MAX_DATA_TO_RESIDUAL_RATIO = 1e5
# A nonlinear quantity is averaged over up to this many draws, for an error of 0.3% of its std, if they take at most
# this many nanoseconds. Each element of a draw costs about this many nanoseconds in addition to the solve.
_MAX_AVERAGED_DRAW_COUNT = 100_000
_AVERAGING_BUDGET_NS = 5e7
_NS_PER_DRAWN_ELEMENT = 25


@dataclass
class _ClosedFormFit:
    """The Gaussian posterior at the mode of the hyperparameters, which MAP and CM share."""

    marginal_posterior: MarginalPosterior
    log_auto_values: Array
    # The unknown scales as they are declared.
    scales: Array
    solution: ConditionalSolution
    uncertainty: GaussianUncertainty
    # The counted work of the search over the hyperparameters.
    search_cost_ns: float


@dataclass
class _Integral:
    """An estimate that integrates over the hyperparameters, with the conditional posterior at typical values."""

    estimate: Estimate
    centre_solution: ConditionalSolution


def estimate_closed_form(task: Task, solver_name: str) -> Estimate:
    """Return the estimate of a linear-Gaussian `task` with its checks, using the Gaussian solver `solver_name`."""
    fit = _get_reported_fit(task, solver_name)
    estimator_type = task.estimator.type
    model = fit.marginal_posterior.model
    solution = fit.solution
    scales = fit.scales
    if model.auto_hyperparameters:
        values = model.compute_values(fit.log_auto_values, scales)
        task.context.tuned_values |= model.label_auto_values(np.log(values[model.is_auto]))
    task.record_point(solution.gaussian.mean)
    flat_count = solution.system.size - solution.gaussian.rank
    noise_check = (
        estimate_noise_level(task, solution.gaussian.misfit, fit.uncertainty) if task.uses_residual_noise else None
    )
    integral = _integrate_hyperparameters(task, solver_name, fit) if model.hyperparameters and not flat_count else None
    result = integral.estimate if integral else _summarise_conditional_posterior(task, fit)
    integrates_scales = integral is not None and scales.size > 0 and estimator_type != "MAP"
    if integral and integrates_scales:
        solution = integral.centre_solution

    system = solution.system
    gaussian = solution.gaussian
    if task.estimator.resolution:
        result.resolution = compute_resolution_matrix(task, gaussian, gaussian.mean, scales, system)
    dof_key = ("dofs", solver_name, integrates_scales, fit is _get_fit(task, solver_name))
    result.diagnostics |= task.get_or_compute(dof_key, lambda: compute_signal_dofs(task, system, gaussian))
    if noise_check:
        result.checks.append(noise_check)
    else:
        add_goodness_of_fit(task, gaussian.compute_data_misfits(system), result)
    if estimator_type != "ML":
        add_evidence_and_ratios(task, system, gaussian, not model.is_stochastic, result)
    if integral and integral.centre_solution is not solution:
        # The prior std at the tuned values may be 0, so the ratios to it refer to typical values.
        add_evidence_and_ratios(task, integral.centre_solution.system, gaussian, False, result)
    if model.auto_hyperparameters:
        result.diagnostics["tuned_by"] = "the maximum of the marginal likelihood"
        if model.is_stochastic:
            result.diagnostics["tuned_by"] += ", estimated from random probes"
        if model.nugget:
            result.diagnostics["tuned_by"] += ", among the noise levels that double precision resolves"
        result.notes += fit.marginal_posterior.list_notes(task.estimator.corrects_intervals)
    fixed_scale_names = task.posterior.scale_coordinates.list_element_names() if estimator_type == "MAP" else []
    if (model.auto_hyperparameters or fixed_scale_names) and not flat_count:
        result.checks.append(
            fit.marginal_posterior.check_mode(fixed_scale_names, not task.estimator.corrects_intervals)
        )
    result.notes += list_ill_posedness_notes(task, gaussian.mean, fit.uncertainty)
    result.diagnostics |= gaussian.get_statistics()
    result.checks.append(create_uniqueness_check(task, flat_count, gaussian.undetermined_mask))
    # A solver's check may have failed at other values of the hyperparameters already.
    check_names = {check.name for check in result.checks}
    result.checks += [check for check in gaussian.get_checks() if check.name not in check_names]
    return result


def get_gaussian_posterior(task: Task, solver_name: str) -> GaussianPosterior:
    """Return the Gaussian posterior at the mode of the hyperparameters. It is cached once `task` has been solved."""
    return _get_fit(task, solver_name).solution.gaussian


def _get_fit(task: Task, solver_name: str) -> _ClosedFormFit:
    return task.get_or_compute(solver_name, lambda: _fit_accurately(task, solver_name))


def _get_reported_fit(task: Task, solver_name: str) -> _ClosedFormFit:
    """Return the fit at the tuned values. An uncorrected interval needs a noise level above 0, and so the mode."""
    fit = _get_fit(task, solver_name)
    marginal_posterior = fit.marginal_posterior
    if not (marginal_posterior.model.auto_hyperparameters and task.estimator.corrects_intervals):
        return fit
    if marginal_posterior.supremum is marginal_posterior.mode:
        return fit
    log_auto_values, unconstrained_scales, minimum = marginal_posterior.supremum

    def solve_at_supremum() -> _ClosedFormFit:
        solution = marginal_posterior.model.solve(marginal_posterior.compute_values(minimum.point))
        scales = marginal_posterior.constrain_scales(unconstrained_scales)
        uncertainty = GaussianUncertainty(solution.gaussian, solution.system)
        return _ClosedFormFit(marginal_posterior, log_auto_values, scales, solution, uncertainty, fit.search_cost_ns)

    return task.get_or_compute((solver_name, "supremum"), solve_at_supremum)


def _fit_accurately(task: Task, solver_name: str) -> _ClosedFormFit:
    """Solve the problem, and solve it again relative to that solution if an offset in the data has cost digits."""
    if not all(np.isfinite(block.target.sum()) for block in task.posterior.linear_system.terms):
        raise SpecError("the forward model is not finite. Look for a division by 0 or the logarithm of 0.", "forward")
    task.context.progress("factorising", None)
    fit = _fit_from_origin(task, solver_name, origin=None)
    mean = fit.solution.gaussian.mean
    if _has_cancellation(fit.solution.system, mean):
        fit = _fit_from_origin(task, solver_name, origin=mean)
    nugget = _find_required_nugget(task, fit) if fit.marginal_posterior.model.noise_mask.any() else None
    return _fit_from_origin(task, solver_name, None, nugget) if nugget else fit


def _find_required_nugget(task: Task, fit: _ClosedFormFit) -> NoiseNugget | None:
    """Return the nugget of the `auto` noise levels if one is below it, and the variances of `fit` are inaccurate."""
    model = fit.marginal_posterior.model
    if not (model.is_cheap and any(isinstance(prior.covariance, KernelCovariance) for prior in model.system.priors)):
        return None
    from bayescli.inference.closed_form.noise_nugget import build_noise_nugget

    pairs = zip(model.auto_hyperparameters, model.noise_mask, strict=True)
    noise_indices = [index for (index, _), is_noise in pairs if is_noise]
    nugget = build_noise_nugget(model.system, noise_indices, task.create_rng("nugget"))
    term_scales = np.array(fit.solution.system.scales)
    gaussian = fit.solution.gaussian
    # A solver finds out whether its variances are accurate when it computes them.
    if np.all(nugget.gains @ term_scales**2 < term_scales**2) or gaussian.variances is None:
        return None
    return None if all(check.passed for check in gaussian.get_checks()) else nugget


def _has_cancellation(system: LinearGaussianSystem, mean: Array) -> bool:
    """Return whether the residuals at `mean` are so small relative to the data that a sum of squares lost digits."""
    return any(
        compute_squared_norms(block.target)
        > _MAX_DATA_TO_RESIDUAL_RATIO**2 * compute_squared_norms(block.compute_residual(mean))
        for block in system.likelihood
    )


def _fit_from_origin(
    task: Task, solver_name: str, origin: Array | None, nugget: NoiseNugget | None = None
) -> _ClosedFormFit:
    model = HyperparameterModel(task, solver_name, origin, nugget)
    marginal_posterior = MarginalPosterior(task, model)
    log_auto_values = np.zeros(0)
    unconstrained_scales = np.zeros(0)
    search_cost_ns = 0.0
    if model.hyperparameters:
        log_auto_values, unconstrained_scales, _ = marginal_posterior.mode
        search_cost_ns = marginal_posterior.solve_count * model.solve_cost.cost_ns
    scales = marginal_posterior.constrain_scales(unconstrained_scales)
    values = model.compute_values(log_auto_values, scales)
    if not np.all(values > 0):
        message = "a scale or length is not positive at any point that was tried. Give each unknown a `start`."
        raise SpecError(message, "unknowns")
    solution = model.solve(values)
    uncertainty = GaussianUncertainty(solution.gaussian, solution.system)
    return _ClosedFormFit(marginal_posterior, log_auto_values, scales, solution, uncertainty, search_cost_ns)


def _summarise_conditional_posterior(task: Task, fit: _ClosedFormFit) -> Estimate:
    """Return the estimate at the mode of the hyperparameters, if there are any."""
    gaussian = fit.solution.gaussian
    is_proper = gaussian.rank == fit.solution.system.size
    if task.estimator.type == "MCMC" and is_proper:
        return _summarise_independent_draws(task, gaussian, *choose_independent_draw_counts(task.sampling_options))
    nonlinear_names = _list_nonlinear_quantities(task) if task.estimator.type == "CM" and is_proper else []
    result = summarise_point(task, gaussian.mean, fit.uncertainty, fit.scales, skipped_names=nonlinear_names)
    if nonlinear_names:
        draw_counts = _choose_draw_counts(task, gaussian, nonlinear_names)
        result.include(_summarise_independent_draws(task, gaussian, *draw_counts, nonlinear_names))
    return result


def _integrate_hyperparameters(task: Task, solver_name: str, fit: _ClosedFormFit) -> _Integral | None:
    """Return the estimate with the hyperparameters integrated out, or None if the estimator asks for no integral."""
    estimator = task.estimator
    if not (estimator.corrects_intervals and estimator.requires_uncertainty(task.posterior.problem.size)):
        return None
    from bayescli.inference.closed_form import rule_selection
    from bayescli.inference.closed_form.hyperparameter_density import HyperparameterDensity
    from bayescli.inference.closed_form.marginalisation import ScaleQuadrature, is_narrow

    marginal_posterior = fit.marginal_posterior
    mode_solution = _get_fit(task, solver_name).solution
    density = task.get_or_compute(
        (solver_name, "density"), lambda: HyperparameterDensity(task, marginal_posterior, mode_solution)
    )
    if not density.dimension:
        return None
    requires_lattice = rule_selection.requires_lattice(task, density)
    tuned_rule = None if requires_lattice else rule_selection.build_tuned_laplace_rule(task, density)
    if tuned_rule and fit.solution is mode_solution and is_narrow(density, tuned_rule):
        return _Integral(
            _summarise_narrow_posterior(task, fit, ScaleQuadrature(task, density, tuned_rule)), fit.solution
        )
    budget_ns = compute_correction_budget(task, fit.search_cost_ns)
    rule = task.get_or_compute(
        (solver_name, "rule", requires_lattice, estimator.level, estimator.covariance),
        lambda: rule_selection.select_rule(task, density, tuned_rule, budget_ns),
    )
    # Another estimator may have had a smaller budget.
    rule = rule or rule_selection.select_rule(task, density, tuned_rule, budget_ns)
    if rule is None:
        result = summarise_point(task, fit.solution.gaussian.mean, None, fit.scales)
        nonlinear_names = _list_nonlinear_quantities(task)
        names = [name for name in result.marginals if name not in nonlinear_names]
        omit_intervals(task, result, names, "the hyperparameters are too uncertain to be treated as known")
        return _Integral(result, fit.solution)
    quadrature = ScaleQuadrature(task, density, rule)
    result = _summarise_mixture(task, fit, quadrature)
    result.checks.append(quadrature.check_convergence())
    return _Integral(result, quadrature.centre_solution)


def _summarise_narrow_posterior(task: Task, fit: _ClosedFormFit, quadrature: ScaleQuadrature) -> Estimate:
    """Return the estimate for `auto` values that are too precise to change a conditional std."""
    gaussian = fit.solution.gaussian
    if task.estimator.type == "MCMC":
        return quadrature.sample(choose_independent_draw_counts(task.sampling_options))
    nonlinear_names = _list_nonlinear_quantities(task) if task.estimator.type == "CM" else []
    result = summarise_point(task, gaussian.mean, fit.uncertainty, fit.scales, skipped_names=nonlinear_names)
    quadrature.add_mean_variation(result)
    if nonlinear_names:
        result.include(quadrature.sample(_choose_draw_counts(task, gaussian, nonlinear_names), nonlinear_names))
    return result


def _summarise_mixture(task: Task, fit: _ClosedFormFit, quadrature: ScaleQuadrature) -> Estimate:
    """Return the estimate whose uncertainty is that of the mixture over the hyperparameters."""
    if task.estimator.type == "MCMC":
        return quadrature.sample(choose_independent_draw_counts(task.sampling_options))
    result = quadrature.compute_moments()
    quadrature.attach_plot_draws(result)
    remaining_names = [name for name in task.posterior.quantities if name not in result.marginals]
    if task.estimator.type == "MAP":
        # The interval stage replaces the linearised uncertainty of the remaining quantities.
        uncertainty = fit.uncertainty if remaining_names else None
        mode = summarise_point(task, fit.solution.gaussian.mean, uncertainty, fit.scales, result.marginals)
        adopt_uncertainty(mode, result)
        return replace(result, marginals=mode.marginals, predictions=mode.predictions)
    if remaining_names:
        draw_counts = _choose_draw_counts(task, quadrature.centre_solution.gaussian, remaining_names)
        result.include(quadrature.sample(draw_counts, remaining_names))
    result.marginals = {name: result.marginals[name] for name in task.posterior.quantities}
    return result


def _list_nonlinear_quantities(task: Task) -> list[str]:
    quantities = task.posterior.quantities
    degrees = compute_degrees([quantity.node for quantity in quantities.values()], [task.posterior.x])
    return [name for name, degree in zip(quantities, degrees, strict=True) if degree > 1]


def _choose_draw_counts(task: Task, gaussian: GaussianPosterior, names: list[str]) -> tuple[int, int]:
    """Return the number of chains and of draws in each for the quantities `names`, whose mean is not at the mean."""
    chain_count, draws_per_chain = choose_independent_draw_counts(task.sampling_options)
    if task.sampling_options.draws is None:
        size = sum(task.posterior.quantities[name].node.size for name in names)
        draw_cost_ns = gaussian.cost_ns + _NS_PER_DRAWN_ELEMENT * (gaussian.mean.size + size)
        affordable_count = int(min(_MAX_AVERAGED_DRAW_COUNT, _AVERAGING_BUDGET_NS / draw_cost_ns))
        draws_per_chain = max(draws_per_chain, affordable_count // chain_count)
    return chain_count, draws_per_chain


def _summarise_independent_draws(
    task: Task, gaussian: GaussianPosterior, chain_count: int, draws_per_chain: int, names: list[str] | None = None
) -> Estimate:
    """Return the estimate of the quantities `names`, by default all, from exact draws of `gaussian`."""
    from bayescli.inference.summaries.monte_carlo import QuantityEvaluator
    from bayescli.solvers.mcmc.metropolis_hastings import WeightedProposalKernel
    from bayescli.solvers.mcmc.stopping import StoppingRule

    def propose(rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        return gaussian.draw(rng, count), np.zeros(count)

    kernel = WeightedProposalKernel(propose, gaussian.cost_ns)
    stopping_rule = StoppingRule(0, draws_per_chain, is_independent=True)
    return QuantityEvaluator(task, names).sample_from_proposals(kernel, stopping_rule, chain_count)
