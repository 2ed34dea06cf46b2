"""Variances of a large stationary problem, extrapolated from the same problem on a reduced grid.

In a stationary problem a variance depends only on the distances to the edges. The corners and edges of the reduced
grid are therefore copied, and its centre is repeated. A few solves of the full problem then correct for the
nearness of the reduced grid's opposite edges, and measure the error that remains.
"""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.core.progress import ProgressCallback
from bayescli.geometry.domain import get_single_grid_shape
from bayescli.linalg.operators import SelectionOperator
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.solvers.gaussian.base import GaussianPosterior
from bayescli.solvers.gaussian.selection import Workload, select_exact_or_iterative
from bayescli.solvers.gaussian.stochastic_variance import (
    MAX_LOCAL_ERROR_RATIO,
    PROBE_SOLVE_TOLERANCE,
    VarianceEstimate,
    VarianceEstimator,
    iter_solve_blocks,
)

# In elements. These sizes of the reduced grid are tried in turn.
REDUCED_SIZES = 3600, 6400, 16_000, 50_000, 150_000, 500_000
# A reduced problem that costs more than this to solve exactly gets a stochastic estimate of its own.
_MAX_EXACT_COST_NS = 4e9
# The fraction of the allowed error that such an estimate may use.
_REDUCED_ERROR_FRACTION = 0.6
# In elements. From this size on, the probes of all zones are far enough from each other to use one solve.
_MIN_SINGLE_SOLVE_SIZE = 250_000
_PROBES_PER_ZONE = 6
# The error is measured on a few dozen elements only, so it must be below this fraction of the allowed error.
_SAFETY_FACTOR = 0.8


def estimate_variances_on_reduced_grid(
    system: LinearGaussianSystem,
    gaussian: GaussianPosterior,
    max_std_error: float,
    rng: np.random.Generator,
    progress: ProgressCallback,
) -> VarianceEstimate | None:
    """Return the variances of `gaussian`, the posterior of `system`, to the relative std error `max_std_error`.

    Return None if the problem cannot be restricted to a smaller grid, or if no such grid is accurate enough.
    """
    shape = get_single_grid_shape(system.domains)
    if shape is None or gaussian.rank < system.size:
        return None
    probes = None
    for reduced_shape in _iter_reduced_shapes(shape):
        reduced_system = system.restrict_to_grid(reduced_shape)
        if not reduced_system:
            continue
        progress(f"estimating the std on a grid of {' x '.join(map(str, reduced_shape))} elements", None)
        reduced_error = _REDUCED_ERROR_FRACTION * max_std_error
        reduced_variances = _compute_variances(reduced_system, reduced_shape, reduced_error, rng, progress)
        if reduced_variances is None:
            return None
        source_indices = np.ix_(*map(_compute_source_indices, shape, reduced_shape, strict=True))
        variances = reduced_variances.reshape(reduced_shape)[source_indices].ravel()
        if probes is None:
            probes = _VarianceProbes(gaussian, shape, reduced_shape, rng)
        edge_effects = np.ix_(*map(_compute_edge_effect, shape, reduced_shape, strict=True))
        variances = probes.correct_variances(variances, np.ravel(sum(edge_effects)))
        rms_error, max_zone_error = probes.measure_errors(variances)
        if (
            rms_error <= _SAFETY_FACTOR * max_std_error
            and max_zone_error <= MAX_LOCAL_ERROR_RATIO * max_std_error
            and variances.min() > 0
        ):
            return VarianceEstimate(variances, rms_error, max_zone_error, probes.solve_count, "a reduced grid")
    return None


def _iter_reduced_shapes(shape: Shape) -> Iterator[Shape]:
    """Yield growing shapes of less than half the size of `shape`, each as nearly square as it allows."""
    for size in REDUCED_SIZES:
        if size >= math.prod(shape) / 2:
            return
        lengths = range(1, min(max(shape), size) + 1)
        max_length = max(length for length in lengths if np.minimum(shape, length).prod() <= size)
        yield tuple(min(length, max_length) for length in shape)


def _compute_variances(
    system: LinearGaussianSystem,
    shape: Shape,
    max_std_error: float,
    rng: np.random.Generator,
    progress: ProgressCallback,
) -> Array | None:
    """Return the variances of a reduced system, or None if it is singular or fails a check."""
    solver_class = select_exact_or_iterative(system, Workload(needs_variances=True), _MAX_EXACT_COST_NS)
    gaussian = solver_class(system, rng).solve(system.scales)
    variances = gaussian.variances
    if variances is None:
        estimator = VarianceEstimator(gaussian, SelectionOperator(system.size), shape, rng, progress)
        variances = estimator.estimate_variances(max_std_error).variances
    is_reliable = gaussian.rank == system.size and all(check.passed for check in gaussian.get_checks())
    return variances if is_reliable else None


def _compute_source_indices(length: int, reduced_length: int) -> Array:
    """Return for each index along a full axis the index along the reduced axis that it copies."""
    indices = np.arange(length)
    centre = reduced_length // 2
    return np.where(indices < centre, indices, np.maximum(indices - (length - reduced_length), centre))


def _compute_edge_effect(length: int, reduced_length: int) -> Array:
    """Return the profile that the reduced axis's edges add to a variance, if it decays as distance**-2."""
    if length <= reduced_length:
        return np.zeros(length)
    depths = np.minimum(np.arange(length), np.arange(length)[::-1]) / (reduced_length / 2)
    return np.where(depths < 1, (2 - depths) ** -2, 2 - depths**-2)


def _draw_probe_indices(shape: Shape, reduced_shape: Shape, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the flat indices of the probes, shaped (probe, zone), and the fraction of the grid in each zone.

    Each reduced axis has three intervals, which are its two ends and its interior. A zone is a product of intervals.
    """
    # An interval is (first index, width, direction).
    axis_intervals = []
    axis_fractions = []
    for length, reduced_length in zip(shape, reduced_shape, strict=True):
        if length > reduced_length:
            end_width = reduced_length // 2
            interior_width = length - reduced_length
            axis_intervals.append([(0, end_width, 1), (end_width, interior_width, 1), (length - 1, end_width, -1)])
            axis_fractions.append(np.array([reduced_length / 2, interior_width, reduced_length / 2]) / length)
        else:
            axis_intervals.append([(0, length, 1)])
            axis_fractions.append(np.ones(1))
    starts, widths, directions = np.array(list(product(*axis_intervals))).T
    depths = rng.random((_PROBES_PER_ZONE, *starts.shape))
    # The first probe of each zone lies on the edge of an end interval, and at the centre of an interior one.
    is_interior = (starts > 0) & (directions > 0)
    depths[0] = np.where(is_interior, 0.5, 0)
    positions = starts + directions * (depths * widths).astype(int)
    indices = np.ravel_multi_index(tuple(positions.transpose(1, 0, 2)), shape)
    return np.asarray(indices), np.prod(list(product(*axis_fractions)), axis=1)


class _VarianceProbes:
    """The variances of the full problem at a few elements of each zone: near a corner, along an edge, and inside."""

    def __init__(
        self, gaussian: GaussianPosterior, shape: Shape, reduced_shape: Shape, rng: np.random.Generator
    ) -> None:
        self._indices, self._zone_fractions = _draw_probe_indices(shape, reduced_shape, rng)
        zone_count = self._zone_fractions.size
        size = gaussian.mean.size
        # Probes in one solve must be far from each other, so a smaller problem needs more solves.
        group_count = min(math.ceil(_MIN_SINGLE_SOLVE_SIZE / size), zone_count)
        solve_indices = np.add.outer(group_count * np.arange(_PROBES_PER_ZONE), np.arange(zone_count) % group_count)
        self.solve_count = group_count * _PROBES_PER_ZONE
        self._variances = np.empty(self._indices.shape)
        for block in iter_solve_blocks(self.solve_count, size):
            is_in_block = (solve_indices >= block.start) & (solve_indices < block.stop)
            entries = solve_indices[is_in_block] - block.start, self._indices[is_in_block]
            signs = rng.choice([-1.0, 1.0], is_in_block.sum())
            rows = np.zeros((block.stop - block.start, size))
            rows[entries] = signs
            self._variances[is_in_block] = signs * gaussian.apply_covariance(rows, PROBE_SOLVE_TOLERANCE)[entries]

    def correct_variances(self, variances: Array, pattern: Array) -> Array:
        """Return `variances` plus the multiple of `pattern` that minimises the relative errors at the probes."""
        regressor = pattern[self._indices] / self._variances
        residuals = 1 - variances[self._indices] / self._variances
        return variances + pattern * np.vdot(regressor, residuals) / np.vdot(regressor, regressor)

    def measure_errors(self, variances: Array) -> tuple[float, float]:
        """Return the relative rms error of the std over all elements, and in the worst zone."""
        squared_errors = np.mean((np.sqrt(self._variances / variances[self._indices]) - 1) ** 2, axis=0)
        return float(np.sqrt(self._zone_fractions @ squared_errors)), float(np.sqrt(squared_errors.max()))
