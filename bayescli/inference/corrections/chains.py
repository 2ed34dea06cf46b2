"""MAP's uncertainty from the CM estimate of the same problem, and the prediction of its cost."""

import math
from dataclasses import replace

import numpy as np

from bayescli.checkpoint import open_temporary_checkpoint
from bayescli.core.deadline import should_stop
from bayescli.core.errors import SpecError, format_list
from bayescli.core.thresholds import MAX_LOW_DIMENSIONAL_SIZE
from bayescli.inference.applicability import requires_sure
from bayescli.inference.base import SolveFunction
from bayescli.inference.hyperpriors import list_unnormalised_keys
from bayescli.inference.stages.auto_sampling import NOT_INTEGRATED_CODE, PRODUCT_CAUSE, create_conditional_check
from bayescli.inference.summaries.intervals import (
    IntervalMethod,
    adopt_uncertainty,
    get_posterior_estimate,
    omit_imprecise_stds,
    omit_intervals,
    remove_uncertainty,
)
from bayescli.inference.task import RunContext, Task
from bayescli.posterior.objective import Objective
from bayescli.result import Check, Estimate, Note, NoteCode

# The evaluations of the density in a default run of CM with few coordinates, and the cost of one relative to that of
# the energy if it includes a gradient.
_LOW_DIMENSIONAL_EVALUATION_COUNT = 1.5e4
_GRADIENT_COST_FACTOR = 3
# The gradients in such a run with more coordinates, for each fourth root of their number (Beskos et al., 2013).
_GRADIENT_COUNT = 3e4
# The cost in nanoseconds that a sampler adds for each coordinate of an evaluation, and that of a reported element.
_COORDINATE_COST_NS = 15
_REPORTED_ELEMENT_COST_NS = 1e6
# Chains that were predicted to fit in the budget are stopped at this multiple of it: with few coordinates, where the
# prediction cannot foresee a ridge or several modes, and with more.
_MAX_LOW_DIMENSIONAL_BUDGET_MULTIPLE = 4
_MAX_BUDGET_MULTIPLE = 2
# The checks whose failure shows a fault of the posterior or the model, rather than chains that are too short.
_CONCLUSIVE_CHECK_NAMES = ("proper", "modes", "accuracy", "derivatives", "precision")
# The codes of the checks that concern only a mean or a std.
_MOMENT_CHECK_CODES = ("tails", "ess_std", "distant_variance")
# The largest Monte Carlo error of a std that is written, as a fraction of it. It applies to the root mean square over
# a quantity, and to each element if the chains ended before their stds were precise.
_MAX_STD_ERROR = 0.07


def predict_chain_cost(task: Task, objective: Objective) -> float:
    """Return the nanoseconds that the CM of `task` typically takes, if `objective` is its energy."""
    size = objective.size
    if size <= MAX_LOW_DIMENSIONAL_SIZE:
        evaluation_count = _LOW_DIMENSIONAL_EVALUATION_COUNT
        energy_cost_ns = objective.program.cost_ns
    else:
        evaluation_count = _GRADIENT_COUNT * size**0.25
        energy_cost_ns = objective.program.cost_ns * (
            _GRADIENT_COST_FACTOR if task.posterior.problem.has_derivatives else size
        )
    sampling_cost_ns = evaluation_count * (energy_cost_ns + _COORDINATE_COST_NS * size)
    return sampling_cost_ns + _REPORTED_ELEMENT_COST_NS * task.reported_size


def correct_by_sampling(
    task: Task,
    estimate: Estimate,
    names: list[str],
    solve: SolveFunction,
    cost_ns: float,
    budget_ns: float,
    cause: str,
) -> None:
    """Give the quantities `names` the uncertainty of CM, or omit it if the predicted `cost_ns` exceeds the budget.

    `cause` is a clause that says why their Gaussian uncertainty cannot be used.
    """
    unnormalised_keys = list_unnormalised_keys(task.posterior.problem)
    if unnormalised_keys and requires_sure(task):
        _report_failure(task, estimate, names, [create_conditional_check(unnormalised_keys, PRODUCT_CAUSE)], cause)
        return
    source = get_posterior_estimate(task, names)
    if source is None and cost_ns > budget_ns:
        omit_intervals(task, estimate, names, cause)
        return
    try:
        source = source or _estimate_posterior(task, solve, budget_ns)
        failures = [check for check in source.checks if not check.passed and check.code not in _MOMENT_CHECK_CODES]
    except SpecError as error:
        # The mode is still a valid result, for example if the chains do not fit in memory.
        failures = [Check("interval", False, error.message)]
    if source is None or failures:
        _report_failure(task, estimate, names, failures, cause)
        return
    unknowns = task.posterior.problem.unknowns
    has_unknowns = bool(unknowns.keys() & names)
    # The stds of all unknowns must agree with their covariance.
    names = list(dict.fromkeys([*unknowns, *names])) if has_unknowns else names
    selected = Estimate({name: source.marginals[name] for name in names})
    if has_unknowns:
        selected.covariance = source.covariance
        selected.draws = {name: source.draws[name] for name in unknowns if name in source.draws}
    adopt_uncertainty(estimate, selected)
    estimate.diagnostics["interval"] = IntervalMethod.SAMPLING
    omit_imprecise_stds(task, estimate, [name for name in names if not _has_precise_std(source, name)])
    estimate.notes += [note for note in source.notes if note.code == NoteCode.IMPROPER_REGION]
    if "ess_min" in source.diagnostics:
        estimate.diagnostics["interval_draws"] = source.diagnostics["chains"] * source.diagnostics["draws"]
        estimate.diagnostics["interval_ess"] = source.diagnostics["ess_min"]


def _estimate_posterior(task: Task, solve: SolveFunction, budget_ns: float) -> Estimate:
    """Return the CM of `task`, computed apart from the checkpoint and the partial result of its run."""
    sampling_task = replace(task, estimator=task.estimator.create_mean_estimator("CM"))
    deadline = task.context.deadline
    if math.isfinite(budget_ns):
        is_low_dimensional = task.posterior.size <= MAX_LOW_DIMENSIONAL_SIZE
        multiple = _MAX_LOW_DIMENSIONAL_BUDGET_MULTIPLE if is_low_dimensional else _MAX_BUDGET_MULTIPLE
        sampling_task = replace(sampling_task, sampling_budget_ns=multiple * budget_ns)
        # A deadline would replace that budget. `max_time` still interrupts the chains.
        deadline = math.inf
    with open_temporary_checkpoint() as checkpoint:
        context = RunContext(task.context.progress, deadline, checkpoint, dict(task.context.tuned_values))
        return solve(replace(sampling_task, context=context), replan=True)


def _report_failure(task: Task, estimate: Estimate, names: list[str], failures: list[Check], cause: str) -> None:
    """Omit the uncertainty of `names`, with a note unless it was requested or the posterior has a fault."""
    conclusive_failures = [check for check in failures if check.name in _CONCLUSIVE_CHECK_NAMES]
    may_omit = not (should_stop() or conclusive_failures) and task.estimator.may_omit_intervals
    conditional_check = next((check for check in failures if check.code == NOT_INTEGRATED_CODE), None)
    if may_omit and not conditional_check:
        omit_intervals(task, estimate, names, cause)
        return
    remove_uncertainty(task, estimate, names)
    if may_omit and conditional_check:
        message = f"the std and intervals of {format_list(names)} are omitted: {conditional_check.message}"
        estimate.notes.append(Note(NoteCode.INTERVAL_OMITTED, message))
        return
    failure = (conclusive_failures or failures)[0]
    message = f"the std and intervals need draws of the posterior, because {cause}, but {failure.message}"
    estimate.checks += conclusive_failures or [Check("interval", False, message, failure.figures)]


def _has_precise_std(source: Estimate, name: str) -> bool:
    """Return whether the variance of the quantity `name` exists, and has a small Monte Carlo error in `source`."""
    marginal = source.marginals[name]
    if name in source.diagnostics.get("no_variance", []):
        return False
    if any(check.code == "distant_variance" and not check.passed for check in source.checks):
        return False
    if marginal.std_mcse is None:
        return True
    relative_errors = np.nan_to_num(marginal.std_mcse / np.asarray(marginal.std))
    if any(check.code == "ess_std" and not check.passed for check in source.checks):
        return bool(relative_errors.max() <= _MAX_STD_ERROR)
    return bool(np.sqrt(np.mean(relative_errors**2)) <= _MAX_STD_ERROR)
