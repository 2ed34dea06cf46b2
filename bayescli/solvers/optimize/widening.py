"""The widening of a multistart search for as long as there is evidence of further modes."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.core.deadline import should_stop
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.axis_scan import count_affordable_axes, find_axis_minima, replace_elements
from bayescli.solvers.optimize.basins import (
    DEFAULT_BASIN_COUNT,
    ERROR_MARGIN,
    NEGLIGIBLE_ENERGY_DIFFERENCE,
    NEGLIGIBLE_LOG_MASS,
    compute_mass_deficits,
    select_distinct_basins,
)
from bayescli.solvers.optimize.dense_scan import DenseScanner, ScanResult
from bayescli.solvers.optimize.levenberg_marquardt import LevenbergMarquardt
from bayescli.solvers.optimize.multistart import SECONDARY_ROUND_COUNT, Monitor, is_budget_spent, run_multistart
from bayescli.solvers.optimize.starts import choose_start_count, count_affordable_starts
from bayescli.solvers.optimize.symmetries import combine_modes, list_signed_permutations

# The number of modes that are listed is this multiple of the affordable number of starts, within these limits.
_MODES_PER_START = 10
_MIN_MODE_COUNT = 4
_MAX_MODE_COUNT = 300
# The budget of one scan of the axes, or of one round of candidates from symmetries, is the greater of this time and
# the cost of this many descent steps, each of which costs size**3 / 5 ns.
_PROBE_BUDGET_NS = 2e7
_PROBE_STEP_COUNT = 2
# In energy. Only points this near a minimum count as modes, since unfinished descents in a curved valley look distinct.
_MODE_TOLERANCE = 0.005
_MAX_SYMMETRY_ROUNDS = 12
# A candidate is descended from only if its energy is within this amount of the best.
_MAX_CANDIDATE_ENERGY = 2 * NEGLIGIBLE_ENERGY_DIFFERENCE

# An element with this many local minima along its axis is scanned densely.
_MIN_OSCILLATION_COUNT = 4
# The number of times that each element may be scanned, and the decrease in energy after which that is repeated.
_MAX_SCAN_PASSES = 4
_MIN_SCAN_IMPROVEMENT = 1.0
# This many of the best positions of a scan are each tried with this many random values of the other elements.
_VARIED_POSITION_COUNT = 4
_VARIANT_COUNT = 8
# The tolerance and the length of the descent that adapts the other elements to a position.
_ADAPTATION_TOLERANCE = 1e-3
_ADAPTATION_ITERATIONS = 6
# Scans of single elements do not cover the space if two of them have this many minima.
_MIN_RUGGED_MINIMUM_COUNT = 50

# New batches of starts, each twice as large as the last, are tried until one adds less than this fraction of the mass.
_MAX_UNSEEN_MASS = 0.005
_MAX_BATCH_COUNT = 4
# A search that has found this many modes of appreciable mass tries such a batch.
_MIN_SUSPECT_MODE_COUNT = 3


class WideningSearch:
    """A list of basins of `objective`, whose minima are the rows of `points`, and the means to extend it.

    With `weighs_modes`, all modes of appreciable mass are sought, and otherwise only the highest. `draw_starts` returns
    a given number of random starts.
    """

    def __init__(
        self,
        objective: Objective,
        points: Array,
        weighs_modes: bool,
        draw_starts: Callable[[int], Array],
        monitor: Monitor,
        rng: np.random.Generator,
    ) -> None:
        self.objective = objective
        self._weighs_modes = weighs_modes
        self._draw_starts = draw_starts
        self._monitor = monitor
        self._rng = rng
        self._probe_budget_ns = max(_PROBE_BUDGET_NS, _PROBE_STEP_COUNT * objective.size**3 / 5)
        self.max_count = choose_mode_count(objective) if weighs_modes else DEFAULT_BASIN_COUNT
        # The elements along which there are more basins than a scan has covered.
        self.unsearched_mask = np.zeros(objective.size, bool)
        self._has_unseen_mass = False
        self._set_points(points)

    @property
    def is_complete(self) -> bool:
        """Whether there is no evidence of appreciable mass in other basins than those of `points`."""
        return not (self._is_full or self._has_unseen_mass or self.unsearched_mask.any())

    @property
    def _is_heavy(self) -> Array:
        return self._mass_deficits < NEGLIGIBLE_LOG_MASS

    @property
    def _is_full(self) -> bool:
        return self._weighs_modes and bool(np.count_nonzero(self._is_heavy) >= self.max_count)

    def _set_points(self, points: Array) -> None:
        objective = self.objective
        self.points = points
        self._values = objective.evaluate(points)
        self._mass_deficits = (
            np.zeros(1) if len(points) == 1 else compute_mass_deficits(objective, points, _MODE_TOLERANCE)
        )
        # An alias at a phase of 1e13 can be lowest by rounding error, and is too imprecise to search from.
        errors = objective.estimate_rounding_error(points) if len(points) > 1 else 0
        self.best_point: Array = points[np.nan_to_num(self._values + ERROR_MARGIN * errors, nan=np.inf).argmin()]
        vars(self).pop("_stds", None)

    @cached_property
    def _stds(self) -> Array:
        """The conditional stds at the best point. An element without curvature gets its magnitude."""
        curvatures = self.objective.compute_hessians(self.best_point[None], exact=False)[0].diagonal()
        has_curvature = np.isfinite(curvatures) & (curvatures > 0)
        return np.where(has_curvature, curvatures**-0.5, np.where(self.best_point, abs(self.best_point), 1))

    def _descend(self, starts: Array) -> None:
        """Add the basins to which `starts` lead."""
        if len(starts):
            descent = run_multistart(self.objective, starts, self._monitor, round_count=SECONDARY_ROUND_COUNT)
            merged = np.vstack([self.points, descent.points])
            self._set_points(select_distinct_basins(self.objective, merged, self.max_count))

    def _select_new_points(self, candidates: Array, known_points: Array) -> Array:
        """Return a mask of the `candidates` that are over one std from each of `known_points` in some element."""
        is_new = np.ones(len(candidates), bool)
        for span in iter_blocks(len(candidates), known_points.size):
            is_new[span] = (abs(candidates[span, None] - known_points) > self._stds).any(axis=2).all(axis=1)
        return is_new

    def _descend_from_candidates(self, candidates: Array) -> None:
        """Descend from the lowest of `candidates` that are competitive and differ from the known minima."""
        max_value = self._values.min() + _MAX_CANDIDATE_ENERGY
        values = self.objective.evaluate(candidates, max_value)
        order = np.argsort(values, kind="stable")
        candidates = candidates[order[values[order] < max_value]]
        cells = np.round((candidates - self.best_point) / self._stds)
        candidates = candidates[np.sort(np.unique(cells, axis=0, return_index=True)[1])]
        self._descend(candidates[self._select_new_points(candidates, self.points)][: self.max_count])

    def scan_axes(self, priorities: Array) -> Array:
        """Add the basins along the axes of the best point, and return the indices of the oscillating elements.

        If not all elements are affordable, those with the lowest `priorities` are scanned.
        """
        axis_count = count_affordable_axes(self.objective, self._probe_budget_ns)
        # A black box is not called with extreme values.
        if not axis_count or self.objective.numerical_error.black_boxes:
            return np.zeros(0, int)
        indices = np.argsort(priorities, kind="stable")[:axis_count]
        minima = find_axis_minima(self.objective, self.best_point, self._stds, indices)
        if minima.indices.size:
            self._descend_from_candidates(replace_elements(self.best_point, minima.indices, minima.positions))
        return np.flatnonzero(minima.counts >= _MIN_OSCILLATION_COUNT)

    def scan_densely(self, scanner: DenseScanner, limits: dict[int, Array | None], start: Array) -> None:
        """Scan each element in `limits` within its limits, and repeat that while other scans improve the best point."""
        results: dict[int, ScanResult] = {}
        scanned_values = dict.fromkeys(limits, np.inf)
        for index in _MAX_SCAN_PASSES * list(limits):
            if self._values.min() > scanned_values[index] - _MIN_SCAN_IMPROVEMENT:
                continue
            result = scanner.scan(self.best_point, index, self._stds[index], start[index], limits[index])
            if result:
                results[index] = result
                self._descend_from_positions(index, result.positions[: self.max_count])
            scanned_values[index] = self._values.min()
        rugged = [index for index, result in results.items() if result.minimum_count >= _MIN_RUGGED_MINIMUM_COUNT]
        # A periodic element such as a phase has no prominent minimum, but its basins are equivalent.
        rugged = [index for index in rugged if results[index].positions.size < results[index].minimum_count - 2]
        if len(rugged) > 1 and not any(results[index].is_prominent for index in rugged):
            self.unsearched_mask[rugged] = True
        for index, result in results.items():
            positions = self.points[self._is_heavy, index]
            is_endless = self._weighs_modes and np.any(positions != np.clip(positions, *result.inner_range))
            self.unsearched_mask[index] |= is_endless or (result.is_truncated and not result.is_prominent)

    def _descend_from_positions(self, index: int, positions: Array) -> None:
        """Descend with element `index` of the best point at each of `positions`, which is held fixed at first."""
        if not positions.size:
            return
        objective = self.objective
        starts = replace_elements(self.best_point, np.full(positions.size, index), positions)
        fixed_mask = np.arange(objective.size) == index
        if objective.size > 1:
            # A bound on a phase or an amplitude can trap the descent from their current values.
            variants = np.repeat(starts[:_VARIED_POSITION_COUNT], _VARIANT_COUNT, axis=0)
            is_varied = (self._rng.random(variants.shape) < 0.5) & ~fixed_mask
            starts = np.vstack([starts, np.where(is_varied, self._draw_starts(len(variants)), variants)])
            adaptation = LevenbergMarquardt(objective, starts, False, _ADAPTATION_TOLERANCE, fixed_mask)
            starts = self._monitor.run(adaptation, _ADAPTATION_ITERATIONS).points
        self._descend(starts)

    def apply_symmetries(self) -> None:
        """Add the images of the known modes under sign changes, exchanges and recombination, until none is new."""
        objective = self.objective
        max_count = int(self._probe_budget_ns / (objective.program.cost_ns + objective.size))
        if not (self._weighs_modes and self._is_heavy.any() and max_count) or is_budget_spent(objective):
            return
        indices, signs = (array[:max_count] for array in list_signed_permutations(objective.size))
        images = signs * self.best_point[indices]
        max_value = self._values.min() + _MAX_CANDIDATE_ENERGY
        is_symmetry = objective.evaluate(images, max_value) < max_value
        if is_symmetry.any():
            is_symmetry &= self._select_new_points(images, self.best_point[None])
        indices = indices[is_symmetry]
        signs = signs[is_symmetry]
        for _ in range(_MAX_SYMMETRY_ROUNDS):
            points = self.points[self._is_heavy][np.argsort(self._mass_deficits[self._is_heavy], kind="stable")]
            if self._is_full or should_stop() or not (len(points) > 1 or (len(points) and len(signs))):
                return
            images = (signs * points[: max(max_count // max(len(signs), 1), 1), indices]).reshape(-1, objective.size)
            self._descend_from_candidates(np.vstack([images, combine_modes(points, self._stds, max_count)]))
            if np.count_nonzero(self._is_heavy) <= len(points):
                return

    def add_batches(self, is_poor_fit: bool) -> None:
        """Descend from new batches of starts while they find new mass, if the fit is poor or there are many modes.

        The mass that a new batch adds estimates the mass that is still unseen, as in Good (1953).
        """
        objective = self.objective
        count = choose_start_count(objective)
        has_many_modes = self._weighs_modes and np.count_nonzero(self._is_heavy) >= _MIN_SUSPECT_MODE_COUNT
        if count == 1 or not (has_many_modes or is_poor_fit):
            return
        for _ in range(_MAX_BATCH_COUNT):
            if self._is_full or is_budget_spent(objective) or should_stop():
                return
            known_points = self.points
            known_value = self._values.min()
            known_count = np.count_nonzero(self._is_heavy)
            self._descend(self._draw_starts(count))
            self.apply_symmetries()
            masses = np.exp(-self._mass_deficits)
            new_mass = masses[self._select_new_points(self.points, known_points)].sum()
            has_new_mode = self._weighs_modes and np.count_nonzero(self._is_heavy) > known_count
            self._has_unseen_mass = bool(has_new_mode and new_mass > _MAX_UNSEEN_MASS * masses.sum())
            if not (self._has_unseen_mass or self._values.min() < known_value - _MIN_SCAN_IMPROVEMENT):
                return
            count *= 2


def choose_mode_count(objective: Objective) -> int:
    """Return the number of modes that can be listed at an acceptable cost."""
    return int(np.clip(_MODES_PER_START * count_affordable_starts(objective), _MIN_MODE_COUNT, _MAX_MODE_COUNT))
