"""The variance of a large field in a problem with a few other unknowns, such as a background level.

Those unknowns correlate all elements of the field with each other. By the law of total variance, the field's variance
is its conditional variance, which has the structure that fast solvers need, plus a low-rank contribution.
"""

from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array, build_identity_rows, compute_squared_norms
from bayescli.geometry.grid import Grid
from bayescli.graph import find_variables, make_constant, make_variable, substitute
from bayescli.graph.linear import reshape
from bayescli.inference.task import Task
from bayescli.linalg.jacobian import linearise
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.posterior.system import MAX_FLAT_PRIOR_SIZE, LinearGaussianSystem
from bayescli.solvers.gaussian.base import GaussianPosterior


def build_conditional_system(task: Task, system: LinearGaussianSystem, name: str) -> LinearGaussianSystem | None:
    """Return the part of `system` for the unknown `name` with the others fixed, or None unless those are few.

    Its targets are zero, since only its covariance is needed.
    """
    problem = task.posterior.problem
    if name not in problem.unknowns:
        return None
    field = problem.unknowns[name].node
    if not 0 < system.size - field.size <= MAX_FLAT_PRIOR_SIZE:
        return None
    field_vector = make_variable((field.size,))
    declared_nodes = {term.key: term.node for term in problem.terms}
    replacements = {unknown.node: make_constant(np.ones(unknown.node.shape)) for unknown in problem.unknowns.values()}
    replacements[field] = reshape(field_vector, field.shape)
    likelihood: list[ResidualBlock] = []
    priors: list[ResidualBlock] = []
    for term, block in zip(task.posterior.gaussian_terms, system.terms, strict=True):
        (node,) = substitute([declared_nodes[term.key]], replacements)
        # The sizes differ for a quadratic energy that was converted into a Gaussian term.
        if node.size != block.target.size:
            return None
        if not find_variables(node):
            continue
        _, matrix = linearise(node, field_vector, np.zeros(field.size))
        field_block = replace(block, matrix=matrix, target=np.zeros(node.size))
        if block in system.likelihood:
            likelihood.append(field_block)
        else:
            priors.append(field_block)
    return LinearGaussianSystem(likelihood, priors, field.size, [Grid.with_unit_cells(field.shape)])


def compute_explained_variances(gaussian: GaussianPosterior, field_indices: Array) -> Array:
    """Return the variance that the other coordinates o add to those at `field_indices`: diag(C_fo C_oo^-1 C_of)."""
    other_indices = np.setdiff1d(np.arange(gaussian.mean.size), field_indices)
    covariance_rows = gaussian.apply_covariance(build_identity_rows(other_indices, gaussian.mean.size))
    other_factor = np.linalg.cholesky(covariance_rows[:, other_indices])
    return compute_squared_norms(np.linalg.solve(other_factor, covariance_rows[:, field_indices]).T)
