"""Quadrature on an adaptive grid in one to three dimensions, with a convergence test.

Each axis is mapped to the unit interval. A cell of the unit cube is bisected until an upper bound on its mass is a
small fraction of the total. The nodes are uniform within their cells, so the rule is unbiased for any integrand,
including the indicator of an interval. Two grids with independent edges and nodes must agree.

A mode is found from the slopes of its basin, such as those of a least-squares misfit.
A spike without a basin is missed.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

# The number of cells along each axis before refinement, by dimension.
INITIAL_CELL_COUNTS = {1: 200, 2: 36, 3: 12}
# The number of nodes for each unit of resolution, by dimension. They are allocated by mass, plus one for each cell.
NODES_PER_RESOLUTION = {1: 30, 2: 100, 3: 200}
# The steps of the low-discrepancy sequence of Roberts (2018), by dimension.
KRONECKER_STEPS = {1: [0.6180339887], 2: [0.7548776662, 0.5698402910], 3: [0.8191725134, 0.6710436067, 0.5497004779]}
# The factors on the resolution that are tried in turn, until two grids agree.
REFINEMENT_FACTORS = (1, 3, 9)
# Refinement is abandoned at this many cells for each unit of resolution, which only a very thin ridge needs.
MAX_CELLS_PER_RESOLUTION = 600
# It is also abandoned after this many passes, each of which bisects a cell at most once.
MAX_PASS_COUNT = 100
# A cell is split only while the log of its mass bound is within this of the greatest one.
SPLIT_LOG_RANGE = 3
# The density is probed at this fraction of a cell's half-width, since it may be 0 or undefined on the boundary.
PROBE_FRACTION = 0.98
# The value that replaces a log-density of -inf or NaN, so that differences are finite.
MIN_LOG_DENSITY = -1e100
# A logarithmic axis without a bound ends this many e-folds from its centre.
MAX_LOG_DISTANCE = 30
# Nodes with a smaller fraction of the mass are discarded.
MIN_WEIGHT = 1e-14
# The number of points for each call of the density, which keeps its temporary arrays in the cache.
CHUNK_SIZE = 2048
# The differences that are allowed between two grids: in the log of the integral, and in the cumulative probability at
# each of these quantiles. The union of the grids, which is what the study uses, has about half of that error.
LOG_INTEGRAL_TOLERANCE = 0.02
QUANTILE_TOLERANCES = {0.025: 0.005, 0.5: 0.015, 0.975: 0.005}


@dataclass(frozen=True)
class Axis:
    """The range of one coordinate. `centre` and `scale` affect only the efficiency of the quadrature.

    On a logarithmic axis, `scale` is in e-folds.
    """

    lower: float
    upper: float
    centre: float
    scale: float
    is_logarithmic: bool = False

    def map_from_unit_interval(self, fractions):
        """Return the coordinates and the log-Jacobians, by the quantile function of a truncated Cauchy distribution."""
        bounds = np.array([self.lower, self.upper]) - self.centre
        if self.is_logarithmic:
            ratios = np.array([self.lower, self.upper]) / self.centre
            bounds = np.log(np.clip(ratios, np.exp(-MAX_LOG_DISTANCE), np.exp(MAX_LOG_DISTANCE)))
        first_angle, last_angle = np.arctan(bounds / self.scale)
        tangents = np.tan(first_angle + fractions * (last_angle - first_angle))
        log_jacobians = np.log((1 + tangents**2) * self.scale * (last_angle - first_angle))
        if self.is_logarithmic:
            coordinates = self.centre * np.exp(self.scale * tangents)
            return coordinates, log_jacobians + np.log(coordinates)
        return self.centre + self.scale * tangents, log_jacobians


@dataclass
class Grid:
    """Nodes of shape (node, dimension), their weights, which sum to 1, and the log of the density's integral."""

    nodes: np.ndarray
    weights: np.ndarray
    log_integral: float


def map_from_unit_cube(axes, fractions):
    """Return the points of shape (point, dimension) that correspond to `fractions`, and their log-Jacobians."""
    mapped = [axis.map_from_unit_interval(column) for axis, column in zip(axes, fractions.T, strict=True)]
    return np.column_stack([coordinates for coordinates, _ in mapped]), sum(jacobians for _, jacobians in mapped)


def evaluate_on_unit_cube(compute_log_density, axes, fractions):
    """Return the log-density with respect to the unit cube at `fractions`, of shape (point, dimension)."""
    points, log_jacobians = map_from_unit_cube(axes, fractions)
    with np.errstate(all="ignore"):
        chunks = [
            compute_log_density(points[start : start + CHUNK_SIZE]) for start in range(0, len(points), CHUNK_SIZE)
        ]
    return np.fmax(np.concatenate(chunks) + log_jacobians, MIN_LOG_DENSITY)


def draw_initial_cells(dimension, cell_count, rng):
    """Return the centres and half-widths of a tensor grid with `cell_count` cells on each axis and random edges."""
    edges = np.arange(cell_count + 1.0) + rng.uniform(-0.3, 0.3, (dimension, cell_count + 1))
    edges = (edges - edges[:, :1]) / (edges[:, -1:] - edges[:, :1])
    half_widths = np.diff(edges) / 2
    return [
        np.stack(np.meshgrid(*values), axis=-1).reshape(-1, dimension)
        for values in (edges[:, :-1] + half_widths, half_widths)
    ]


def probe_cells(compute_log_density, axes, centres, half_widths):
    """Return the log-density at the centre of each cell, then at its upper faces, then at its lower faces."""
    dimension = len(axes)
    directions = PROBE_FRACTION * np.vstack([np.zeros(dimension), np.eye(dimension), -np.eye(dimension)])
    probes = centres[:, None] + directions * half_widths[:, None]
    return evaluate_on_unit_cube(compute_log_density, axes, probes.reshape(-1, dimension)).reshape(len(centres), -1)


def bound_log_densities(probe_values):
    """Return an approximate upper bound on the log-density in each cell, and the variation along each of its axes.

    It extrapolates the distance sqrt(maximum - log-density), which is linear on each side of a Gaussian ridge.
    """
    maximum = probe_values.max()
    distances = np.sqrt(maximum - probe_values)
    centre = distances[:, :1]
    faces = np.stack(np.split(distances[:, 1:], 2, axis=1))
    decrease = centre - faces.min(axis=0)
    increase = faces.max(axis=0) - centre
    # A ridge within a cell cannot give a monotonic change that is this steep, but a noise scale near 0 does.
    is_steep = (decrease > 0) & (increase > 2 * centre)
    variations = np.where(is_steep, decrease, np.maximum(decrease, increase))
    return maximum - np.maximum(centre[:, 0] - variations.sum(axis=1), 0) ** 2, variations


def refine_cells(compute_log_density, axes, resolution, centres, half_widths):
    """Bisect cells until none can hold more than 1 / `resolution` of the mass.

    Return their centres, half-widths and approximate shares of the mass, or None if too many cells are needed.
    """
    probe_values = probe_cells(compute_log_density, axes, centres, half_widths)
    max_cell_count = len(centres) + MAX_CELLS_PER_RESOLUTION * resolution
    for _ in range(MAX_PASS_COUNT):
        if len(centres) > max_cell_count:
            break
        log_volumes = np.log(2 * half_widths).sum(axis=1)
        log_masses = probe_values[:, 0] + log_volumes
        log_density_bounds, variations = bound_log_densities(probe_values)
        log_mass_bounds = log_density_bounds + log_volumes
        is_split = log_mass_bounds > logsumexp(log_masses) - np.log(resolution)
        if not is_split.any():
            return centres, half_widths, (softmax(log_masses) + softmax(log_mass_bounds)) / 2
        # The cells with the greatest bounds go first, since they may raise the total and so spare the others.
        is_split &= log_mass_bounds > log_mass_bounds.max() - SPLIT_LOG_RANGE
        # A cell is split along the axis of the largest variation, or at constant density along its longest axis.
        split_axes = np.argmax(variations[is_split] + half_widths[is_split], axis=1)
        shifts = np.eye(len(axes))[split_axes] * half_widths[is_split] / 2
        new_centres = np.vstack([centres[is_split] - shifts, centres[is_split] + shifts])
        new_half_widths = np.tile(half_widths[is_split] - shifts, (2, 1))
        new_probe_values = probe_cells(compute_log_density, axes, new_centres, new_half_widths)
        centres = np.vstack([centres[~is_split], new_centres])
        half_widths = np.vstack([half_widths[~is_split], new_half_widths])
        probe_values = np.vstack([probe_values[~is_split], new_probe_values])
    return None


def build_grid(compute_log_density, axes, resolution, initial_cell_count, rng):
    """Return one adaptive `Grid`, or None if its refinement was abandoned."""
    dimension = len(axes)
    cells = refine_cells(compute_log_density, axes, resolution, *draw_initial_cells(dimension, initial_cell_count, rng))
    if cells is None:
        return None
    centres, half_widths, mass_shares = cells
    node_counts = 1 + (NODES_PER_RESOLUTION[dimension] * resolution * mass_shares).astype(int)
    cell_indices = np.repeat(np.arange(len(centres)), node_counts)
    # The nodes of a cell are consecutive points of a Kronecker sequence, with a random shift.
    sequence = np.outer(np.arange(cell_indices.size), KRONECKER_STEPS[dimension])
    positions = (sequence + rng.random(centres.shape)[cell_indices]) % 1
    fractions = centres[cell_indices] + half_widths[cell_indices] * (2 * positions - 1)
    log_volumes = np.log(2 * half_widths).sum(axis=1) - np.log(node_counts)
    log_weights = evaluate_on_unit_cube(compute_log_density, axes, fractions) + log_volumes[cell_indices]
    log_integral = logsumexp(log_weights)
    weights = np.exp(log_weights - log_integral)
    is_kept = weights > MIN_WEIGHT
    return Grid(map_from_unit_cube(axes, fractions[is_kept])[0], weights[is_kept], log_integral)


def are_grids_consistent(first, second):
    """Return whether two grids agree on the integral and on the quantiles of every coordinate."""
    if abs(first.log_integral - second.log_integral) > LOG_INTEGRAL_TOLERANCE:
        return False
    levels = np.array(list(QUANTILE_TOLERANCES))
    for first_column, second_column in zip(first.nodes.T, second.nodes.T, strict=True):
        quantiles = np.quantile(first_column, levels, weights=first.weights, method="inverted_cdf")
        probabilities = (second_column <= quantiles[:, None]) @ second.weights
        if np.any(abs(probabilities - levels) > list(QUANTILE_TOLERANCES.values())):
            return False
    return True


def build_converged_grids(compute_log_density, axes, resolution, rng):
    """Return two independent grids that agree, or None if there are none at the finest resolution.

    `compute_log_density` maps points of shape (point, dimension) to an unnormalised log-density of shape (point,).
    """
    for factor in REFINEMENT_FACTORS:
        initial_cell_count = round(INITIAL_CELL_COUNTS[len(axes)] * factor ** (1 / len(axes)))
        grids = [build_grid(compute_log_density, axes, factor * resolution, initial_cell_count, rng) for _ in range(2)]
        if None not in grids and are_grids_consistent(*grids):
            return grids
    return None
