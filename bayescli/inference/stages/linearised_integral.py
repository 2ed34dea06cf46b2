"""The effect of uncertain hyperparameters on a large smooth problem, from that problem linearised at its mode.

The linearised problem has closed forms with and without the integral over its hyperparameters. Their difference is
applied to an estimate of the true problem that is conditional on the tuned values.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.distributions.terms import EnergyTerm
from bayescli.graph import Node, make_constant, make_variable, substitute
from bayescli.graph.derivatives import build_jvp, compute_degrees
from bayescli.inference.closed_form.hyperparameter_density import HyperparameterDensity
from bayescli.inference.closed_form.marginalisation import ScaleQuadrature, is_narrow
from bayescli.inference.closed_form.mixture import classify_quantities
from bayescli.inference.closed_form.rule_selection import build_tuned_laplace_rule, select_rule
from bayescli.inference.hyperpriors import fix_hyperparameter_values
from bayescli.inference.stages.linearisation import LinearisedProblem, linearise_problem
from bayescli.inference.summaries.intervals import IntervalMethod
from bayescli.inference.summaries.uncertainty import GaussianUncertainty, compute_critical_value, summarise_point
from bayescli.inference.task import Task
from bayescli.posterior.posterior import Posterior
from bayescli.problem import Problem
from bayescli.result import Estimate, Marginal

# The integral is negligible if it changes no std by this fraction, and moves no mean by this fraction of a std.
MAX_NEGLIGIBLE_STD_CHANGE = 0.01
MAX_NEGLIGIBLE_SHIFT = 0.05
# Beyond this factor in a std, as where a scale is tuned to 0, the posterior extends far from the linearisation's point.
_MAX_STD_RATIO = 2


@dataclass(frozen=True)
class HyperparameterEffect:
    """The marginals of a linearised problem at its tuned values, and with its hyperparameters integrated out."""

    # They omit the predictions of data with non-Gaussian noise. Only the second has the functions of unknown scales.
    conditional: dict[str, Marginal]
    integrated: dict[str, Marginal]

    @property
    def is_negligible(self) -> bool:
        """Whether the integral changes no std and no mean appreciably."""
        for name, conditional in self.conditional.items():
            integrated = self.integrated[name]
            std = np.asarray(conditional.std)
            is_changed = abs(np.asarray(integrated.std) - std) > MAX_NEGLIGIBLE_STD_CHANGE * std
            is_moved = abs(integrated.value - conditional.value) > MAX_NEGLIGIBLE_SHIFT * std
            if np.any((is_changed | is_moved) & (std > 0)):
                return False
        return True

    @property
    def is_moderate(self) -> bool:
        """Whether the conditional posterior resembles the integrated one enough to be shifted and widened into it."""
        return all(
            not np.any(np.asarray(self.integrated[name].std) > _MAX_STD_RATIO * np.asarray(conditional.std))
            for name, conditional in self.conditional.items()
        )

    def is_within_bounds(self, problem: Problem) -> bool:
        """Return whether the bounds of `problem`, which the linearised problem ignores, contain all its intervals."""
        for name, unknown in problem.unknowns.items():
            marginal = self.integrated.get(name, Marginal(np.zeros(())))
            if marginal.lower is None or marginal.upper is None:
                continue
            is_outside = (marginal.lower.ravel() < unknown.lower) | (marginal.upper.ravel() > unknown.upper)
            if np.any(is_outside & unknown.free_mask):
                return False
        return True

    def apply(self, estimate: Estimate, problem: Problem, is_mean: bool) -> None:
        """Shift and widen the conditional `estimate` of `problem` in place. Only a mean moves with its interval."""
        std_ratios = {}
        for name, integrated in self.integrated.items():
            marginal = estimate.marginals[name]
            conditional = self.conditional.get(name)
            if conditional is None:
                estimate.marginals[name] = replace(integrated, value=marginal.value, mcse=None)
            elif marginal.std is not None:
                std_ratios[name] = _divide_widths(np.asarray(integrated.std), np.asarray(conditional.std))
                estimate.marginals[name] = _apply_change(marginal, conditional, integrated, is_mean)
                if marginal.covariance is not None:
                    ratios = std_ratios[name].ravel(problem.order)
                    estimate.marginals[name].covariance = marginal.covariance * np.outer(ratios, ratios)
        if estimate.covariance is not None:
            ratios = np.concatenate(
                [
                    std_ratios.get(name, np.ones(unknown.node.shape)).ravel(problem.order)
                    for name, unknown in problem.unknowns.items()
                ]
            )
            estimate.covariance = estimate.covariance * np.outer(ratios, ratios)
        if is_mean:
            _update_predictions(estimate, problem)


def integrate_mode_hyperparameters(task: Task, estimate: Estimate, budget_ns: float) -> list[str]:
    """Add the uncertainty of the hyperparameters to the Laplace approximation `estimate` of MAP, in place.

    Return the quantities to which it cannot be added.
    """
    names = list(estimate.marginals)
    tuned = task.cache.get("tuned")
    linearised = tuned.linearised if tuned else _linearise_at_estimate(task, estimate)
    # The Gaussian at a noise level close to 0 is far narrower than the posterior.
    if linearised is None or (tuned and tuned.supremum):
        return names
    effect = measure_hyperparameter_effect(task, linearised, budget_ns, estimate)
    if effect is None or not effect.is_moderate:
        return names
    if not (effect.is_negligible and effect.integrated.keys() == effect.conditional.keys()):
        effect.apply(estimate, task.posterior.problem, is_mean=False)
        estimate.diagnostics["interval"] = IntervalMethod.QUADRATURE
    return [] if effect.is_negligible else [name for name in names if name not in effect.integrated]


def _linearise_at_estimate(task: Task, estimate: Estimate) -> LinearisedProblem | None:
    """Return `task` linearised at `estimate`, or None if a hyperparameter would not be one of the linear problem."""
    problem = task.posterior.problem
    # A noise level that covers model error is defined by its rule, and has no posterior.
    inflated_values = task.cache.get("inflated noise", {})
    if inflated_values:
        problem = problem.fix_hyperparameters({}, fix_term=partial(fix_hyperparameter_values, values=inflated_values))
        task = task.with_problem(problem)
    posterior = task.posterior
    has_other_scales = any(isinstance(term, EnergyTerm) and term.auto_scale for term in posterior.terms)
    if has_other_scales or posterior.coordinates.get_mask(problem.hyperparameter_names).any():
        return None
    point = posterior.coordinates.to_point({name: estimate.marginals[name].value for name in problem.unknowns})
    try:
        return linearise_problem(task, point, is_mode=True)
    except SpecError:
        return None


def measure_hyperparameter_effect(
    task: Task, linearised: LinearisedProblem, budget_ns: float, estimate: Estimate | None = None
) -> HyperparameterEffect | None:
    """Return the effect on the quantities of `task`, or None if it costs more than `budget_ns` or fails a check.

    `estimate` may supply the conditional stds of the Laplace approximation, which saves computing them again.
    """
    marginal = linearised.marginal
    if not marginal.model.hyperparameters:
        return HyperparameterEffect({}, {})
    estimator = task.estimator.create_mean_estimator("CM").model_copy(update={"covariance": False})
    linear_task = replace(task, posterior=_linearise_quantities(linearised), estimator=estimator, cache={})
    log_auto_values, unconstrained_scales, _ = marginal.mode
    scales = marginal.constrain_scales(unconstrained_scales)
    solution = marginal.model.solve(marginal.model.compute_values(log_auto_values, scales))
    density = HyperparameterDensity(linear_task, marginal, solution)
    names = list(classify_quantities(linear_task)[0])
    if not density.dimension:
        return HyperparameterEffect({}, {})

    def summarise_conditional(known_estimate: Estimate | None) -> dict[str, Marginal]:
        stds = {name: known_estimate.marginals[name].std if known_estimate else None for name in names}
        skipped_names = [name for name in task.posterior.quantities if stds.get(name, 0) is not None]
        uncertainty = GaussianUncertainty(solution.gaussian, solution.system)
        marginals = summarise_point(linear_task, solution.gaussian.mean, uncertainty, scales, skipped_names).marginals
        for name, std in stds.items():
            if std is not None:
                value = marginals[name].value
                half_width = compute_critical_value(estimator.level, None) * std
                marginals[name] = Marginal(value, std, value - half_width, value + half_width)
        return {name: marginals[name] for name in names}

    tuned_rule = build_tuned_laplace_rule(linear_task, density)
    if tuned_rule and is_narrow(density, tuned_rule):
        conditional = summarise_conditional(estimate)
        integrated = Estimate(dict(conditional))
        ScaleQuadrature(linear_task, density, tuned_rule).add_mean_variation(integrated)
        return HyperparameterEffect(conditional, integrated.marginals)
    # With the estimator of `task`, a mode's unknown scales may use the Laplace rule.
    rule = select_rule(replace(linear_task, estimator=task.estimator), density, tuned_rule, budget_ns)
    if rule is None:
        return None
    quadrature = ScaleQuadrature(linear_task, density, rule)
    integrated = quadrature.compute_moments()
    if not all(check.passed for check in [*integrated.checks, quadrature.check_convergence()]):
        return None
    return HyperparameterEffect(summarise_conditional(None), integrated.marginals)


def _update_predictions(estimate: Estimate, problem: Problem) -> None:
    """Set the predictions of `estimate` to those at the values of its unknowns."""
    values = {unknown.node: make_constant(estimate.marginals[name].value) for name, unknown in problem.unknowns.items()}
    predictions = [observation.prediction for observation in problem.observations]
    nodes = substitute([prediction.node for prediction in predictions], values)
    estimate.predictions = [
        prediction.mask_missing(np.asarray(node.value)) for prediction, node in zip(predictions, nodes, strict=True)
    ]


def _linearise_quantities(linearised: LinearisedProblem) -> Posterior:
    """Return the linearised posterior, with each nonlinear quantity replaced by its tangent."""
    posterior = copy(linearised.task.posterior)
    x = posterior.x
    point = make_constant(linearised.point)
    step = make_variable(x.shape)

    def build_tangent(node: Node) -> Node:
        (tangent,) = substitute([node + build_jvp(node, x, step)], {x: point})
        return substitute([tangent], {step: x - point})[0]

    degrees = compute_degrees([quantity.node for quantity in posterior.quantities.values()], [x])
    posterior.quantities = {
        name: replace(quantity, node=build_tangent(quantity.node)) if degree > 1 else quantity
        for (name, quantity), degree in zip(posterior.quantities.items(), degrees, strict=True)
    }
    return posterior


def _apply_change(marginal: Marginal, conditional: Marginal, integrated: Marginal, is_mean: bool) -> Marginal:
    """Return `marginal` shifted and widened on each side as `integrated` is relative to `conditional`."""
    shift = integrated.value - conditional.value

    def move_limit(
        limit: Array | None, conditional_limit: Array | None, integrated_limit: Array | None
    ) -> Array | None:
        if limit is None or conditional_limit is None or integrated_limit is None:
            return None
        ratios = _divide_widths(integrated_limit - integrated.value, conditional_limit - conditional.value)
        return marginal.value + shift + ratios * (limit - marginal.value)

    return replace(
        marginal,
        value=marginal.value + shift if is_mean else marginal.value,
        std=np.asarray(marginal.std) * _divide_widths(np.asarray(integrated.std), np.asarray(conditional.std)),
        lower=move_limit(marginal.lower, conditional.lower, integrated.lower),
        upper=move_limit(marginal.upper, conditional.upper, integrated.upper),
    )


def _divide_widths(numerators: Array, denominators: Array) -> Array:
    """Return the ratios, which are 1 for an element without uncertainty."""
    return np.where(denominators != 0, numerators / denominators, 1)
