"""The modes of many small problems by one vectorised descent. The last element of a point is its problem's index."""

from dataclasses import dataclass, fields

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.inference.batched.base import BLOCK_ELEMENT_COUNT
from bayescli.parallel.threads import map_in_threads
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.levenberg_marquardt import LevenbergMarquardt, find_active_bounds
from bayescli.solvers.optimize.mode import compute_mode_tolerance

# The energies below are in units of the noise variance, where that is estimated.
MAX_ITERATIONS = 100
# A step that lowers the energy by this is 0.001 std long, and leaves a far smaller error.
CONVERGED_DECREASE = 5e-7
# At this interval of iterations, a start is abandoned if this many steps at its current rate leave it too high.
PRUNING_INTERVAL = 6
PRUNING_HORIZON = 20
# After this many iterations, only the starts that may still become the best continue.
MAX_OTHER_MODE_ITERATIONS = 36
# A smaller difference in energy does not make one mode better than another.
SIGNIFICANT_ENERGY_DIFFERENCE = 1e-3
# Among the starts of a problem, the first that ends within this of the lowest energy is chosen.
TIE_TOLERANCE = 1e-4
# The sign of an element has no effect if changing it raises the energy by at most this.
SIGN_SYMMETRY_TOLERANCE = 1e-9
# In stds. A point is a mode if the Newton step is shorter than this.
_MODE_TOLERANCE = compute_mode_tolerance(0)
# The least eigenvalue of a regular Hessian, after scaling to a unit diagonal.
MIN_CURVATURE = 1e-8
# The density is probed this many stds from the mode, along each axis of the Laplace approximation.
PROBE_DISTANCE = 2
# Above these logs of the ratio of widths, the approximation gets a note, and the problem is solved individually.
INACCURATE_LOG_WIDTH_RATIO = np.log(1.4)
MAX_LOG_WIDTH_RATIO = np.log(6)
# Up to this many other modes are kept for a problem. They are within this energy of the best, beyond which one needs
# hundreds of times its width to matter, and at least this many stds apart.
MAX_OTHER_MODE_COUNT = 6
MAX_OTHER_MODE_HEIGHT = 20.0
_MIN_MODE_SEPARATION = 0.5
# The number of sign changes of a mode, those with the lowest energies, that a restart includes. It includes up to as
# many exchanges of components.
_REFLECTED_START_COUNT = 3


@dataclass
class BatchModes:
    """The point at which the descent ended for each problem. Every array has the problems on its first axis."""

    # Shaped (problem, element + 1). The last column is the index of the problem, which selects its data.
    points: Array
    energies: Array
    # Whether it is a converged minimum with a positive definite Hessian and a usable Laplace approximation.
    is_regular: Array
    is_on_bound: Array
    # The principal axes of that approximation, shaped (problem, axis, element). Each is one std long. An element whose
    # bound is active has an axis of its own, along which the energy rises by about 1.
    axes: Array
    # The largest absolute log of the ratio of the density's width to the approximation's.
    log_width_ratios: Array
    # The distinct ends of other starts, best first, shaped (problem, `MAX_OTHER_MODE_COUNT`, element + 1),
    # and their energies above the best in units of the noise variance. Unused entries repeat the best point, at inf.
    other_points: Array
    other_heights: Array

    @property
    def padded_axes(self) -> Array:
        """The axes with a last element of 0, which leaves the index of the problem unchanged."""
        return np.pad(self.axes, [(0, 0), (0, 0), (0, 1)])

    @property
    def known_points(self) -> Array:
        """The best point and the other modes of each problem, shaped (problem, point, element + 1)."""
        other_count = np.isfinite(self.other_heights).sum(axis=1).max()
        return np.concatenate([self.points[:, None], self.other_points[:, :other_count]], axis=1)

    @property
    def log_masses(self) -> Array:
        """The Laplace approximation of the log of each mode's mass, up to a constant."""
        return np.linalg.slogdet(self.axes)[1] - self.energies

    def compute_points(self, positions: Array) -> Array:
        """Return the points at `positions` along the axes, which are shaped (position, axis) or (problem, ...)."""
        return self.points[:, None] + positions @ self.padded_axes

    def compute_positions(self, points: Array) -> Array:
        """Invert `compute_points`."""
        stds = np.linalg.norm(self.axes, axis=1, keepdims=True)
        return (points - self.points[:, None])[..., :-1] / stds @ np.linalg.inv(self.axes / stds)

    def select(self, indices: Array | slice) -> BatchModes:
        """Return the problems `indices`."""
        return BatchModes(*(array[indices] for array in self._list_arrays()))

    @staticmethod
    def concatenate(parts: list[BatchModes]) -> BatchModes:
        """Join the problems of `parts`."""
        return BatchModes(*map(np.concatenate, zip(*(part._list_arrays() for part in parts), strict=True)))

    def update(self, indices: Array, source: BatchModes, mask: Array) -> None:
        """Overwrite the problems `indices[mask]` with those of `source`, which has one problem for each index."""
        for array, source_array in zip(self._list_arrays(), source._list_arrays(), strict=True):
            array[indices[mask]] = source_array[mask]

    def _list_arrays(self) -> list[Array]:
        return [getattr(self, field.name) for field in fields(self)]


class BatchMinimiser:
    """Minimises `objective` for many problems at once, by the Levenberg-Marquardt method.

    If the noise level is estimated, `residual_dofs` holds the number of data minus that of unknowns for every problem.
    An element whose sign has no effect, such as a width that is squared, gets the sign that it has in `start`.
    """

    def __init__(
        self, objective: Objective, use_exact_hessian: bool, residual_dofs: Array | None, start: Array
    ) -> None:
        self._objective = objective
        self._use_exact_hessian = use_exact_hessian
        self._residual_dofs = residual_dofs
        self._preferred_signs = np.where(start < 0, -1, 1)
        # The permutations of a point, one in each row, that exchange two components of the model.
        self.exchanges = np.zeros((0, objective.size), int)

    def find_modes(self, starts: Array, max_height: float = MAX_OTHER_MODE_HEIGHT) -> BatchModes:
        """Return the best mode of each problem from `starts`, which is shaped (problem, start, element).

        Other modes are recorded up to `max_height` above the best.
        """
        spans = iter_blocks(len(starts), starts.shape[1] * self._objective.program.max_array_size, BLOCK_ELEMENT_COUNT)
        return BatchModes.concatenate(
            map_in_threads(lambda span: self._find_block_modes(starts[span], max_height), spans)
        )

    def reflect(self, points: Array) -> tuple[Array, Array]:
        """Return the images of `points` under a change of one or all signs and under `exchanges`, and their energies.

        The results are shaped (problem, reflection, element) and (problem, reflection).
        """
        size = points.shape[1] - 1
        signs = np.vstack([1 - 2 * np.eye(size, size + 1), np.append(-np.ones(size), 1)])
        reflections = np.concatenate([points[:, None] * np.unique(signs, axis=0), points[:, self.exchanges]], axis=1)
        energies = self._objective.evaluate(reflections.reshape(-1, size + 1))
        return reflections, energies.reshape(reflections.shape[:2])

    def select_starts(self, modes: BatchModes, candidates: Array, count: int) -> Array:
        """Return each problem's known modes, their best reflections and `count` of `candidates`.

        The result is shaped (problem, start, element). Half of those candidates are the first ones, which are in random
        order. The rest have the lowest energies.
        """
        points = modes.points
        known_points = modes.known_points

        def select_for_block(span: slice) -> Array:
            trials = np.repeat(candidates[None], span.stop - span.start, axis=0)
            trials[..., -1] = points[span, -1:]
            energies = self._objective.evaluate(trials.reshape(-1, points.shape[1])).reshape(trials.shape[:2])
            energies[:, : count // 2] = np.where(np.isfinite(energies[:, : count // 2]), -np.inf, np.inf)
            order = np.argsort(energies, axis=1, kind="stable")
            selected = np.take_along_axis(trials, order[:, :count, None], axis=1)
            reflections, energies = self.reflect(known_points[span].reshape(-1, points.shape[1]))
            reflection_count = _REFLECTED_START_COUNT + min(len(self.exchanges), _REFLECTED_START_COUNT)
            order = np.argsort(energies, axis=1, kind="stable")[:, :reflection_count, None]
            reflections = np.take_along_axis(reflections, order, axis=1).reshape(len(trials), -1, points.shape[1])
            is_feasible = self._objective.contains(reflections.reshape(-1, points.shape[1]))
            reflections = np.where(is_feasible.reshape(len(trials), -1, 1), reflections, points[span, None])
            return np.concatenate([known_points[span], selected, reflections], axis=1)

        return np.concatenate([select_for_block(span) for span in iter_blocks(len(points), candidates.size)])

    def estimate_variance_ratios(self, points: Array, energies: Array) -> Array:
        """Return the noise variance at each of `points`, over the variance that the objective assumes."""
        if self._residual_dofs is None:
            return np.ones(len(points))
        return 2 * energies / self._residual_dofs[points[:, -1].astype(int)]

    def _find_block_modes(self, starts: Array, max_height: float) -> BatchModes:
        points, end_points, end_energies = self._descend(starts, max_height)
        modes = self.analyse(points)
        if starts.shape[1] > 1:
            self._record_other_modes(modes, end_points, end_energies, max_height)
        return modes

    def _record_other_modes(self, modes: BatchModes, end_points: Array, end_energies: Array, max_height: float) -> None:
        """Store the distinct `end_points`, shaped (problem, start, element), in the regular ones among `modes`."""
        indices = np.flatnonzero(modes.is_regular)
        regular = modes.select(indices)
        end_points = end_points[indices]
        variances = self.estimate_variance_ratios(regular.points, regular.energies)
        heights = (end_energies[indices] - regular.energies[:, None]) / variances[:, None]
        positions = regular.compute_positions(end_points)
        last_positions = np.zeros((indices.size, 1, positions.shape[2]))
        for rank in range(MAX_OTHER_MODE_COUNT):
            is_distinct = np.linalg.norm(positions - last_positions, axis=2) > _MIN_MODE_SEPARATION
            heights = np.where(is_distinct & (heights < max_height), heights, np.inf)
            lowest = np.arange(indices.size), heights.argmin(axis=1)
            is_found = np.isfinite(heights[lowest])
            modes.other_points[indices[is_found], rank] = end_points[lowest][is_found]
            modes.other_heights[indices, rank] = heights[lowest]
            last_positions = positions[lowest][:, None]

    def _descend(self, starts: Array, max_height: float) -> tuple[Array, Array, Array]:
        """Descend from all `starts`. Return the best point of each problem, and all end points with their energies."""
        problem_count, start_count, size = starts.shape
        descent = LevenbergMarquardt(self._objective, starts.reshape(-1, size), use_exact_hessian=False, tolerance=0)
        variances = self.estimate_variance_ratios(descent.points, descent.values)
        is_abandoned = np.zeros(len(descent.points), bool)
        for iteration in range(1, MAX_ITERATIONS + 1):
            if not descent.is_running.any():
                break
            descent.run(1)
            variances = self.estimate_variance_ratios(descent.points, descent.values)
            descent.is_running &= ~(descent.predicted_decreases < CONVERGED_DECREASE * variances)
            if start_count > 1 and iteration % PRUNING_INTERVAL == 0:
                best_energies = np.repeat(descent.values.reshape(problem_count, start_count).min(axis=1), start_count)
                projected_energies = descent.values - PRUNING_HORIZON * descent.predicted_decreases
                is_early = iteration < MAX_OTHER_MODE_ITERATIONS
                max_heights = variances * (max_height if is_early else SIGNIFICANT_ENERGY_DIFFERENCE)
                is_abandoned |= descent.is_running & ~(projected_energies < best_energies + max_heights)
                descent.is_running &= ~is_abandoned
        energies = descent.values.reshape(problem_count, start_count)
        thresholds = (energies + TIE_TOLERANCE * variances.reshape(energies.shape)).min(axis=1, keepdims=True)
        best_starts = (energies <= thresholds).argmax(axis=1)
        points = descent.points.reshape(starts.shape)[np.arange(problem_count), best_starts]
        self._normalise_signs(points)
        # The starts that did not converge are scattered along a valley, which the lowest of them represents.
        is_unconverged = (is_abandoned | descent.is_running).reshape(energies.shape)
        is_unconverged[np.arange(problem_count), np.where(is_unconverged, energies, np.inf).argmin(axis=1)] = False
        return points, descent.points.reshape(starts.shape), np.where(is_unconverged, np.inf, energies)

    def _normalise_signs(self, points: Array) -> None:
        """Give each element its preferred sign, in place, wherever that does not raise the energy."""
        for element, sign in enumerate(self._preferred_signs):
            rows = np.flatnonzero(points[:, element] * sign < 0)
            if not rows.size:
                continue
            mirrored = points[rows]
            mirrored[:, element] *= -1
            mirrored_energies = self._objective.evaluate(mirrored)
            is_equivalent = mirrored_energies <= self._objective.evaluate(points[rows]) + SIGN_SYMMETRY_TOLERANCE
            points[rows[is_equivalent]] = mirrored[is_equivalent]

    def analyse(self, points: Array, tolerance: float = _MODE_TOLERANCE) -> BatchModes:
        """Compute the Laplace approximation at each of `points`, and test that a mode is within `tolerance` stds."""
        objective = self._objective
        size = points.shape[1] - 1
        energies, gradients = objective.evaluate_with_gradients(points)
        is_fixed = find_active_bounds(objective, points, gradients)[:, :size]
        variances = self.estimate_variance_ratios(points, energies)
        hessians = objective.compute_hessians(points, self._use_exact_hessian)[:, :size, :size]
        hessians /= variances[:, None, None]
        bound_slopes = np.where(is_fixed, abs(gradients[:, :size]) / variances[:, None], 0)
        scales = np.sqrt(abs(hessians.diagonal(0, 1, 2))) + bound_slopes
        normalised = hessians / scales[:, None] / scales[..., None]
        normalised = np.where(is_fixed[:, None] | is_fixed[..., None], np.eye(size), normalised)
        is_regular = np.isfinite(normalised).all(axis=(1, 2)) & np.isfinite(energies)
        curvatures, eigenvectors = np.linalg.eigh(np.where(is_regular[:, None, None], normalised, np.eye(size)))
        axes = eigenvectors.mT / np.sqrt(curvatures)[..., None] / scales[:, None]
        free_gradients = np.where(is_fixed, 0, gradients[:, :size])
        newton_decrements = np.linalg.norm(np.vecdot(axes, free_gradients[:, None]), axis=1) / variances
        is_regular &= (curvatures[:, 0] > MIN_CURVATURE) & (newton_decrements < tolerance)
        probed_axes = np.where(is_regular[:, None, None] & ~is_fixed[:, None], axes, 0)
        log_width_ratios = self._measure_log_width_ratios(points, energies, variances, probed_axes)
        is_regular &= log_width_ratios < MAX_LOG_WIDTH_RATIO
        is_on_bound = np.asarray(((points <= objective.lower) | (points >= objective.upper)).any(axis=1))
        other_points = np.repeat(points[:, None], MAX_OTHER_MODE_COUNT, axis=1)
        other_heights = np.full(other_points.shape[:2], np.inf)
        return BatchModes(
            points, energies, is_regular, is_on_bound, axes, log_width_ratios, other_points, other_heights
        )

    def _measure_log_width_ratios(self, points: Array, energies: Array, variances: Array, axes: Array) -> Array:
        """Compare the increase in energy along `axes` with a Gaussian's, wherever the probe stays within the bounds."""
        objective = self._objective
        steps = np.pad(PROBE_DISTANCE * axes, [(0, 0), (0, 0), (0, 1)])
        probes = [points + sign * steps[:, axis] for axis in range(axes.shape[1]) for sign in (-1, 1)]
        increases = np.column_stack([(objective.evaluate(probe) - energies) / variances for probe in probes])
        is_valid = np.column_stack([objective.contains(probe) & (probe != points).any(axis=1) for probe in probes])
        curvature_ratios = np.where(is_valid, increases / (PROBE_DISTANCE**2 / 2), 1)
        return abs(np.log(curvature_ratios)).max(axis=1) / 2
