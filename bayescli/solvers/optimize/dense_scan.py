"""A scan of one element at the resolution of its basins, as for a frequency or the position of a peak.

At each point of the scan, the other elements are eliminated by one Gauss-Newton step. That is exact for those that
enter linearly (variable projection, Golub and Pereyra, 1973), and for a sinusoid it gives the periodogram.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.core.deadline import should_stop
from bayescli.graph import Node, Program, build_jvp, make_variable
from bayescli.graph.black_box_op import has_black_box
from bayescli.graph.elementwise import sqrt
from bayescli.graph.linear import concatenate, reduce_sum
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.axis_scan import evaluate_along_axes, replace_elements
from bayescli.solvers.optimize.basins import NEGLIGIBLE_ENERGY_DIFFERENCE
from bayescli.solvers.optimize.quadratic import solve_batch

# The distances, in conditional stds, at which the width of the current basin is measured.
_PILOT_DISTANCES = np.geomspace(0.01, 1e14, 200)
# The basin ends where the energy has risen by this amount, and then grows by less than this factor per distance.
_MIN_BASIN_DEPTH = 1e-3
_SATURATION_RATIO = 1.05
# That rise must also exceed this multiple of the energy's numerical error.
_ERROR_MARGIN = 100
# The spacing of the scan, as a fraction of the basin's half width at half depth. A point then lies within the second
# fraction of the depth from the bottom of each basin of that width.
_SPACING_FRACTION = 0.7
_DEPTH_ERROR_FRACTION = 0.25
# The distances, in spacings, at which the prior is probed, and the rise of its energy that ends the range.
_RANGE_DISTANCES = np.geomspace(1, 1e15, 200)
_MAX_PRIOR_ENERGY = 15.0
# The distances, in spacings, at which the sensitivity is measured, and the range of the steps between two of them.
_KNOT_DISTANCES = np.geomspace(0.01, 1e13, 100)
_KNOT_STEP_RANGE = 1e-5, 1e7
# Without a bound or a prior, the scan covers this many spacings on each side for each datum, and at least this many.
# That exceeds the Nyquist frequency of equally spaced data.
_UNBOUNDED_STEPS_PER_DATUM = 4
_MIN_UNBOUNDED_STEP_COUNT = 100
# The budget of all scans. One of a position, or of an infinite range, gets the second, or the third if the fit is poor.
_BUDGET_NS = 1e10
_OPTIONAL_BUDGET_NS = 1e8
_POOR_FIT_BUDGET_NS = 1e9
# A scan that its budget cannot complete uses the budget divided by this.
_TRUNCATION_DIVISOR = 20
# The lowest minimum is prominent if it is this many times as deep as chance would make it, by extrapolation from the
# minimum of this rank. Noise alone exceeds that in about 2% of scans.
_MIN_PROMINENCE = 1.5
_REFERENCE_RANK = 20
# The damping of the Gauss-Newton step, relative to the diagonal of the Hessian.
_DAMPING = 1e-10
# The number of points between two tests of the deadline, and the fixed cost of each in nanoseconds.
_BLOCK_POINT_COUNT = 4096
_POINT_OVERHEAD_NS = 300


@dataclass(frozen=True)
class ScanResult:
    """The outcome of the scan of one element."""

    # The local minima that may be as low as the origin of the scan, lowest first, excluding the origin's own.
    positions: Array
    minimum_count: int
    # Whether the lowest minimum is much deeper than chance would make it.
    is_prominent: bool
    # Whether the budget ended the scan before it had covered a finite range.
    is_truncated: bool
    # Where neither a bound nor a prior limits the range, the element is in the outer half of the scan beyond these.
    inner_range: Array


class DenseScanner:
    """Scans elements of `objective` within the range that `prior` supports, within a budget of counted cost.

    `outputs` are the vector-valued graphs of the model's predictions, in units of the noise.
    """

    def __init__(
        self, objective: Objective, prior: Objective, outputs: Sequence[Node], data_count: int, is_poor_fit: bool
    ) -> None:
        self._sensitivity_program = None
        if outputs and not has_black_box(*outputs):
            direction = make_variable(objective.x.shape)
            derivatives = build_jvp(concatenate(outputs), objective.x, direction)
            self._sensitivity_program = Program([objective.x, direction], [sqrt(reduce_sum(derivatives**2))])
        self._objective = objective
        self._prior = prior
        self._data_count = data_count
        self._is_poor_fit = is_poor_fit
        # The derivatives of a black box are finite differences, which cost too much.
        self._eliminates = objective.size > 1 and not objective.uses_black_box
        evaluation_count = objective.size + 2 if self._eliminates else 1
        point_cost_ns = evaluation_count * objective.program.cost_ns + objective.size**3 + _POINT_OVERHEAD_NS
        self._remaining_count = int(_BUDGET_NS / point_cost_ns)
        self._optional_count = int((_POOR_FIT_BUDGET_NS if is_poor_fit else _OPTIONAL_BUDGET_NS) / point_cost_ns)
        step_count = max(_UNBOUNDED_STEPS_PER_DATUM * data_count, _MIN_UNBOUNDED_STEP_COUNT)
        self._unbounded_step_count = min(step_count, self._optional_count // 2)

    def scan(self, point: Array, index: int, std: float, start: float, limits: Array | None) -> ScanResult | None:
        """Scan element `index` from the mode `point`, or return None if its basin or its range has no measurable width.

        `std` is its conditional std. The scan stays within `limits` if those are given. If the range is infinite or
        too wide, the part around `start` is scanned.
        """
        max_count = self._remaining_count if limits is None else min(self._remaining_count, self._optional_count)
        if max_count < 2 * _PILOT_DISTANCES.size:
            return None
        spacing = _SPACING_FRACTION * self._measure_half_width(point, index, std)
        if not np.isfinite(spacing):
            return None
        ends = self._find_range(point, index, spacing)
        if limits is not None:
            ends = np.clip(limits, *ends)
        is_unbounded = np.isinf(ends)
        knots, knot_steps = self._count_steps(point, index, spacing, start, ends)
        # The range is one point if `limits` lie outside the bounds or the support of the prior.
        if knots.size < 2:
            return None
        centre = np.interp(start, knots, knot_steps)
        # An infinite end may be finitely many steps away, as an infinite period is. The scan then begins there.
        is_reached = is_unbounded & (np.diff(knot_steps)[[0, -1]] < 1)
        if is_reached.any():
            is_upper = is_reached[1] and (start >= 0 or not is_reached[0])
            centre = knot_steps[-1 if is_upper else 0]
        window = centre + self._unbounded_step_count * np.array([-1, 1])
        low, high = np.clip(window, knot_steps[0], knot_steps[-1]) if is_reached.any() else knot_steps[[0, -1]]
        low, high = np.where(is_unbounded & ~is_reached, window, [low, high])
        # Half of the budget is left for other elements. A scan that cannot be complete gets less.
        full_step_count = high - low
        is_truncated = full_step_count > max_count // 2
        if is_truncated:
            step_count = max_count // _TRUNCATION_DIVISOR
            low = np.clip(centre - step_count / 2, low, high - step_count)
            high = low + step_count
        positions = np.interp(np.linspace(low, high, int(high - low) + 2), knot_steps, knots)
        inner_range = np.interp((window + centre) / 2, knot_steps, knots)
        inner_range = np.where(is_unbounded & ~is_reached, inner_range, [-np.inf, np.inf])
        values = self._compute_profile(point, index, positions)
        padded = np.pad(values, 1, constant_values=np.inf)
        minima = np.flatnonzero((values < padded[:-2]) & (values <= padded[2:]))
        if not minima.size:
            return None
        minima = minima[np.argsort(values[minima], kind="stable")]
        best_value = min(values[minima[0]], self._objective.evaluate(point[None])[0])
        typical_value = np.median(values[np.isfinite(values)])
        depth = typical_value - best_value
        is_competitive = values[minima] < best_value + NEGLIGIBLE_ENERGY_DIFFERENCE + _DEPTH_ERROR_FRACTION * depth
        is_competitive &= abs(positions[minima] - point[index]) > spacing
        return ScanResult(
            positions[minima[is_competitive]],
            minima.size,
            is_prominent=self._is_prominent(best_value, typical_value, values[minima], (high - low) / full_step_count),
            is_truncated=bool(is_truncated and limits is None and not is_unbounded.any()),
            inner_range=inner_range,
        )

    def _is_prominent(self, best_value: float, typical_value: float, minima: Array, scanned_fraction: float) -> bool:
        """Return whether `best_value` is below what noise would give anywhere in the range. `minima` are sorted.

        The depths of noise peaks in the log of the sum of squares are exponentially distributed (Scargle, 1982).
        """
        # This is half of the sum of squares at the best point. The energy itself may have an arbitrary offset.
        baseline = max(self._data_count / 2, best_value if self._is_poor_fit else 1)
        rank = min(_REFERENCE_RANK, minima.size // 8)
        typical_height, reference_height = np.log1p((np.array([typical_value, minima[rank]]) - best_value) / baseline)
        # The typical value is a median, which half of the peaks exceed.
        expected_ratio = np.log(minima.size / scanned_fraction / 2) / np.log(minima.size / (rank + 1) / 2)
        return bool(typical_height > _MIN_PROMINENCE * expected_ratio * (typical_height - reference_height))

    def _count_steps(self, point: Array, index: int, spacing: float, start: float, ends: Array) -> tuple[Array, Array]:
        """Return increasing values of element `index` within `ends`, and the number of steps of the scan up to each.

        The step is `spacing` at `point`, and is inversely proportional to the sensitivity of the model elsewhere. The
        basins of a period, for example, widen as its square.
        """
        offsets = spacing * np.concatenate([-_KNOT_DISTANCES, [0], _KNOT_DISTANCES])
        origins = np.array([point[index], start, 0, *ends])
        knots = np.unique(np.clip(origins[np.isfinite(origins), None] + offsets, *ends))
        sensitivities = np.ones(knots.size + 1)
        if self._sensitivity_program and knots.size < self._remaining_count:
            points = replace_elements(point, np.full(knots.size + 1, index), np.append(knots, point[index]))
            direction = (np.arange(point.size) == index).astype(float)
            blocks = iter_blocks(len(points), self._sensitivity_program.max_array_size)
            sensitivities = np.concatenate([self._sensitivity_program(points[span], direction)[0] for span in blocks])
        ratios = np.nan_to_num(sensitivities[:-1] / sensitivities[-1], nan=1)
        step_counts = np.diff(knots) / spacing * np.sqrt(ratios[:-1]) * np.sqrt(ratios[1:])
        # The lower limit keeps the sum increasing, and the upper one keeps it precise.
        return knots, np.append(0, np.cumsum(step_counts.clip(*_KNOT_STEP_RANGE)))

    def _measure_half_width(self, point: Array, index: int, std: float) -> float:
        """Return the distance at which the profile reaches half of the basin's depth on the nearer side, or inf."""
        distances = std * _PILOT_DISTANCES
        positions = point[index] + np.concatenate([[0], -distances, distances])
        values = self._compute_profile(point, index, positions)
        min_depth = _MIN_BASIN_DEPTH + _ERROR_MARGIN * self._objective.estimate_error(point)
        half_widths = [np.inf]
        for rises in (values[1:] - values[0]).reshape(2, -1):
            has_saturated = (rises[:-1] > min_depth) & (rises[1:] < _SATURATION_RATIO * rises[:-1])
            if has_saturated.any():
                half_widths.append(distances[np.argmax(rises > rises[has_saturated.argmax()] / 2)])
        return min(half_widths)

    def _find_range(self, point: Array, index: int, spacing: float) -> Array:
        """Return the ends of the interval of element `index` outside which the prior is negligible."""
        offsets = spacing * np.concatenate([-_RANGE_DISTANCES[::-1], [0], _RANGE_DISTANCES])
        bounds = np.array([self._objective.lower[index], self._objective.upper[index]])
        positions = np.clip(point[index] + offsets, *bounds)
        (energies,) = evaluate_along_axes(self._prior, point, np.array([index]), positions[None])
        supported = np.flatnonzero(energies <= energies.min() + _MAX_PRIOR_ENERGY)
        return np.concatenate([bounds[:1], positions, bounds[1:]])[[supported[0], supported[-1] + 2]]

    def _compute_profile(self, point: Array, index: int, positions: Array) -> Array:
        """Return the energy at each of `positions` of element `index`, minimised over the other elements."""
        objective = self._objective
        values = np.full(positions.size, np.inf)
        inside = np.flatnonzero((positions >= objective.lower[index]) & (positions <= objective.upper[index]))
        self._remaining_count -= inside.size
        for span in iter_blocks(inside.size, 1, _BLOCK_POINT_COUNT):
            if should_stop():
                break
            block = inside[span]
            points = replace_elements(point, np.full(block.size, index), positions[block])
            values[block] = (
                self._minimise_over_others(points, index) if self._eliminates else objective.evaluate(points)
            )
        return values

    def _minimise_over_others(self, points: Array, index: int) -> Array:
        """Return the energy that a Gauss-Newton step in all elements except `index` predicts from each point."""
        others = np.delete(np.arange(self._objective.size), index)
        values, gradients = self._objective.evaluate_with_gradients(points)
        hessians = self._objective.compute_hessians(points, exact=False)[:, others[:, None], others]
        scales = np.sqrt(abs(hessians.diagonal(0, 1, 2)))
        scales = np.where(scales > 0, scales, np.inf)
        scaled_hessians = hessians / scales[:, None] / scales[..., None] + _DAMPING * np.eye(others.size)
        scaled_gradients = gradients[:, others] / scales
        decreases = np.vecdot(scaled_gradients, solve_batch(scaled_hessians, scaled_gradients)) / 2
        return values - np.where(np.isfinite(decreases) & (decreases > 0), decreases, 0)
