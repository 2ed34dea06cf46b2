"""The marginal mode of unknown scales in a nonsmooth problem, from MCMC draws.

The Laplace approximation, which gives that mode in a smooth problem, does not exist at a nonsmooth point.
"""

from dataclasses import replace

import numpy as np

from bayescli.checkpoint import open_temporary_checkpoint
from bayescli.core.arrays import Array
from bayescli.inference.base import SolveFunction
from bayescli.inference.hyperpriors import substitute_scales
from bayescli.inference.sampling.estimate import estimate_by_sampling
from bayescli.inference.summaries.checks import mark_fixed_scales
from bayescli.inference.summaries.intervals import store_posterior_estimate
from bayescli.inference.task import Task
from bayescli.problem import Unknown
from bayescli.result import Check, Estimate


def solve_with_sampled_scales(task: Task, solve: SolveFunction) -> Estimate:
    """Sample the posterior, fix each unknown scale at the mode of its draws, and solve `task` for the rest."""
    problem = task.posterior.problem
    estimator = task.estimator.create_mean_estimator("MCMC")
    with open_temporary_checkpoint() as checkpoint:
        context = replace(task.context, checkpoint=checkpoint)
        sampling_task = replace(task.with_problem(replace(problem, derived={})), estimator=estimator, context=context)
        sampled = estimate_by_sampling(sampling_task, "sampling")
        scales = {
            name: _estimate_mode(sampled.samples[name], problem.unknowns[name]) for name in problem.hyperparameter_names
        }
    store_posterior_estimate(task, estimator, replace(sampled, samples={}))
    # With its scales fixed, the problem may suit another method.
    estimate = solve(task.with_problem(substitute_scales(problem, scales)), replan=True)
    mark_fixed_scales(problem, scales, estimate, "from the mean, std and skewness of draws")
    failures = [check.message for check in sampled.checks if not check.passed]
    message = failures[0] if failures else "the scales are at their marginal mode"
    estimate.checks.append(Check("scales", not failures, message))
    return estimate


def _estimate_mode(draws: Array, unknown: Unknown) -> Array:
    """Estimate the mode from `draws`, shaped (chain, draw, ...), by Pearson's rule: mean - skewness * std / 2.

    A positive scale is treated through its logarithm, which is nearly Gaussian.
    """
    is_positive = bool(unknown.lower.min() >= 0)
    values = np.log(draws) if is_positive else np.array(draws)
    mean = values.mean(axis=(0, 1))
    variance = values.var(axis=(0, 1))
    third_moment = ((values - mean) ** 3).mean(axis=(0, 1))
    mode = mean - np.nan_to_num(third_moment / (2 * variance))
    if is_positive:
        # The Jacobian of the logarithm lowers the mode by the variance, as for a lognormal distribution.
        mode = np.exp(mode - variance)
    shape = unknown.node.shape
    return np.clip(mode, unknown.lower.reshape(shape), unknown.upper.reshape(shape))
