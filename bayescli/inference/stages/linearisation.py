"""The linear-Gaussian approximation of a problem at a point, as a function of its hyperparameters."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.distributions.terms import list_potentials
from bayescli.inference.closed_form.hyperparameter_model import HyperparameterModel
from bayescli.inference.closed_form.marginal_likelihood import MarginalPosterior
from bayescli.inference.task import Task
from bayescli.posterior.linearisation import linearise_posterior
from bayescli.solvers.gaussian.selection import Workload, require_solver

# The expected number of linear solves in one maximisation, by which the solver is selected.
_EXPECTED_SOLVE_COUNT = 40


class LinearisedProblem(NamedTuple):
    """A task whose posterior is linearised at `point`, and the marginal posterior of its hyperparameters."""

    task: Task
    point: Array
    marginal: MarginalPosterior


def linearise_problem(
    task: Task, point: Array, is_mode: bool, is_global: bool = True, scans_fixed_point: bool = True
) -> LinearisedProblem:
    """Return `task` linearised at `point`. The last two arguments are those of `MarginalPosterior`."""
    linearised = linearise_posterior(task.posterior, point, force_convex=True, is_mode=is_mode)
    if not linearised or not all(np.isfinite(block.target.sum()) for block in linearised.linear_system.terms):
        term, hyperparameter = task.hyperparameters[0]
        reason = "the other terms have no Gaussian approximation near the start"
        if not all(potential.has_curvature for potential in list_potentials(task.posterior.terms)):
            reason = "a distribution provides no curvature, so it has no Gaussian approximation"
        message = f"this value cannot be estimated, because {reason}. Give a number."
        raise SpecError(message, *term.key, *hyperparameter.key)
    linear_task = replace(task, posterior=linearised, cache={})
    solver_name = require_solver(linearised.linear_system, Workload(solve_count=_EXPECTED_SOLVE_COUNT)).name
    model = HyperparameterModel(linear_task, solver_name, origin=point)
    return LinearisedProblem(linear_task, point, MarginalPosterior(linear_task, model, is_global, scans_fixed_point))
