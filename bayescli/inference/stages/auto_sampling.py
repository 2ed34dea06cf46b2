"""CM and MCMC over the `auto` hyperparameters of a problem that has no closed form."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from bayescli.checkpoint import open_temporary_checkpoint
from bayescli.core.errors import format_list
from bayescli.distributions.terms import GaussianTerm
from bayescli.inference.applicability import is_large
from bayescli.inference.base import SolveFunction
from bayescli.inference.hyperpriors import (
    drop_promoted_unknowns,
    format_auto_key,
    list_promotable_hyperparameters,
    list_unnormalised_keys,
    promote_auto_hyperparameters,
)
from bayescli.inference.stages.conditional_task import build_conditional_task, choose_starts
from bayescli.inference.stages.tuned_hyperparameters import TunedHyperparameters
from bayescli.inference.summaries.information import compute_signal_dofs
from bayescli.inference.task import PartialResult, Task
from bayescli.result import Check, Estimate

if TYPE_CHECKING:
    from bayescli.inference.stages.linearised_integral import HyperparameterEffect

# Elements. Chains factorise a kernel of unknown length at every step, which is too slow for a larger one.
_MAX_SAMPLED_KERNEL_SIZE = 30
# The priors of an exact fit have no effect if they determine fewer degrees of freedom than this.
_MAX_PRIOR_DOFS = 0.5

NOT_INTEGRATED_CODE = "scales_not_integrated"
PRODUCT_CAUSE = "the normalising constant of that list of priors has no closed form"
EXACT_FIT_CAUSE = "chains cannot sample it at a noise level of 0"


def integrate_auto_hyperparameters(task: Task, tuned: TunedHyperparameters, solve: SolveFunction) -> Estimate:
    """Return the CM or MCMC estimate of `task` with its `auto` values integrated out, or else with a failed check."""
    problem = task.posterior.problem
    if tuned.is_exact_fit and not _list_influential_keys(tuned):
        return solve(build_conditional_task(task, tuned))
    effect = _measure_linearised_effect(task, tuned)
    if effect is None and list_promotable_hyperparameters(problem) and not tuned.is_exact_fit:
        estimate = _sample_auto_hyperparameters(task, tuned, solve)
    else:
        estimate = solve(build_conditional_task(task, tuned))
    if effect and not effect.is_negligible:
        effect.apply(estimate, problem, is_mean=True)
    if effect is None and tuned.is_exact_fit:
        estimate.checks.append(create_conditional_check(_list_influential_keys(tuned), EXACT_FIT_CAUSE))
    elif effect is None and list_unnormalised_keys(problem):
        estimate.checks.append(create_conditional_check(list_unnormalised_keys(problem), PRODUCT_CAUSE))
    return estimate


def create_conditional_check(keys: list[str], cause: str) -> Check:
    """Return the failed check of an uncertainty that is conditional on the `auto` values `keys`."""
    message = (
        f"the uncertainty cannot be integrated over {format_list(keys)}, because {cause}. Replace `auto` by a number, "
        "such as the value under `tuned`."
    )
    return Check("scales", False, message, code=NOT_INTEGRATED_CODE)


def _list_influential_keys(tuned: TunedHyperparameters) -> list[str]:
    """Return the `auto` values of an exact fit that are not 0, or none if the data alone determine every element."""
    assert tuned.linearised
    linear_task, _, marginal = tuned.linearised
    keys = [key for key, is_zero in zip(tuned.auto_values, marginal.zero_noise_mask, strict=True) if not is_zero]
    if not keys:
        return []
    solution = marginal.model.solve(marginal.compute_values(marginal.mode.minimum.point))
    diagnostics = compute_signal_dofs(linear_task, solution.system, solution.gaussian)
    return keys if diagnostics["dofs"] < solution.system.size - _MAX_PRIOR_DOFS else []


def _measure_linearised_effect(task: Task, tuned: TunedHyperparameters) -> HyperparameterEffect | None:
    """Return the effect of the `auto` values on the linearised problem, or None if the chains are to sample them.

    That effect serves a smooth problem that is large, or has a value that chains cannot sample.
    """
    problem = task.posterior.problem
    has_large_kernel = any(
        isinstance(term, GaussianTerm) and term.length_hyperparameter and term.node.size > _MAX_SAMPLED_KERNEL_SIZE
        for term in problem.terms
    )
    is_needed = list_unnormalised_keys(problem) or tuned.is_exact_fit or has_large_kernel or is_large(task)
    if not is_needed or tuned.linearised is None or problem.hyperparameter_names:
        return None
    from bayescli.inference.stages.linearised_integral import measure_hyperparameter_effect

    effect = measure_hyperparameter_effect(task, tuned.linearised, math.inf)
    if effect is None or not effect.is_within_bounds(problem) or not effect.is_moderate:
        return None
    is_transferable = task.estimator.type == "CM" and effect.integrated.keys() == problem.quantities.keys()
    return effect if effect.is_negligible or is_transferable else None


def _sample_auto_hyperparameters(task: Task, tuned: TunedHyperparameters, solve: SolveFunction) -> Estimate:
    """Return the estimate of `task` from chains that also sample its `auto` values."""
    problem = task.posterior.problem
    context = task.context
    context.checkpoint.set_sampled_keys([format_auto_key(*pair) for pair in list_promotable_hyperparameters(problem)])
    reference_values = tuned.auto_values | tuned.reference_values
    start_values = tuned.typical_values or tuned.auto_values
    starts = choose_starts(task, tuned)
    try:
        estimate = solve(promote_auto_hyperparameters(task, reference_values, starts, start_values, tuned.auto_values))
    finally:
        # This is the estimate that is written if `max_time` has interrupted the chains.
        if context.partial_result.estimate:
            drop_promoted_unknowns(context.partial_result.estimate, problem)
    drop_promoted_unknowns(estimate, problem)
    # The marginal likelihood of a result is conditional on the tuned values, so it needs chains of its own.
    estimate.log_evidence = None
    estimate.diagnostics.pop("log_evidence_error", None)
    if task.estimator.method.lower() == "tempering" and problem.has_proper_prior:
        _add_conditional_evidence(build_conditional_task(task, tuned.supremum or tuned), estimate, solve)
    return estimate


def _add_conditional_evidence(conditional_task: Task, estimate: Estimate, solve: SolveFunction) -> None:
    """Add the log marginal likelihood of `conditional_task` to `estimate`, if its chains pass their checks."""
    with open_temporary_checkpoint() as checkpoint:
        context = replace(conditional_task.context, checkpoint=checkpoint, partial_result=PartialResult())
        conditional = solve(replace(conditional_task, context=context))
    if conditional.log_evidence is not None and all(check.passed for check in conditional.checks):
        estimate.log_evidence = conditional.log_evidence
        estimate.diagnostics["log_evidence_error"] = conditional.diagnostics["log_evidence_error"]
