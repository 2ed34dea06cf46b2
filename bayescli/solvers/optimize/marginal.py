"""The marginal mode of a few scales, with the other unknowns integrated out by the Laplace approximation."""

from typing import override

import numpy as np

from bayescli.core.arrays import Array
from bayescli.posterior.objective import Objective
from bayescli.posterior.unbounded import UnconstrainingTransform
from bayescli.solvers.optimize.finite_difference_newton import HyperparameterMinimum, minimise_by_differences
from bayescli.solvers.optimize.levenberg_marquardt import LevenbergMarquardt, find_active_bounds
from bayescli.solvers.optimize.multistart import Monitor

# In energy. The conditional modes must be resolved to this, since their energies are differenced.
_MAX_RESOLUTION = 1e-10
# The tolerances and iteration limits of the two descents to each conditional mode.
_GAUSS_NEWTON_TOLERANCE = 1e-4
_MAX_GAUSS_NEWTON_ITERATIONS = 50
_NEWTON_TOLERANCE = 1e-13
_MAX_NEWTON_ITERATIONS = 30


class _ConditionalObjective(Objective):
    """A view of `joint` with the elements in `fixed_mask` fixed at their values in `point`.

    Unlike `Objective.condition_on` it compiles nothing, and it supports only what `LevenbergMarquardt` uses.
    """

    def __init__(self, joint: Objective, fixed_mask: Array, point: Array) -> None:
        self._joint = joint
        self._free_mask = ~fixed_mask
        self._point = point
        self.lower = joint.lower[self._free_mask]
        self.upper = joint.upper[self._free_mask]
        self.size = self.lower.size
        self.is_bounded = bool(np.isfinite([self.lower, self.upper]).any())
        self.is_quadratic = False
        self.uses_black_box = joint.uses_black_box
        self.resolution = min(joint.resolution, _MAX_RESOLUTION)
        self.numerical_error = joint.numerical_error

    def to_joint(self, points: Array) -> Array:
        """Return the rows of `points` with the fixed elements inserted."""
        joint_points = np.tile(self._point, (len(points), 1))
        joint_points[:, self._free_mask] = points
        return joint_points

    @override
    def evaluate(self, points: Array, ceilings: Array | float | None = None) -> Array:
        return self._joint.evaluate(self.to_joint(points), ceilings)

    @override
    def prefetch(self, points: Array) -> None:
        self._joint.prefetch(self.to_joint(points))

    @override
    def estimate_black_box_error(self, points: Array) -> Array:
        return self._joint.estimate_black_box_error(self.to_joint(points))

    @override
    def estimate_rounding_error(self, points: Array) -> Array:
        return self._joint.estimate_rounding_error(self.to_joint(points))

    @override
    def evaluate_with_gradients(self, points: Array) -> tuple[Array, Array]:
        values, gradients = self._joint.evaluate_with_gradients(self.to_joint(points))
        return values, gradients[:, self._free_mask]

    @override
    def compute_hessians(self, points: Array, exact: bool) -> Array:
        return self._joint.compute_hessians(self.to_joint(points), exact)[:, self._free_mask][:, :, self._free_mask]


def find_marginal_mode(
    objective: Objective, scale_mask: Array, start: Array, monitor: Monitor, in_unbounded_coordinates: bool = False
) -> tuple[Array, HyperparameterMinimum]:
    """Return the point with the scales at their marginal mode and the rest at its conditional mode, and the search.

    `scale_mask` marks the scales among the coordinates. The search always runs over their logs or logits. With
    `in_unbounded_coordinates`, the mode is that of the density of those, which includes the Jacobian.
    """
    transform = UnconstrainingTransform(objective, scale_mask)
    unbounded_start = transform.from_declared(start[None])[0]
    best_energy = np.inf
    best_point = start

    def compute_marginal_energy(unbounded_scales: Array) -> float:
        nonlocal best_energy, best_point
        unbounded_point = unbounded_start.copy()
        unbounded_point[scale_mask] = unbounded_scales
        conditional = _ConditionalObjective(objective, scale_mask, transform.to_declared(unbounded_point[None])[0])
        mode = _find_conditional_mode(conditional, best_point[~scale_mask], monitor)
        (energy,), (gradient,) = conditional.evaluate_with_gradients(mode[None])
        free_mask = ~find_active_bounds(conditional, mode, gradient)
        hessian = conditional.compute_hessians(mode[None], exact=True)[0]
        sign, log_determinant = np.linalg.slogdet(hessian[np.ix_(free_mask, free_mask)])
        log_jacobian = transform.compute_log_jacobian(unbounded_point)
        energy += log_determinant / 2 - (log_jacobian if in_unbounded_coordinates else 0)
        # The Jacobian is not finite where a scale has reached its bound by rounding.
        if not (sign > 0 and np.isfinite(energy) and np.isfinite(log_jacobian)):
            return np.inf
        if energy < best_energy:
            best_energy = energy
            best_point = conditional.to_joint(mode[None])[0]
        return float(energy)

    wide_scan_mask = np.zeros(scale_mask.sum(), bool)
    minimum = minimise_by_differences(
        compute_marginal_energy, unbounded_start[scale_mask], wide_scan_mask, is_noisy=in_unbounded_coordinates
    )
    return best_point, minimum


def _find_conditional_mode(conditional: Objective, start: Array, monitor: Monitor) -> Array:
    descent = LevenbergMarquardt(conditional, start[None], use_exact_hessian=False, tolerance=_GAUSS_NEWTON_TOLERANCE)
    monitor.run(descent, _MAX_GAUSS_NEWTON_ITERATIONS)
    descent = LevenbergMarquardt(conditional, descent.points, use_exact_hessian=True, tolerance=_NEWTON_TOLERANCE)
    return monitor.run(descent, _MAX_NEWTON_ITERATIONS).points[0]
