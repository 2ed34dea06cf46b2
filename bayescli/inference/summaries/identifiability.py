"""Directions in which no term of a large objective changes, found without a factorisation over all its elements.

Most priors leave at most a few known directions free, such as the level under total variation. Only those, and the
elements that have no such prior, need to be tested against the curvature.
"""

from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array, build_identity_rows, compute_squared_norms, iter_blocks
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.terms import GaussianTerm, Term
from bayescli.inference.summaries.checks import create_uniqueness_check
from bayescli.inference.task import Task
from bayescli.linalg.conjugate_gradients import solve_conjugate_gradients
from bayescli.linalg.factor import factorise_gram
from bayescli.posterior.hessian_operator import HessianOperator
from bayescli.posterior.objective import Objective
from bayescli.result import Check
from bayescli.solvers.optimize.levenberg_marquardt import find_active_bounds
from bayescli.solvers.optimize.starts import iter_gaussian_priors

# Relative to the elements' own curvature. Iterative solvers cannot locate a minimum along a weaker direction.
_MIN_CURVATURE = 1e-11
# A finite-difference model with the relative error e resolves a relative curvature of this multiple of e^(4/3).
_MODEL_ERROR_FACTOR = 100
# The curvature is formed as a matrix for up to this many directions, if they have up to this many elements in all.
MAX_DENSE_DIRECTION_COUNT = 2000
_MAX_DENSE_ELEMENTS = 8_000_000
# A direction's product with a black box costs calls of the model, so fewer are formed.
_MAX_BLACK_BOX_DIRECTION_COUNT = 100
# This many directions are formed however large the problem is.
_ALWAYS_DENSE_DIRECTION_COUNT = 10
# The iteration limit and the number of random probes of the iterative search.
_MAX_ITERATIONS = 500
_PROBE_COUNT = 2
# A probe's squared length in a flat direction is chi-squared with one degree of freedom, so rarely below this.
_MIN_PROJECTION = 1e-4
# An element takes part in a unit direction if its component is above this fraction of the largest.
_MIN_COMPONENT = 1e-4
# Up to this many flat directions are verified, at a distance of at least this many conditional stds.
_MAX_VERIFIED_COUNT = 8
_FAR_DISTANCE = 1e3


@dataclass
class FlatDirections:
    """The directions without curvature at a point."""

    count: int
    # Some of the directions, or combinations of them, shaped (direction, element).
    vectors: Array
    # The elements that change along them.
    element_mask: Array


def check_uniqueness(task: Task, point: Array) -> Check:
    """Return the check `unique` for the mode at `point`, with or without active bounds and nonsmooth terms."""
    flat = _find_flat_directions(task, point)
    return create_uniqueness_check(task, flat.count, flat.element_mask)


def find_improper_elements(task: Task, point: Array) -> Array:
    """Return the mask of the elements that change along an unbounded line of constant density through `point`."""
    objective = task.posterior.objective
    is_moved = np.zeros(point.size, bool)
    is_confined = np.isfinite(objective.upper - objective.lower)
    for vector in _find_flat_directions(task, point, is_confined).vectors[:_MAX_VERIFIED_COUNT]:
        # An infinite curvature, as at a pole of the density, scales its direction to zero.
        if not vector.any():
            continue
        # The curvature may vanish only at this point, or bounds may end the line on both sides.
        step = vector * max(_FAR_DISTANCE, abs(point[vector != 0]).max() / abs(vector).max())
        value, *far_values = objective.evaluate(point + np.outer([0, 1, -1], step))
        if np.isinf(value) or min(far_values) - value < 1:
            is_moved |= vector != 0
    return is_moved


def _find_flat_directions(task: Task, point: Array, is_fixed: Array | None = None) -> FlatDirections:
    """Return the directions without curvature at `point`.

    Elements without a prior are excluded where `is_fixed`, which by default marks those at an active bound.
    """
    full_objective = task.posterior.objective
    known_directions, has_prior, kernel_terms = _analyse_priors(task)
    flat = FlatDirections(0, np.zeros((0, point.size)), np.zeros(point.size, bool))
    if not len(known_directions) and has_prior.all():
        return flat
    terms = [term for term in full_objective.terms if term not in kernel_terms]
    objective = Objective(terms, full_objective.x, full_objective.lower, full_objective.upper)
    if is_fixed is None and not has_prior.all():
        is_fixed = find_active_bounds(objective, point, objective.evaluate_with_gradients(point[None])[1][0])
    indices = np.flatnonzero(~has_prior if is_fixed is None else ~has_prior & ~is_fixed)
    if not (len(known_directions) or indices.size):
        return flat
    squared_terms = [_replace_with_gaussian(term) for term in terms]
    hessian = HessianOperator(Objective(squared_terms, objective.x, objective.lower, objective.upper), point)
    rng = task.create_rng("flat directions")
    models = objective.numerical_error.black_boxes
    threshold = max([_MIN_CURVATURE, *(_MODEL_ERROR_FACTOR * model.relative_error ** (4 / 3) for model in models)])
    max_count = _MAX_BLACK_BOX_DIRECTION_COUNT if objective.uses_black_box else MAX_DENSE_DIRECTION_COUNT
    if indices.size <= min(max_count, max(_MAX_DENSE_ELEMENTS / point.size, _ALWAYS_DENSE_DIRECTION_COUNT)):
        directions = np.vstack([known_directions, build_identity_rows(indices, point.size)])
        return _search_subspace(hessian, directions, threshold, rng)
    if len(known_directions):
        flat = _search_subspace(hessian, known_directions, threshold, rng)
    return flat if flat.count else _search_iteratively(hessian, indices, point.size, threshold, rng)


def _analyse_priors(task: Task) -> tuple[Array, Array, list[Term]]:
    """Return the null directions of the priors as rows, the mask of the elements that they cover, and the kernel terms.

    Kernel priors determine their elements and are expensive to invert, so the test omits them.
    """
    posterior = task.posterior
    has_prior = np.zeros(posterior.size, bool)
    is_determined = np.zeros(posterior.size, bool)
    directions = []
    kernel_terms: list[Term] = []
    has_kernel = np.zeros(posterior.size, bool)
    for term, columns in iter_gaussian_priors(posterior.objective):
        null_space = term.covariance.get_null_space() if term.covariance.has_known_rank else None
        if null_space is None:
            continue
        has_prior[columns] = True
        if len(null_space):
            directions.append(np.zeros((len(null_space), posterior.size)))
            directions[-1][:, columns] = null_space
        else:
            is_determined[columns] = True
        if term.covariance.whitening_element_count:
            has_kernel[columns] = True
            kernel_terms.append(term)
    for prior_term in posterior.priors:
        if isinstance(prior_term, GaussianTerm):
            constrains_all_but_constant = prior_term.covariance.has_known_rank and prior_term.covariance.is_proper
        else:
            constrains_all_but_constant = bool(prior_term.potential or prior_term.direct_sampler)
        if not constrains_all_but_constant:
            continue
        for name in posterior.problem.get_prior_names(prior_term):
            elements = posterior.coordinates.get_mask([name])
            if (elements & ~has_prior).any():
                has_prior |= elements
                directions.append(elements[None].astype(float))
    candidates = np.vstack([np.zeros((0, posterior.size)), *directions])
    needs_test = candidates[:, ~is_determined].any(axis=1) & ~candidates[:, has_kernel].any(axis=1)
    return candidates[needs_test], has_prior, kernel_terms


def _replace_with_gaussian(term: Term) -> Term:
    """Return a Gaussian term that constrains the same directions as a nonsmooth, heavy-tailed or Poisson one."""
    if not term.potential:
        return term
    stds = term.potential.compute_typical_stds()
    return GaussianTerm(term.potential.argument, np.zeros(stds.size), DiagonalCovariance(stds))


def _search_subspace(
    hessian: HessianOperator, directions: Array, threshold: float, rng: np.random.Generator
) -> FlatDirections:
    """Return the flat combinations of the rows of `directions`, from the eigenvalues of the curvature among them."""
    count, size = directions.shape
    gram = np.vstack([hessian.matvec(directions[span]) @ directions.T for span in iter_blocks(count, size)])
    curvatures = abs(gram.diagonal())
    # A direction over many elements is compared with the same one under random signs, whose terms do not cancel.
    is_wide = np.count_nonzero(directions, axis=1) > 1
    if is_wide.any():
        randomised = directions[is_wide] * rng.choice([-1, 1], size)
        curvatures[is_wide] = np.maximum(curvatures[is_wide], abs(np.vecdot(randomised, hessian.matvec(randomised))))
    scales = np.sqrt(np.where(curvatures > 0, curvatures, 1))
    gram = np.nan_to_num(gram / np.outer(scales, scales))
    combinations = np.zeros((0, count))
    if gram.diagonal().min() < threshold or not factorise_gram(gram.copy()):
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        combinations = eigenvectors.T[abs(eigenvalues) < threshold]
    is_used = abs(combinations) > _MIN_COMPONENT * abs(combinations).max(axis=1, keepdims=True)
    vectors = (is_used * combinations / scales) @ directions
    return FlatDirections(len(vectors), vectors, np.asarray(vectors.any(axis=0)))


def _search_iteratively(
    hessian: HessianOperator, indices: Array, size: int, threshold: float, rng: np.random.Generator
) -> FlatDirections:
    """Return the flat directions among the elements at `indices`, from the error of a conjugate-gradient solve.

    Solving H z = H v recovers all of the random vector v except its part in the null space of H. The squared length
    of that part estimates the dimension. A null space can be missed where H is too ill-conditioned to be solved with.
    """
    curvatures = hessian.estimate_diagonal(rng)[indices]
    scales = np.sqrt(np.where(curvatures > 0, curvatures, 1))

    def embed(rows: Array) -> Array:
        vectors = np.zeros((len(rows), size))
        vectors[:, indices] = rows / scales
        return vectors

    def apply_hessian(rows: Array) -> Array:
        return hessian.matvec(embed(rows))[:, indices] / scales

    probes = rng.standard_normal((_PROBE_COUNT, indices.size))
    result = solve_conjugate_gradients(
        apply_hessian,
        lambda rows: rows,
        apply_hessian(probes),
        lambda _, energies, __: energies < threshold**2,
        _MAX_ITERATIONS,
    )
    remainders = probes - result.solution
    projections = compute_squared_norms(remainders)
    remainder_curvatures = abs(np.vecdot(remainders, apply_hessian(remainders)))
    is_flat = (projections > _MIN_PROJECTION) & (remainder_curvatures < threshold * projections)
    row_count = sum(block.covariance.whitened_size for block in hessian.blocks) if hessian.is_least_squares else size
    lower_bound = max(indices.size - row_count, int(np.sum(curvatures == 0)))
    if is_flat.any():
        remainders = remainders[is_flat]
        remainders[abs(remainders) < _MIN_COMPONENT * abs(remainders).max()] = 0
        count = max(round(projections.mean()), lower_bound, 1)
    elif lower_bound > 0:
        if np.any(curvatures == 0):
            remainders *= curvatures == 0
        count = lower_bound
    else:
        remainders = remainders[:0]
        count = 0
    vectors = embed(remainders)
    return FlatDirections(count, vectors, np.asarray(vectors.any(axis=0)))
