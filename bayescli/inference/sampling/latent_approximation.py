"""The approximation from which the chains of a latent Gaussian model with an unknown length start.

The general search differentiates the kernel's Cholesky factor twice by finite differences, which is slow, and gives
only rounding error for a smooth kernel. Here a trial value of the hyperparameters costs one factorisation and no
derivative, since its conditional mode is predicted from fixed pseudo-data.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bayescli.core.arrays import Array
from bayescli.inference.modes.multistart import (
    choose_scale_start,
    fix_scales,
    may_have_several_modes,
    search_conditional_modes,
)
from bayescli.inference.sampling.laplace_mixture import CAUCHY_FRACTION, LINEARISATION_STEP, MIN_RELATIVE_MASS
from bayescli.inference.sampling.parameterisation import SamplingTarget
from bayescli.posterior.latent_gaussian import LatentGaussianModel, PseudoData
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.scale_matrices import ScaleMatrix, factorise_gram, to_diagonal_scale
from bayescli.solvers.optimize.finite_difference_newton import minimise_by_differences
from bayescli.solvers.optimize.mode import RefinedModes
from bayescli.solvers.optimize.multistart import Monitor, run_multistart

# The pseudo-data are refitted at most this often, until a search lowers the energy by less than this.
_MAX_ROUND_COUNT = 8
_MIN_ENERGY_DECREASE = 1.0
# A descent to a conditional mode ends when a step lowers the energy by less than this.
_DESCENT_TOLERANCE = 0.01
# The least curvature of the marginal energy in the logs of the hyperparameters, which is a std of 1.
_MIN_CURVATURE = 1.0


@dataclass(frozen=True)
class LatentApproximation:
    """A mixture with one component for each conditional mode, the heaviest first."""

    mixture: Mixture
    # The search for those modes.
    search: RefinedModes
    # The mean and the stds of the first component, in the untransformed coordinates.
    centre: Array
    stds: Array


def approximate_latent_posterior(target: SamplingTarget, model: LatentGaussianModel) -> LatentApproximation | None:
    """Return the approximation in the coordinates of the chains, or None if the density is zero at the start."""
    task = target.task
    objective = target.bounded_objective
    mask = model.hyperparameter_mask
    located = _locate_hyperparameters(target, model)
    if located is None:
        return None
    centre, hessian = located
    points = centre[None]
    search = RefinedModes([], 0, is_nonsmooth=False)
    if may_have_several_modes(fix_scales(objective, mask, centre)):
        points, search = search_conditional_modes(task, objective, mask, centre)
    curvatures, directions = np.linalg.eigh(np.where(np.isfinite(hessian), hessian, 0))
    axes = (directions / np.sqrt(np.maximum(curvatures, _MIN_CURVATURE))).T
    components = [_fit_component(model, point, axes) for point in target.from_bounded(points)]
    components.sort(key=lambda component: component[0])
    energies, means, scale_matrices = zip(*components, strict=True)
    masses = np.exp(energies[0] - np.array(energies))
    count = np.count_nonzero(masses >= MIN_RELATIVE_MASS)
    if not count:
        return None
    mixture = Mixture(np.sqrt(masses[:count]), np.array(means[:count]), list(scale_matrices[:count]), CAUCHY_FRACTION)
    offsets = LINEARISATION_STEP * to_diagonal_scale(scale_matrices[0]).stds
    centre, shifted = target.to_bounded(np.array([means[0], means[0] + offsets]))
    return LatentApproximation(mixture, search, centre, abs(shifted - centre) / LINEARISATION_STEP)


def _locate_hyperparameters(target: SamplingTarget, model: LatentGaussianModel) -> tuple[Array, Array] | None:
    """Return a point of `target.bounded_objective` near the marginal mode, and the Hessian of the marginal energy."""
    task = target.task
    objective = target.bounded_objective
    coordinates = task.posterior.coordinates
    mask = model.hyperparameter_mask
    monitor = Monitor(task.context.progress, task.record_point)
    is_scale = coordinates.get_mask(task.posterior.problem.hyperparameter_names)
    point = choose_scale_start(objective, coordinates.start, is_scale)
    if not np.isfinite(objective.evaluate(point[None])[0]):
        return None
    for round_index in range(_MAX_ROUND_COUNT):
        descent = run_multistart(fix_scales(objective, mask, point), point[None, ~mask], monitor, _DESCENT_TOLERANCE)
        point[~mask] = descent.points[0]
        unconstrained = target.from_bounded(point[None])
        data = model.fit_pseudo_data(unconstrained)
        compute_energy = partial(_compute_marginal_energy, model, data)
        start = unconstrained[0, mask]
        minimum = minimise_by_differences(compute_energy, start, np.full(start.size, not round_index), is_noisy=True)
        if not np.isfinite(minimum.value):
            return None
        conditionals = model.condition(minimum.point[None], data)
        point = target.to_bounded(model.to_points(conditionals, np.zeros((1, model.latent_size))))[0]
        if compute_energy(start) - minimum.value < _MIN_ENERGY_DECREASE:
            break
    return point, minimum.hessian


def _compute_marginal_energy(model: LatentGaussianModel, data: PseudoData, hyperparameters: Array) -> float:
    """Return the Laplace approximation of the marginal energy, at the conditional mode that `data` predict."""
    conditionals = model.condition(hyperparameters[None], data)
    return float(model.evaluate(conditionals, data, np.zeros((1, model.latent_size)))[0][0])


def _fit_component(model: LatentGaussianModel, point: Array, axes: Array) -> tuple[float, Array, ScaleMatrix]:
    """Return the marginal energy, the mean and the scale matrix of the Gaussian at a conditional mode `point`.

    The rows of `axes` are the principal axes of the hyperparameters, each one std long.
    """
    mask = model.hyperparameter_mask
    data = model.fit_pseudo_data(point[None])
    conditionals = model.condition(point[mask] + np.vstack([np.zeros(len(axes)), axes, -axes]), data)
    means = model.to_points(conditionals, np.zeros(conditionals.mean.shape))
    forward, backward = np.split(means[1:], 2)
    latent_axes = np.zeros((model.latent_size, point.size))
    latent_axes[:, ~mask] = conditionals.factor[0].T
    scale_matrix = factorise_gram(np.vstack([np.nan_to_num(forward - backward) / 2, latent_axes]))
    return _compute_marginal_energy(model, data, point[mask]), point, scale_matrix
