"""Gaussian approximations that shape the first proposals for a field, where no dense mode search is possible."""

from functools import partial

import numpy as np

from bayescli.core.arrays import Array, build_identity_rows, iter_slices
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.terms import GaussianTerm, Term
from bayescli.graph import Program
from bayescli.inference.modes.basin_search import BasinSearch, estimate_splitting_cost, search_basins
from bayescli.inference.modes.matrix_free import find_basins
from bayescli.inference.task import Task
from bayescli.linalg.low_rank import find_dominant_subspace
from bayescli.linalg.triangular import LowerTriangular
from bayescli.posterior.hessian_operator import HessianOperator
from bayescli.posterior.objective import Objective
from bayescli.solvers.mcmc.scale_matrices import DiagonalScale, LowRankScale, ScaleMatrix
from bayescli.solvers.optimize.composite import CompositeMinimiser
from bayescli.solvers.optimize.multistart import Monitor
from bayescli.solvers.optimize.newton_cg import NewtonCG

# The modes only start the chains, so the Newton descent and the splitting method stop at these loose tolerances.
DESCENT_TOLERANCE = 0.1
SPLITTING_TOLERANCE = 3e-3
# A direction whose prior precision the data raise by less than this fraction is left to the prior.
MIN_EIGENVALUE = 0.1
# The rank of the update is bounded by this, and by this number of stored elements.
MAX_RANK = 1000
MAX_BASIS_ELEMENTS = 3e7
# Up to this many elements without a Gaussian prior seed the subspace, so that their widths are measured.
MAX_SEED_COUNT = 50
# An eigenvector is retained if it has this component along a seed.
MIN_SEED_COMPONENT = 0.03
# If a larger eigenvalue than this remains outside the subspace, the diagonal of the Hessian is tried instead. Its own
# largest eigenvalue is estimated at this rank, and must be smaller by this factor.
MAX_REMAINING_EIGENVALUE = 1.0
DIAGONAL_TEST_RANK = 32
MIN_DIAGONAL_ADVANTAGE = 3
# The floor on the posterior precision over the prior's, for a direction of negative curvature.
MIN_RELATIVE_PRECISION = 1e-6


def find_conditional_basins(task: Task, objective: Objective, start: Array, scale_mask: Array) -> BasinSearch[NewtonCG]:
    """Search with the elements in `scale_mask` fixed at `start`, since the joint mode is no guide to a scale."""
    lower = np.where(scale_mask, start, objective.lower)
    upper = np.where(scale_mask, start, objective.upper)
    return find_basins(task, Objective(objective.terms, objective.x, lower, upper), start, DESCENT_TOLERANCE)


def fit_low_rank_scale(
    task: Task, objective: Objective, mode: Array, prior_stds: Array, scale_mask: Array
) -> ScaleMatrix:
    """Return the scale matrix of the Laplace approximation at `mode`, as a low-rank update of the prior.

    `prior_stds` is NaN for an element without a Gaussian prior.
    """
    hessian = HessianOperator(objective, mode)
    rng = task.create_rng("shape")
    size = prior_stds.size
    curvatures = hessian.estimate_diagonal(rng)
    conditional_stds = np.where(np.isfinite(curvatures) & (curvatures > 0), curvatures, 1) ** -0.5
    has_no_prior = np.isnan(prior_stds)
    stds = np.where(has_no_prior, conditional_stds, prior_stds)
    # The curvature is not finite at a cusp, such as that of sqrt(f) at 0. Warm-up then finds the widths.
    if not np.isfinite(curvatures.sum() + hessian.matvec(stds[None]).sum()):
        return DiagonalScale(np.minimum(stds, conditional_stds))

    def apply_data_hessian(rows: Array) -> Array:
        return stds * hessian.matvec(stds * rows) - rows

    def apply_normalised_hessian(rows: Array) -> Array:
        return conditional_stds * hessian.matvec(conditional_stds * rows)

    seeds = np.flatnonzero(has_no_prior | scale_mask if has_no_prior.sum() <= MAX_SEED_COUNT else scale_mask)
    max_rank = int(min(MAX_RANK, MAX_BASIS_ELEMENTS / size, size / 2))
    update = find_dominant_subspace(apply_data_hessian, build_identity_rows(seeds, size), MIN_EIGENVALUE, max_rank, rng)
    # Where the data inform nearly every element, the diagonal of the Hessian may be the better preconditioner.
    if update.max_remaining_eigenvalue > MAX_REMAINING_EIGENVALUE:
        test = find_dominant_subspace(
            apply_normalised_hessian, np.zeros((0, size)), MIN_EIGENVALUE, DIAGONAL_TEST_RANK, rng
        )
        max_eigenvalue = np.linalg.eigvalsh(test.projected_matrix)[-1]
        if MIN_DIAGONAL_ADVANTAGE * max_eigenvalue < 1 + update.max_remaining_eigenvalue:
            return DiagonalScale(conditional_stds)
    eigenvalues, eigenvectors = np.linalg.eigh(update.projected_matrix)
    involves_seed = (abs(eigenvectors.T @ update.basis[:, seeds]) > MIN_SEED_COMPONENT).any(axis=1)
    is_retained = (abs(eigenvalues) > MIN_EIGENVALUE / 2) | involves_seed | (eigenvalues == eigenvalues[-1])
    inner = LowerTriangular(np.diag(np.maximum(1 + eigenvalues[is_retained], MIN_RELATIVE_PRECISION) ** -0.5))
    return LowRankScale(stds, eigenvectors.T[is_retained] @ update.basis, inner)


def find_approximate_basins(
    task: Task, objective: Objective, start: Array, scale_mask: Array
) -> BasinSearch[CompositeMinimiser]:
    """Search by splitting over the elements outside `scale_mask`, with the others fixed at `start`."""
    monitor = Monitor(task.context.progress, task.record_point)
    conditional = objective.condition_on(scale_mask, start) if scale_mask.any() else objective
    all_domains = task.posterior.coordinates.get_domains(objective.size)
    spans = iter_slices(domain.size for domain in all_domains)
    domains = [domain for domain, span in zip(all_domains, spans, strict=True) if not scale_mask[span].all()]

    def minimise_from(point: Array) -> CompositeMinimiser:
        minimiser = CompositeMinimiser(conditional, point, domains, task.create_rng("shape"))
        minimiser.minimise(conditional, SPLITTING_TOLERANCE, monitor)
        return minimiser

    count_cost = partial(estimate_splitting_cost, conditional)
    return search_basins(task, conditional, domains, start[~scale_mask], minimise_from, count_cost)


def fit_diagonal_gaussian(task: Task, objective: Objective, mode: Array) -> tuple[Array, Array]:
    """Return a point near `mode` inside the bounds, and the approximate std of each element given the others."""
    terms = [_approximate_by_gaussian(term, objective, mode) for term in objective.terms]
    smooth_objective = Objective(terms, objective.x, objective.lower, objective.upper)
    curvatures = HessianOperator(smooth_objective, mode).estimate_diagonal(task.create_rng("shape"))
    # At an active bound the density decays exponentially, with a std that is the reciprocal of the gradient.
    is_on_bound = (mode <= objective.lower) | (mode >= objective.upper)
    gradient = objective.evaluate_with_gradients(mode[None])[1][0]
    curvatures += np.where(is_on_bound, np.nan_to_num(gradient**2), 0)
    stds = np.minimum(np.where(curvatures > 0, curvatures, 1) ** -0.5, (objective.upper - objective.lower) / 4)
    return np.clip(mode, objective.lower + stds, objective.upper - stds), stds


def _approximate_by_gaussian(term: Term, objective: Objective, mode: Array) -> Term:
    """Replace a nonsmooth potential of v by a Gaussian whose variance is 1 + |v| at `mode`."""
    if term.potential is None or term.potential.is_smooth:
        return term
    argument = term.potential.argument
    stds = np.sqrt(1 + abs(Program([objective.x], [argument])(mode)[0]))
    return GaussianTerm(argument, np.zeros(stds.size), DiagonalCovariance(stds))
