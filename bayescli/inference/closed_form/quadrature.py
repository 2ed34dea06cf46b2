"""The interface of a rule that integrates over the hyperparameters, and the trapezoidal rule on a lattice.

For a smooth density the trapezoidal rule converges very fast.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import override

import numpy as np

from bayescli.core.arrays import Array
from bayescli.inference.closed_form.hyperparameter_density import HyperparameterDensity
from bayescli.solvers.optimize.finite_difference_newton import HyperparameterMinimum

# The lattice is cut off at this many nodes, and at this distance from the mode in any unconstrained coordinate.
_MAX_NODE_COUNT = 30_000
_MAX_DISTANCE = 60.0
# Where the scales have no variance, the lattice follows its integrand only this far in their logarithm.
_MAX_HEAVY_LOG_DISTANCE = 3
# The number of fine cells along each axis of a node's cell, by dimension; and the number if they would be too many.
_SUBDIVISION_COUNTS = {1: 41, 2: 11, 3: 5}
_MIN_SUBDIVISION_COUNT = 3
_MAX_CELL_COUNT = 3e6
# The interpolation along one axis may lower the energy by at most this much.
_MAX_INTERPOLATED_DECREASE = 3
# Failed solves may border on at most this fraction of the second moment of the scales.
_MAX_FAILURE_FRACTION = 1e-3
# The largest accepted error of the lattice of every other node in std, which is far greater than the full lattice's.
# It must be below 0.5, the error of a density that lies between two of those nodes.
MAX_COARSE_ERROR = 0.45
# Below this error, that lattice is sufficient for a mixture.
_MAX_SUFFICIENT_COARSE_ERROR = 0.02

SLOW_DECAY_MESSAGE = (
    "the density of the scales decays too slowly to have a mean and std, or is improper. "
    "Give each scale a number, or make it an unknown whose proper prior has lighter tails."
)
FAILED_SOLVE_MESSAGE = (
    "the solve fails at values of the scales where their density is not negligible, so the posterior may "
    "be improper. Give the scales bounds, or proper priors that exclude extreme values."
)
NO_CONVERGENCE_MESSAGE = "the quadrature over the scales has not converged. Use CM with `method: metropolis`."


class QuadratureRule(ABC):
    """Weighted points that stand for a `HyperparameterDensity`."""

    # Shaped (node, dimension).
    points: Array
    # They sum to 1.
    weights: Array
    # A point of high density.
    centre: Array
    # The statistics for the check `quadrature`.
    figures: dict[str, float]
    # False if the rule has shown that the density is close to a narrow Gaussian.
    may_have_heavy_tails = True

    @abstractmethod
    def explain_failure(self) -> str | None:
        """Return the reason why the rule is not accurate, or None if it is."""

    @abstractmethod
    def propose(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Return random points from an approximation to the density, and its logarithm there up to a constant."""

    def get_fine_points(self) -> tuple[Array, Array]:
        """Return points that are close enough together for the quantiles of the scales, and their weights."""
        return self.points, self.weights

    def get_moment_points(self) -> tuple[Array, Array]:
        """Return the points and weights that give the most accurate moments of a function of the scales."""
        return self.get_fine_points()

    def get_coarse_weights(self) -> Array:
        """Return weights of which many are 0, if those are accurate too."""
        return self.weights


class Lattice(QuadratureRule):
    """Equally spaced nodes, grown outward from every mode by flood fill.

    The axes form a triangular matrix, so that many nodes share a length, and those along the first axis share a solve
    if the density has a common factor.
    """

    def __init__(self, density: HyperparameterDensity, spacing: float, max_std: float, energy_range: float) -> None:
        """Place nodes `spacing` std apart, until the integrand of the variance has fallen by exp(-`energy_range`).

        No std counts as more than `max_std`.
        """
        self._density = density
        self.centre = density.modes[0].point
        self._axes = spacing * np.tril(np.linalg.inv(np.linalg.cholesky(bound_hessians(density.modes, max_std))))
        # The energy of each node that was visited, without and with the part of its cell that is beyond a bound.
        self._energy_by_node: dict[tuple[int, ...], float] = {}
        self._bounded_energy_by_node: dict[tuple[int, ...], float] = {}
        # False if the lattice was cut off where the density is not negligible.
        self.is_complete = self._fill(energy_range)
        finite_nodes = sorted(node for node, energy in self._bounded_energy_by_node.items() if np.isfinite(energy))
        # The integer coordinates and the energy of each node whose energy is finite.
        self._nodes = np.array(finite_nodes).reshape(-1, density.dimension)
        self._energies = np.array([self._bounded_energy_by_node[node] for node in finite_nodes])
        self.points = self.centre + self._nodes @ self._axes
        self.weights = self._compute_weights(is_coarse=False)
        self.coarse_error = self._estimate_error()
        self.figures = {"nodes": len(self.points), "coarse_disagreement": self.coarse_error}

    @override
    def explain_failure(self) -> str | None:
        if not self.is_complete:
            return SLOW_DECAY_MESSAGE
        if self._compute_failure_fraction() > _MAX_FAILURE_FRACTION:
            return FAILED_SOLVE_MESSAGE
        return None if self.coarse_error < MAX_COARSE_ERROR else NO_CONVERGENCE_MESSAGE

    @override
    def propose(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        centres, weights, edges = self._cells
        indices = np.searchsorted(self._cumulative_cell_weights, rng.random(count))
        return centres[indices] + (rng.random((count, len(edges))) - 0.5) @ edges, np.log(weights[indices])

    @override
    def get_fine_points(self) -> tuple[Array, Array]:
        centres, weights, _ = self._cells
        return centres, weights * self._density.is_inside_bounds(centres)

    @override
    def get_moment_points(self) -> tuple[Array, Array]:
        return self.points, self.weights

    @override
    def get_coarse_weights(self) -> Array:
        return self._compute_weights(is_coarse=self.coarse_error < _MAX_SUFFICIENT_COARSE_ERROR)

    def _fill(self, energy_range: float) -> bool:
        """Visit the neighbours of each node that is not negligible. Return False if a limit ends that."""
        density = self._density
        unit_moves = np.vstack([np.eye(density.dimension, dtype=int), -np.eye(density.dimension, dtype=int)])
        seeds = np.array([mode.point - self.centre for mode in density.modes]) @ np.linalg.inv(self._axes)
        pending = set(map(tuple, seeds.round().astype(int).tolist()))
        min_energy = density.compute_energies(self.centre[None])[0]
        layer = 0
        while pending:
            # The solver is rebuilt for each new length, so the nodes of one length are visited together.
            layer = min(pending, key=lambda node: (abs(node[-1] - layer), node))[-1]
            wave = sorted(node for node in pending if node[-1] == layer or not density.model.is_length.any())
            pending.difference_update(wave)
            nodes = np.array(wave)
            points = self.centre + nodes @ self._axes
            if len(self._energy_by_node) >= _MAX_NODE_COUNT or abs(points - self.centre).max() > _MAX_DISTANCE:
                return False
            energies = density.compute_energies(points)
            bounded_energies = energies - np.log(self._compute_inside_fractions(points))
            self._energy_by_node.update(zip(wave, energies.tolist(), strict=True))
            self._bounded_energy_by_node.update(zip(wave, bounded_energies.tolist(), strict=True))
            min_energy = np.fmin.reduce(bounded_energies, initial=min_energy)
            is_open = bounded_energies - min_energy < energy_range + 2 * compute_variance_distances(density, points)
            neighbours = (nodes[is_open, None] + unit_moves).reshape(-1, density.dimension)
            pending |= set(map(tuple, neighbours.tolist())) - self._energy_by_node.keys()
        return True

    def _compute_inside_fractions(self, points: Array) -> Array:
        """Return about what fraction of the cell of each of `points` is within the bounds of the `auto` values."""
        widths = abs(self._axes).max(axis=0)
        if self._density.has_common_factor:
            # A step in a ratio moves the conditional optimum of the first scale by up to as much.
            widths[0] = widths.max()
        return np.clip(0.5 + self._density.compute_bound_distances(points) / widths, 0, 1).prod(axis=(0, 2))

    def _compute_weights(self, is_coarse: bool) -> Array:
        """Return the normalised weight of each node. If `is_coarse`, only every other node along each axis has one."""
        weights = np.exp(self._energies.min() - self._energies)
        if is_coarse:
            weights[(self._nodes % 2).any(axis=1)] = 0
        return weights / weights.sum()

    def _estimate_error(self) -> float:
        """Return how far the coarse lattice's mean and std differ from the full one's, in units of that std."""
        coarse_weights = self._compute_weights(is_coarse=True)
        deviations = self.points - self.weights @ self.points
        scores = deviations / np.sqrt(self.weights @ deviations**2)
        return float(max(abs(coarse_weights @ scores).max(), abs(coarse_weights @ scores**2 - 1).max() / 2))

    def _compute_failure_fraction(self) -> float:
        """Return the fraction of the second moment at the neighbours of nodes whose energy could not be computed."""
        failed_nodes = np.array([node for node, energy in self._energy_by_node.items() if np.isnan(energy)])
        if not failed_nodes.size:
            return 0.0
        axes = np.eye(self._density.dimension, dtype=int)
        neighbours = {tuple(node) for move in (*axes, *-axes) for node in (failed_nodes + move).tolist()}
        is_adjacent = np.array([tuple(node) in neighbours for node in self._nodes.tolist()])
        moments = self.weights * np.exp(2 * compute_variance_distances(self._density, self.points))
        return float(moments[is_adjacent].sum() / moments.sum())

    @cached_property
    def _cells(self) -> tuple[Array, Array, Array]:
        """The centres, the weights and the edge vectors of a subdivision of the cell around each node.

        The energy is interpolated by a parabola along each axis, and the bounds are ignored.
        """
        dimension = self._density.dimension
        subdivision_count = _SUBDIVISION_COUNTS[dimension]
        if len(self._nodes) * subdivision_count**dimension >= _MAX_CELL_COUNT:
            subdivision_count = _MIN_SUBDIVISION_COUNT
        axis_offsets = (np.arange(subdivision_count) + 0.5) / subdivision_count - 0.5
        offsets = np.array(list(product(axis_offsets, repeat=dimension)))
        node_energies = self._get_energies(self._nodes)
        energies = np.repeat(node_energies[:, None], len(offsets), axis=1)
        for move, offset in zip(np.eye(dimension, dtype=int), offsets.T, strict=True):
            forward = self._get_energies(self._nodes + move) - node_energies
            backward = self._get_energies(self._nodes - move) - node_energies
            change = np.outer(forward - backward, offset) / 2 + np.outer(forward + backward, offset**2) / 2
            energies += np.where(np.isfinite(change), np.maximum(change, -_MAX_INTERPOLATED_DECREASE), 0)
        weights = np.exp(energies.min() - energies).ravel()
        centres = (self.points[:, None] + offsets @ self._axes).reshape(-1, dimension)
        return centres, weights / weights.sum(), self._axes / subdivision_count

    @cached_property
    def _cumulative_cell_weights(self) -> Array:
        return np.cumsum(self._cells[1])[:-1]

    def _get_energies(self, nodes: Array) -> Array:
        """Return the energy at each row of `nodes`, or NaN where it was not computed."""
        return np.array([self._energy_by_node.get(tuple(node), np.nan) for node in nodes.tolist()])


def compute_variance_distances(density: HyperparameterDensity, points: Array) -> Array:
    """Return the logarithm of the factor by which a std at `points` may exceed that at the first mode."""
    log_distances = density.compute_log_distances(points, density.modes[0].point)
    return np.minimum(log_distances, _MAX_HEAVY_LOG_DISTANCE) if density.heavy_tails else log_distances


def bound_hessians(modes: Sequence[HyperparameterMinimum], max_std: float) -> Array:
    """Return a curvature that is at least that of each of `modes`, and 1 / `max_std`², in every direction."""
    bound = np.eye(modes[0].point.size) / max_std**2
    for mode in modes:
        if np.isfinite(mode.hessian).all():
            factor = np.linalg.cholesky(bound)
            inverse_factor = np.linalg.inv(factor)
            ratios, rotation = np.linalg.eigh(inverse_factor @ mode.hessian @ inverse_factor.T)
            root = factor @ rotation * np.sqrt(np.maximum(ratios, 1))
            bound = root @ root.T
    return bound
