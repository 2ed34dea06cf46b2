"""The normalising constant of a product of Gaussian priors, as a graph of the stds of its factors.

The precisions of two groups of factors have a common eigenbasis, in which the integral is a product over the axes.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.distributions.terms import GaussianTerm
from bayescli.graph import Node, make_constant
from bayescli.graph.elementwise import log
from bayescli.graph.linear import reduce_sum
from bayescli.posterior.posterior import Posterior
from bayescli.problem import Prior, Problem

# Elements. The eigenbasis of a larger product takes more than a few seconds.
_MAX_PRODUCT_SIZE = 1500
# The factors without an `auto` std form one group, and each other factor forms its own.
_MAX_GROUP_COUNT = 2
# A direction is left free by every factor if its singular value is below this fraction of the largest.
_NULL_SPACE_TOLERANCE = 1e-12


def list_prior_products(problem: Problem) -> list[list[Prior]]:
    """Return the factors of each list of several priors that has a hyperparameter."""
    factors_by_names: dict[tuple[str, ...], list[Prior]] = {}
    for prior in problem.priors:
        factors_by_names.setdefault(prior.names, []).append(prior)
    return [
        factors
        for factors in factors_by_names.values()
        if len(factors) > 1 and any(factor.term.hyperparameters for factor in factors)
    ]


def can_normalise_product(problem: Problem, factors: list[Prior]) -> bool:
    """Return whether `build_product_normaliser` applies to `factors`."""
    if not any(problem.unknowns[name].has_free_elements for name in factors[0].names):
        return False
    terms = [factor.term for factor in factors]
    group_count = len({term.key if term.hyperparameters else () for term in terms})
    return group_count <= _MAX_GROUP_COUNT and all(
        isinstance(term, GaussianTerm)
        and term.node.size <= _MAX_PRODUCT_SIZE
        and not (term.length_hyperparameter or term.has_unknown_settings)
        and term.covariance.can_whiten
        for term in terms
    )


def build_product_normaliser(problem: Problem, factors: list[Prior], stds: Mapping[Prior, tuple[Node, float]]) -> Node:
    """Return the log of the integral of the product of the densities `factors`, up to a constant and without bounds.

    `stds` has the graph and a typical value of each `auto` std. Each density includes the power of its own std.
    """
    typical_factors = []
    for factor in factors:
        term = factor.term
        typical_factors.append(replace(factor, term=term.with_scale(stds[factor][1])) if factor in stds else factor)
    unknowns = {name: problem.unknowns[name] for name in factors[0].names}
    blocks = Posterior(Problem(unknowns, [], typical_factors, problem.order), with_prior=True).linear_system.priors
    # The factor on each precision, relative to that at the typical std.
    weights = [(stds[factor][1] / stds[factor][0]) ** 2 if factor in stds else make_constant(1.0) for factor in factors]
    first_auto_index = next(index for index, factor in enumerate(factors) if factor in stds)
    images, residuals = _diagonalise_factors(
        [block.build_whitened_matrix() for block in blocks],
        [block.whiten(block.target) for block in blocks],
        first_auto_index,
    )
    precisions = make_constant(0.0)
    gradients = make_constant(0.0)
    normaliser = make_constant(0.0)
    for block, weight, image, residual in zip(blocks, weights, images, residuals, strict=True):
        precisions = precisions + weight * compute_squared_norms(image.T)
        gradients = gradients + weight * (residual @ image)
        normaliser = normaliser + (block.covariance.rank * log(weight) - weight * float(residual @ residual)) / 2
    return normaliser + reduce_sum(gradients**2 / precisions - log(precisions)) / 2


def _diagonalise_factors(matrices: list[Array], targets: list[Array], index: int) -> tuple[list[Array], list[Array]]:
    """Return the whitened `matrices` in a basis in which their stack and the one at `index` have orthogonal columns.

    Also return the residual of each of `targets` at the mode of the product, which is the origin of that basis.
    """
    stacked = np.vstack(matrices)
    left_vectors, singular_values, _ = np.linalg.svd(stacked / np.linalg.norm(stacked, axis=0), full_matrices=False)
    basis = left_vectors[:, singular_values > _NULL_SPACE_TOLERANCE * singular_values[0]]
    target = np.concatenate(targets)
    boundaries = np.cumsum([len(matrix) for matrix in matrices])[:-1]
    images = np.split(basis, boundaries)
    rotation = np.linalg.eigh(images[index].T @ images[index])[1]
    return [image @ rotation for image in images], np.split(target - basis @ (target @ basis), boundaries)
