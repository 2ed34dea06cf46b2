"""The search for all local minima of a function of a few log-hyperparameters, by scans along single axes.

All distances are in natural logarithms, and the function is an energy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array
from bayescli.solvers.optimize.finite_difference_newton import (
    HyperparameterMinimum,
    ScalarFunction,
    minimise_along_axis,
    minimise_by_differences,
)

# The predicted number of function values with which a profile minimises over one other axis.
EVALUATIONS_PER_PROFILED_AXIS = 5
# A minimum that is this much above the lowest one has no mass under any of the priors, and is not refined.
_MAX_ENERGY_EXCESS = 40
# A profile stays within this distance of the start and the lowest minimum, since extreme values make solves slow.
_MAX_PROFILE_DISTANCE = 5
# Energies that differ by less than this are equal, so that the rounding errors on a plateau are not minima.
_ENERGY_TOLERANCE = 0.01
# A scan refines at most this many of its minima, the lowest first.
_MAX_REFINEMENT_COUNT = 4
# Two minima are the same if they are within this many std.
_MIN_SEPARATION = 0.5


@dataclass(frozen=True)
class AxisScan:
    """The increasing `positions` at which one coordinate is tried."""

    axis: int
    positions: Array
    # Whether the other coordinates are minimised at each position, instead of being fixed at the lowest minimum.
    is_profile: bool


def find_local_minima(
    function: ScalarFunction, start: Array, first: HyperparameterMinimum, scans: Sequence[AxisScan], is_noisy: bool
) -> list[HyperparameterMinimum]:
    """Return `first`, which a search from `start` found, and the other minima that `scans` reveal, the lowest first."""
    minima = [first]
    for scan in scans:
        points = _run_scan(function, start, minima[0].point, scan)
        values = np.array([function(point) for point in points])
        refinement_count = 0
        for index, predicted_value in _list_scan_minima(values):
            is_negligible = predicted_value > minima[0].value + _MAX_ENERGY_EXCESS
            if is_negligible or any(_has_descent_to(minimum, scan, values, index) for minimum in minima):
                continue
            no_wide_scans = np.zeros(start.size, bool)
            found = minimise_by_differences(function, start, no_wide_scans, is_noisy, initial_point=points[index])
            minima = _insert_minimum(minima, found)
            refinement_count += 1
            if refinement_count == _MAX_REFINEMENT_COUNT:
                break
    return minima


def are_same_minimum(first: HyperparameterMinimum, second: HyperparameterMinimum) -> bool:
    """Return whether each of two minima is within a fraction of a std of the other."""
    offset = first.point - second.point
    return all(abs(offset @ minimum.hessian @ offset) < _MIN_SEPARATION**2 for minimum in (first, second))


def _run_scan(function: ScalarFunction, start: Array, best_point: Array, scan: AxisScan) -> Array:
    """Return the point for each position of `scan`, shaped (position, coordinate)."""
    is_scanned = np.arange(start.size) == scan.axis
    points = np.where(is_scanned, scan.positions[:, None], best_point)
    if not scan.is_profile:
        return points
    lower = np.minimum(start, best_point) - _MAX_PROFILE_DISTANCE
    upper = np.maximum(start, best_point) + _MAX_PROFILE_DISTANCE

    def evaluate_nearby(point: Array) -> float:
        return function(point) if np.all(is_scanned | ((lower < point) & (point < upper))) else np.inf

    point = start
    for index, position in enumerate(scan.positions):
        # A scale that vanished at the previous position would stay on its plateau, so `start` is tried too.
        point = min((np.where(is_scanned, position, trial) for trial in (point, start)), key=function)
        for axis in np.eye(start.size)[~is_scanned]:
            point = minimise_along_axis(evaluate_nearby, point, axis)
        points[index] = point
    return points


def _list_scan_minima(values: Array) -> list[tuple[int, float]]:
    """Return the index of each local minimum of `values`, with a bound on the function near it, the lowest first."""
    padded = np.pad(values, 1, mode="reflect")
    rises = np.array([padded[:-2], padded[2:]]) - values
    indices = np.flatnonzero(np.isfinite(values) & (rises >= 0).all(axis=0))
    # A convex function falls between two positions by less than it rises to the farther neighbour.
    return [
        (index, values[index] - rises[:, index].max()) for index in sorted(indices.tolist(), key=values.__getitem__)
    ]


def _has_descent_to(minimum: HyperparameterMinimum, scan: AxisScan, values: Array, index: int) -> bool:
    """Return whether the scan leads from `index` to `minimum` without rising."""
    position = minimum.point[scan.axis]
    lower, upper = sorted((position, scan.positions[index]))
    between = values[(scan.positions >= lower) & (scan.positions <= upper)]
    return bool(between.max(initial=minimum.value) < values[index] + _ENERGY_TOLERANCE)


def _insert_minimum(minima: list[HyperparameterMinimum], found: HyperparameterMinimum) -> list[HyperparameterMinimum]:
    """Return `minima` with `found` if it is new. It becomes the first only if it is clearly lower."""
    if found.value < minima[0].value - _ENERGY_TOLERANCE:
        return [found, *(minimum for minimum in minima if not are_same_minimum(minimum, found))]
    if any(are_same_minimum(minimum, found) for minimum in minima):
        return minima
    return [*minima, found]
