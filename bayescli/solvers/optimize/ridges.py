"""A search for posterior mass far from a mode, which neither importance weights nor chains reveal without a draw there.

Each coordinate is moved to doubling distances on each side, and the energy is minimised over the others. That follows a
long tail, a plateau or a curved ridge. Laplace's method then gives the marginal mass around each point.
"""

from typing import NamedTuple

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.diagnostics.importance import (
    MAX_MISSED_MASS_FRACTION,
    MAX_MISSED_VARIANCE_FRACTION,
    compute_mass_tolerance,
)
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.basins import NEGLIGIBLE_ENERGY_DIFFERENCE

# In stds. The first distance is where the draws of a proposal become sparse. A black box gets only the first few.
_DISTANCES = 6 * 2.0 ** np.arange(24)
_BLACK_BOX_DISTANCE_COUNT = 5
# A line ends at once if its energy at the first distance is within this fraction of the Gaussian's, even after the
# decrease that its gradient predicts.
_MAX_GAUSSIAN_DEVIATION = 0.15
# The number of Gauss-Newton steps at each distance, the fractions of a step that are tried, and the predicted decrease
# of the energy below which a point has converged.
MAX_STEP_COUNT = 6
_STEP_FRACTIONS = np.array([1, 0.3, 0.05])
_ENERGY_TOLERANCE = 0.3
# A point is abandoned if its energy would not be appreciable even after this multiple of the predicted decrease.
_DECREASE_MARGIN = 2
# This fraction of the curvature at the mode is added, so that a flat direction has a finite width.
_MIN_CURVATURE = 1e-6
# A region is missed if it expects fewer draws than this.
_MIN_REGION_DRAW_COUNT = 3


class RidgePoints(NamedTuple):
    """Points shaped (point, coordinate), each with the mass within a factor of sqrt(2) of its distance."""

    points: Array
    # Relative to the mass of the Gaussian at the mode.
    masses: Array
    # The index of the mode that each point was reached from, and that of the coordinate that was moved.
    mode_indices: Array
    coordinates: Array

    @staticmethod
    def create_empty(size: int) -> RidgePoints:
        """Return no points of `size` coordinates."""
        return RidgePoints(np.zeros((0, size)), np.zeros(0), np.zeros(0, int), np.zeros(0, int))


def follow_ridges(objective: Objective, modes: Array, roots: Array, may_minimise: bool) -> RidgePoints:
    """Return the points of appreciable density on the profile of each coordinate, starting at each row of `modes`.

    `roots`, shaped (mode, axis, coordinate), are factors of the covariances. The coordinates beyond the number of axes
    are constant. Without `may_minimise`, no derivative is used, and the profiles are approximated by straight lines.
    """
    axis_count = roots.shape[1]
    mode_indices, sides, coordinates = np.indices((len(modes), 2, axis_count)).reshape(3, -1)
    # In the whitened coordinates, coordinate j is constant on the planes that are normal to the j-th column.
    columns = roots[mode_indices, :, coordinates]
    normals = columns * ((1 - 2 * sides) / np.sqrt(compute_squared_norms(columns)))[:, None]
    mode_energies = objective.evaluate(modes)
    whitened = np.zeros(normals.shape)
    tangents = normals
    found = [RidgePoints.create_empty(objective.size)]
    previous_distance = 0.0
    for distance in _DISTANCES[: _BLACK_BOX_DISTANCE_COUNT if objective.numerical_error.black_boxes else None]:
        starts = whitened + (distance - previous_distance) * tangents
        lines = _Lines(modes[mode_indices], mode_energies[mode_indices], normals, coordinates, mode_indices, roots)
        profile = _Profile(objective, lines, starts)
        is_active = np.isfinite(profile.heights)
        if not previous_distance:
            deviations = abs(profile.heights - distance**2 / 2)
            if may_minimise:
                indices = np.flatnonzero(is_active)
                deviations[indices] += compute_squared_norms(profile.compute_gradients(indices)) / 2
            is_active &= ~(deviations <= _MAX_GAUSSIAN_DEVIATION * distance**2 / 2)
        if may_minimise:
            profile.minimise(np.flatnonzero(is_active))
        active = np.flatnonzero(is_active & (profile.heights < NEGLIGIBLE_ENERGY_DIFFERENCE))
        if not active.size:
            break
        masses = np.exp((profile.log_widths - profile.heights)[active]) * distance * np.log(2) / np.sqrt(2 * np.pi)
        points = profile.get_points(active, profile.whitened[active])
        found.append(RidgePoints(points, masses, mode_indices[active], coordinates[active]))
        tangents = (profile.whitened - whitened)[active] / (distance - previous_distance)
        whitened = profile.whitened[active]
        normals, mode_indices, coordinates = (array[active] for array in (normals, mode_indices, coordinates))
        previous_distance = distance
    return RidgePoints(*map(np.concatenate, zip(*found, strict=True)))


def check_ridge_coverage(
    masses: Array, log_weights: Array, scores: Array, problems: Array, problem_count: int, level: float
) -> Array:
    """Return for each problem whether its draws reach all appreciable mass on its ridges.

    Each ridge point has a fraction `masses` of the posterior of one of `problems`. `log_weights` is the normalised
    weight that one draw would have there. `scores`, shaped (point, coordinate), are in stds from the draws' mean.
    """
    # A region's mass, over the weight that one draw in it would have, is the number of draws that it expects.
    missed_masses = np.where(masses * np.exp(-log_weights) >= _MIN_REGION_DRAW_COUNT, 0, masses)
    missed_variances = np.zeros((problem_count, scores.shape[1]))
    np.add.at(missed_variances, problems, missed_masses[:, None] * scores**2)
    max_mass = MAX_MISSED_MASS_FRACTION * compute_mass_tolerance(level)
    is_covered = np.bincount(problems, missed_masses, problem_count) <= max_mass
    return is_covered & (missed_variances <= MAX_MISSED_VARIANCE_FRACTION).all(axis=1)


class _Lines(NamedTuple):
    """The profiles that are followed. Every array but `roots` has one entry for each of them."""

    modes: Array
    mode_energies: Array
    # The unit vector along which the profiled coordinate changes in whitened coordinates, and its index.
    normals: Array
    coordinates: Array
    # The index into `roots`, which has one matrix for each mode.
    mode_indices: Array
    roots: Array

    def get_roots(self, indices: Array) -> Array:
        """Return the roots of the lines `indices`. That of a single mode is not repeated, and broadcasts."""
        return self.roots if len(self.roots) == 1 else self.roots[self.mode_indices[indices]]

    def compute_points(self, indices: Array, whitened: Array) -> Array:
        """Return the points at `whitened` for the lines `indices`."""
        offsets = whitened @ self.roots[0] if len(self.roots) == 1 else np.vecmat(whitened, self.get_roots(indices))
        return self.modes[indices] + offsets


class _Profile:
    """A point for each of `lines`, in the whitened coordinates of its mode, confined to the plane of its start."""

    def __init__(self, objective: Objective, lines: _Lines, starts: Array) -> None:
        self._objective = objective
        self._lines = lines
        self.whitened = starts.copy()
        # The energies above that at the mode. A point whose profiled coordinate is beyond a bound has an infinite one.
        self.heights = np.full(len(starts), np.inf)
        # The log of the volume of the density within each plane, relative to that at the mode.
        self.log_widths = np.zeros(len(starts))
        coordinates = lines.coordinates
        indices = np.arange(len(starts))
        profiled_values = lines.compute_points(indices, starts)[indices, coordinates]
        is_inside = (objective.lower[coordinates] < profiled_values) & (profiled_values < objective.upper[coordinates])
        if is_inside.any():
            self.heights[is_inside] = self._compute_heights(np.flatnonzero(is_inside), starts[is_inside])

    def get_points(self, indices: Array, whitened: Array) -> Array:
        """Return the points of the objective at `whitened` for the lines `indices`, projected onto its bounds."""
        points = self._lines.compute_points(indices, whitened)
        return np.clip(points, self._objective.lower, self._objective.upper)

    def compute_gradients(self, indices: Array) -> Array:
        """Return the whitened gradients at the points `indices`, projected onto their planes."""
        normals = self._lines.normals[indices]
        if not indices.size or normals.shape[1] == 1:
            return np.zeros(normals.shape)
        points = self.get_points(indices, self.whitened[indices])
        gradients = np.matvec(self._lines.get_roots(indices), self._objective.evaluate_with_gradients(points)[1])
        return gradients - np.vecdot(gradients, normals)[:, None] * normals

    def minimise(self, indices: Array) -> None:
        """Take damped Gauss-Newton steps within the planes of the points `indices`."""
        if self.whitened.shape[1] == 1:
            return
        for _ in range(MAX_STEP_COUNT):
            if not indices.size:
                break
            steps, decreases = self._compute_steps(indices)
            may_matter = self.heights[indices] - _DECREASE_MARGIN * decreases < NEGLIGIBLE_ENERGY_DIFFERENCE
            is_moving = may_matter & (decreases > _ENERGY_TOLERANCE)
            indices = indices[is_moving]
            if not indices.size:
                break
            trials = self.whitened[indices, None] + _STEP_FRACTIONS[:, None] * steps[is_moving, None]
            heights = self._compute_heights(
                indices.repeat(trials.shape[1]), trials.reshape(-1, trials.shape[2])
            ).reshape(trials.shape[:2])
            is_lower = heights.min(axis=1) < self.heights[indices]
            indices = indices[is_lower]
            self.whitened[indices] = trials[is_lower, heights[is_lower].argmin(axis=1)]
            self.heights[indices] = heights[is_lower].min(axis=1)

    def _compute_steps(self, indices: Array) -> tuple[Array, Array]:
        """Return the step of each point and the decrease that it predicts, and set `log_widths`."""
        roots = self._lines.get_roots(indices)
        identity = np.eye(roots.shape[1])
        points = self.get_points(indices, self.whitened[indices])
        normals = self._lines.normals[indices]
        outer_products = normals[:, :, None] * normals[:, None]
        projections = identity - outer_products
        gradients = self.compute_gradients(indices)
        hessians = roots @ self._objective.compute_hessians(points, exact=False) @ roots.mT
        is_finite = np.isfinite(hessians).all(axis=(1, 2)) & np.isfinite(gradients).all(axis=1)
        hessians[~is_finite] = identity
        gradients[~is_finite] = 0
        curvatures, axes = np.linalg.eigh(projections @ hessians @ projections + outer_products)
        curvatures = abs(curvatures) + _MIN_CURVATURE
        self.log_widths[indices] = -np.log(curvatures).sum(axis=1) / 2
        slopes = np.vecmat(gradients, axes)
        return -np.matvec(axes, slopes / curvatures), compute_squared_norms(slopes / np.sqrt(curvatures)) / 2

    def _compute_heights(self, indices: Array, whitened: Array) -> Array:
        return self._objective.evaluate(self.get_points(indices, whitened)) - self._lines.mode_energies[indices]
