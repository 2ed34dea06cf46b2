"""The initialisation of chains where no dense multistart search is possible: for a field, or at a nonsmooth mode."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array
from bayescli.inference.applicability import MAX_MULTISTART_SIZE
from bayescli.inference.modes.basin_search import BasinSearch, has_only_linear_arguments
from bayescli.inference.modes.heavy_tails import DescentResult
from bayescli.inference.sampling.initial_metric import (
    find_approximate_basins,
    find_conditional_basins,
    fit_diagonal_gaussian,
    fit_low_rank_scale,
)
from bayescli.inference.sampling.laplace_mixture import LINEARISATION_STEP
from bayescli.inference.sampling.parameterisation import SamplingTarget
from bayescli.inference.sampling.records import Initialisation, ModeFindings
from bayescli.inference.summaries.checks import compute_misfits
from bayescli.linalg.triangular import LowerTriangular
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.scale_matrices import DiagonalScale, ScaleMatrix
from bayescli.solvers.optimize.starts import find_feasible_start, iter_gaussian_priors

# Tests the propriety of the posterior from a point inside the bounds, given the stds and any misfits there.
type PointCheck = Callable[[Array, Array, list[float] | None], ModeFindings]

# The weights of the other basins relative to the best. Their masses are too crude to use. Chains start in each
# significant basin, and only jumps visit the others, in case the scales make one of them significant.
SIGNIFICANT_WEIGHT = 0.5
NEGLIGIBLE_WEIGHT = 0.05
# The stds of a large field are estimated from this many draws.
STD_DRAW_COUNT = 8
# Initial stds in logs and logits are clipped to this range.
TRANSFORMED_STD_BOUNDS = 1e-12, 1


def initialise_by_splitting(
    target: SamplingTarget, transformed_mask: Array, scale_mask: Array, check_point: PointCheck
) -> Initialisation:
    """Start at a nonsmooth mode, which has no Laplace approximation, with the widths of a similar Gaussian."""
    task = target.task
    objective = target.bounded_objective
    target.unconstrain_elements(transformed_mask)
    start = find_feasible_start(objective, task.posterior.coordinates.start)
    basins = find_approximate_basins(task, objective, start, scale_mask)
    weights, conditional_modes = _list_components(basins)
    modes = np.tile(start, (weights.size, 1))
    modes[:, ~scale_mask] = conditional_modes
    means, stds = np.swapaxes([fit_diagonal_gaussian(task, objective, mode) for mode in modes], 0, 1)
    centre = means[0]
    findings = check_point(centre, stds[0], compute_misfits(task, modes[0]))
    findings = replace(findings, has_unlisted_modes=basins.has_unlisted_modes)
    transform = target.transform
    if transform:
        shifted_means = transform.from_declared(means + LINEARISATION_STEP * stds)
        means = transform.from_declared(means)
        transformed_stds = np.clip(1 / LINEARISATION_STEP * abs(shifted_means - means), *TRANSFORMED_STD_BOUNDS)
        stds = np.where(transformed_mask, transformed_stds, stds)
    # A triangular matrix lets warm-up learn a dense metric.
    scale_matrices: list[ScaleMatrix] = [
        LowerTriangular(np.diag(row)) if row.size <= MAX_MULTISTART_SIZE else DiagonalScale(row) for row in stds
    ]
    return Initialisation(transformed_mask, Mixture(weights, means, scale_matrices), centre, findings)


def initialise_without_search(
    target: SamplingTarget, transformed_mask: Array, scale_mask: Array, fits_metric: bool, check_point: PointCheck
) -> Initialisation:
    """Start at the minima of Newton-CG descents with the scales fixed.

    With `fits_metric`, each gets a low-rank update of the prior. Otherwise the chains have the widths of the prior, and
    start at its centre unless there are several minima.
    """
    task = target.task
    objective = target.bounded_objective
    coordinates = task.posterior.scale_coordinates if target.collapsed else task.posterior.coordinates
    target.unconstrain_elements(transformed_mask)
    start = find_feasible_start(objective, coordinates.start)
    mean = target.transform.from_declared(start[None])[0] if target.transform else start
    prior_stds = np.full(mean.size, np.nan)
    for term, indices in iter_gaussian_priors(objective):
        if term.covariance.has_known_rank and term.covariance.is_proper:
            prior_stds[indices] = term.scale * np.sqrt(term.covariance.compute_variances())
    prior_stds[transformed_mask] = np.nan
    mixture = Mixture.from_gaussian(mean, DiagonalScale(np.nan_to_num(prior_stds, nan=1)))
    has_unlisted_modes = False
    if fits_metric or not (scale_mask.all() or has_only_linear_arguments(objective, scale_mask, start)):
        basins = find_conditional_basins(task, target.objective, mean, scale_mask)
        has_unlisted_modes = basins.has_unlisted_modes
        weights, modes = _list_components(basins)
        if fits_metric or weights.size > 1:
            scale_matrices = [
                fit_low_rank_scale(task, target.objective, mode, prior_stds, scale_mask) for mode in modes
            ]
            mixture = Mixture(weights, modes, scale_matrices)
    mean = mixture.means[0]
    scale_matrix = mixture.scale_matrices[0]
    offsets = scale_matrix.matvec(task.create_rng("stds").standard_normal((STD_DRAW_COUNT, mean.size)))
    points = target.to_bounded(np.vstack([mean, mean + LINEARISATION_STEP * offsets]))
    centre = points[0]
    findings = check_point(centre, points[1:].std(axis=0) / LINEARISATION_STEP, None)
    return Initialisation(transformed_mask, mixture, centre, replace(findings, has_unlisted_modes=has_unlisted_modes))


def _list_components[T: DescentResult](basins: BasinSearch[T]) -> tuple[Array, Array]:
    """Return the weight and the point of a mixture component for each basin, the best first."""
    points = np.array([basins.best.point, *basins.significant_points, *basins.negligible_points])
    counts = [1, len(basins.significant_points), len(basins.negligible_points)]
    return np.repeat([1, SIGNIFICANT_WEIGHT, NEGLIGIBLE_WEIGHT], counts), points
