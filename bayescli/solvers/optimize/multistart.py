"""Multistart optimisation: descend from all starts in one batch, then refine the distinct ends into verified modes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.deadline import should_stop
from bayescli.core.progress import ProgressCallback
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.basins import ERROR_MARGIN, NEGLIGIBLE_ENERGY_DIFFERENCE, select_distinct_basins
from bayescli.solvers.optimize.levenberg_marquardt import DescentObjective, LevenbergMarquardt
from bayescli.solvers.optimize.mode import Mode, RefinedModes
from bayescli.solvers.optimize.ray_scan import find_ray_starts
from bayescli.solvers.optimize.reconditioning import refine_ill_conditioned_mode
from bayescli.solvers.optimize.smoothing import SmoothingHomotopy
from bayescli.solvers.optimize.starts import choose_start_count, count_affordable_starts

# The number of iterations in each round of successive halving. A secondary search runs only the first rounds.
_ROUND_ITERATIONS = (30, 30, 60, 120, 240, 500, 1000)
SECONDARY_ROUND_COUNT = 3
# In energy. This is the default tolerance of a descent.
_DESCENT_TOLERANCE = 1e-9
# After a round of at least this many iterations, a start is dropped unless repeating its last decrease this many
# times would take it below the best finished start.
_MIN_PRUNING_ITERATIONS = 60
_PRUNING_HORIZON = 20
# With a black box, that test is also made at this interval of iterations, with this number of repetitions.
_BLACK_BOX_PRUNING_INTERVAL = 3
_BLACK_BOX_PRUNING_HORIZON = 10
# That test allows for a lower mode whose widths are greater by this log, on average over the elements.
_BLACK_BOX_LOG_WIDTH_RATIO = 2.5
# The estimated time in black boxes after which the search for other basins stops.
_BLACK_BOX_BUDGET_NS = 3e9

# Two final energies are distinct if they differ by this tolerance, relative and absolute, plus this many errors.
_DISTINCT_ENERGY_TOLERANCE = 1e-6
_DISTINCT_ERROR_MARGIN = 10
# The dense multistart runs if there are this many distinct energies, and at most this many starts for each.
_MIN_DISTINCT_COUNT = 3
_MAX_STARTS_PER_BASIN = 6
# It draws this multiple of the affordable number of starts, within limits.
_DENSE_START_FACTOR = 20
_MIN_DENSE_STARTS = 32
_MAX_DENSE_STARTS = 8000
_MAX_DENSE_BLACK_BOX_STARTS = 256
# They get a short descent with this tolerance and length, after which this many continue.
_DENSE_TOLERANCE = 1e-3
_DENSE_ITERATIONS = 8
_DENSE_SURVIVOR_COUNT = 64

# The number of modes from which rays are scanned, and the number of starts that one scan may yield.
_MAX_SCAN_COUNT = 4
_MAX_SCAN_STARTS = 32

# The number of times that refinement may restart from a lower point, and the iteration limit of each restart.
_MAX_REFINEMENT_PASSES = 6
_MAX_RESTART_ITERATIONS = 200
# The tolerances and iteration limits of the final descents.
_GAUSS_NEWTON_TOLERANCE = 1e-12
_MAX_GAUSS_NEWTON_ITERATIONS = 12
_NEWTON_TOLERANCE = 1e-22
_MAX_NEWTON_ITERATIONS = 100

# Modes tie if their energies agree to these tolerances, plus their numerical errors.
_ABSOLUTE_TIE_TOLERANCE = 1e-7
_RELATIVE_TIE_TOLERANCE = 1e-11
# In energy. A mode's rounding error counts toward a tie only up to this amount.
_MAX_TIE_ERROR = 0.01
# Two values are mirror images if their sum is below this fraction of their magnitude.
_MIRROR_TOLERANCE = 0.01
# Distances from the start are compared to this many decimals.
_DISTANCE_DECIMALS = 6


@dataclass
class Monitor:
    """The callbacks of an optimiser. The recorded point is written as the result if `max_time` stops the search."""

    progress: ProgressCallback
    record_point: Callable[[Array], None]

    def run(self, descent: LevenbergMarquardt, max_iterations: int) -> LevenbergMarquardt:
        """Advance `descent` one iteration at a time while reporting on it, and return it."""
        for _ in range(max_iterations):
            if not descent.is_running.any() or should_stop():
                break
            descent.run(1)
            self.record_point(descent.points[descent.values.argmin()])
            self.progress(
                f"optimising: iteration {descent.iteration_counts.max()}, objective {descent.values.min():.6g}", None
            )
        return descent


def run_multistart(
    objective: Objective,
    starts: Array,
    monitor: Monitor,
    tolerance: float = _DESCENT_TOLERANCE,
    round_count: int | None = None,
) -> LevenbergMarquardt:
    """Descend from each row of `starts` by successive halving, for at most `round_count` rounds.

    After each round the worse half of the running starts is stopped, except for the first start. A nonsmooth
    objective gets one round, since `refine_modes` continues with a smoothed one.
    """
    descent = LevenbergMarquardt(objective, starts, use_exact_hessian=False, tolerance=tolerance)
    if SmoothingHomotopy(objective).is_needed:
        round_count = 1
    for iteration_count in _ROUND_ITERATIONS[:round_count]:
        previous_values = descent.values.copy()
        if objective.numerical_error.black_boxes:
            _run_with_early_pruning(descent, iteration_count, monitor)
        else:
            monitor.run(descent, iteration_count)
        if iteration_count >= _MIN_PRUNING_ITERATIONS:
            extrapolated = descent.values - _PRUNING_HORIZON * (previous_values - descent.values)
            descent.is_running &= extrapolated < _get_best_finished_value(descent)
        running = np.flatnonzero(descent.is_running)
        worse_half = running[np.argsort(descent.values[running])][(running.size + 1) // 2 :]
        descent.is_running[worse_half[worse_half > 0]] = False
    return descent


def _run_with_early_pruning(descent: LevenbergMarquardt, iteration_count: int, monitor: Monitor) -> None:
    """Run one round for an expensive model, stopping starts that descend slowly far above a known mode."""
    for _ in range(iteration_count // _BLACK_BOX_PRUNING_INTERVAL):
        previous_values = descent.values.copy()
        monitor.run(descent, _BLACK_BOX_PRUNING_INTERVAL)
        best_value = _get_best_finished_value(descent)
        if is_budget_spent(descent.objective):
            is_promising = descent.values < best_value
        else:
            extrapolated = descent.values - _BLACK_BOX_PRUNING_HORIZON * (previous_values - descent.values)
            max_difference = NEGLIGIBLE_ENERGY_DIFFERENCE + _BLACK_BOX_LOG_WIDTH_RATIO * descent.points.shape[1]
            is_promising = extrapolated < best_value + max_difference
        descent.is_running[1:] &= is_promising[1:]


def _get_best_finished_value(descent: LevenbergMarquardt) -> float:
    return float(descent.values[~descent.is_running].min(initial=np.inf))


def is_budget_spent(objective: DescentObjective) -> bool:
    """Return whether the black boxes of `objective` have used the time that the search for other basins may take."""
    return objective.numerical_error.spent_cost > _BLACK_BOX_BUDGET_NS


def has_many_basins(descent: LevenbergMarquardt) -> bool:
    """Return whether the starts of `descent` converged quickly to many distinct energies, as for a frequency."""
    has_converged = descent.has_terminated & (descent.iteration_counts < _ROUND_ITERATIONS[0])
    values = np.sort(descent.values[has_converged])
    error_margin = _DISTINCT_ERROR_MARGIN * descent.objective_errors[descent.values.argmin()]
    tolerances = _DISTINCT_ENERGY_TOLERANCE * abs(values[1:]) + _DISTINCT_ENERGY_TOLERANCE + error_margin
    distinct_count = np.count_nonzero(np.diff(values) > tolerances)
    return bool(distinct_count >= max(len(descent.values) / _MAX_STARTS_PER_BASIN, _MIN_DISTINCT_COUNT))


def run_dense_multistart(
    objective: Objective, initial: LevenbergMarquardt, draw_starts: Callable[[int], Array], monitor: Monitor
) -> Array:
    """Return the best ends from many more starts if `initial` found many basins, as for a frequency; else no rows.

    `draw_starts` returns a given number of random starts.
    """
    if not has_many_basins(initial) or is_budget_spent(objective):
        return np.zeros((0, objective.size))
    max_count = _MAX_DENSE_BLACK_BOX_STARTS if objective.numerical_error.black_boxes else _MAX_DENSE_STARTS
    count = int(np.clip(_DENSE_START_FACTOR * count_affordable_starts(objective), _MIN_DENSE_STARTS, max_count))
    starts = draw_starts(count)
    screening = LevenbergMarquardt(objective, starts, use_exact_hessian=False, tolerance=_DENSE_TOLERANCE)
    monitor.run(screening, _DENSE_ITERATIONS)
    survivors = screening.points[np.argsort(screening.values)[:_DENSE_SURVIVOR_COUNT]]
    descent = run_multistart(objective, survivors, monitor, round_count=SECONDARY_ROUND_COUNT)
    return descent.points[np.isfinite(descent.values)]


def scan_for_basins(objective: Objective, ends: Array, monitor: Monitor, rng: np.random.Generator) -> Array:
    """Return one point in each distinct basin among `ends` and among those that rays from the best ones lead to."""
    points = select_distinct_basins(objective, ends)
    start_count = min(choose_start_count(objective), _MAX_SCAN_STARTS)
    if start_count <= 1:
        return points
    scanned = np.zeros((0, objective.size))
    for _ in range(_MAX_SCAN_COUNT):
        unscanned = [point for point in points if not (point == scanned).all(axis=1).any()]
        if not unscanned or is_budget_spent(objective):
            break
        origin = unscanned[objective.evaluate(np.array(unscanned)).argmin()]
        scanned = np.vstack([scanned, origin])
        starts = find_ray_starts(Mode(objective, origin), start_count, rng)
        if len(starts):
            descent = run_multistart(objective, starts, monitor, round_count=SECONDARY_ROUND_COUNT)
            points = select_distinct_basins(objective, np.vstack([points, descent.points]))
    return points


def refine_modes(objective: Objective, ends: Array, start: Array, monitor: Monitor) -> RefinedModes:
    """Return the verified modes that `ends` lead to, with the best found again in a better basis if it needs one.

    Ties between modes are broken by their similarity to `start`.
    """

    def refine_reconditioned(reconditioned: Objective, origin: Array) -> RefinedModes:
        descent = run_multistart(reconditioned, origin[None], monitor)
        return _refine_ends(reconditioned, descent.points, origin, monitor)

    return refine_ill_conditioned_mode(objective, _refine_ends(objective, ends, start, monitor), refine_reconditioned)


def _refine_ends(objective: Objective, ends: Array, start: Array, monitor: Monitor) -> RefinedModes:
    """Converge with Newton's method, and restart from any lower point that is found near a saddle or on a plateau."""
    smoothed = None
    homotopy = SmoothingHomotopy(objective)
    if homotopy.is_needed:
        best_index = objective.evaluate(ends).argmin()
        if best_index > 0:
            ends = np.vstack([ends[best_index], ends])
        ends, smoothed = homotopy.descend(ends)
    if smoothed is not None:
        objective = smoothed
    points = select_distinct_basins(objective, ends, len(ends))
    iteration_count = 0
    for _ in range(_MAX_REFINEMENT_PASSES):
        descent = _run_final_descent(objective, points, monitor)
        iteration_count += int(descent.iteration_counts[descent.values.argmin()])
        modes = [Mode(objective, point) for point in select_distinct_basins(objective, descent.points, len(ends))]
        if all(mode.lower_point is None for mode in modes):
            break
        starts = np.array([mode.point if mode.lower_point is None else mode.lower_point for mode in modes])
        restart = LevenbergMarquardt(objective, starts, use_exact_hessian=False, tolerance=_DESCENT_TOLERANCE)
        points = monitor.run(restart, _MAX_RESTART_ITERATIONS).points
    return RefinedModes(_sort_modes(modes, start), iteration_count, is_nonsmooth=smoothed is not None)


def _run_final_descent(objective: Objective, points: Array, monitor: Monitor) -> LevenbergMarquardt:
    if objective.numerical_error.black_boxes:
        # The second derivatives of a black box are expensive, and Gauss-Newton steps often converge without them.
        descent = LevenbergMarquardt(objective, points, use_exact_hessian=False, tolerance=_GAUSS_NEWTON_TOLERANCE)
        monitor.run(descent, _MAX_GAUSS_NEWTON_ITERATIONS)
        if not descent.is_running.any():
            return descent
        points = descent.points
    descent = LevenbergMarquardt(objective, points, use_exact_hessian=True, tolerance=_NEWTON_TOLERANCE)
    return monitor.run(descent, _MAX_NEWTON_ITERATIONS)


def _sort_modes(modes: list[Mode], start: Array) -> list[Mode]:
    """Sort by value. Among modes that are equal within their rounding errors, the one most like `start` is first.

    That is the one with the fewest mirrored signs, as of a width that is squared, and then the nearest in units of
    the best mode's stds. Neither criterion depends on the unit or the origin of an element.
    """
    best = min(modes, key=lambda mode: mode.value + mode.value_error)
    tolerance = (
        _ABSOLUTE_TIE_TOLERANCE
        + _RELATIVE_TIE_TOLERANCE * abs(best.value)
        + ERROR_MARGIN * min(mode.objective_error for mode in modes)
        + best.value_error
    )
    # A mode with a large error, such as one at a phase of 1e14, is too imprecise to represent its aliases.
    tied = [mode for mode in modes if mode.value - min(mode.value_error, _MAX_TIE_ERROR) <= best.value + tolerance]
    tied_points = np.array([mode.point for mode in tied]).reshape(-1, start.size)

    def compute_sort_key(mode: Mode) -> tuple[float, int, float]:
        if mode not in tied:
            return np.nan_to_num(mode.value + mode.value_error, nan=np.inf), 0, 0
        has_mirror_image = (abs(tied_points + mode.point) < _MIRROR_TOLERANCE * abs(mode.point)).any(axis=0)
        flip_count = np.count_nonzero(has_mirror_image & ((mode.point < 0) != (start < 0)))
        distance = np.log1p(abs(mode.point - start) / best.stds).sum()
        return -np.inf, int(flip_count), round(distance, _DISTANCE_DECIMALS)

    return sorted(modes, key=compute_sort_key)
