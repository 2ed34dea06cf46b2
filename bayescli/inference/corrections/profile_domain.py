"""Reformulations of a likelihood that let a descent move along the edge of its domain, where it is undefined."""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.poisson import PoissonPotential
from bayescli.distributions.terms import EnergyTerm, GaussianTerm, Term
from bayescli.graph.elementwise import less, where
from bayescli.graph.linear import flatten, reduce_sum, take
from bayescli.posterior.objective import Objective

# In stds. A coordinate is tested at this distance on each side of 0, with the others shifted by each of these amounts.
_EDGE_DISTANCE = 1e-9
_PROBE_SHIFTS = np.array([0, 0.3, -0.3])
# In counts. The width of the penalty on a negative Poisson mean, which then errs by about its square.
_NEGATIVE_MEAN_WIDTH = 0.003


def add_implicit_bounds(objective: Objective, point: Array, stds: Array) -> Objective:
    """Return `objective` with a lower bound of 0 on each coordinate for which it is defined only above 0."""
    indices = np.flatnonzero((objective.lower < 0) & (point >= 0))
    if objective.is_quadratic or objective.uses_black_box or not indices.size:
        return objective
    origins = np.clip(point + np.outer(_PROBE_SHIFTS, stds), objective.lower, objective.upper)

    def find_defined(indices: Array, sign: int, origin: Array) -> Array:
        probes = np.where(np.arange(point.size) == indices[:, None], sign * _EDGE_DISTANCE * stds, origin)
        return np.isfinite(objective.evaluate(probes)) if indices.size else np.zeros(0, bool)

    for origin in origins:
        indices = indices[~find_defined(indices, -1, origin)]
    indices = indices[np.any([find_defined(indices, 1, origin) for origin in origins], axis=0)]
    if not indices.size:
        return objective
    lower = objective.lower.copy()
    lower[indices] = 0
    return Objective(objective.terms, objective.x, lower, objective.upper)


def relax_zero_counts(objective: Objective) -> Objective:
    """Return `objective` with a stiff penalty in place of the constraint that a Poisson mean is not negative.

    That constraint can be active only where the count is 0. Without such counts, the result is `objective` itself.
    """
    terms = [part for term in objective.terms for part in _relax_term(term)]
    if len(terms) == len(objective.terms):
        return objective
    return Objective(terms, objective.x, objective.lower, objective.upper)


def _relax_term(term: Term) -> list[Term]:
    potential = term.potential
    if not isinstance(potential, PoissonPotential) or potential.counts.all():
        return [term]
    counts = potential.counts.ravel()
    means = flatten(potential.argument)
    zero_means = take(means, np.flatnonzero(counts == 0))
    covariance = DiagonalCovariance(np.full(zero_means.size, _NEGATIVE_MEAN_WIDTH))
    terms: list[Term] = [
        EnergyTerm(reduce_sum(zero_means)),
        GaussianTerm(where(less(zero_means, 0), zero_means, 0), np.zeros(zero_means.size), covariance),
    ]
    if counts.any():
        indices = np.flatnonzero(counts)
        terms.append(EnergyTerm.from_potential(PoissonPotential(take(means, indices), counts[indices])))
    return terms
