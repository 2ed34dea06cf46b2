"""Measure how a density behaves along coordinate axes, toward infinity and toward its bounds.

A ray moves one element toward one end of its range. Along a ray the density is modelled as distance**-power, where
the distance is measured from the starting point toward infinity, and from the bound toward a bound. The mass of a ray
is infinite if the power is at most 1 toward infinity, or at least 1 toward a bound.
"""

from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import EPSILON, Array, iter_blocks
from bayescli.graph import Program
from bayescli.posterior.objective import Objective, build_energy
from bayescli.solvers.optimize.basins import NEGLIGIBLE_ENERGY_DIFFERENCE

# Distances toward infinity, as multiples of an element's magnitude plus its std. The first two give the power, and
# the last two show a plateau. A black box gets only moderate values.
_FAR_DISTANCES = np.array([1e8, 1e16, 1e40])
_BLACK_BOX_DISTANCES = np.array([1e2, 1e3])
# Distances from a bound, as fractions of the starting point's.
_BOUND_FRACTIONS = np.array([1e-6, 1e-9])
# An energy that rises by less than this between the last two distances has reached a plateau.
_PLATEAU_TOLERANCE = 1e-3
# The error of a measured power. It is below the 0.001 by which a gamma prior of shape 0.001 is integrable.
_POWER_TOLERANCE = 5e-4
# A sum of terms is a numerical failure if its rounding error exceeds this, absolutely and relative to the sum.
_MAX_ROUNDING_ERROR = 1e-4
# These locate the distance at which evaluation fails to 1%, within 40 decades.
_BISECTION_COUNT = 14
# The number of failing rays that are examined, and the number of quadrature nodes along each.
_MAX_FAILING_RAYS = 16
_NODE_COUNT = 48
# The bisection and the quadrature start at a distance of one std divided by these.
_BISECTION_START_DIVISOR = 10
_FIRST_NODE_DIVISOR = 20
# A numerical failure matters if it hides this fraction of a ray's second moment, which is 1% of a std.
_MAX_HIDDEN_FRACTION = 0.02


@dataclass
class Tails:
    """The behaviour of the rays. Each array is shaped (side, element), with the lower side first.

    A height is an energy minus that at the starting point.
    """

    # The height at which a ray of infinite mass begins; inf if its mass is finite.
    divergence_heights: Array
    # The power toward infinity; inf if the tail is too low to affect a mean.
    powers: Array
    # Whether overflow or cancellation ends the ray while its density still matters.
    is_truncated: Array


class TailProbe:
    """Rays of `objective` from `point`, whose elements have the approximate posterior stds `stds`."""

    def __init__(self, objective: Objective, point: Array, stds: Array) -> None:
        self._objective = objective
        self._point = point
        self._stds = stds
        energies = [build_energy([term]) for term in objective.terms]
        self._program = Program([objective.x], energies if energies else [build_energy([])])
        self._start_energy = float(objective.evaluate(point[None])[0])

    def measure_tails(self, elements: Array, is_black_box: bool = False) -> Tails:
        """Probe both sides of the elements with the indices `elements`. The others are reported as light-tailed."""
        shape = (2, self._point.size)
        tails = Tails(np.full(shape, np.inf), np.full(shape, np.inf), np.zeros(shape, bool))
        if not np.isfinite(self._start_energy):
            return tails
        for side, bounds in enumerate((self._objective.lower, self._objective.upper)):
            is_unbounded = np.isinf(bounds[elements])
            if is_unbounded.any():
                self._probe_infinity(tails, side, elements[is_unbounded], is_black_box)
            if not (is_unbounded.all() or is_black_box):
                self._probe_bound(tails, side, elements[~is_unbounded], bounds[elements[~is_unbounded]])
        return tails

    def _probe_infinity(self, tails: Tails, side: int, elements: Array, is_black_box: bool) -> None:
        sign = 2 * side - 1
        multiples = _BLACK_BOX_DISTANCES if is_black_box else _FAR_DISTANCES
        distances = np.outer(multiples, abs(self._point[elements]) + self._stds[elements])
        if not is_black_box:
            # A search that ends at a pole leaves a magnitude and a std near 0, which say nothing of the tail's scale.
            distances[-1] = np.maximum(distances[-1], multiples[-1])
        heights = self._compute_heights(elements, self._point[elements] + sign * distances)
        increases = heights[-1] - heights[-2]
        # A decrease between two negligible densities is no evidence, since a formula may lose all precision there.
        is_plateau = (abs(increases) < _PLATEAU_TOLERANCE) | (
            np.isfinite(increases) & (increases < 0) & (heights[-1] < NEGLIGIBLE_ENERGY_DIFFERENCE)
        )
        tails.divergence_heights[side, elements[is_plateau]] = heights[-1, is_plateau]
        if is_black_box:
            return
        powers = (heights[1] - heights[0]) / np.log(multiples[1] / multiples[0])
        initial_heights = heights[0] - powers * np.log(multiples[0])
        is_polynomial = np.isfinite(powers) & (powers > _POWER_TOLERANCE) & ~is_plateau
        is_polynomial &= ~(increases > (powers + 1) * (np.log(distances[2]) - np.log(distances[1])))
        diverges = is_polynomial & (powers < 1 + _POWER_TOLERANCE)
        tails.divergence_heights[side, elements[diverges]] = initial_heights[diverges]
        is_heavy = is_polynomial & ~diverges & (initial_heights < NEGLIGIBLE_ENERGY_DIFFERENCE / 2)
        tails.powers[side, elements[is_heavy]] = powers[is_heavy]
        fails = np.isnan(heights).any(axis=0)
        if fails.any():
            tails.is_truncated[side, self._find_truncated(elements[fails], sign, distances[-1, fails])] = True

    def _probe_bound(self, tails: Tails, side: int, elements: Array, bounds: Array) -> None:
        offsets = self._point[elements] - bounds
        values = bounds + np.outer(_BOUND_FRACTIONS, offsets)
        log_fractions = np.log((values - bounds) / offsets)
        heights = self._compute_heights(elements, values)
        powers = (heights[1] - heights[0]) / (log_fractions[1] - log_fractions[0])
        diverges = np.isfinite(powers) & (powers > 1 - _POWER_TOLERANCE)
        tails.divergence_heights[side, elements[diverges]] = (heights[1] - log_fractions[1])[diverges]

    def _find_truncated(self, elements: Array, sign: int, failing_distances: Array) -> list[int]:
        """Return those of `elements` whose rays fail numerically where the density still matters."""
        origins = self._point[elements]
        valid = self._stds[elements] / _BISECTION_START_DIVISOR
        failing = failing_distances
        for _ in range(_BISECTION_COUNT):
            middle = np.sqrt(valid * failing)
            is_valid = np.isfinite(self._compute_heights(elements, (origins + sign * middle)[None])[0])
            valid = np.where(is_valid, middle, valid)
            failing = np.where(is_valid, failing, middle)
        heights = self._compute_heights(elements, (origins + sign * valid)[None])[0]
        significance = heights - 2 * np.log(valid / self._stds[elements])
        return [
            int(elements[index])
            for index in np.argsort(significance)[:_MAX_FAILING_RAYS]
            if significance[index] < NEGLIGIBLE_ENERGY_DIFFERENCE
            and self._has_hidden_mass(elements[index], sign * valid[index])
            and self._is_numerical_failure(elements[index], sign * valid[index], sign * failing[index])
        ]

    def _has_hidden_mass(self, element: int, edge: float) -> bool:
        """Return whether the ray, extrapolated past the offset `edge`, would add to its second moment."""
        distances = np.geomspace(self._stds[element] / _FIRST_NODE_DIVISOR, abs(edge), _NODE_COUNT)
        values = self._point[element] + np.sign(edge) * distances
        heights = self._compute_heights(np.array([element]), values[:, None])[:, 0]
        log_step = np.log(distances[1] / distances[0])
        power = (heights[-1] - heights[-2]) / log_step
        if power < 1:
            return bool(heights[-1] < NEGLIGIBLE_ENERGY_DIFFERENCE)
        moments = np.exp(np.nanmin(heights) - heights) * (distances / abs(edge)) ** 3
        return bool(moments[-1] / max(power - 3, 1) > _MAX_HIDDEN_FRACTION * log_step * np.nansum(moments))

    def _is_numerical_failure(self, element: int, valid_offset: float, failing_offset: float) -> bool:
        """Return False if the density is zero or undefined at `failing_offset`, as for the log of a negative number."""
        range_errors: list[str] = []
        error_counts = []
        point = self._point.copy()
        for offset in (valid_offset, failing_offset):
            point[element] = self._point[element] + offset
            range_errors.clear()
            with np.errstate(over="call", under="call", call=lambda kind, _: range_errors.append(kind)):
                energy = np.sum(self._program(point))
            error_counts.append(len(range_errors))
        return error_counts[1] > error_counts[0] if np.isnan(energy) else bool(energy < np.inf)

    def _compute_heights(self, elements: Array, values: Array) -> Array:
        """Return the heights with one element at a time set to `values`, which is shaped (distance, element).

        A height is inf where the density is zero, and NaN where it is undefined or could not be computed.
        """
        indices = np.tile(elements, len(values))
        energies = np.empty(values.size)
        for block in iter_blocks(values.size, self._program.max_array_size):
            points = np.tile(self._point, (indices[block].size, 1))
            points[np.arange(len(points)), indices[block]] = values.ravel()[block]
            terms = np.array(self._program(points))
            total = terms.sum(axis=0)
            is_cancelled = EPSILON * abs(terms).sum(axis=0) > _MAX_ROUNDING_ERROR * np.maximum(abs(total), 1)
            energies[block] = np.where(is_cancelled | (total == -np.inf), np.nan, total)
        return energies.reshape(values.shape) - self._start_energy
