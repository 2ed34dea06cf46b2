"""The profile-likelihood intervals of all reported quantities, which a single run and `each` have in common."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bayescli.core.arrays import Array, iter_slices
from bayescli.graph import Node, build_jvp, make_variable
from bayescli.graph.linear import concatenate, flatten
from bayescli.inference.corrections.profile_limits import ProfileIntervals
from bayescli.inference.corrections.profile_region import ConfidenceRegions, ProfiledQuantity
from bayescli.problem import Quantity, Unknown

# The likelihood has no finite maximum if it is within this normalised energy of the maximum at an infinite limit.
_MAX_PLATEAU_ENERGY = 1e-3
# Further extrema of a derived quantity are sought at these fractions of the way to each limit of an unknown.
_INTERIOR_FRACTIONS = np.array([0.2, 0.4, 0.6, 0.8])


@dataclass(frozen=True)
class QuantityProfile:
    """The limits of one quantity, shaped (problem, *shape), and whether each problem's Wald limits pass."""

    lower: Array
    upper: Array
    passes_wald_test: Array

    @property
    def is_unbounded(self) -> Array:
        """For each problem, whether any limit is infinite."""
        return np.asarray((np.isinf(self.lower) | np.isinf(self.upper)).reshape(len(self.lower), -1).any(axis=1))

    def find_truncated(self, unknown: Unknown) -> Array:
        """Return for each problem whether the interval of a free element of `unknown` ends at a finite bound."""
        limits = np.stack([self.lower, self.upper], axis=1).reshape(len(self.lower), 2, -1)
        is_at_bound = (limits == [unknown.lower, unknown.upper]) & np.isfinite(limits) & unknown.free_mask
        return np.asarray(is_at_bound.any(axis=(1, 2)))


@dataclass
class Profiles:
    """The profiles of the quantities by name. Every array has the problems on its first axis."""

    # A point that is significantly better than the estimate, or NaN if none was found.
    better_points: Array
    # Whether the likelihood is as high at an infinite value of an unknown as at the estimate.
    has_no_finite_maximum: Array
    # Whether every search for a limit converged.
    has_converged: Array
    quantities: dict[str, QuantityProfile] = field(default_factory=dict)
    # The quantities whose profiles would have exceeded the budget.
    omitted_names: list[str] = field(default_factory=list)
    # The quantities with a limit that was not found, in any problem.
    unconverged_names: list[str] = field(default_factory=list)


class QuantityProfiler:
    """Profiles `quantities`, which are graphs of the coordinates of `regions`, within `budget_ns` of counted work."""

    def __init__(
        self, regions: ConfidenceRegions, quantities: Mapping[str, Quantity], budget_ns: float = math.inf
    ) -> None:
        self._regions = regions
        self._quantities = quantities
        self._budget_ns = budget_ns
        self._spent_ns = 0.0
        count = len(regions.points)
        self._profiles = Profiles(np.full(regions.points.shape, np.nan), np.zeros(count, bool), np.ones(count, bool))

    def run(self, unknowns: Mapping[str, Unknown], known_points: Array, minimum_count: int = 0) -> Profiles:
        """Profile the unknowns together, and then each derived quantity that has a derivative.

        `known_points` and `minimum_count` are as for `ProfileIntervals.solve`.
        """
        regions = self._regions
        profiles = self._profiles
        names = [name for name in self._quantities if name in unknowns]
        intervals = self._solve(names, known_points, minimum_count) if names else None
        if intervals:
            intervals.explore(intervals.points)
            intervals.extend_to_points(intervals.points)
            intervals.clip(*np.hstack([[unknowns[name].lower, unknowns[name].upper] for name in names]))
            self._record(names, intervals)
            is_infinite = np.isinf(intervals.bounds).reshape(intervals.energies.shape)
            profiles.has_no_finite_maximum = (is_infinite & (intervals.energies < _MAX_PLATEAU_ENERGY)).any(axis=1)
            known_points = np.concatenate([known_points, intervals.points], axis=1)
        interior_points = None
        for name, quantity in self._quantities.items():
            if name in unknowns or has_zero_derivative(quantity.node, regions.objective.x):
                continue
            intervals = self._solve([name], known_points, minimum_count)
            if not intervals:
                continue
            if known_points.size:
                intervals.explore(known_points)
            if not (intervals.passes_wald_test.all() or regions.objective.uses_black_box):
                if interior_points is None:
                    interior_points = _list_interior_points(regions, known_points)
                intervals.extend_to_points(interior_points)
            self._record([name], intervals)
        return profiles

    def _solve(self, names: list[str], known_points: Array, minimum_count: int) -> ProfileIntervals | None:
        """Return the intervals of the concatenated quantities `names`, or None if they exceed the budget."""
        quantities = [self._quantities[name] for name in names]
        vector = concatenate([flatten(quantity.node) for quantity in quantities])
        missing_masks = [quantity.flat_missing_mask for quantity in quantities]
        intervals = ProfileIntervals(
            self._regions,
            ProfiledQuantity(vector, self._regions.objective.x),
            np.concatenate(missing_masks),
            self._budget_ns - self._spent_ns,
        )
        is_solved = intervals.solve(known_points, minimum_count)
        if not is_solved:
            self._profiles.omitted_names += names
            self._spent_ns += intervals.cost_ns
        return intervals if is_solved else None

    def _record(self, names: list[str], intervals: ProfileIntervals) -> None:
        profiles = self._profiles
        self._spent_ns += intervals.cost_ns
        bounds = intervals.bounds
        passes_wald_test = intervals.passes_wald_test
        quantities = [self._quantities[name] for name in names]
        spans = iter_slices(quantity.node.size for quantity in quantities)
        for name, quantity, span in zip(names, quantities, spans, strict=True):
            limits = np.moveaxis(bounds[:, span], -1, 0).reshape(2, -1, *quantity.node.shape)
            lower, upper = quantity.mask_missing(limits)
            profiles.quantities[name] = QuantityProfile(lower, upper, passes_wald_test)
            if np.isnan(bounds[:, span]).any():
                profiles.unconverged_names.append(name)
        profiles.has_converged &= ~np.isnan(bounds).any(axis=(1, 2))
        problems = np.flatnonzero(intervals.has_better_minimum)
        profiles.better_points[problems] = intervals.points[problems, intervals.energies[problems].argmin(axis=1)]


def has_zero_derivative(node: Node, x: Node) -> bool:
    """Return whether `node` is a constant, or piecewise constant like a count or an indicator, as a function of `x`."""
    return build_jvp(node, x, make_variable(x.shape)).value is not None


def _list_interior_points(regions: ConfidenceRegions, outer_points: Array) -> Array:
    """Return points between each estimate and its `outer_points`. The estimate replaces any outside the region."""
    problem_count, point_count, size = outer_points.shape
    if not point_count:
        return outer_points
    estimates = regions.points[:, None]
    offsets = _INTERIOR_FRACTIONS[:, None] * (outer_points - estimates)[:, :, None]
    points = estimates + offsets.reshape(problem_count, -1, size)
    energies = regions.objective.evaluate(points.reshape(-1, size)).reshape(problem_count, -1)
    excesses = regions.normalise_energies(np.arange(problem_count)[:, None], energies)
    is_inside = excesses <= regions.critical_values[:, None] ** 2 / 2
    return np.where(is_inside[..., None], points, estimates)


def add_gaussian_noise(
    values: Array, lower: Array, upper: Array, noise_half_widths: Array, is_multiplicative: bool = False
) -> tuple[Array, Array]:
    """Return the interval of a new measurement, from the limits of its noise-free prediction `values`.

    The distance to each limit is added to the half-width of the noise in quadrature (Zou and Donner, 2008).
    """
    if is_multiplicative:
        log_limits = add_gaussian_noise(
            np.log(values), np.log(np.maximum(lower, 0)), np.log(upper), noise_half_widths / values
        )
        return np.exp(log_limits[0]), np.exp(log_limits[1])
    return values - np.hypot(values - lower, noise_half_widths), values + np.hypot(upper - values, noise_half_widths)
