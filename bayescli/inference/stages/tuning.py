"""The solve at tuned hyperparameters, which empirical Bayes and SURE have in common."""

from collections.abc import Callable
from dataclasses import replace

from bayescli.inference.base import SolveFunction
from bayescli.inference.hyperpriors import list_unnormalised_keys
from bayescli.inference.options import ModeEstimator
from bayescli.inference.stages.conditional_task import build_conditional_task
from bayescli.inference.stages.tuned_hyperparameters import TunedHyperparameters
from bayescli.inference.summaries.checks import mark_fixed_scales
from bayescli.inference.task import Task
from bayescli.result import Estimate


def solve_with_tuned_hyperparameters(
    task: Task, solve: SolveFunction, tune: Callable[[Task], TunedHyperparameters]
) -> Estimate:
    """Solve `task` after `tune` has selected its hyperparameters.

    A mode is conditional on the selected values. Chains start at them, and sample them with the other unknowns.
    """
    selected = task.get_or_compute("tuned", lambda: tune(_create_mode_task(task)))
    # An uncorrected interval needs a noise level above 0.
    tuned = selected.supremum if selected.supremum and task.estimator.corrects_intervals else selected
    task.context.tuned_values |= tuned.auto_values
    is_mean = task.estimator.result_name == "CM"
    fixed_scales = {} if is_mean else tuned.scale_values
    if is_mean and tuned.auto_values:
        from bayescli.inference.stages.auto_sampling import integrate_auto_hyperparameters

        estimate = integrate_auto_hyperparameters(task, selected, solve)
    else:
        estimate = solve(build_conditional_task(task, tuned))
    # An estimate that integrates over every value is right whether or not their search found an optimum.
    is_conditional = not is_mean or tuned.is_exact_fit or bool(list_unnormalised_keys(task.posterior.problem))
    if tuned.check.passed or is_conditional:
        estimate.checks.append(tuned.check)
    estimate.notes += tuned.notes
    if tuned.auto_values:
        suffix = "" if tuned.check.passed or is_conditional else ", whose search ended without an optimum"
        estimate.diagnostics["tuned_by"] = tuned.rule + suffix
    if fixed_scales:
        mark_fixed_scales(task.posterior.problem, fixed_scales, estimate)
    return estimate


def _create_mode_task(task: Task) -> Task:
    estimator_type = "ML" if task.estimator.type == "ML" else "MAP"
    return replace(task, estimator=ModeEstimator.model_construct(type=estimator_type), proposal=None)
