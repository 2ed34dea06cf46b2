"""The mode of a large kernel field with bounds or nonsmooth terms, without factorising the kernel.

The field is solved for as the corner of a periodic field. Conditional on the corner the margin is Gaussian, so
optimising over the margin does not change the mode of the corner.
"""

from copy import replace
from typing import Any, override

import numpy as np

from bayescli.core.arrays import Array
from bayescli.distributions.terms import GaussianTerm
from bayescli.geometry.grid import Grid
from bayescli.graph import make_variable
from bayescli.graph.linear import flatten, index
from bayescli.inference.applicability import list_embeddable_priors
from bayescli.inference.base import Method, SolveFunction, Stage
from bayescli.inference.task import Task
from bayescli.problem import Problem, Unknown, substitute_quantities
from bayescli.result import Estimate


class PeriodicEmbeddingStage(Stage):
    """Solve for a periodic field that contains each large kernel field, and crop the estimate."""

    @override
    def is_applicable(self, task: Task, method: Method) -> bool:
        return method.uses_periodic_embedding and bool(list_embeddable_priors(task))

    @override
    def run(self, task: Task, solve: SolveFunction) -> Estimate:
        problem = task.posterior.problem
        prior_indices = {prior.names[0]: problem.priors.index(prior) for prior in list_embeddable_priors(task)}
        embedded_problem = problem
        for name, prior_index in prior_indices.items():
            embedded_problem = _embed_field(embedded_problem, name, prior_index)
        # The default for `spread` depends on the size of the original problem.
        options: dict[str, Any] = {"spread": task.estimator.requires_uncertainty(problem.size), "covariance": False}
        estimate = solve(replace(task.with_problem(embedded_problem), estimator=replace(task.estimator, **options)))
        for name in prior_indices:
            corner = _get_corner(problem.unknowns[name])
            marginal = estimate.marginals[name]
            cropped = {key: values[corner] for key, values in vars(marginal).items() if values is not None}
            estimate.marginals[name] = replace(marginal, **cropped)
        estimate.lazy_draws = None
        return estimate


def _get_corner(unknown: Unknown) -> tuple[slice, ...]:
    """Return the index of `unknown` within its periodic field."""
    return tuple(map(slice, unknown.node.shape))


def _embed_field(problem: Problem, name: str, prior_index: int) -> Problem:
    """Return `problem` with the unknown `name` and its kernel prior at `prior_index` extended to a periodic grid."""
    from bayescli.covariance.kernels import KernelCovariance
    from bayescli.covariance.periodic import PeriodicCovariance

    original = problem.unknowns[name]
    term = problem.priors[prior_index].term
    assert isinstance(term, GaussianTerm)
    assert isinstance(term.covariance, KernelCovariance)
    covariance = PeriodicCovariance(term.covariance)
    node = make_variable(covariance.shape)
    corner = _get_corner(original)

    def pad(values: Array, margin_value: float) -> Array:
        padded = np.full(node.shape, margin_value)
        padded[corner] = values.reshape(original.node.shape)
        return padded.ravel()

    start = None if original.start is None else pad(original.start, float(np.mean(original.start)))
    unknown = Unknown(name, node, pad(original.lower, -np.inf), pad(original.upper, np.inf), start)
    replacements = {original.node: index(node, corner)}
    priors = [replace(prior, term=prior.term.substitute(replacements)) for prior in problem.priors]
    mean = np.full(node.size, term.mean[0])
    priors[prior_index].term = replace(
        term, node=flatten(node), mean=mean, covariance=covariance, domain=Grid.with_unit_cells(node.shape)
    )
    predictions = [observation.prediction for observation in problem.observations]
    quantities = substitute_quantities([*problem.derived.values(), *predictions], replacements)
    derived = dict(zip(problem.derived, quantities, strict=False))
    observations = [
        replace(observation, term=observation.term.substitute(replacements), prediction=prediction)
        for observation, prediction in zip(problem.observations, quantities[len(derived) :], strict=True)
    ]
    unknowns = problem.unknowns | {name: unknown}
    return replace(problem, unknowns=unknowns, observations=observations, priors=priors, derived=derived)
