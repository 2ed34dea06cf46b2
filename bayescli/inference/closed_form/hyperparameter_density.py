"""The posterior density of all hyperparameters, in the coordinates in which it is integrated."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.limits import BYTES_PER_ELEMENT, fits_in_memory
from bayescli.inference.closed_form.hyperparameter_model import MIN_SHARED_SOLVE_COUNT, ConditionalSolution
from bayescli.inference.closed_form.marginal_likelihood import MarginalPosterior
from bayescli.inference.hyperpriors import build_default_hyperprior
from bayescli.inference.task import Task
from bayescli.solvers.optimize.finite_difference_newton import (
    HyperparameterMinimum,
    compute_differences,
    minimise_by_differences,
)
from bayescli.solvers.optimize.profile_scan import are_same_minimum

# The solutions are cached up to this many elements in all, and those of a Laplace rule while they fit in memory.
_MAX_CACHED_ELEMENTS = 2e7
# A solve uses a common factor at which no scale is further than this below its tuned value, in log units. A larger
# misfit would leave no digits in the rest of the log marginal likelihood.
_MAX_SOLVED_LOG_DECREASE = 5
# Points whose coordinates agree to this many decimals share a solve.
_KEY_DECIMALS = 10
# The finite differences of the Hessian at the tuned values, in log units: for exact and for estimated energies.
_DIFFERENCE_STEP = 0.01
_NOISY_DIFFERENCE_STEP = 0.15
# A search from a maximum at 0 or at infinity starts this far from the first guess, and this far inside the bounds.
_MAX_START_DISTANCE = 8
_START_MARGIN = 0.3
# The logarithmic barrier of a bound becomes linear within this distance of it, in log units.
_BARRIER_WIDTH = 0.01
# A mode that is this much above the lowest energy is omitted.
_MAX_MODE_ENERGY_EXCESS = 14
# The distances at which the decay of the density is measured, in log units. The probe ends where the energy of the
# integrand of the variance has risen by more than the second number.
_TAIL_OFFSETS = (3, 7, 10, 20, 23)
_MAX_TAIL_ENERGY = 12
# The growth of each variance is measured up to this distance, where a solve still has enough digits.
_MAX_ACCURATE_TAIL_OFFSET = 10
# An integral converges if the logarithm of its integrand falls by more than this for each log unit.
MIN_DECAY_RATE = 0.25
# A positive number that only prevents a division by zero.
_TINY = 1e-300


@dataclass(frozen=True)
class HeavyTail:
    """Two points far along a ray on which the scales grow too fast, against their density, to have a variance."""

    # Shaped (2, dimension), the nearer point first.
    points: Array
    distance: float
    # The increase of the energy for each unit of `distance`.
    decay_rate: float


class HyperparameterDensity:
    """The marginal likelihood times the priors of the `auto` values and of the unknown scales.

    A point holds offsets from the tuned values, in the logarithms of the `auto` values and in the unconstrained scales,
    with the lengths last. Here the tuned values are those of `MarginalPosterior.mode`. A noise level of exactly 0 is
    fixed and has no coordinate.

    If every scale is `auto`, a common factor of all scales leaves the mean unchanged and multiplies each std. The first
    coordinate is then the logarithm of that factor relative to its conditional optimum, and needs no solve. The others
    are ratios to the first scale.
    """

    def __init__(self, task: Task, marginal_posterior: MarginalPosterior, tuned_solution: ConditionalSolution) -> None:
        model = marginal_posterior.model
        log_auto_values, unconstrained_scales, minimum = marginal_posterior.mode
        self.marginal_posterior = marginal_posterior
        self.model = model
        self._tuned = minimum.point
        self._tuned_solution = tuned_solution
        self._auto_count = log_auto_values.size
        reference_values = np.exp(marginal_posterior.log_reference_values)
        terms = task.posterior.gaussian_terms
        hyperpriors = [
            build_default_hyperprior(task.posterior, terms[index], parameter, value, model.nugget is not None)
            for (index, parameter), value in zip(model.auto_hyperparameters, reference_values, strict=True)
        ]
        self._slopes = np.array([hyperprior.slope for hyperprior in hyperpriors])
        self._lower = np.array([hyperprior.log_lower for hyperprior in hyperpriors])
        self._upper = np.array([hyperprior.log_upper for hyperprior in hyperpriors])
        padding = (0, unconstrained_scales.size)
        is_fixed = np.pad(marginal_posterior.zero_noise_mask, padding)
        self._is_auto_scale = np.pad(~model.length_mask, padding)
        shifted = marginal_posterior.compute_values(self._tuned + np.eye(self._tuned.size))
        moves_length = (shifted != marginal_posterior.compute_values(self._tuned))[:, model.is_length].any(axis=1)
        # The index of each coordinate among the logarithms of the `auto` values and the unconstrained scales.
        self._indices = np.concatenate([np.flatnonzero(~is_fixed & mask) for mask in (~moves_length, moves_length)])
        self.dimension = self._indices.size
        self.has_unknown_scales = unconstrained_scales.size > 0
        self.has_common_factor = model.are_all_scales_auto and not self.has_unknown_scales and not is_fixed.any()
        self._dof = model.residual_dof if self.has_common_factor else 0
        # The log marginal likelihood and the misfit of each solve, and some of the solutions, by `_list_keys`.
        self._fits: dict[tuple[float, ...], tuple[float, float]] = {}
        self._solutions = {self._list_keys(np.zeros((1, self.dimension)))[0]: tuned_solution}

    @property
    def solved_dimension(self) -> int:
        """The number of coordinates along which each step needs a solve."""
        return self.dimension - self.has_common_factor

    def to_hyperparameters(self, points: Array) -> Array:
        """Return the logarithms of the `auto` values followed by the unconstrained scales, for each row of `points`."""
        hyperparameters = self._to_solved_hyperparameters(points)
        if self.has_common_factor:
            hyperparameters += np.outer(self.compute_log_factors(points), self._is_auto_scale)
        return hyperparameters

    def compute_values(self, points: Array) -> Array:
        """Return the value of each hyperparameter of the model, for each row of `points`."""
        return self.marginal_posterior.compute_values(self.to_hyperparameters(points))

    def compute_scales(self, points: Array) -> Array:
        """Return the unknown scales as they are declared, for each row of `points`."""
        return self.marginal_posterior.constrain_scales(self._to_solved_hyperparameters(points)[:, self._auto_count :])

    def compute_log_factors(self, points: Array) -> Array:
        """Return the logarithm of the factor by which each std at `points` exceeds that of `get_solution`."""
        if not self.has_common_factor:
            return np.zeros(len(points))
        misfits = np.maximum(self._get_fits(points)[1], _TINY)
        return points[:, 0] + np.log(misfits / self._tuned_solution.gaussian.misfit) / 2

    def compute_prior_energies(self, points: Array) -> Array:
        """Return the energy of the priors at each row of `points`, without the bounds of the `auto` values."""
        hyperparameters = self.to_hyperparameters(points)
        energies = self.marginal_posterior.compute_prior_energies(hyperparameters[:, self._auto_count :], jacobian=True)
        return energies - hyperparameters[:, : self._auto_count] @ self._slopes

    def compute_energies(self, points: Array) -> Array:
        """Return the energies without the bounds: inf where the density is zero, and NaN where the solve fails."""
        log_marginals, misfits = self._get_fits(points)
        log_factors = self.compute_log_factors(points)
        prior_energies = self.compute_prior_energies(points)
        energies = prior_energies - log_marginals + self._dof * log_factors + misfits / 2 * np.expm1(-2 * log_factors)
        return np.where(np.isinf(prior_energies) | np.isinf(log_marginals), np.inf, energies)

    def compute_bound_distances(self, points: Array) -> Array:
        """Return how far each coordinate is inside the bounds of its `auto` value, shaped (side, point, coordinate)."""
        log_values = self.to_hyperparameters(points)[:, : self._auto_count]
        distances = np.full((2, len(points), self._tuned.size), np.inf)
        distances[..., : self._auto_count] = [log_values - self._lower, self._upper - log_values]
        return distances[..., self._indices]

    def is_inside_bounds(self, points: Array) -> Array:
        """Return for each row of `points` whether every `auto` value is within the range of its prior."""
        return ~(self.compute_bound_distances(points) < 0).any(axis=(0, 2))

    def compute_log_distances(self, points: Array, centre: Array) -> Array:
        """Return the logarithm of the largest factor by which a std or a declared scale exceeds that at `centre`."""
        stacked = np.vstack([centre, points])
        values = self.compute_values(stacked)[:, ~self.model.is_length]
        ratios = (values[1:] / values[0]).max(axis=1, initial=1)
        scales = self.compute_scales(stacked)
        if scales[0].all():
            ratios = np.fmax(ratios, (abs(scales[1:] - scales[0]) / abs(scales[0])).max(axis=1, initial=1))
        return np.log(np.fmax(ratios, 1))

    def get_scale_axis(self, index: int) -> Array:
        """Return the unit vector along the unknown scale `index`."""
        return (self._indices == self._auto_count + index).astype(float)

    def group_by_solve(self, points: Array) -> list[Array]:
        """Return the indices of the rows of `points` that share each solve. Groups of equal lengths are adjacent."""
        groups: dict[tuple[float, ...], list[int]] = {}
        for index, key in enumerate(self._list_keys(points)):
            groups.setdefault(key, []).append(index)
        return [np.array(groups[key]) for key in sorted(groups, key=lambda key: key[::-1])]

    def get_solution(self, point: Array) -> ConditionalSolution:
        """Return the conditional posterior at `point`, except for the factor of `compute_log_factors` on its stds."""
        (key,) = self._list_keys(point[None])
        solution = self._solutions.get(key) or self.model.solve(self.compute_solved_values(point))
        self._cache_solution(key, solution)
        return solution

    def compute_solved_values(self, point: Array) -> Array:
        """Return the value of each hyperparameter of the model in `get_solution`."""
        return self.marginal_posterior.compute_values(self._to_solved_hyperparameters(point[None])[0])

    def compute_tuned_hessian(self) -> Array:
        """Return the Hessian of the energy at the tuned values."""
        origin = np.zeros(self.dimension)
        if np.isnan(self.marginal_posterior.mode.minimum.value):
            return self._differentiate_fixed_point()
        steps = np.full(self.dimension, _NOISY_DIFFERENCE_STEP if self.model.is_stochastic else _DIFFERENCE_STEP)
        return compute_differences(lambda point: self.compute_energies(point[None])[0], origin, steps)[1]

    @cached_property
    def modes(self) -> list[HyperparameterMinimum]:
        """The modes that are reached from the maxima of the marginal posterior and have mass, the highest first."""
        marginal_posterior = self.marginal_posterior
        no_wide_scans = np.zeros(self.dimension, bool)
        modes: list[HyperparameterMinimum] = []
        for maximum in [marginal_posterior.mode.minimum, *marginal_posterior.maxima[1:]]:
            start = self._choose_start(maximum)
            mode = minimise_by_differences(self._compute_barrier_energy, start, no_wide_scans, self.model.is_stochastic)
            if np.isfinite(mode.value) and not any(are_same_minimum(mode, other) for other in modes):
                modes.append(mode)
        modes.sort(key=lambda mode: mode.value)
        return [mode for mode in modes if mode.value < modes[0].value + _MAX_MODE_ENERGY_EXCESS]

    @cached_property
    def heavy_tails(self) -> list[HeavyTail]:
        """The tails without a variance, along each scale from the first mode and along all scales together."""
        axes = np.eye(self.dimension)
        is_auto_scale = self._is_auto_scale[self._indices]
        is_unknown = self._indices >= self._auto_count
        directions = [*axes[is_auto_scale | is_unknown], *-axes[is_unknown]]
        if len(axes[is_auto_scale | is_unknown]) > 1 and not self.has_common_factor:
            directions.append((is_auto_scale | is_unknown).astype(float))
        if self.has_common_factor and is_auto_scale[1:].any():
            # The first scale grows alone where every ratio to it falls.
            directions.append(-axes[1:][is_auto_scale[1:]].sum(axis=0))
        return [tail for tail in map(self._probe_tail, directions) if tail]

    def _to_solved_hyperparameters(self, points: Array) -> Array:
        hyperparameters = np.tile(self._tuned, (len(points), 1))
        first = int(self.has_common_factor)
        hyperparameters[:, self._indices[first:]] += points[:, first:]
        if self.has_common_factor:
            min_offsets = (hyperparameters - self._tuned)[:, self._is_auto_scale].min(axis=1)
            hyperparameters += np.outer(np.maximum(-min_offsets - _MAX_SOLVED_LOG_DECREASE, 0), self._is_auto_scale)
        return hyperparameters

    def _list_keys(self, points: Array) -> list[tuple[float, ...]]:
        return list(map(tuple, points[:, int(self.has_common_factor) :].round(_KEY_DECIMALS).tolist()))

    def _get_fits(self, points: Array) -> tuple[Array, Array]:
        """Return the log marginal likelihood and the misfit of the solve for each row of `points`.

        The first is -inf where a hyperparameter is not positive, and NaN where the solve fails.
        """
        keys = self._list_keys(points)
        new_rows = {key: row for row, key in enumerate(keys) if key not in self._fits}
        if new_rows:
            hyperparameters = self._to_solved_hyperparameters(points[list(new_rows.values())])
            new_values = self.marginal_posterior.compute_values(hyperparameters)
            batch_fits = np.full((len(new_rows), 2), np.nan)
            for index, (key, values) in enumerate(zip(new_rows, new_values, strict=True)):
                # The first few solves at a new length compute the eigenbasis that serves the remaining rows.
                if index in (0, MIN_SHARED_SOLVE_COUNT) and len(new_rows) - index > MIN_SHARED_SOLVE_COUNT:
                    is_pending = np.isnan(batch_fits[:, 0]) & (np.arange(len(new_rows)) >= index)
                    batch_fits[is_pending] = self.model.evaluate_batch(new_values[is_pending])
                log_marginal, misfit = batch_fits[index].tolist()
                if math.isfinite(log_marginal):
                    self._fits[key] = (log_marginal, misfit)
                    continue
                solution, log_marginal = self.marginal_posterior.try_solve(values)
                if solution:
                    self._fits[key] = (log_marginal, solution.gaussian.misfit)
                    self._cache_solution(key, solution)
                else:
                    self._fits[key] = (np.nan if np.all(values > 0) else -np.inf, 1.0)
        log_marginals, misfits = np.array([self._fits[key] for key in keys]).reshape(-1, 2).T
        return log_marginals, misfits

    def _cache_solution(self, key: tuple[float, ...], solution: ConditionalSolution) -> None:
        element_count = self.model.solve_cost.element_count
        is_small = len(self._solutions) * element_count < _MAX_CACHED_ELEMENTS
        if key not in self._solutions and is_small:
            self._solutions[key] = solution

    def cache_solutions(self, points: Array) -> None:
        """Cache the solutions at `points` if they fit in memory, since each batch of draws needs all of them."""
        groups = self.group_by_solve(points)
        if fits_in_memory(2 * BYTES_PER_ELEMENT * self.model.solve_cost.element_count * len(groups)):
            for group in groups:
                self._solutions[self._list_keys(points[group[:1]])[0]] = self.get_solution(points[group[0]])

    def _differentiate_fixed_point(self) -> Array:
        """Return the Hessian from differences of the gradient, which is the degrees of freedom minus the misfits."""
        # Each coordinate in the logarithms of the scales. The first row is the common factor if there is one.
        basis = np.eye(self._tuned.size)
        if self.has_common_factor:
            basis[0] = 1
        gradients = []
        for offset in (0 * self._tuned, *basis * _NOISY_DIFFERENCE_STEP):
            estimates = self.model.estimate_misfits_and_dofs(self._tuned + offset)
            if estimates is None:
                return np.full(basis.shape, np.nan)
            misfits, dofs = estimates
            gradients.append(basis @ (dofs - misfits))
        differences = (np.array(gradients[1:]) - gradients[0]) / _NOISY_DIFFERENCE_STEP
        hessian = (differences + differences.T) / 2
        if self.has_common_factor:
            # The common factor is measured from its conditional optimum, which makes it independent of the ratios.
            hessian = hessian - np.outer(hessian[0], hessian[0]) / hessian[0, 0]
            hessian[0, 0] = 2 * self._dof
        return hessian[np.ix_(self._indices, self._indices)]

    def _choose_start(self, maximum: HyperparameterMinimum) -> Array:
        """Return the point for `maximum`, moved in from any limit and inside the bounds."""
        guess = self.marginal_posterior.search_start
        nearby = np.clip(maximum.point, guess - _MAX_START_DISTANCE, guess + _MAX_START_DISTANCE)
        start = np.where(maximum.unbounded_directions == 0, maximum.point, nearby)
        auto_part = slice(self._auto_count)
        start[auto_part] = np.clip(start[auto_part], self._lower + _START_MARGIN, self._upper - _START_MARGIN)
        offsets = start - self._tuned
        if self.has_common_factor:
            offsets -= offsets[0] * self._is_auto_scale
        return offsets[self._indices]

    def _compute_barrier_energy(self, point: Array) -> float:
        """Return the energy with a logarithmic barrier, which gives a density that peaks at a bound a mode inside."""
        distances = self.compute_bound_distances(point[None]) / _BARRIER_WIDTH
        distances = distances[np.isfinite(distances)]
        barrier = np.where(distances > 1, -np.log(np.maximum(distances, 1)), 1 - distances).sum()
        energy = float(self.compute_energies(point[None])[0] + barrier)
        return np.inf if np.isnan(energy) else energy

    def _probe_tail(self, direction: Array) -> HeavyTail | None:
        """Return a segment along `direction`, unless the variance converges within the range that can be solved."""
        centre = self.modes[0].point
        centre_energy = self.compute_energies(centre[None])[0]
        tail = None
        for near, far in pairwise((0, *_TAIL_OFFSETS)):
            points = centre + np.outer((near, far), direction)
            if not self.is_inside_bounds(points).all():
                return None
            energies = self.compute_energies(points) - centre_energy
            if np.isnan(energies[1]):
                break
            log_distances = self.compute_log_distances(points, centre)
            if energies[1] - 2 * log_distances[1] > _MAX_TAIL_ENERGY:
                return None
            decay_rate, growth_rate = np.diff([energies, log_distances]).ravel() / (far - near)
            if near and (growth_rate < MIN_DECAY_RATE or decay_rate - 2 * growth_rate > MIN_DECAY_RATE):
                return None
            if near and far <= _MAX_ACCURATE_TAIL_OFFSET:
                tail = HeavyTail(points, far - near, float(decay_rate))
        return tail
