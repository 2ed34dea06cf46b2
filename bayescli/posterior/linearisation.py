"""The linear-Gaussian approximation of a posterior at a point."""

from copy import copy
from dataclasses import replace

from bayescli.core.arrays import Array
from bayescli.distributions.terms import GaussianTerm, Normaliser, Term
from bayescli.posterior.hessian_operator import approximate_by_gaussian
from bayescli.posterior.posterior import Posterior


def linearise_posterior(
    posterior: Posterior, point: Array, force_convex: bool = False, is_mode: bool = True
) -> Posterior | None:
    """Return a copy of `posterior` with its model linearised and each energy replaced by a quadratic at `point`.

    Return None if an energy couples its elements, or if it is not convex at `point` and `force_convex` is false.
    `is_mode` says that `point` is the mode and that no bound is active. Only there is Newton's quadratic used for a
    Poisson term, since elsewhere its minimum is far from the data.
    """

    def fit_quadratics(terms: list[Term]) -> list[Term] | None:
        gaussian_terms: list[Term] = []
        for term in terms:
            if isinstance(term, GaussianTerm):
                gaussian_terms.append(term)
                continue
            has_boundary = term.potential is not None and term.potential.has_nonnegative_domain
            use_upper_bound = not is_mode if has_boundary else force_convex
            bounds = (posterior.lower, posterior.upper) if force_convex else None
            quadratic = approximate_by_gaussian(term, posterior.x, point, use_upper_bound, bounds)
            if quadratic:
                gaussian_terms.append(quadratic)
            # Far from the bounds, the mass of a truncated prior is constant and has no quadratic.
            elif not (force_convex and isinstance(term, Normaliser)):
                return None
        return gaussian_terms

    likelihood = fit_quadratics(posterior.likelihood)
    if likelihood is None:
        return None
    priors = fit_quadratics(posterior.priors)
    if priors is None:
        return None
    approximation = copy(posterior)
    approximation.likelihood = likelihood
    approximation.priors = priors
    # The linearised system is for the step from `point`, so its targets are shifted back to the coordinates.
    step_system = approximation.linearise(point)
    blocks = [replace(block, target=block.target + block.matrix.matvec(point)) for block in step_system.terms]
    approximation.linear_system = step_system.with_terms(blocks)
    return approximation
