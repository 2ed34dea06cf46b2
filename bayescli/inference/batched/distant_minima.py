"""The search for local minima at any height in some problems of a batch, and their transfer to similar problems.

A mode that matters in only a few problems is usually a far higher local minimum in their neighbours.
"""

from collections.abc import Callable

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.graph import Program, sort_topologically
from bayescli.graph.elementwise import Elementwise
from bayescli.inference.batched.base import evaluate_in_blocks
from bayescli.inference.batched.descent import SIGNIFICANT_ENERGY_DIFFERENCE, BatchMinimiser, BatchModes
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.symmetries import list_signed_permutations

# The number of values at which an element is scanned, and that for a frequency.
_SCAN_POINT_COUNT = 96
_FREQUENCY_SCAN_POINT_COUNT = 2048
# The numbers of starts from minima of the scans, from changes of sign or exchanges, and from random candidates.
_SCANNED_START_COUNT = 6
_PERMUTED_START_COUNT = 4
_RANDOM_START_COUNT = 8
# A minimum of a scan is within the estimate's own mode if it is closer than this many stds.
_MIN_SCAN_DISTANCE = 2
_PERIODIC_FUNCTIONS = frozenset(["sin", "cos", "tan"])
# An element is a frequency if the changes that it causes in a phase differ by this fraction of the greatest.
_MIN_RELATIVE_PHASE_RANGE = 1e-3
# Times are regular if their spectral window exceeds this at the period of one of these quantiles of their gaps.
_MIN_ALIAS_WINDOW = 0.9
_GAP_QUANTILES = np.linspace(0, 0.9, 4)
# In stds. A transferred minimum is followed if its distance from the data is below the margin plus this multiple of
# that of the representative's estimate. A multiple of 1 suffices if both problems have the same inputs.
_TRANSFER_DISTANCE_FACTOR = 1.25
_TRANSFER_DISTANCE_MARGIN = 6.0


class DistantMinimumSearch:
    """Finds the other minima of `objective`. `draw_points` returns a number of random points without their index."""

    def __init__(
        self, objective: Objective, minimiser: BatchMinimiser, modes: BatchModes, draw_points: Callable[[int], Array]
    ) -> None:
        self._objective = objective
        self._minimiser = minimiser
        # A problem that samples a frequency at regular times of its own has aliases that no other problem shows.
        is_frequency, self.has_individual_aliases = _analyse_phases(objective, modes)
        points = draw_points(_FREQUENCY_SCAN_POINT_COUNT if is_frequency.any() else _SCAN_POINT_COUNT)
        self._is_frequency = is_frequency
        self._scan_values = [
            np.unique(values if is_fine else values[:_SCAN_POINT_COUNT])
            for values, is_fine in zip(points.T, is_frequency, strict=True)
        ]

    def find_minima(self, modes: BatchModes, candidates: Array) -> BatchModes:
        """Return the best point of each of `modes` with its lowest other minima, however high they are."""
        spans = iter_blocks(len(modes.points), self._objective.size * sum(map(len, self._scan_values)))
        starts = [self._select_starts(modes.select(span), candidates) for span in spans]
        return self._minimiser.find_modes(np.concatenate(starts), max_height=np.inf)

    def find_transferable(self, modes: BatchModes, points: Array) -> Array:
        """Return which of `points`, shaped (problem, point, element), may lead to a low minimum of `modes`.

        They are the minima of a similar problem, of which the first is its estimate. The prediction at a minimum moves
        by no more than the data do, so it can reach the data only from about as far away as that estimate is.
        """
        variances = self._minimiser.estimate_variance_ratios(modes.points, modes.energies)
        heights = (self._evaluate(points) - modes.energies[:, None]) / variances[:, None]
        distances = np.sqrt(2 * np.maximum(heights, 0))
        is_transferable = distances < _TRANSFER_DISTANCE_FACTOR * distances[:, :1] + _TRANSFER_DISTANCE_MARGIN
        is_transferable[:, 0] = heights[:, 0] < -SIGNIFICANT_ENERGY_DIFFERENCE
        return is_transferable

    def _evaluate(self, points: Array) -> Array:
        return self._objective.evaluate(points.reshape(-1, points.shape[-1])).reshape(points.shape[:-1])

    def _select_starts(self, modes: BatchModes, candidates: Array) -> Array:
        """Return the starts, shaped (problem, start, element), of which the first is the estimate."""
        points = modes.points
        indices, signs = list_signed_permutations(points.shape[1] - 1)
        images = np.repeat(points[:, None], len(indices), axis=1)
        images[..., :-1] = signs * points[:, indices]
        random_starts = np.repeat(candidates[None, :_RANDOM_START_COUNT], len(points), axis=0)
        random_starts[..., -1] = points[:, -1:]
        scans = [self._scan(modes, points, element) for element in range(points.shape[1] - 1)]
        # Half of the aliases of a frequency have the opposite phase.
        negated = np.column_stack([-points[:, :-1], points[:, -1]])
        negated = np.where((negated < self._objective.lower) | (negated > self._objective.upper), points, negated)
        scans += [self._scan(modes, negated, element) for element in np.flatnonzero(self._is_frequency).tolist()]
        scanned_points, scanned_energies = (np.concatenate(arrays, axis=1) for arrays in zip(*scans, strict=True))
        starts = [
            points[:, None],
            _select_lowest(scanned_points, scanned_energies, _SCANNED_START_COUNT, points),
            _select_lowest(images, self._evaluate(images), _PERMUTED_START_COUNT, points),
            _select_lowest(random_starts, self._evaluate(random_starts), _RANDOM_START_COUNT, points),
        ]
        return np.concatenate(starts, axis=1)

    def _scan(self, modes: BatchModes, origins: Array, element: int) -> tuple[Array, Array]:
        """Return points along `element` through `origins`, and their energies, which are inf except at local minima."""
        values = self._scan_values[element]
        points = np.repeat(origins[:, None], values.size, axis=1)
        points[..., element] = values
        energies = self._evaluate(points)
        padded = np.pad(energies, [(0, 0), (1, 1)], constant_values=np.inf)
        is_minimum = (energies < padded[:, :-2]) & (energies <= padded[:, 2:])
        stds = np.linalg.norm(modes.axes[..., element], axis=1, keepdims=True)
        is_minimum &= abs(values - modes.points[:, element, None]) > _MIN_SCAN_DISTANCE * stds
        return points, np.where(is_minimum, energies, np.inf)


def _select_lowest(points: Array, energies: Array, count: int, default_points: Array) -> Array:
    """Return the `count` lowest `points` of each problem, with its default point for any of infinite energy."""
    order = np.argsort(energies, axis=1, kind="stable")[:, :count]
    is_finite = np.isfinite(np.take_along_axis(energies, order, axis=1))
    return np.where(is_finite[..., None], np.take_along_axis(points, order[..., None], axis=1), default_points[:, None])


def _analyse_phases(objective: Objective, modes: BatchModes) -> tuple[Array, Array]:
    """Return the mask of the elements that are frequencies, and that of the problems with their own regular times."""
    size = objective.size - 1
    nodes = sort_topologically(*(term.node for term in objective.terms))
    phases = [
        node.args[0] for node in nodes if isinstance(node.op, Elementwise) and node.op.name in _PERIODIC_FUNCTIONS
    ]
    is_frequency = np.zeros(size, bool)
    has_individual_aliases = np.zeros(len(modes.points), bool)
    steps = np.linalg.norm(modes.padded_axes[0], axis=0) * np.eye(size, size + 1)
    points = np.column_stack([np.tile(modes.points[0, :-1], (len(modes.points), 1)), modes.points[:, -1]])
    for phase in phases:
        program = Program([objective.x], [phase])
        (origins,) = evaluate_in_blocks(program, points)
        changes = abs(program(points[0] + steps)[0] - origins[0]).reshape(size, -1)
        for element in np.flatnonzero(np.ptp(changes, axis=1) > _MIN_RELATIVE_PHASE_RANGE * changes.max(axis=1)):
            is_frequency[element] = True
            if np.ptp(origins, axis=0).any():
                # The changes of the phase are proportional to the times.
                times = evaluate_in_blocks(program, points + steps[element])[0] - origins
                has_individual_aliases |= _find_regular_times(times.reshape(len(points), -1))
    return is_frequency, has_individual_aliases


def _find_regular_times(times: Array) -> Array:
    """Return for each row of `times` whether its entries are close to a lattice."""
    periods = np.quantile(np.diff(np.sort(times, axis=1), axis=1), _GAP_QUANTILES, axis=1)
    windows = [abs(np.exp(2j * np.pi * times / period[:, None]).mean(axis=1)) for period in periods]
    return np.asarray((np.array(windows) > _MIN_ALIAS_WINDOW).any(axis=0))
