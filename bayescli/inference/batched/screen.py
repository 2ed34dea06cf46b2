"""A test of the Laplace approximations of a batch that is cheap enough for every problem.

A spherical-radial cubature (Genz and Monahan, 1999) estimates the mean, the std and the skewness of each reported
element under the exact density, and the Cornish-Fisher expansion converts them into shifts of the interval's limits.
That is accurate only near a Gaussian, so a problem passes only if the density is nearly Gaussian at all nodes and
decays beyond them. A problem that fails is not necessarily inaccurate: `importance` decides that.
"""

import math
from itertools import combinations
from statistics import NormalDist

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.diagnostics.importance import STD_TOLERANCE, compute_mass_tolerance
from bayescli.inference.batched.base import BLOCK_ELEMENT_COUNT
from bayescli.inference.batched.descent import BatchModes
from bayescli.inference.batched.quantities import BatchQuantities
from bayescli.parallel.threads import map_in_threads
from bayescli.posterior.objective import Objective

# Up to this size, a spherical rule of degree 5 has no negative weight. A larger problem gets randomly rotated axes, at
# least this many sets of them and about this many directions for each radius.
_MAX_DEGREE_5_SIZE = 4
_MIN_ROTATION_COUNT = 2
_RANDOM_DIRECTION_COUNT = 80
# In this dimension the vertices of an icosahedron have degree 5 too, with two thirds as many directions.
_ICOSAHEDRON_SIZE = 3
# The number of radii. A single element has only two directions, and so can afford more.
_RADIUS_COUNT = 3
_SCALAR_RADIUS_COUNT = 12
# The variance of the importance ratios under the Gaussian, above which the cubature is not trusted.
_MAX_RATIO_VARIANCE = 0.15
# Along the regression line of each element, the energy must have risen by these amounts at these distances in stds.
_TAIL_DISTANCES = np.array([6.0, 14.0])
_MIN_TAIL_ENERGIES = np.array([10.0, 25.0])
# The greatest kurtosis relative to a Gaussian's, as a log, for which three moments describe the tails.
_MAX_LOG_KURTOSIS_RATIO = 0.25


class GaussianScreen:
    """Tests the Gaussian intervals at `level` and the stds of `quantities`, under the density exp(-`objective`)."""

    def __init__(
        self, objective: Objective, quantities: BatchQuantities, level: float, rng: np.random.Generator
    ) -> None:
        self._objective = objective
        self._quantities = quantities
        self._nodes, self._weights = _build_cubature(objective.size - 1, rng)
        normal = NormalDist()
        tail = (1 - level) / 2
        self._critical_value = -normal.inv_cdf(tail)
        # The inward shift of a limit, in stds, that adds the tolerated probability to its tail.
        self._max_shift = self._critical_value + normal.inv_cdf(tail + compute_mass_tolerance(level))

    def run(self, modes: BatchModes) -> Array:
        """Return for each of `modes` whether its Laplace approximation is shown to be accurate."""
        row_size = len(self._nodes) * (self._objective.size + self._quantities.size)
        spans = iter_blocks(len(modes.points), row_size, BLOCK_ELEMENT_COUNT)
        return np.concatenate(map_in_threads(lambda span: self._test(modes.select(span)), spans))

    def _test(self, modes: BatchModes) -> Array:
        points = modes.compute_points(self._nodes)
        ratios = np.exp(np.vecdot(self._nodes, self._nodes) / 2 - self._compute_heights(modes, points))
        ratios /= (ratios @ self._weights)[:, None]
        passes = (ratios - 1) ** 2 @ self._weights < _MAX_RATIO_VARIANCE
        # A bound between the mode and a node is a discontinuity, which a few nodes cannot integrate.
        passes &= (ratios > 0).all(axis=1)
        return passes & self._test_tails(modes) & self._test_moments(modes, points, ratios * self._weights)

    def _compute_heights(self, modes: BatchModes, points: Array) -> Array:
        energies = self._objective.evaluate(points.reshape(-1, self._objective.size))
        return energies.reshape(points.shape[:2]) - modes.energies[:, None]

    def _test_tails(self, modes: BatchModes) -> Array:
        directions = modes.axes.mT / np.linalg.norm(modes.axes, axis=1)[..., None]
        distances = np.concatenate([_TAIL_DISTANCES, -_TAIL_DISTANCES])
        offsets = (directions[:, :, None] * distances[:, None]).reshape(len(directions), -1, directions.shape[2])
        heights = self._compute_heights(modes, modes.compute_points(offsets))
        return (heights.reshape(len(heights), -1, _TAIL_DISTANCES.size) > _MIN_TAIL_ENERGIES).all(axis=(1, 2))

    def _test_moments(self, modes: BatchModes, points: Array, weights: Array) -> Array:
        """Compare the moments at the weighted `points` with those of the linearised elements under the Gaussian."""
        deviations = self._quantities.compute_deviations(modes.points, points)
        slopes = self._quantities.compute_slopes(modes)
        stds = np.linalg.norm(slopes, axis=2, keepdims=True)
        is_constant = (stds[..., 0] == 0) & ~deviations.any(axis=2)
        mean, variance, skewness, kurtosis = _compute_moments(deviations / stds, weights[:, None])
        # The same cubature of the Gaussian removes most of the error in the kurtosis. Its lower moments are exact.
        gaussian_kurtosis = np.square(np.square(slopes / stds @ self._nodes.T)) @ self._weights
        std = np.sqrt(variance)
        z = self._critical_value
        max_shifts = abs(mean + std * skewness * (z**2 - 1) / 6) + z * abs(std - 1)
        is_accurate = (max_shifts < self._max_shift) & (abs(np.log(std)) < STD_TOLERANCE)
        is_accurate &= abs(np.log(kurtosis / gaussian_kurtosis)) < _MAX_LOG_KURTOSIS_RATIO
        return (is_accurate | is_constant).all(axis=1)


def _compute_moments(values: Array, weights: Array) -> tuple[Array, Array, Array, Array]:
    """Return the mean, the variance, the skewness and the kurtosis over the last axis."""
    mean = np.vecdot(values, weights)
    deviations = values - mean[..., None]
    squares = deviations * deviations
    weighted_squares = squares * weights
    variance = weighted_squares.sum(axis=-1)
    skewness = np.vecdot(weighted_squares, deviations) / variance**1.5
    return mean, variance, skewness, np.vecdot(weighted_squares, squares) / variance**2


def _build_cubature(size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the nodes, shaped (node, size), and the weights of a rule for the standard Gaussian."""
    radii, radial_weights = _build_radial_rule(size, _SCALAR_RADIUS_COUNT if size == 1 else _RADIUS_COUNT)
    rules = [_build_spherical_rule(size, rng) for _ in radii]
    nodes = np.vstack([radius * directions for radius, (directions, _) in zip(radii, rules, strict=True)])
    return nodes, np.concatenate([total * weights for total, (_, weights) in zip(radial_weights, rules, strict=True)])


def _build_radial_rule(size: int, count: int) -> tuple[Array, Array]:
    """Return the generalised Gauss-Laguerre rule for the length of a standard Gaussian vector (Golub and Welsch)."""
    degrees = np.arange(count)
    couplings = np.sqrt(degrees[1:] * (degrees[1:] + size / 2 - 1))
    half_squares, vectors = np.linalg.eigh(np.diag(2 * degrees + size / 2) + np.diag(couplings, -1))
    is_relevant = half_squares < size / 2 + _MIN_TAIL_ENERGIES[0]
    weights = vectors[0, is_relevant] ** 2 if size == 1 else vectors[0] ** 2
    return np.sqrt(2 * half_squares[: weights.size]), weights / weights.sum()


def _build_spherical_rule(size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return randomly rotated unit vectors in opposite pairs, and their weights."""

    def draw_rotation() -> Array:
        return np.linalg.qr(rng.standard_normal((size, size))).Q

    if size > _MAX_DEGREE_5_SIZE:
        rotation_count = max(_RANDOM_DIRECTION_COUNT // (2 * size), _MIN_ROTATION_COUNT)
        directions = np.vstack([draw_rotation() for _ in range(rotation_count)])
        weights = np.ones(len(directions))
    elif size == _ICOSAHEDRON_SIZE:
        golden_ratio = (1 + math.sqrt(5)) / 2
        vertices = [np.roll([0, sign, golden_ratio], shift) for sign in (1, -1) for shift in range(size)]
        directions = np.array(vertices) / math.hypot(1, golden_ratio) @ draw_rotation()
        weights = np.ones(len(directions))
    else:
        axes = draw_rotation()
        diagonals = [
            (first + sign * second) / math.sqrt(2) for first, second in combinations(axes, 2) for sign in (1, -1)
        ]
        directions = np.vstack([axes, *diagonals])
        weights = np.append(np.full(size, (_MAX_DEGREE_5_SIZE - size) / 2), np.ones(len(diagonals)))
    is_used = np.tile(weights > 0, 2)
    return np.vstack([directions, -directions])[is_used], np.tile(weights / (2 * weights.sum()), 2)[is_used]
