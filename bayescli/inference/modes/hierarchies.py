"""The modes of a hierarchical posterior, whose joint density peaks in a funnel and cannot be searched directly."""

from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.terms import GaussianTerm, has_nonsmooth_potential
from bayescli.inference.modes.multistart import (
    add_implicit_scale_bounds,
    find_marginal_scale_mode,
    fix_scales,
    may_have_several_modes,
    search_conditional_modes,
)
from bayescli.inference.task import Task
from bayescli.posterior.objective import Objective
from bayescli.posterior.posterior import Posterior
from bayescli.posterior.unbounded import UnconstrainingTransform
from bayescli.solvers.optimize.levenberg_marquardt import LevenbergMarquardt
from bayescli.solvers.optimize.marginal import find_marginal_mode
from bayescli.solvers.optimize.mode import Mode, RefinedModes
from bayescli.solvers.optimize.multistart import Monitor
from bayescli.solvers.optimize.starts import fill_start

# A mode that the fitted scales suppress may be probable at scales of its own. It is sought where the logs of all scales
# are greater by this amount, and up to this many such modes get their own scales.
_LOG_SCALE_INCREASE = 3.0
_MAX_RESCALED_MODE_COUNT = 6
# Given the scales, a change of parameterisation is linear unless a mean is unknown, so few iterations are needed.
_MAX_CONVERSION_ITERATIONS = 30


def find_hierarchical_modes(task: Task) -> RefinedModes:
    """Return a point for each mode of the unknowns other than the scales, with the logs of the scales at their mode.

    The points are not modes of the joint density.
    """
    objective = task.posterior.objective
    is_scale = task.posterior.coordinates.get_mask(task.posterior.problem.hyperparameter_names)
    centre = _find_centre(task, is_scale)
    modes = [Mode(objective, centre)]
    if not may_have_several_modes(fix_scales(objective, is_scale, centre)):
        return RefinedModes(modes, 0, is_nonsmooth=False)
    points, search = search_conditional_modes(task, objective, is_scale, centre)
    for point in points:
        _add_if_distinct(modes, point)

    bounded = add_implicit_scale_bounds(objective, centre, is_scale)
    transform = UnconstrainingTransform(bounded, is_scale)
    (widened_centre,) = transform.to_declared(transform.from_declared(centre[None]) + _LOG_SCALE_INCREASE * is_scale)
    if len(points) < _MAX_RESCALED_MODE_COUNT and np.isfinite(objective.evaluate(widened_centre[None])[0]):
        widened_points, _ = search_conditional_modes(task, objective, is_scale, widened_centre)
        if len(points) < len(widened_points) <= _MAX_RESCALED_MODE_COUNT:
            for start in widened_points:
                _add_if_distinct(modes, _refit_scales(task, start))
    return replace(search, modes=modes)


def _find_centre(task: Task, is_scale: Array) -> Array:
    """Return a point with typical scales, and with the other unknowns at their conditional mode."""
    posterior = task.posterior
    objective = posterior.objective
    is_bounded = np.isfinite([objective.lower, objective.upper])[:, ~is_scale].any()
    are_tuned = posterior.problem.hyperparameter_names == posterior.problem.promoted_names
    # At a bound or a nonsmooth point the Laplace approximation of the marginal density can increase without limit.
    if are_tuned and (is_bounded or has_nonsmooth_potential(posterior.problem.terms)):
        start = fill_start(objective, posterior.coordinates.start)
        return search_conditional_modes(task, objective, is_scale, start)[0][0]
    return find_marginal_scale_mode(task, of_log_scales=True)[0]


def _refit_scales(task: Task, start: Array) -> Array:
    """Return the point in the basin of `start` at which the logs of the scales are at their marginal mode.

    The search uses the centred parameterisation, in which a change of scale does not move the point out of its basin.
    """
    centred_task = task.with_joint_posterior()
    centred = centred_task.posterior
    if centred.size != start.size:
        return start
    point = _convert_point(task, start, centred)
    is_scale = centred.coordinates.get_mask(centred.problem.hyperparameter_names)
    objective = add_implicit_scale_bounds(centred.objective, point, is_scale)
    monitor = Monitor(task.context.progress, centred_task.record_point)
    point, _ = find_marginal_mode(objective, is_scale, point, monitor, in_unbounded_coordinates=True)
    return _convert_point(centred_task, point, task.posterior)


def _convert_point(source: Task, point: Array, posterior: Posterior) -> Array:
    """Return the coordinates of `posterior` that give the unknowns their values at `point` of `source`."""
    values = source.evaluate(source.posterior.unknown_vector, point)
    term = GaussianTerm(posterior.unknown_vector, values, DiagonalCovariance(np.where(values, abs(values), 1)))
    objective = Objective([term], posterior.x, posterior.lower, posterior.upper)
    is_scale = posterior.coordinates.get_mask(posterior.problem.hyperparameter_names)
    descent = LevenbergMarquardt(objective, point[None], use_exact_hessian=False, tolerance=0, fixed_mask=is_scale)
    return descent.run(_MAX_CONVERSION_ITERATIONS).points[0]


def _add_if_distinct(modes: list[Mode], point: Array) -> None:
    """Append the mode at `point` to `modes`, unless it is within one std of one of them in every element."""
    if all((abs(point - mode.point) > mode.stds).any() for mode in modes):
        modes.append(Mode(modes[0].objective, point))
