"""The posterior std and intervals of a batch of MAP problems, by adaptive Pareto-smoothed importance sampling.

All problems share their standard draws. Positions are whitened: they are multiples of the axes of a problem's mode.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.diagnostics.importance import (
    MAX_PARETO_K,
    compute_effective_count,
    compute_proposal_log_density,
    compute_weighted_moments,
    draw_standard_proposal,
    normalise_weights,
    smooth_weights,
    summarise_weighted_values,
)
from bayescli.inference.batched.descent import BatchModes
from bayescli.inference.batched.quantities import BatchQuantities
from bayescli.inference.corrections.gaussian_test import MAX_UNDEFINED_WEIGHT
from bayescli.inference.corrections.importance_sampling import MAX_STD_ERROR, MIN_EFFICIENCY, TARGET_EFFICIENCY
from bayescli.inference.task import Task
from bayescli.parallel.threads import map_in_threads
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.ridges import RidgePoints, check_ridge_coverage, follow_ridges

# A proposal is adapted at most this often. A round has this many draws, plus the second number for each coordinate.
_MAX_ADAPTATION_COUNT = 3
_ADAPTATION_DRAW_COUNT = 128
_ADAPTATION_DRAWS_PER_ELEMENT = 64
# Moments are matched to this fraction of effective draws. If need be, the weights are raised to these powers in turn.
_TEMPERING_POWERS = (0.5, 0.25, 0.1)
_MIN_MATCHED_FRACTION = 0.1
# The numbers of draws for each mode. A problem gets the next number if its Monte Carlo errors are too large.
_DRAW_COUNTS = (2560, 7680, 23040)
# The adapted proposal is widened by this fraction, over the square root of the size. That puts more draws near the
# limits of the intervals, which reduces their errors by a quarter.
_WIDENING = 0.5
# A widened proposal bounds most weights, so that a single larger one gives a large Pareto shape. The shape is ignored
# if no draw has this fraction of the total weight.
_NEGLIGIBLE_WEIGHT = 0.004
# A std is precise up to this relative `std_error`, at which four standard errors are 10% of it.
_PRECISE_STD_ERROR = 1.4
# The number of coordinates and values at all draws of one block of problems.
_BLOCK_ELEMENT_COUNT = 2**18
# The number of elements in the Hessians of all ridges of one block.
_RIDGE_BLOCK_ELEMENT_COUNT = 2**16


@dataclass
class WeightedEstimates:
    """The uncertainty of the vector of `BatchQuantities`. Every array has the problems on its first axis."""

    is_accurate: Array
    # Each is shaped (problem, element). A std that the draws do not determine is NaN.
    std: Array
    lower: Array
    upper: Array
    # One matrix for each of the requested lists of elements.
    covariances: list[Array]


@dataclass
class _Mixture:
    """An equal mixture of standard proposals, with `means` (problem, mode, axis) and `roots` (..., axis, axis)."""

    means: Array
    roots: Array

    def select(self, indices: Array) -> _Mixture:
        return _Mixture(self.means[indices], self.roots[indices])

    def transform(self, draws: Array) -> Array:
        """Map standard `draws`, shaped (mode, draw, axis), to positions shaped (problem, mode * draw, axis)."""
        return (self.means[:, :, None] + draws @ self.roots).reshape(len(self.means), -1, draws.shape[2])

    def compute_log_terms(self, positions: Array) -> Array:
        """Return the log of each mode's term in the density at `positions`, shaped (problem, mode, position)."""
        _, mode_count, size = self.means.shape
        standard = (positions[:, None] - self.means[:, :, None]) @ np.linalg.inv(self.roots)
        log_scales = np.linalg.slogdet(self.roots)[1] + np.log(mode_count)
        return compute_proposal_log_density(np.vecdot(standard, standard), size) - log_scales[..., None]

    def compute_log_densities(self, positions: Array) -> Array:
        return np.logaddexp.reduce(self.compute_log_terms(positions), axis=1)


class BatchImportanceSampler:
    """Estimates the uncertainty of `quantities` under exp(-`objective`). The first `unknown_size` are the unknowns.

    `covariance_elements` lists, for each covariance matrix to estimate, the indices of its elements in the vector.
    """

    def __init__(
        self,
        task: Task,
        objective: Objective,
        quantities: BatchQuantities,
        unknown_size: int,
        covariance_elements: list[Array],
    ) -> None:
        self._task = task
        self._objective = objective
        self._quantities = quantities
        self._is_unknown = np.arange(quantities.size) < unknown_size
        self._covariance_elements = covariance_elements
        self._size = objective.size - 1

    def run(self, modes: list[BatchModes]) -> WeightedEstimates:
        """Sample around `modes`, which holds the best mode of every problem and then each of their other modes."""
        count = len(modes[0].points)
        std, lower, upper = np.full((3, count, self._quantities.size), np.nan)
        estimates = WeightedEstimates(
            np.zeros(count, bool),
            std,
            lower,
            upper,
            [np.full((count, elements.size, elements.size), np.nan) for elements in self._covariance_elements],
        )
        mixture = _create_mixture(modes)
        rng = self._task.create_rng("importance sampling")
        pending = np.arange(count)
        adaptation_count = _ADAPTATION_DRAW_COUNT + _ADAPTATION_DRAWS_PER_ELEMENT * self._size
        for round_index in range(_MAX_ADAPTATION_COUNT):
            draws = self._draw(rng, len(modes), adaptation_count)
            pending = self._map_blocks(partial(self._adapt, modes[0], mixture, draws, round_index == 0), pending, draws)
        mixture.roots *= 1 + _WIDENING / self._size**0.5
        ridges = self._find_ridges(modes)
        pending = np.arange(count)
        for draw_count in _DRAW_COUNTS:
            draws = self._draw(rng, len(modes), draw_count)
            summarise = partial(self._summarise, modes[0], mixture, ridges, draws, estimates)
            pending = self._map_blocks(summarise, pending, draws)
        return estimates

    def _draw(self, rng: np.random.Generator, mode_count: int, draw_count: int) -> Array:
        return draw_standard_proposal(rng, mode_count * draw_count, self._size).reshape(mode_count, draw_count, -1)

    def _map_blocks(self, process: Callable[[Array], Array], indices: Array, draws: Array) -> Array:
        """Call `process` on blocks of `indices`, and return those for which it returns true."""
        row_size = draws[..., 0].size * (len(draws) * self._size + self._quantities.size)
        spans = iter_blocks(indices.size, row_size, _BLOCK_ELEMENT_COUNT)
        masks = map_in_threads(lambda span: process(indices[span]), spans)
        return indices[np.concatenate(masks)] if masks else indices

    def _compute_log_ratios(self, modes: BatchModes, mixture: _Mixture, positions: Array) -> tuple[Array, Array]:
        """Return the points of the objective at `positions`, and their log importance ratios."""
        points = modes.compute_points(positions)
        energies = self._objective.evaluate(points.reshape(-1, self._objective.size)).reshape(points.shape[:2])
        return points, modes.energies[:, None] - energies - mixture.compute_log_densities(positions)

    def _adapt(
        self, all_modes: BatchModes, all_mixtures: _Mixture, draws: Array, is_first: bool, indices: Array
    ) -> Array:
        """Match the moments of the proposals `indices` in place, and return which need another round.

        After the first round, an efficient proposal is left as it is.
        """
        mixture = all_mixtures.select(indices)
        positions = mixture.transform(draws)
        _, log_ratios = self._compute_log_ratios(all_modes.select(indices), mixture, positions)
        log_terms = mixture.compute_log_terms(positions)
        log_fractions = log_terms - np.logaddexp.reduce(log_terms, axis=1, keepdims=True)
        # Each mode gets an equal fraction of the draws, so its efficiency is judged by itself.
        weights = normalise_weights(log_ratios[:, None] + log_fractions)
        is_inefficient = (compute_effective_count(weights) < TARGET_EFFICIENCY * draws.shape[1]).any(axis=1)
        min_count = _MIN_MATCHED_FRACTION * draws.shape[1]
        for power in _TEMPERING_POWERS:
            is_degenerate = compute_effective_count(weights)[..., None] < min_count
            weights = np.where(is_degenerate, normalise_weights(power * log_ratios[:, None] + log_fractions), weights)
        is_adapted = (is_inefficient | is_first) & (compute_effective_count(weights) >= min_count).all(axis=1)
        weights = weights[is_adapted]
        means = weights @ positions[is_adapted]
        deviations = np.sqrt(weights)[..., None] * (positions[is_adapted, None] - means[:, :, None])
        all_mixtures.means[indices[is_adapted]] = means
        all_mixtures.roots[indices[is_adapted]] = np.linalg.qr(deviations, mode="r")
        return is_adapted & is_inefficient

    def _summarise(
        self,
        all_modes: BatchModes,
        all_mixtures: _Mixture,
        ridges: RidgePoints,
        draws: Array,
        estimates: WeightedEstimates,
        indices: Array,
    ) -> Array:
        """Write the problems `indices` to `estimates`, and return which of them need more draws."""
        modes = all_modes.select(indices)
        mixture = all_mixtures.select(indices)
        points, log_ratios = self._compute_log_ratios(modes, mixture, mixture.transform(draws))
        weights, pareto_k = smooth_weights(log_ratios)
        has_light_tail = (pareto_k <= MAX_PARETO_K) | (weights.max(axis=1) < _NEGLIGIBLE_WEIGHT)
        # In the worst case, one mode has all the mass.
        is_reliable = compute_effective_count(weights) >= MIN_EFFICIENCY * draws.shape[1]
        points = np.where(weights[..., None] > 0, points, modes.points[:, None])
        is_covered = self._check_coverage(modes, mixture, _select_ridges(ridges, indices), points, log_ratios)

        deviations = self._quantities.compute_deviations(modes.points, points)
        self._quantities.add_noise(deviations, points, self._task.create_rng("new noise"))
        is_undefined = ~np.isfinite(deviations)
        is_reliable &= (np.matvec(is_undefined, weights) <= MAX_UNDEFINED_WEIGHT).all(axis=1)
        deviations[is_undefined] = 0
        # The deviations have units of their own, so that their squares neither overflow nor lose digits.
        # A power of two divides without rounding, which keeps the limits of an indicator or a count exact.
        units = np.ldexp(1.0, np.frexp(np.matvec(abs(deviations), weights))[1])
        summary = summarise_weighted_values(deviations / units[..., None], weights, self._task.estimator.level)
        centres = self._quantities.evaluate(modes.points)
        estimates.std[indices] = np.where(summary.std_error <= MAX_STD_ERROR, units * summary.std, np.nan)
        estimates.lower[indices] = centres + units * summary.lower
        estimates.upper[indices] = centres + units * summary.upper
        for covariances, elements in zip(estimates.covariances, self._covariance_elements, strict=True):
            factors = deviations[:, elements] - np.matvec(deviations[:, elements], weights)[..., None]
            factors[np.isnan(estimates.std[indices][:, elements])] = np.nan
            covariances[indices] = factors * weights[:, None] @ factors.mT

        has_precise_std = summary.std_error <= _PRECISE_STD_ERROR
        is_precise = ((summary.interval_error <= 1) & (has_precise_std | ~self._is_unknown)).all(axis=1)
        estimates.is_accurate[indices] = is_reliable & has_light_tail & is_covered & is_precise
        # The std of a derived quantity may be infinite, so it is given only one extension.
        is_extended = (draws.shape[1] == _DRAW_COUNTS[0]) & ~has_precise_std.all(axis=1)
        is_attainable = summary.interval_error.max(axis=1) ** 2 * draws.shape[1] < _DRAW_COUNTS[-1]
        return is_reliable & is_attainable & (~(has_light_tail & is_covered & is_precise) | is_extended)

    def _find_ridges(self, modes: list[BatchModes]) -> RidgePoints:
        """Return the ridge points with the indices of their problems, and with masses relative to the posterior's."""

        def find_block_ridges(span: slice) -> RidgePoints:
            count = span.stop - span.start
            block = BatchModes.concatenate([batch.select(span) for batch in modes])
            ridges = follow_ridges(self._objective, block.points, block.padded_axes, True)
            mode_masses = normalise_weights(block.log_masses.reshape(-1, count).T).T.ravel()
            indices = ridges.mode_indices
            return ridges._replace(
                masses=mode_masses[indices] * ridges.masses, mode_indices=span.start + indices % count
            )

        spans = iter_blocks(len(modes[0].points), len(modes) * self._objective.size**3, _RIDGE_BLOCK_ELEMENT_COUNT)
        return RidgePoints(*map(np.concatenate, zip(*map_in_threads(find_block_ridges, spans), strict=True)))

    def _check_coverage(
        self, modes: BatchModes, mixture: _Mixture, ridges: RidgePoints, points: Array, log_ratios: Array
    ) -> Array:
        """Return for each problem whether its draws `points` reach all appreciable mass on its `ridges`."""
        count = len(points)
        if not ridges.masses.size:
            return np.ones(count, bool)
        problems = ridges.mode_indices
        ridge_modes = modes.select(problems)
        positions = ridge_modes.compute_positions(ridges.points[:, None])
        heights = self._objective.evaluate(ridges.points) - ridge_modes.energies
        ridge_log_ratios = -heights - mixture.select(problems).compute_log_densities(positions)[:, 0]
        weights = normalise_weights(log_ratios)
        log_weights = ridge_log_ratios - (log_ratios.max(axis=1) - np.log(weights.max(axis=1)))[problems]
        means, variances = compute_weighted_moments((points - modes.points[:, None])[..., :-1].mT.copy(), weights)
        scores = ((ridges.points - ridge_modes.points)[:, :-1] - means[problems]) / np.sqrt(variances[problems])
        return check_ridge_coverage(ridges.masses, log_weights, scores, problems, count, self._task.estimator.level)


def _select_ridges(ridges: RidgePoints, indices: Array) -> RidgePoints:
    """Return the points of the problems with the increasing `indices`, which are renumbered from 0."""
    selected = RidgePoints(*(array[np.isin(ridges.mode_indices, indices)] for array in ridges))
    return selected._replace(mode_indices=np.searchsorted(indices, selected.mode_indices))


def _create_mixture(modes: list[BatchModes]) -> _Mixture:
    """Return the mixture of the Laplace approximations at `modes`, in the whitened coordinates of the first."""
    best = modes[0]
    means = best.compute_positions(np.stack([mode.points for mode in modes], axis=1))
    roots = [best.compute_positions(best.points[:, None] + mode.padded_axes) for mode in modes]
    return _Mixture(means, np.stack(roots, axis=1))
