"""The analysis of a point where a descent has stopped: whether it is a mode, its widths, and its flat directions."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayescli.core.arrays import EPSILON, Array, build_identity_rows, compute_squared_norms
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.basins import ERROR_MARGIN
from bayescli.solvers.optimize.levenberg_marquardt import LevenbergMarquardt, find_active_bounds

# In stds. These are the smallest and largest distances from a mode that count as converged.
_MIN_MODE_TOLERANCE = 1e-3
_MAX_MODE_TOLERANCE = 0.3
# Two energies are equal if they differ by no more than this relative part, this absolute part and the error margin.
_RELATIVE_ENERGY_TOLERANCE = 1e-12
_ABSOLUTE_ENERGY_TOLERANCE = 1e-9
# Rounding perturbs an eigenvalue of a Hessian with a unit diagonal by this much for each element, counting at least
# the second number of elements.
_EIGENVALUE_ERROR_PER_ELEMENT = 4e-16
_MIN_ERROR_ELEMENT_COUNT = 25
# An axis with a smaller eigenvalue than this may be flat.
_WEAK_CURVATURE = 1e-8

# Widths are measured where the energy has risen by 2, which for a Gaussian is at 2 stds.
_WIDTH_DISTANCE = 2.0
_WIDTH_ENERGY = 2.0
# A rise of the energy by more than this is a barrier between basins.
_BARRIER_ENERGY = 0.01
# In stds of the Hessian. The energy is scanned at these distances along each axis that is not Gaussian.
_SCAN_DISTANCES = 2.0 ** np.arange(-44, 25)
# A black box is not called beyond this distance, where it might never return.
_MAX_BLACK_BOX_DISTANCE = 2.0**7
_MAX_SCAN_COST_NS = 3e8
_MIN_SCANNED_AXES = 4
# A plateau ends in a wall if the next energy exceeds the energy tolerance by this factor.
_WALL_HEIGHT_RATIO = 1e5
# A lower bound on an energy difference whose logarithm is taken.
_MIN_ENERGY_DIFFERENCE = 1e-300

# A Newton step below this fraction of each element is ignored, if the objective's error can explain it. That is so
# if its squared length in stds is below the following multiple of the error.
_RELATIVE_STEP_TOLERANCE = 1e-11
_NOISY_STEP_ERROR_RATIO = 10
# The convergence test at a nonsmooth point allows from 0.004 to 0.1 of the Hessian's std.
_NONSMOOTH_WIDTH_RATIO_RANGE = (4, 100)

# An axis is tested for flatness if its measured width differs from the Hessian's by more than this factor.
_MAX_REGULAR_WIDTH_RATIO = 4
# With a black box, its Gauss-Newton curvature must also be below this, or below the relative error to this power.
_MAX_FLAT_BLACK_BOX_CURVATURE = 1e-6
_BLACK_BOX_ERROR_POWER = 0.8
# The number of axes that are tested is this divided by size**3, and at least 2.
_FLATNESS_TEST_BUDGET = 2e7
# The tolerance and iteration limit of the descent in that test.
_RETURN_TOLERANCE = 1e-20
_MAX_RETURN_ITERATIONS = 200
# In scaled coordinates. The test's step counts only if it exceeds this plus this fraction of the point.
_MIN_ABSOLUTE_DISPLACEMENT = 1e-9
_MIN_RELATIVE_DISPLACEMENT = 100 * EPSILON
# An element takes part in a unit direction if its entry exceeds this.
_MIN_DIRECTION_ENTRY = 1e-6
# The gradient at an active bound is clipped to this range before it is inverted.
_BOUND_GRADIENT_RANGE = (1e-100, 1e100)


def compute_mode_tolerance(objective_error: float) -> float:
    """Return how many stds a point may be from a mode, if the objective has the error `objective_error`."""
    return float(np.clip(np.sqrt(objective_error), _MIN_MODE_TOLERANCE, _MAX_MODE_TOLERANCE))


class Mode:
    """The objective near `point`, along the principal axes of its Hessian over the elements with no active bound.

    The Hessian is divided by the outer product of `scales`, which gives it a unit diagonal. `curvatures` are its
    ascending eigenvalues, and the rows of `directions` its eigenvectors. The rows of `axes` are the same directions in
    the objective's coordinates, each one std long according to the Hessian.

    `width_ratios`, shaped (axis, side), are the measured widths divided by the Hessian's, and inf where the energy
    never rises. `lower_point` is a point of lower energy in the same basin, if one was found.
    """

    def __init__(self, objective: Objective, point: Array) -> None:
        self.objective = objective
        self.point = point
        values, gradients = objective.evaluate_with_gradients(point[None])
        self.value = float(values[0])
        self._gradient = gradients[0]
        self.free_mask = ~find_active_bounds(objective, point, self._gradient)

        hessian = objective.compute_hessians(point[None], exact=True)[0]
        self._bound_curvatures = np.nan_to_num(hessian.diagonal()[~self.free_mask], posinf=0).clip(0)
        hessian = hessian[np.ix_(self.free_mask, self.free_mask)]
        self.is_smooth = bool(np.isfinite(hessian).all())
        hessian[~np.isfinite(hessian)] = 0
        inverse_stds = np.sqrt(abs(hessian.diagonal()))
        magnitudes = np.where(point == 0, 1, abs(point))[self.free_mask]
        self.scales = np.where(inverse_stds > 0, inverse_stds, 1 / magnitudes)
        self.curvatures, eigenvectors = np.linalg.eigh(hessian / np.outer(self.scales, self.scales))
        self.directions = eigenvectors.T
        self.curvature_resolution = _EIGENVALUE_ERROR_PER_ELEMENT * max(len(hessian), _MIN_ERROR_ELEMENT_COUNT)
        widths = 1 / np.sqrt(np.maximum(abs(self.curvatures), self.curvature_resolution))
        self.axes = np.zeros((len(hessian), point.size))
        self.axes[:, self.free_mask] = widths[:, None] * self.directions / self.scales

        self.objective_error = objective.estimate_error(point)
        self.energy_tolerance = (
            _RELATIVE_ENERGY_TOLERANCE * abs(self.value)
            + _ABSOLUTE_ENERGY_TOLERANCE
            + ERROR_MARGIN * self.objective_error
        )
        # The rounding of the point in stds, and the error in `value` that it causes.
        point_error = EPSILON * float(np.linalg.norm(inverse_stds * point[self.free_mask]))
        self.value_error = 4 * point_error * (np.sqrt(abs(self.value)) + point_error)

        self.lower_point: Array | None = None
        self.width_ratios = np.ones((len(self.axes), 2))
        # For each axis and side, the distance at which the energy has risen by `_BARRIER_ENERGY`.
        self._barrier_distances = self.width_ratios * np.sqrt(2 * _BARRIER_ENERGY)
        # The axes along which the energy is constant up to a finite, steep rise.
        self.plateau_mask = np.zeros(len(self.axes), bool)
        if objective.is_bounded or not objective.is_quadratic:
            self._measure_widths()

    def _measure_widths(self) -> None:
        """Set `width_ratios` from one point on each side, and scan the axes on which that is far from Gaussian."""
        differences = self._compute_energy_differences(self.axes, np.array([_WIDTH_DISTANCE]))[..., 0]
        is_gaussian = ((differences > _WIDTH_ENERGY / 2) & (differences < 2 * _WIDTH_ENERGY)).all(axis=1)
        is_regular = is_gaussian & (self.curvatures > _WEAK_CURVATURE)
        has_risen = np.isfinite(differences) & (differences > 0)
        self.width_ratios = np.where(has_risen, np.sqrt(_WIDTH_ENERGY / differences), 1)
        axis_cost_ns = 2 * _SCAN_DISTANCES.size * self.objective.program.cost_ns
        axis_indices = np.flatnonzero(~is_regular)[: max(int(_MAX_SCAN_COST_NS / axis_cost_ns), _MIN_SCANNED_AXES)]
        if axis_indices.size:
            self._scan_axes(axis_indices)

    def _scan_axes(self, axis_indices: Array) -> None:
        """Measure the widths of these axes at geometric distances, and detect plateaus and lower points."""
        max_distance = _MAX_BLACK_BOX_DISTANCE if self.objective.numerical_error.black_boxes else np.inf
        distances = np.minimum(_SCAN_DISTANCES, max_distance)
        differences = self._compute_energy_differences(self.axes[axis_indices], distances)
        self.width_ratios[axis_indices] = _find_crossings(differences, _WIDTH_ENERGY) / _WIDTH_DISTANCE
        self._barrier_distances[axis_indices] = _find_crossings(differences, _BARRIER_ENERGY)

        # The energy is constant and then rises steeply, as between two nonsmooth points or two jumps.
        is_constant = np.maximum.accumulate(abs(differences), axis=2)[..., :-1] <= self.energy_tolerance
        following = differences[..., 1:]
        is_wall = (following > _WALL_HEIGHT_RATIO * self.energy_tolerance) & np.isfinite(following)
        is_weak = self.curvatures[axis_indices] <= _WEAK_CURVATURE
        self.plateau_mask[axis_indices] = (is_constant & is_wall).any(axis=(1, 2)) & is_weak

        # A lower point beyond a barrier belongs to another mode.
        differences = np.where(np.maximum.accumulate(differences, axis=2) > _BARRIER_ENERGY, 0, differences)
        axis, side, distance_index = np.unravel_index(differences.argmin(), differences.shape)
        if differences[axis, side, distance_index] < -self.energy_tolerance:
            sign = 2 * side - 1
            self.lower_point = self._apply_steps(sign * distances[distance_index] * self.axes[axis_indices[axis]])

    def _apply_steps(self, steps: Array) -> Array:
        return np.clip(self.point + steps, self.objective.lower, self.objective.upper)

    def _compute_energy_differences(self, axes: Array, distances: Array) -> Array:
        """Return the energies minus that at the point, shaped (axis, side, distance)."""
        steps = axes[:, None, None] * np.outer([-1, 1], distances)[..., None]
        values = self.objective.evaluate((self.point + steps).reshape(-1, self.point.size))
        return values.reshape(steps.shape[:3]) - self.value

    def _compute_scaled_norms(self, steps: Array) -> Array:
        return np.linalg.norm(steps[:, self.free_mask] * self.scales, axis=1)

    @cached_property
    def newton_decrement(self) -> float:
        """The length of the Newton step in stds. It is 0 if rounding hides the step, and inf off a local minimum."""
        if self.lower_point is not None:
            return np.inf
        resolved_axes = self.axes[abs(self.curvatures) > self.curvature_resolution]
        whitened_gradient = resolved_axes @ np.where(self.free_mask, self._gradient, 0)
        decrement = float(np.nan_to_num(np.linalg.norm(whitened_gradient), nan=np.inf))
        # A relative tolerance on its own would accept a long step in an element with a large offset.
        is_within_error = decrement < np.sqrt(_NOISY_STEP_ERROR_RATIO * self.objective_error)
        tolerance = _RELATIVE_STEP_TOLERANCE if is_within_error else 4 * EPSILON
        if np.all(abs(whitened_gradient @ resolved_axes) <= tolerance * abs(self.point)):
            return 0.0
        return decrement

    @cached_property
    def flat_axis_mask(self) -> Array:
        """For each axis, whether it is tangent to a set of equally good points."""
        max_count = max(int(_FLATNESS_TEST_BUDGET / self.point.size**3), 2)
        axis_indices = np.flatnonzero(self._find_irregular_axes())[:max_count]
        is_flat = np.zeros(len(self.axes), bool)
        if not axis_indices.size:
            return is_flat
        is_flat[axis_indices] = self._test_flatness(axis_indices)
        if is_flat.any():
            # There may be too many axes to test, so all that have no curvature are assumed to be flat too.
            is_flat |= abs(self.curvatures) <= self.curvature_resolution
        return is_flat | self.plateau_mask

    def _find_irregular_axes(self) -> Array:
        """Return a mask of the axes that have almost no curvature, or a width that contradicts their curvature."""
        has_irregular_width = (abs(np.log(self.width_ratios)) > np.log(_MAX_REGULAR_WIDTH_RATIO)).any(axis=1)
        is_irregular = (self.curvatures <= _WEAK_CURVATURE) | has_irregular_width
        black_boxes = self.objective.numerical_error.black_boxes
        if black_boxes:
            # A descent also fails to return where a black box is noisy or fails, so the Jacobian must agree.
            gauss_newton = self.objective.compute_hessians(self.point[None], exact=False)[0]
            curvatures = np.vecdot(self.axes @ gauss_newton, self.axes) * self.curvatures
            max_error = max(black_box.relative_error for black_box in black_boxes)
            is_irregular &= abs(curvatures) < max(_MAX_FLAT_BLACK_BOX_CURVATURE, max_error**_BLACK_BOX_ERROR_POWER)
        return is_irregular

    def _test_flatness(self, axis_indices: Array) -> Array:
        """Return which of these axes are flat, by stepping along each and descending again.

        That allows for a curved valley. From an isolated minimum, however degenerate, the descent returns.
        """
        axis_norms = self._compute_scaled_norms(self.axes[axis_indices])
        # An axis without curvature is very long, and a step as large as the point is enough. Only the elements that
        # the axis moves count toward that size, since another may have a large offset.
        point_norms = np.linalg.norm(self.directions[axis_indices] * self.point[self.free_mask] * self.scales, axis=1)
        max_distances = np.maximum(np.maximum(point_norms, 1) / axis_norms, axis_norms**-1)
        distances = np.minimum(self._barrier_distances[axis_indices], max_distances[:, None]) * [-1, 1]
        starts = self._apply_steps(distances[..., None] * self.axes[axis_indices, None]).reshape(-1, self.point.size)
        descent = LevenbergMarquardt(self.objective, starts, use_exact_hessian=False, tolerance=_RETURN_TOLERANCE)
        descent.run(_MAX_RETURN_ITERATIONS)
        initial_distances = self._compute_scaled_norms(starts - self.point)
        final_distances = self._compute_scaled_norms(descent.points - self.point)
        min_distances = _MIN_RELATIVE_DISPLACEMENT * point_norms.repeat(2) + _MIN_ABSOLUTE_DISPLACEMENT
        is_displaced = (final_distances > 0.5 * initial_distances) & (initial_distances > min_distances)
        is_equally_good = descent.values <= self.value + self.energy_tolerance
        return (is_equally_good & is_displaced).reshape(-1, 2).any(axis=1)

    def map_to_original_basis(self, original: Mode, objective: Objective) -> Mode:
        """Return this mode of z as a mode of `objective`, where x = original.point + z @ original.axes."""
        mapped = copy(self)
        mapped.newton_decrement = self.newton_decrement
        mapped.flat_axis_mask = self.flat_axis_mask
        mapped.objective = objective
        mapped.point = original.point + self.point @ original.axes
        mapped.axes = self.axes @ original.axes
        mapped.free_mask = original.free_mask
        mapped.scales = original.scales
        mapped._gradient = original._gradient
        mapped._bound_curvatures = original._bound_curvatures
        directions = mapped.axes[:, original.free_mask] * original.scales
        mapped.directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        for name in ("covariance_factor", "stds", "log_mass"):
            vars(mapped).pop(name, None)
        return mapped

    def find_affected_elements(self, axis_mask: Array) -> Array:
        """Return a mask of the elements that are moved by any axis that is true in `axis_mask`."""
        is_affected = np.zeros(self.point.size, bool)
        is_affected[self.free_mask] = (abs(self.directions[axis_mask]) > _MIN_DIRECTION_ENTRY).any(axis=0)
        return is_affected

    @cached_property
    def covariance_factor(self) -> Array:
        """A square matrix R such that R.T @ R approximates the covariance, for a sampler's first proposals.

        Its rows are the axes at their measured widths, followed by one row for each element at an active bound.
        """
        is_finite = np.isfinite(self.width_ratios)
        widths = np.where(is_finite, self.width_ratios, 0).mean(axis=1)
        # An axis on which the energy never rises gets a length of 1 in the scaled coordinates.
        unit_widths = np.sqrt(np.maximum(abs(self.curvatures), self.curvature_resolution))
        widths = np.where(is_finite.all(axis=1), widths, unit_widths)
        free_rows = self.axes * np.maximum(widths, _SCAN_DISTANCES[0])[:, None]
        # At an active bound the density is exponential with a scale of 1 / gradient, or half of a Gaussian.
        active_indices = np.flatnonzero(~self.free_mask)
        gradients = np.hypot(self._gradient[active_indices], np.sqrt(2 / np.pi * self._bound_curvatures))
        gradients = np.clip(gradients, *_BOUND_GRADIENT_RANGE)
        active_widths = np.minimum(1 / gradients, (self.objective.upper - self.objective.lower)[active_indices])
        return np.vstack([free_rows, build_identity_rows(active_indices, self.point.size) * active_widths[:, None]])

    @cached_property
    def stds(self) -> Array:
        """The marginal stds of `covariance_factor`."""
        return np.sqrt(compute_squared_norms(self.covariance_factor.T))

    @cached_property
    def log_mass(self) -> float:
        """The Laplace approximation of the log of the mode's mass, up to a constant that all modes have in common."""
        # The integral of a Gaussian is its width times the square root of 2π, and that of an exponential is its width.
        log_factor = np.count_nonzero(~self.free_mask) * np.log(2 * np.pi) / 2
        return float(np.linalg.slogdet(self.covariance_factor)[1] - log_factor) - self.value


@dataclass
class RefinedModes:
    """The modes that a search found. The best is first, and among equals the one most like the start."""

    modes: list[Mode]
    iteration_count: int
    # Whether the best mode lies on a nonsmooth point, in which case the modes are those of a smoothed objective.
    is_nonsmooth: bool
    start_count: int = 0
    # False if there is evidence of appreciable mass in modes that are not listed.
    is_complete: bool = True
    # The indices of the elements along which there are too many basins for any search or sampler to cover.
    unsearched_indices: tuple[int, ...] = ()

    @property
    def newton_decrement(self) -> float:
        """The length of the Newton step from the best mode, in stds.

        At a nonsmooth point the smoothing determines the Hessian's std, so the measured width replaces it.
        """
        best = self.modes[0]
        if not self.is_nonsmooth:
            return best.newton_decrement
        min_width_ratio = best.width_ratios.min(initial=np.inf)
        return best.newton_decrement / float(np.clip(min_width_ratio, *_NONSMOOTH_WIDTH_RATIO_RANGE))


def _find_crossings(differences: Array, level: float) -> Array:
    """Return the distance at which each scan of `differences` first reaches `level`, or inf if it never does."""
    is_above = differences >= level
    indices = np.maximum(is_above.argmax(axis=2), 1)[..., None]
    below = np.maximum(np.take_along_axis(differences, indices - 1, 2)[..., 0], _MIN_ENERGY_DIFFERENCE)
    above = np.take_along_axis(differences, indices, 2)[..., 0]
    # The interpolation is linear in the logarithms of both the distance and the energy difference.
    fractions = np.clip(np.nan_to_num(np.log(level / below) / np.log(above / below)), 0, 1)
    return np.where(is_above.any(axis=2), _SCAN_DISTANCES[indices[..., 0] - 1] * 2**fractions, np.inf)
