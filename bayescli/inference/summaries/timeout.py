"""The estimate that is written when `max_time` ends a method before it has finished."""

import numpy as np

from bayescli.inference.summaries.intervals import ModeEstimate
from bayescli.inference.task import Task
from bayescli.result import TIMEOUT_CHECK, Check, Estimate, Marginal


def create_timeout_check(max_time: float | None, activity: str) -> Check:
    """Return the failed check of a run that `max_time` ended during `activity`, a progress message."""
    message = (
        f"max_time ran out ({activity}), so the results are unfinished, and NaN where nothing was computed yet. "
        "Raise max_time, and continue with --resume."
    )
    return Check(TIMEOUT_CHECK, False, message, {"max_time": max_time})


def create_unfinished_estimate(task: Task) -> Estimate:
    """Return what an interrupted method had computed, with NaN for the rest. No forward model is called."""
    problem = task.posterior.problem
    partial_result = task.context.partial_result
    # The draws that MAP makes to find its scales are not an estimate of the mode.
    estimate = partial_result.estimate
    if estimate is None or not (task.estimator.result_name == "CM" or isinstance(estimate, ModeEstimate)):
        estimate = Estimate({})
    values = partial_result.get_values()
    for name, quantity in problem.quantities.items():
        value = values.get(name)
        # The periodic embedding searches over a larger grid than the declared one.
        if value is None or value.shape != quantity.node.shape:
            value = np.full(quantity.node.shape, np.nan)
        estimate.marginals.setdefault(name, Marginal(quantity.mask_missing(value)))
    if not estimate.predictions:
        predictions = [observation.prediction for observation in problem.observations]
        estimate.predictions = [np.full(prediction.node.shape, np.nan) for prediction in predictions]
    return estimate
