"""The detection of problems in a batch that may have other modes, better or worse, and the search for those modes."""

from collections.abc import Callable

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph import Program
from bayescli.inference.batched.base import evaluate_in_blocks
from bayescli.inference.batched.descent import (
    INACCURATE_LOG_WIDTH_RATIO,
    SIGNIFICANT_ENERGY_DIFFERENCE,
    BatchMinimiser,
    BatchModes,
)
from bayescli.inference.batched.distant_minima import DistantMinimumSearch
from bayescli.inference.batched.representatives import assign_representatives
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.symmetries import list_signed_permutations

# About this many evenly spaced problems are restarted even if they look regular, each from this many points.
SAMPLED_PROBLEM_COUNT = 16
RESTART_COUNT = 16
# The candidate starts include up to this many random points, and as many modes of other problems.
MAX_CANDIDATES_PER_SOURCE = 128
# Anomaly scores, in standard errors. A problem is restarted above the first. Above the second, it gets a positive
# suspicion score even if no restart improved a regular mode.
RESTART_ANOMALY_SCORE = 3.0
SUSPECT_ANOMALY_SCORE = 5.0
# Anomaly scores are capped at this before they are exponentiated.
MAX_ANOMALY_SCORE = 50
# The energies of the problems are compared with each other only if there are at least this many.
MIN_COMPARED_PROBLEM_COUNT = 30
# A problem is restarted if changing signs raises its energy by less than this, in units of the noise variance.
MAX_REFLECTION_HEIGHT = 100.0
# It must also be below this fraction of the height of the Laplace approximation there.
MAX_REFLECTION_HEIGHT_RATIO = 0.25
# A problem is restarted up to this many more times, for as long as that finds further modes.
MAX_REPEAT_COUNT = 3
# The number of random points from which restarts are selected.
RANDOM_POINT_COUNT = 384
# A permutation is a symmetry of the model if it changes no residual by more than this fraction of the greatest.
_SYMMETRY_TOLERANCE = 1e-6


class BatchMultistart:
    """Improves `modes` in place. `residuals` evaluates each observation's residuals, and `data_counts` counts them.

    Only the other modes whose heights are in `height_range` can change an interval. `input_features` has a row for each
    problem, from `compute_input_features`.
    """

    def __init__(
        self,
        objective: Objective,
        minimiser: BatchMinimiser,
        modes: BatchModes,
        residuals: Program,
        data_counts: Array,
        input_features: Array,
        height_range: tuple[float, float],
    ) -> None:
        self._objective = objective
        self._input_features = input_features
        self._min_height, self._max_height = height_range
        self._minimiser = minimiser
        self._modes = modes
        self._residuals = residuals
        self._data_counts = data_counts
        self._is_multimodal = False
        # Whether each problem has a better mode from which it has not been restarted yet.
        self._has_new_mode = np.zeros(len(data_counts), bool)

    def improve_modes(self, draw_points: Callable[[int], Array], rng: np.random.Generator) -> bool:
        """Restart the problems whose modes are irregular, on a bound or anomalous, and a sample of the others.

        Return whether a restart improved on a regular mode (see `BatchModes.is_regular`). Then, or if the sample has
        other modes that can matter, all problems are restarted. `draw_points` returns a number of random points.
        """
        random_points = draw_points(RANDOM_POINT_COUNT)
        modes = self._modes
        scores = self._compute_anomaly_scores()
        candidates = self._draw_candidates(random_points, scores, rng)
        is_restarted = ~modes.is_regular | modes.is_on_bound | (scores > RESTART_ANOMALY_SCORE)
        stride = -(-len(is_restarted) // SAMPLED_PROBLEM_COUNT)
        is_restarted[::stride] = True
        if self._needs_other_modes:
            self._minimiser.exchanges = self._find_exchanges()
            is_restarted |= self._find_low_reflections() | (modes.log_width_ratios > INACCURATE_LOG_WIDTH_RATIO)
        self._is_multimodal = self._restart(np.flatnonzero(is_restarted), candidates)
        if self._needs_other_modes and modes.is_regular.any():
            self._add_distant_minima(draw_points, candidates)
        remaining = np.flatnonzero(~is_restarted)
        if self._is_multimodal or self._count_competing_modes()[::stride].any():
            self._restart(remaining, self._draw_candidates(random_points, self._compute_anomaly_scores(), rng))
        elif self._needs_other_modes:
            self._restart_widest(remaining, candidates)
        self._repeat_restarts(random_points, rng)
        return self._is_multimodal

    @property
    def _needs_other_modes(self) -> bool:
        return self._min_height < self._max_height

    def _count_competing_modes(self) -> Array:
        heights = self._modes.other_heights
        return np.count_nonzero((heights > self._min_height) & (heights < self._max_height), axis=1)

    def _find_exchanges(self) -> Array:
        """Return the permutations of a point that leave the predictions unchanged, such as that of two peaks."""
        point = self._modes.points[self._modes.is_regular.argmax()]
        size = point.size - 1
        indices, signs = list_signed_permutations(size)
        permutations = np.pad(indices[(signs > 0).all(axis=1)], [(0, 0), (0, 1)], constant_values=size)
        is_symmetry = np.ones(len(permutations), bool)
        for residuals in evaluate_in_blocks(self._residuals, np.vstack([point, point[permutations]])):
            is_observed = np.isfinite(residuals[0])
            tolerance = _SYMMETRY_TOLERANCE * abs(residuals[0, is_observed]).max(initial=0)
            is_symmetry &= (abs(residuals[1:] - residuals[0])[:, is_observed] <= tolerance).all(axis=1)
        return permutations[is_symmetry]

    def _add_distant_minima(self, draw_points: Callable[[int], Array], candidates: Array) -> None:
        """Find the minima of the representative problems, and descend from them wherever they may be low."""
        indices = np.flatnonzero(self._modes.is_regular)
        modes = self._modes.select(indices)
        search = DistantMinimumSearch(self._objective, self._minimiser, modes, draw_points)
        assignments = assign_representatives(modes, self._input_features[indices])
        assignments[search.has_individual_aliases] = np.flatnonzero(search.has_individual_aliases)
        representatives, sources = np.unique(assignments, return_inverse=True)
        minima = search.find_minima(modes.select(representatives), candidates)
        points = minima.known_points[sources]
        points[..., -1] = modes.points[:, -1:]
        is_followed = search.find_transferable(modes, points)
        heights = minima.other_heights[sources, : points.shape[1] - 1]
        is_followed[:, 1:] &= np.isfinite(heights) & (abs(heights) > self._min_height)
        selected = np.flatnonzero(is_followed.any(axis=1))
        if selected.size:
            starts = np.where(is_followed[selected, :, None], points[selected], modes.points[selected, None])
            starts = np.concatenate([modes.select(selected).known_points, starts], axis=1)
            self._is_multimodal |= self._update_modes(indices[selected], starts)

    def _find_low_reflections(self) -> Array:
        """Return for each problem whether a change of signs or an exchange leads near a mode that can matter."""
        modes = self._modes
        reflections, energies = self._minimiser.reflect(modes.points)
        variances = self._minimiser.estimate_variance_ratios(modes.points, modes.energies)
        heights = (energies - modes.energies[:, None]) / variances[:, None]
        is_low = (heights < MAX_REFLECTION_HEIGHT) & (abs(heights) > self._min_height)
        # An element that is near 0 has a reflection within the same mode, at about the height of the Gaussian.
        indices = np.flatnonzero(is_low.any(axis=1) & modes.is_regular)
        positions = modes.select(indices).compute_positions(reflections[indices])
        is_low[indices] &= heights[indices] < MAX_REFLECTION_HEIGHT_RATIO * np.vecdot(positions, positions) / 2
        return np.asarray(is_low.any(axis=1))

    def _restart_widest(self, indices: Array, candidates: Array) -> None:
        """Restart the least determined of `indices`, in groups of doubling size, until one has no other modes."""
        log_volumes = np.linalg.slogdet(self._modes.axes[indices])[1]
        indices = indices[np.argsort(-log_volumes, kind="stable")]
        count = SAMPLED_PROBLEM_COUNT
        while indices.size:
            group, indices = np.split(indices, [count])
            has_improved = self._restart(group, candidates)
            self._is_multimodal |= has_improved
            if not (has_improved or self._count_competing_modes()[group].any()):
                break
            count *= 2

    def _repeat_restarts(self, random_points: Array, rng: np.random.Generator) -> None:
        """Restart each problem with several modes or a new one until it gains no mode. Otherwise it is not regular."""
        counts = self._count_competing_modes()
        indices = np.flatnonzero((counts > 0) | self._has_new_mode)
        for _ in range(MAX_REPEAT_COUNT):
            if not indices.size:
                return
            self._restart(indices, self._draw_candidates(random_points, self._compute_anomaly_scores(), rng))
            new_counts = self._count_competing_modes()
            indices = indices[((new_counts > counts) | self._has_new_mode)[indices]]
            counts = new_counts
        self._modes.is_regular[indices] = False

    def compute_suspicion_scores(self) -> Array:
        """Return a score that is positive for each problem that may still have a better mode, and 0 for the others.

        `workflows/each.py` uses it to select the problems that are solved again individually.
        """
        modes = self._modes
        scores = self._compute_anomaly_scores()
        if self._is_multimodal:
            is_poorly_determined = modes.is_on_bound | (modes.log_width_ratios > INACCURATE_LOG_WIDTH_RATIO)
            is_suspect = is_poorly_determined | (scores > RESTART_ANOMALY_SCORE)
        else:
            is_suspect = scores > SUSPECT_ANOMALY_SCORE
        return np.where(is_suspect, np.exp(np.minimum(scores, MAX_ANOMALY_SCORE)), 0)

    def _compute_anomaly_scores(self) -> Array:
        """Return for each problem the larger z-score of its residual autocorrelation and of its energy per datum."""
        residuals = evaluate_in_blocks(self._residuals, self._modes.points)
        energy_scores = _score_energies(self._modes.energies / np.maximum(self._data_counts, 1))
        return np.nan_to_num(np.fmax.reduce([*map(_score_autocorrelation, residuals), energy_scores]), posinf=0)

    def _draw_candidates(self, random_points: Array, anomaly_scores: Array, rng: np.random.Generator) -> Array:
        """Mix random points, the modes of other problems, and such modes with one element drawn at random."""
        count, size = random_points.shape
        reliable_modes = self._modes.points[self._modes.is_regular & (anomaly_scores < RESTART_ANOMALY_SCORE), :-1]
        candidates = random_points
        if len(reliable_modes):
            copies = reliable_modes[rng.integers(len(reliable_modes), size=count)]
            mutated = np.where(np.arange(size) == rng.integers(size, size=(count, 1)), random_points, copies)
            sources = [random_points[:MAX_CANDIDATES_PER_SOURCE], copies[:MAX_CANDIDATES_PER_SOURCE], mutated]
            candidates = rng.permutation(np.vstack(sources))
        # The last column is for the index of the problem.
        return np.pad(candidates, [(0, 0), (0, 1)])

    def _restart(self, indices: Array, candidates: Array) -> bool:
        """Restart the problems `indices`, and return whether that improved on any regular mode."""
        if not indices.size:
            return False
        self._has_new_mode[indices] = False
        return self._update_modes(
            indices, self._minimiser.select_starts(self._modes.select(indices), candidates, RESTART_COUNT)
        )

    def _update_modes(self, indices: Array, starts: Array) -> bool:
        """Descend from `starts`, which include the known modes, and return whether a regular mode was improved."""
        minimiser = self._minimiser
        modes = self._modes
        new_modes = minimiser.find_modes(starts)
        variances = minimiser.estimate_variance_ratios(new_modes.points, new_modes.energies)
        is_better = new_modes.energies < modes.energies[indices] - SIGNIFICANT_ENERGY_DIFFERENCE * variances
        was_regular = modes.is_regular[indices]
        self._has_new_mode[indices] |= is_better & new_modes.is_regular & self._needs_other_modes
        modes.update(indices, new_modes, is_better | new_modes.is_regular)
        return bool((is_better & was_regular).any())


def _score_autocorrelation(residuals: Array) -> Array:
    """Return the lag-1 autocorrelation of each row in standard errors, which are widened if a few products dominate."""
    residuals = np.nan_to_num(residuals)
    products = residuals[:, 1:] * residuals[:, :-1]
    white_error = np.sqrt(np.vecdot(residuals, residuals) * np.mean(residuals**2, axis=1))
    return products.sum(axis=1) / np.maximum(white_error, np.sqrt(np.vecdot(products, products)) / 2)


def _score_energies(energies: Array) -> Array:
    """Return how far each of `energies` is above their median, in a std that is estimated from their lower half."""
    finite = np.sort(energies[np.isfinite(energies)])
    if finite.size < MIN_COMPARED_PROBLEM_COUNT:
        return np.zeros(len(energies))
    # The quantile 1/6 of a Gaussian is about one std below its median.
    lower, median = finite[[finite.size // 6, finite.size // 2]]
    if lower > 0:
        # A positive energy is taken to be chi-squared, whose cube root is nearly Gaussian (Wilson and Hilferty, 1931).
        return (np.cbrt(energies) - np.cbrt(median)) / (np.cbrt(median) - np.cbrt(lower))
    return (energies - median) / (median - lower)
