"""The task in which the selected hyperparameters are numbers."""

from functools import partial

from bayescli.core.arrays import Array
from bayescli.distributions.terms import has_heavy_tails
from bayescli.inference.hyperpriors import fix_hyperparameter_values, format_auto_key
from bayescli.inference.stages.tuned_hyperparameters import TunedHyperparameters
from bayescli.inference.task import Task, UnknownValues
from bayescli.problem import Problem


def choose_starts(task: Task, tuned: TunedHyperparameters) -> UnknownValues:
    """Return the starts that replace those of the spec: the mode at the tuned values, unless that may be atypical."""
    if task.estimator.result_name == "CM" and tuned.typical_values:
        return {}
    # With heavy tails, the basin in which the tuning ended need not be the best one at the tuned values.
    return {} if has_heavy_tails(task.posterior.terms) and not tuned.scale_values else tuned.mode


def build_conditional_task(task: Task, tuned: TunedHyperparameters) -> Task:
    """Return `task` with the `auto` values of `tuned` as numbers. A mode also has its unknown scales fixed."""
    fixed_scales = {} if task.estimator.result_name == "CM" else tuned.scale_values
    return task.with_problem(substitute_hyperparameters(task, tuned.values, fixed_scales, choose_starts(task, tuned)))


def substitute_hyperparameters(
    task: Task, values: Array, fixed_scales: UnknownValues, starts: UnknownValues
) -> Problem:
    """Return the problem of `task` with each `auto` hyperparameter replaced by its element of `values`.

    Any unknowns in `fixed_scales` are fixed, and the hyperparameters that depend on them are replaced too.
    """
    value_by_key = {
        format_auto_key(term, hyperparameter): value
        for (term, hyperparameter), value in zip(task.hyperparameters, values.tolist(), strict=True)
        if fixed_scales or not hyperparameter.node
    }
    fix_term = partial(fix_hyperparameter_values, values=value_by_key)
    return task.posterior.problem.fix_hyperparameters(fixed_scales, starts, fix_term)
