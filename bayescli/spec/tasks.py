"""Conversion of the `estimator` block to one inference task for each estimator."""

import numpy as np

from bayescli.core.arrays import Array, Order
from bayescli.core.errors import KeyPath, SpecError, attach_key
from bayescli.core.limits import MAX_ARRAY_ELEMENTS, check_shape
from bayescli.covariance.dense import CholeskyCovariance, from_covariance
from bayescli.inference.options import Estimator, MeanEstimator, Proposal
from bayescli.inference.task import SpecifiedProposal, Task
from bayescli.linalg.triangular import LowerTriangular
from bayescli.posterior.coordinates import PriorParameterisation
from bayescli.posterior.posterior import Posterior
from bayescli.problem import Problem
from bayescli.settings import require_positive
from bayescli.spec.priors import build_joint_target
from bayescli.spec.schema import Spec
from bayescli.spec.scope import Scope


def build_tasks(spec: Spec, problem: Problem, scope: Scope) -> list[Task]:
    """Return a task for each estimator of `spec`. All tasks that use the prior share one posterior and one cache."""
    # A resolution matrix refers to the unknowns as they are declared, so they cannot be reparameterised.
    needs_resolution = any(estimator.resolution for _, estimator in spec.keyed_estimators)
    parameterisation: PriorParameterisation = "none" if needs_resolution else "shifted"
    tasks = []
    first_tasks: dict[bool, Task] = {}
    for key, estimator in spec.keyed_estimators:
        with_prior = estimator.type != "ML"
        if not with_prior:
            _check_maximum_likelihood(problem, key)
        proposal = None
        if isinstance(estimator, MeanEstimator) and estimator.proposal:
            with attach_key(*key, "proposal"):
                proposal = _build_proposal(estimator.proposal, problem, scope)
        if with_prior in first_tasks:
            first_task = first_tasks[with_prior]
            task = Task(first_task.posterior, estimator, key, spec.seed, proposal, first_task.cache)
        else:
            posterior = Posterior(problem, with_prior, parameterisation=parameterisation)
            task = Task(posterior, estimator, key, spec.seed, proposal)
            first_tasks[with_prior] = task
        tasks.append(task)
        with attach_key(*key, "resolution"):
            _check_resolution(estimator, problem.size)
    return tasks


def _check_maximum_likelihood(problem: Problem, key: KeyPath) -> None:
    """Raise `SpecError` unless there are data, whose only `auto` hyperparameter, if any, is a single noise std."""
    if not problem.observations:
        raise SpecError("ML needs data, forward and noise. Add them, or use MAP.", *key)
    for observation in problem.observations:
        hyperparameters = observation.term.hyperparameters
        is_only_hyperparameter = len(problem.observations) == 1 and len(hyperparameters) == 1
        for hyperparameter in hyperparameters:
            is_auto = hyperparameter.node is None
            if is_auto and (hyperparameter.key[-1] == "length" or not is_only_hyperparameter):
                raise SpecError(
                    "under ML, only the std of one set of data can be auto. Give a number, or make it an unknown.",
                    *observation.term.key,
                    *hyperparameter.key,
                )


def _check_resolution(estimator: Estimator, size: int) -> None:
    rows = estimator.resolution
    if isinstance(rows, list) and max(rows, default=0) >= size:
        raise SpecError(f"there is no row {max(rows)}. Rows are numbered from 0 to {size - 1}.")
    if rows is True and size**2 > MAX_ARRAY_ELEMENTS:
        raise SpecError("the full resolution matrix is too large. List the rows that you need, as in [0, 500].")


def _list_free_indices(problem: Problem, order: Order) -> Array:
    """Return the index of each element that is not fixed, among all unknowns flattened in `order` and concatenated."""
    free_indices = []
    offset = 0
    for unknown in problem.unknowns.values():
        indices = np.arange(offset, offset + unknown.node.size).reshape(unknown.node.shape, order=order)
        free_indices.append(indices.ravel()[unknown.lower < unknown.upper])
        offset += unknown.node.size
    return np.concatenate(free_indices)


def _build_proposal(settings: Proposal, problem: Problem, scope: Scope) -> SpecifiedProposal:
    """Return the mean and the Cholesky factor of a Metropolis-Hastings proposal, for the free elements."""
    size = problem.size
    target = build_joint_target(list(scope.unknowns.values()), scope)
    target.order = scope.order
    free_indices = _list_free_indices(problem, scope.order)
    mean = None
    if settings.mean is not None:
        with attach_key("mean"):
            mean = target.read_setting(scope, settings.mean)[free_indices]
    check_shape((size, size))
    if settings.std is not None:
        with attach_key("std"):
            stds = require_positive(target.read_setting(scope, settings.std)[free_indices])
        return SpecifiedProposal(mean, LowerTriangular(np.diag(stds)))
    assert settings.covariance is not None
    with attach_key("covariance"):
        if scope.read_matrix(settings.covariance, *target.unknown_shapes).shape != (size, size):
            raise SpecError(f"the matrix has the wrong shape. Make it {size} x {size}, for all unknowns concatenated.")
        matrix = scope.read_array(settings.covariance, squeeze=False).reshape(size, size)
        covariance = from_covariance(matrix[np.ix_(free_indices, free_indices)])
        if not isinstance(covariance, CholeskyCovariance):
            raise SpecError("the matrix is singular, so the chains could not reach every point. Add to its diagonal.")
    return SpecifiedProposal(mean, covariance.lower)
