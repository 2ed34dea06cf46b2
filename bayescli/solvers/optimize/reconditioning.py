"""A change of basis for a mode whose Hessian is singular to rounding although the mode is unique.

A regression on Unix times is a typical case. Its Jacobian's condition number is about 1e9, so the Hessian's is 1e18,
and Newton's method cannot see the weak direction. Along the Hessian's principal axes, the cancellation takes place in
the Jacobian, before it is squared.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayescli.core.arrays import EPSILON, Array
from bayescli.graph import make_constant, make_variable
from bayescli.graph.products import matmul
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.levenberg_marquardt import find_active_bounds
from bayescli.solvers.optimize.mode import Mode, RefinedModes, compute_mode_tolerance
from bayescli.solvers.optimize.smoothing import SmoothingHomotopy

# Below this eigenvalue of the Hessian, scaled to a unit diagonal, its inverse keeps fewer than five digits.
_MIN_CURVATURE = 1e-11
# Below this singular value of the Jacobian, scaled to unit columns, a direction is flat to rounding.
_MIN_SINGULAR_VALUE = 1e-12
# Central differences of a black box err by its relative error**(2/3). A singular value must exceed this multiple.
_DIFFERENCE_ERROR_MARGIN = 100


def refine_ill_conditioned_mode(
    objective: Objective, modes: RefinedModes, refine: Callable[[Objective, Array], RefinedModes]
) -> RefinedModes:
    """Return `modes` with the best one found again in a better basis, if it needs that and proves to be unique.

    `refine` finds the modes of an objective from one start.
    """
    mode = modes.modes[0]
    if not _is_ill_conditioned(mode):
        return modes
    if modes.is_nonsmooth:
        # The curvature across a nonsmooth point is arbitrary, and would hide that of the other terms.
        mode = Mode(SmoothingHomotopy(objective).smooth(mode.point), mode.point)
    origin = np.zeros(len(mode.axes))
    curvatures = _change_basis(mode.objective, mode).compute_hessians(origin[None], exact=False)[0].diagonal()
    if not _are_resolved(mode, mode.axes / np.sqrt(abs(curvatures))[:, None]):
        return modes
    refined = refine(_change_basis(objective, mode), origin)
    refined_mode = refined.modes[0]
    if refined_mode.flat_axis_mask.any() or not refined.newton_decrement < compute_mode_tolerance(
        refined_mode.objective_error
    ):
        return modes
    best = refined_mode.map_to_original_basis(mode, objective)
    (gradient,) = objective.evaluate_with_gradients(best.point[None])[1]
    keeps_active_bounds = np.array_equal(~find_active_bounds(objective, best.point, gradient), mode.free_mask)
    if not (keeps_active_bounds and objective.contains(best.point[None])[0] and _are_resolved(mode, best.axes)):
        return modes
    iteration_count = modes.iteration_count + refined.iteration_count
    return replace(
        modes, modes=[best, *modes.modes[1:]], iteration_count=iteration_count, is_nonsmooth=refined.is_nonsmooth
    )


def _is_ill_conditioned(mode: Mode) -> bool:
    objective = mode.objective
    # The new coordinates have no bounds, and a user's model must not be called outside the original ones.
    if objective.uses_black_box and (objective.is_bounded or not objective.numerical_error.black_boxes):
        return False
    return len(mode.axes) > 1 and abs(mode.curvatures).min() < _MIN_CURVATURE


def _change_basis(objective: Objective, mode: Mode) -> Objective:
    """Return `objective` as a function of z, where x = mode.point + z @ mode.axes."""
    z = make_variable((len(mode.axes),))
    x = matmul(make_constant(mode.axes.T), z) + mode.point
    terms = [term.substitute({objective.x: x}) for term in objective.terms]
    return Objective(terms, z, np.full(z.size, -np.inf), np.full(z.size, np.inf))


def _are_resolved(mode: Mode, axes: Array) -> bool:
    """Return whether the Jacobian's error is small along these axes, each of which is one std long."""
    errors = [
        _DIFFERENCE_ERROR_MARGIN * max(black_box.relative_error, EPSILON) ** (2 / 3)
        for black_box in mode.objective.numerical_error.black_boxes
    ]
    lengths = np.linalg.norm(axes[:, mode.free_mask] * mode.scales, axis=1)
    return bool(np.all(lengths * max([_MIN_SINGULAR_VALUE, *errors]) < 1))
