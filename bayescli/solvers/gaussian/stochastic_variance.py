"""Stochastic estimates of many posterior variances, to a specified error, where no solver gives them exactly.

Probing (Bekas, Kokiopoulou and Saad, 2007) solves for a lattice of unit vectors at once, with random signs. Each
element then gets its variance plus a random sum of its covariances with the rest of the lattice. That is far cheaper
than averaging squared draws when correlations are short, and far more expensive when they are long, so a few exact
columns of the covariance are computed first to choose between the two.

With an iterative solver, the draws use two-level Monte Carlo (Giles, 2008). Most are coarse, which means that their
solves stop early. A few pairs of a coarse and a fine draw from the same noise remove the bias:
E[fine**2] = E[coarse**2] + E[fine**2 - coarse**2].

The relative error of a std is half that of the variance, which explains the factors 2 and 4 below.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array, Shape, build_identity_rows, compute_squared_norms, iter_blocks
from bayescli.core.progress import ProgressCallback
from bayescli.linalg.operators import LinearOperator
from bayescli.solvers.gaussian.base import MAX_SEED, GaussianPosterior

# The relative tolerances of the solves for probes and for fine draws, and those that are tried for coarse draws.
PROBE_SOLVE_TOLERANCE = 3e-3
_FINE_TOLERANCE = 1e-3
_COARSE_TOLERANCES = 10.0, 3.0, 1.0, 0.3, 0.1, 0.03
# The error in a neighbourhood may exceed the allowed rms error by this factor.
MAX_LOCAL_ERROR_RATIO = 1.4
# The approximate number of elements in such a neighbourhood.
_NEIGHBOURHOOD_SIZE = 150
# In elements. An axis no longer than this does not count toward the dimension of a neighbourhood.
_MAX_SHORT_AXIS_LENGTH = 3
_PILOT_DRAW_COUNT = 12
# The number of random columns of the covariance that are computed, besides the first and that of the largest std.
_PILOT_COLUMN_COUNT = 6
_COLOUR_COUNTS = tuple(2**power for power in range(2, 12))
_MAX_ROUNDS = 60
# Coarse draws are considered only if a fine draw takes more iterations than this.
_MIN_FINE_ITERATIONS = 10
# The search over coarse tolerances stops when the cost has risen again by this factor.
_COST_RISE_FACTOR = 1.2
# A coarse draw is charged at least this fraction of the cost of a fine one.
_MIN_COARSE_COST = 0.01
# The relative variance of a squared Gaussian draw is 2. This adds a margin of 3%.
_PADDED_RELATIVE_VARIANCE = 2.06
# Probing continues where the local error exceeds this multiple of the allowed error: the first while the rms error is
# too large, and the second when only local errors are.
_STRICT_REFINEMENT_RATIO = 0.9
_LENIENT_REFINEMENT_RATIO = 1.1
# The number of elements in one block of right-hand sides.
_SOLVE_BLOCK_ELEMENTS = 2**20


@dataclass
class VarianceEstimate:
    """Estimated variances, with the relative standard error of their square roots."""

    variances: Array
    rms_error: float
    # The rms error in the worst neighbourhood.
    max_local_error: float
    solve_count: int
    # A noun phrase that names the estimator to the user.
    technique: str


@dataclass
class _DrawPlan:
    """A number of draws at `tolerance`, and of coarse and fine pairs that remove their bias."""

    # In units of one fine solve.
    cost: float
    draw_count: int
    pair_count: int
    tolerance: float


def iter_solve_blocks(count: int, size: int) -> Iterator[slice]:
    """Split `count` right-hand sides of `size` elements into blocks of bounded memory and at least two rows."""
    return iter_blocks(count, size, max(_SOLVE_BLOCK_ELEMENTS, 2 * size))


class VarianceEstimator:
    """An estimator of the posterior variances of `matrix` @ x, whose elements form an array of shape `shape`."""

    def __init__(
        self,
        posterior: GaussianPosterior,
        matrix: LinearOperator,
        shape: Shape,
        rng: np.random.Generator,
        progress: ProgressCallback,
    ) -> None:
        self._posterior = posterior
        self._matrix = matrix
        self._shape = shape
        self._rng = rng
        self._progress = progress
        self._size = matrix.shape[0]
        self._solve_count = 0

    def estimate_variances(self, max_error: float) -> VarianceEstimate:
        """Estimate the variances by probing or by draws, to the relative rms error `max_error` of the std."""
        pilot_stds = self._estimate_pilot_stds()
        colour_count, round_count = self._plan_probing(pilot_stds, max_error)
        probing_cost = colour_count * round_count
        # The cost of plain draws, in solves. Two-level draws are planned only if probing is not far cheaper.
        draw_cost = 0.5 / max_error**2
        plan = None
        if probing_cost > draw_cost / 4:
            plan = self._plan_draws(max_error)
            draw_cost = plan.cost
        if probing_cost < draw_cost:
            estimate = self._estimate_by_probing(pilot_stds, colour_count, max_error, draw_cost)
            if estimate is not None:
                return estimate
        if plan is None:
            plan = self._plan_draws(max_error)
        return self._estimate_by_draws(plan, max_error)

    def _estimate_pilot_stds(self) -> Array:
        draws = (
            self._matrix.matvec(self._posterior.draw_approximate_deviations(self._rng, block.stop - block.start))
            for block in self._iter_blocks(_PILOT_DRAW_COUNT, "from draws")
        )
        return np.sqrt(sum(compute_squared_norms(block_draws.T) for block_draws in draws) / _PILOT_DRAW_COUNT)

    def _iter_blocks(self, count: int, label: str) -> Iterator[slice]:
        """Yield blocks of `count` solves, while counting them and reporting progress."""
        for block in iter_solve_blocks(count, max(self._matrix.shape)):
            self._progress(f"estimating the std {label}", block.start / count)
            self._solve_count += block.stop - block.start
            yield block

    def _average_locally(self, values: Array) -> Array:
        """Return the mean of `values` over the neighbourhood of each element."""
        from scipy.ndimage import uniform_filter

        dimension = max(sum(length > _MAX_SHORT_AXIS_LENGTH for length in self._shape), 1)
        window = int(np.ceil(_NEIGHBOURHOOD_SIZE ** (1 / dimension)))
        return np.maximum(uniform_filter(values.reshape(self._shape), window), 0).ravel()

    def _plan_draws(self, max_error: float) -> _DrawPlan:
        """Return the cheapest plan, by comparing pilot draws from one seed at several tolerances."""
        seed = int(self._rng.integers(MAX_SEED))
        # The allowed squared relative error of a variance.
        budget = (2 * max_error) ** 2
        fine_squares, fine_iteration_count = self._draw_pilot_squares(seed, _FINE_TOLERANCE)
        plans = [_DrawPlan(2 / budget, int(np.ceil(2 / budget)), 0, _FINE_TOLERANCE)]
        if fine_iteration_count <= _MIN_FINE_ITERATIONS * _PILOT_DRAW_COUNT:
            return plans[0]
        for tolerance in _COARSE_TOLERANCES:
            coarse_squares, iteration_count = self._draw_pilot_squares(seed, tolerance)
            pair_variances = np.mean((fine_squares - coarse_squares) ** 2, axis=0)
            relative_variances = np.nan_to_num(pair_variances / fine_squares.mean(axis=0) ** 2)
            coarse_cost = max(iteration_count / fine_iteration_count, _MIN_COARSE_COST)
            plans.append(self._allocate_draws(relative_variances, coarse_cost, budget, tolerance))
            if _COST_RISE_FACTOR * plans[-2].cost < min(plans[-1].cost, plans[0].cost):
                break
        return min(plans, key=lambda plan: plan.cost)

    def _allocate_draws(
        self, relative_variances: Array, coarse_cost: float, budget: float, tolerance: float
    ) -> _DrawPlan:
        """Return Giles's allocation, in which each level's count is proportional to sqrt(variance / cost).

        `relative_variances` are those of a pair's difference, and `coarse_cost` is in units of a fine solve.
        """
        mean_variance = relative_variances.mean()
        max_local_variance = self._average_locally(relative_variances).max()
        pair_cost = 1 + coarse_cost
        multiplier = (np.sqrt(2 * coarse_cost) + np.sqrt(mean_variance * pair_cost)) / budget
        pair_count = max(
            multiplier * np.sqrt(mean_variance / pair_cost),
            max_local_variance / (MAX_LOCAL_ERROR_RATIO**2 - 1) / budget,
            2 * _PILOT_DRAW_COUNT,
        )
        draw_count = _PADDED_RELATIVE_VARIANCE / (budget - mean_variance / pair_count)
        cost = draw_count * coarse_cost + pair_count * pair_cost
        return _DrawPlan(cost, int(np.ceil(draw_count)), int(np.ceil(pair_count)), tolerance)

    def _iter_squared_draws(self, rng: np.random.Generator, count: int, tolerance: float) -> Iterator[Array]:
        for block in self._iter_blocks(count, "from draws"):
            yield self._matrix.matvec(self._posterior.draw_deviations(rng, block.stop - block.start, tolerance)) ** 2

    def _draw_pilot_squares(self, seed: int, tolerance: float) -> tuple[Array, int]:
        """Return squared draws, and the number of iterations that they took."""
        initial_count = self._posterior.total_iteration_count
        blocks = self._iter_squared_draws(np.random.default_rng(seed), _PILOT_DRAW_COUNT, tolerance)
        squares = np.concatenate(list(blocks))
        return squares, self._posterior.total_iteration_count - initial_count

    def _estimate_by_draws(self, plan: _DrawPlan, max_error: float) -> VarianceEstimate:
        """Average the plan's draws, then add pairs until the measured error is within `max_error`."""
        blocks = self._iter_squared_draws(self._rng, plan.draw_count, plan.tolerance)
        coarse_variances = np.asarray(sum(squares.sum(axis=0) for squares in blocks)) / plan.draw_count
        coarse_relative_variance = 2 / plan.draw_count
        if not plan.pair_count:
            error = coarse_relative_variance**0.5 / 2
            return VarianceEstimate(coarse_variances, error, error, self._solve_count, "draws")
        sums, squared_sums = np.zeros((2, self._size))
        pair_count = 0
        for added_count in (plan.pair_count, *[plan.pair_count // 2] * _MAX_ROUNDS):
            seed = self._rng.integers(MAX_SEED)
            pair_count += added_count
            fine_blocks = self._iter_squared_draws(np.random.default_rng(seed), added_count, _FINE_TOLERANCE)
            coarse_blocks = self._iter_squared_draws(np.random.default_rng(seed), added_count, plan.tolerance)
            for fine_squares, coarse_squares in zip(fine_blocks, coarse_blocks, strict=True):
                sums += (fine_squares - coarse_squares).sum(axis=0)
                squared_sums += ((fine_squares - coarse_squares) ** 2).sum(axis=0)
            variances = coarse_variances + sums / pair_count
            correction_variances = (squared_sums - sums**2 / pair_count) / (pair_count * (pair_count - 1))
            estimator_variances = coarse_relative_variance * coarse_variances**2 + correction_variances
            squared_errors = np.nan_to_num(estimator_variances / variances**2) / 4
            rms_error = float(np.sqrt(squared_errors.mean()))
            max_local_error = float(np.sqrt(self._average_locally(squared_errors).max()))
            if rms_error <= max_error and max_local_error <= MAX_LOCAL_ERROR_RATIO * max_error:
                break
        return VarianceEstimate(variances, rms_error, max_local_error, self._solve_count, "draws")

    def _apply_covariance(self, rows: Array) -> Array:
        return self._matrix.matvec(self._posterior.apply_covariance(self._matrix.rmatvec(rows), PROBE_SOLVE_TOLERANCE))

    def _colour_elements(self, colour_count: int) -> Array:
        """Return each element's colour. `colour_count` is a power of 2, and each colour is a near-square lattice."""
        periods = np.ones(len(self._shape), int)
        while periods.prod() < colour_count and (periods < self._shape).any():
            axis = np.where(periods < self._shape, periods, np.inf).argmin()
            periods[axis] *= 2
        positions = tuple(np.indices(self._shape).reshape(len(periods), -1))
        return np.asarray(np.ravel_multi_index(positions, periods.tolist(), mode="wrap"))

    def _plan_probing(self, stds: Array, max_error: float) -> tuple[int, int]:
        """Return the numbers of colours and rounds with the smallest product, predicted from a few columns."""
        indices = np.unique([0, stds.argmax(), *self._rng.integers(self._size, size=_PILOT_COLUMN_COUNT)])
        columns = np.concatenate(
            [
                self._apply_covariance(build_identity_rows(indices[block], self._size))
                for block in self._iter_blocks(indices.size, "by probing")
            ]
        )
        diagonal = np.arange(indices.size), indices
        # The squared relative error that each other element of the same colour would add to the probed variance.
        crosstalk = np.nan_to_num((columns / columns[diagonal][:, None] * stds[indices, None] / stds) ** 2, posinf=0)
        crosstalk[diagonal] = 0
        plans = []
        for colour_count in _COLOUR_COUNTS:
            colours = self._colour_elements(colour_count)
            has_same_colour = colours == colours[indices, None]
            required_rounds = (crosstalk * has_same_colour).sum(axis=1) / (2 * max_error) ** 2
            round_count = int(np.ceil(max(required_rounds.mean(), required_rounds.max() / MAX_LOCAL_ERROR_RATIO**2)))
            plans.append((colour_count, max(round_count, 2)))
        return min(plans, key=np.prod)

    def _estimate_by_probing(
        self, stds: Array, colour_count: int, max_error: float, max_solve_count: float
    ) -> VarianceEstimate | None:
        """Probe in rounds, each over the elements that are still inaccurate. Return None if that takes too long."""
        colours = self._colour_elements(colour_count)
        is_active = stds > 0
        sums, squared_sums, round_counts = np.zeros((3, self._size))
        for round_index in range(_MAX_ROUNDS):
            estimates = self._probe_once(colours, is_active, stds)
            sums = sums + estimates
            squared_sums = squared_sums + estimates**2
            round_counts = round_counts + is_active
            variances = sums / np.maximum(round_counts, 1)
            if round_index == 0:
                continue
            is_positive = variances > 0
            squared_deviations = np.maximum(squared_sums - sums * variances, 0)
            estimator_variances = squared_deviations / np.maximum(round_counts * (round_counts - 1), 1)
            squared_errors = np.minimum(estimator_variances / np.where(is_positive, variances, 1) ** 2 / 4, 1)
            # An estimate that is not positive has an error of 100%, unless the element is constant.
            squared_errors = np.where(is_positive, squared_errors, stds > 0)
            local_errors = np.sqrt(self._average_locally(squared_errors))
            rms_error = float(np.sqrt(squared_errors.mean()))
            if rms_error <= max_error and local_errors.max() <= MAX_LOCAL_ERROR_RATIO * max_error:
                return VarianceEstimate(variances, rms_error, float(local_errors.max()), self._solve_count, "probing")
            if self._solve_count > max_solve_count:
                break
            ratio = _STRICT_REFINEMENT_RATIO if rms_error > max_error else _LENIENT_REFINEMENT_RATIO
            is_active = (local_errors > ratio * max_error) & (stds > 0)
        return None

    def _probe_once(self, colours: Array, is_active: Array, stds: Array) -> Array:
        """Return one estimate of each active variance, and 0 elsewhere. Probes are weighted by 1 / `stds`."""
        weights = np.divide(1, stds, out=np.zeros(self._size), where=is_active)
        signed_weights = weights * self._rng.choice([-1.0, 1.0], self._size)
        estimates = np.zeros(self._size)
        active_colours = np.unique(colours[is_active])
        for block in self._iter_blocks(active_colours.size, "by probing"):
            masks = (colours == active_colours[block, None]) & is_active
            estimates += (masks * self._apply_covariance(masks * signed_weights)).sum(axis=0)
        return np.divide(estimates, signed_weights, out=estimates, where=is_active)
