"""The marginal posterior of the hyperparameters of a linear-Gaussian problem, and the search for its modes."""

from dataclasses import replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from bayescli.core.arrays import EPSILON, Array
from bayescli.inference.closed_form.hyperparameter_model import ConditionalSolution, HyperparameterModel
from bayescli.inference.task import Task
from bayescli.posterior.objective import Objective
from bayescli.posterior.unbounded import UnconstrainingTransform
from bayescli.result import Check, Note, NoteCode
from bayescli.solvers.optimize.finite_difference_newton import (
    HyperparameterMinimum,
    minimise_by_differences,
    solve_mackay_fixed_point,
)

# A noise level counts as 0 below this fraction of the data's std, which is beyond the range of the search, or below
# this many rounding errors of the largest datum.
_EXACT_FIT_RATIO = 1e-10
_EXACT_FIT_ROUNDING_COUNT = 30
# A noise level is on a plateau if the energy changes by less than the second number when it is raised by a factor of e,
# and to at least this multiple of the level that counts as 0.
_PLATEAU_TEST_FLOOR_MULTIPLE = 1e3
_MAX_PLATEAU_ENERGY_CHANGE = 0.01
# The floor of the misfit for each degree of freedom, which keeps the logarithm of an exact fit finite.
_MIN_MEAN_MISFIT = 1e-26
# The shifts that are tried for the logarithm of an unknown scale, from 0 outward. They span 1e-120 to 1e120.
_LOG_SHIFTS = np.array(sorted(range(-280, 281, 2), key=abs), float)
# A start within this distance of the guess, a factor of about 1,000, is close enough for the search.
_MAX_LOG_START_ERROR = 7.0
# The density is constant along an unbounded direction if the search has lowered the energy by less than this.
_MAX_CONSTANT_ENERGY_CHANGE = 1e-6
# A maximum at a noise level of 0 is represented by a level whose energy is at most this much higher. That level is
# found in steps of the second number, in its logarithm.
_MAX_SUPREMUM_ENERGY_EXCESS = 0.005
_SUPREMUM_LOG_STEP = 0.5


class HyperparameterMode(NamedTuple):
    """The mode of the marginal posterior."""

    log_auto_values: Array
    unconstrained_scales: Array
    # The search that found it, over the concatenation of those two vectors.
    minimum: HyperparameterMinimum


class MarginalPosterior:
    """The density of the hyperparameters with all other unknowns integrated out.

    It is the marginal likelihood times the priors of the unknown scales. An `auto` value has no prior here, and is
    represented by its logarithm. The unknown scales are represented by unconstrained coordinates.
    """

    def __init__(
        self, task: Task, model: HyperparameterModel, is_global: bool = True, scans_fixed_point: bool = True
    ) -> None:
        """Unless `is_global`, the search ends at the first maximum that it finds.

        Unless `scans_fixed_point`, so does a fixed-point iteration, whose scan costs about as much as that iteration.
        """
        scales = task.posterior.scale_coordinates
        self.model = model
        self._task = task
        self._is_global = is_global
        self._scans_fixed_point = is_global and scans_fixed_point
        self._hyperprior = Objective(task.posterior.hyperpriors, scales.x, scales.lower, scales.upper)
        self._transform = (
            UnconstrainingTransform(self._hyperprior, np.ones(scales.x.size, bool)) if scales.x.size else None
        )
        start = np.zeros(0)
        if self._transform:
            from bayescli.solvers.optimize.starts import fill_start

            start = self._transform.from_declared(fill_start(self._hyperprior, scales.start)[None])[0]
        self._start = self._move_start_to_guesses(start, np.isnan(scales.start))
        self.solve_count = 0
        # The indices among the `auto` values of the noise levels that `mode` has moved away from 0.
        self._unresolved_noise_indices = np.zeros(0, int)
        # Whether the search found the same density everywhere, as for white noise on a white prior.
        self._is_constant = False

    def constrain_scales(self, unconstrained: Array) -> Array:
        """Return the unknown scales as they are declared, from their `unconstrained` coordinates."""
        return self._transform.to_declared(unconstrained) if self._transform else unconstrained

    def compute_prior_energies(self, unconstrained: Array, jacobian: bool) -> Array:
        """Return the energy of the hyperprior at each row of `unconstrained`.

        With `jacobian` the density is that of the unconstrained coordinates, and otherwise that of the declared scales.
        """
        if not self._transform:
            return np.zeros(len(unconstrained))
        if jacobian:
            return self._transform.objective.evaluate(unconstrained)
        return self._hyperprior.evaluate(self.constrain_scales(unconstrained))

    def try_solve(self, values: Array) -> tuple[ConditionalSolution | None, float]:
        """Call `HyperparameterModel.try_solve`, and count and report that solve."""
        self.solve_count += 1
        self._report_progress()
        return self.model.try_solve(values)

    @property
    def search_start(self) -> Array:
        """The first guess at the logarithms of the `auto` values, followed by that at the unconstrained scales."""
        return np.concatenate([self._log_guesses[self.model.is_auto], self._start])

    def compute_values(self, points: Array) -> Array:
        """Return the value of each hyperparameter, from `points` whose last axis is like `search_start`."""
        auto_count = len(self.model.auto_hyperparameters)
        return self.model.compute_values(points[..., :auto_count], self.constrain_scales(points[..., auto_count:]))

    @cached_property
    def maxima(self) -> list[HyperparameterMinimum]:
        """The local maxima of the density of the hyperparameters as they are declared, the global one first."""
        start = self.search_start
        if self.model.auto_hyperparameters:
            fixed_point = solve_mackay_fixed_point(self._estimate_misfits_and_dofs, start)
            if fixed_point and not (self._scans_fixed_point and self.may_have_other_maximum(fixed_point)):
                return [fixed_point]
        return self._search_from(start)

    def may_have_other_maximum(self, fixed_point: HyperparameterMinimum) -> bool:
        """Return whether a scan around `fixed_point` suggests another maximum of similar or greater height."""
        from bayescli.inference.closed_form.scans import may_have_other_maximum

        return may_have_other_maximum(
            partial(self._estimate_misfits_and_dofs, is_scan=True), fixed_point.point, self.model.are_all_scales_auto
        )

    @cached_property
    def mode(self) -> HyperparameterMode:
        """The first of `maxima`, with any noise level that is 0 there moved to about one standard error above 0."""
        auto_count = len(self.model.auto_hyperparameters)
        minimum = self._move_noise_from_zero(self.maxima[0], self.search_start)
        return HyperparameterMode(minimum.point[:auto_count], minimum.point[auto_count:], minimum)

    @cached_property
    def supremum(self) -> HyperparameterMode:
        """The first of `maxima`, which is `mode` itself unless that has moved a noise level away from 0.

        Such a level is then just small enough for the density to be close to its limit, which keeps a solve accurate.
        """
        mode = self.mode
        indices = self._unresolved_noise_indices
        if not indices.size:
            return mode
        maximum = self.maxima[0]
        point = maximum.point.copy()
        point[indices] = mode.minimum.point[indices]
        while np.any(point > maximum.point):
            point = np.maximum(point - _SUPREMUM_LOG_STEP, maximum.point)
            if self._compute_energy(point)[0] < maximum.value + _MAX_SUPREMUM_ENERGY_EXCESS:
                break
        else:
            point = maximum.point
        auto_count = mode.log_auto_values.size
        return HyperparameterMode(point[:auto_count], point[auto_count:], replace(maximum, point=point))

    @property
    def log_reference_values(self) -> Array:
        """The logarithm of each `auto` value that the range of its default prior refers to."""
        log_values = self.mode.log_auto_values
        log_guesses = self._log_guesses[self.model.is_auto]
        return np.where(self.model.product_scale_mask, np.maximum(log_values, log_guesses), log_values)

    @property
    def zero_noise_mask(self) -> Array:
        """Which `auto` values are noise levels that are 0 at `mode`, to within the precision of a solve."""
        log_auto_values, _, minimum = self.mode
        is_vanishing = minimum.unbounded_directions[: log_auto_values.size] < 0
        return self._find_exact_fits(log_auto_values) | (is_vanishing & self.model.noise_mask)

    def list_notes(self, reports_supremum: bool) -> list[Note]:
        """Return the notes on the noise levels whose maximum is at 0, for a result at `supremum` or else at `mode`."""
        consequence = "so it is set about one standard error above 0. Give"
        if reports_supremum:
            consequence = (
                "so its tuned value is close to 0, and MAP interpolates the data. The stds and intervals integrate "
                "over its default prior: give"
            )
        model = self.model
        keys = [model.format_key(*model.auto_hyperparameters[index]) for index in self._unresolved_noise_indices]
        return [
            Note(
                NoteCode.NOISE_UNRESOLVED,
                f"under this prior the data cannot distinguish {key} from 0, {consequence} a number if you know one.",
            )
            for key in keys
        ]

    def find_negligible_noise(self, values: Array) -> Array:
        """Return which `values` are noise levels that are negligible against the data's variation or rounding error."""
        return values < self._noise_floors

    def check_mode(self, scale_names: list[str], is_conditional: bool = False) -> Check:
        """Return the check `scales` on `mode`. `scale_names` are the unknown scales that are fixed there, if any.

        A maximum at 0 or at infinity fails if `is_conditional`, which says that the uncertainty is conditional on it.
        """
        minimum = self.mode.minimum
        if self.model.are_all_scales_auto and self.model.residual_dof <= 0:
            message = "no degree of freedom is left to estimate the scales from. Give them numbers, or add data."
            return Check("scales", False, message, code="scales_no_optimum")
        if self._find_exact_fits(self.mode.log_auto_values).any():
            return Check("scales", True, "the fit is exact, so the noise is 0 to within rounding error")
        keys = [
            self.model.format_key(index, parameter) for index, parameter in self.model.auto_hyperparameters
        ] + scale_names
        divergences = [
            f"{key} tends to {'0' if direction < 0 else 'infinity'}"
            for key, direction in zip(keys, minimum.unbounded_directions, strict=False)
            if direction
        ]
        if divergences and not is_conditional and self._has_finite_limit(scale_names):
            message = f"the marginal likelihood is greatest as {', and '.join(divergences)}"
            return Check("scales", True, message, {"solves": self.solve_count})
        if divergences:
            message = (
                f"the marginal likelihood has no maximum: it does not decrease as {', or '.join(divergences)} "
                "relative to the other scales. The data cannot determine this. Give a number, or use a prior and CM."
            )
            return Check("scales", False, message, code="scales_no_optimum")
        if not minimum.is_converged:
            message = "the search over the scales did not converge. Give numbers instead."
            return Check("scales", False, message, code="scales_not_converged")
        return Check("scales", True, "the scales maximise the marginal likelihood", {"solves": self.solve_count})

    @cached_property
    def _log_guesses(self) -> Array:
        return self.model.guess_log_values()

    @cached_property
    def _noise_floors(self) -> Array:
        """The value below which each hyperparameter is a negligible noise level, or 0 if it is no noise level."""
        floors = {
            index: max(
                _EXACT_FIT_RATIO * block.target.std(), _EXACT_FIT_ROUNDING_COUNT * EPSILON * abs(block.target).max()
            )
            for index, block in enumerate(self.model.system.likelihood)
        }
        return ~self.model.is_length * np.array([floors.get(index, 0.0) for index, _ in self.model.hyperparameters])

    def _has_finite_limit(self, scale_names: list[str]) -> bool:
        """Return whether a maximum at 0 or at infinity defines a unique and finite point."""
        if self._is_constant:
            return False
        scales = self._task.posterior.scale_coordinates
        directions = self.mode.minimum.unbounded_directions[len(self.model.auto_hyperparameters) :]
        is_bounded = np.isfinite(scales.lower) & np.isfinite(scales.upper)
        is_half_bounded = np.isfinite(scales.lower) | np.isfinite(scales.upper)
        # An unknown is reported at its mode, so that must be finite.
        return not scale_names or bool(np.all((directions == 0) | is_bounded | (is_half_bounded & (directions < 0))))

    def _compute_energy(self, point: Array) -> tuple[float, ConditionalSolution | None]:
        """Return the energy of the hyperparameters as they are declared, and the solution unless the solve fails."""
        solution, log_marginal = self.try_solve(self.compute_values(point))
        unconstrained = point[None, len(self.model.auto_hyperparameters) :]
        return float(self.compute_prior_energies(unconstrained, jacobian=False)[0] - log_marginal), solution

    def _report_progress(self) -> None:
        self._task.context.progress(f"searching over the scales: solve {self.solve_count}", None)

    def _move_start_to_guesses(self, start: Array, is_unspecified: Array) -> Array:
        """Return the unconstrained `start`, moved where the default of about 1 is far from the units of the problem."""
        for axis in np.flatnonzero(is_unspecified):
            trials = start + np.outer(_LOG_SHIFTS, np.arange(start.size) == axis)
            values = self.model.compute_values(self._log_guesses[self.model.is_auto], self.constrain_scales(trials))
            distances = np.nan_to_num(abs(np.log(values) - self._log_guesses), nan=np.inf).sum(axis=1)
            distances[~np.isfinite(self.compute_prior_energies(trials, jacobian=False))] = np.inf
            if distances.min() < distances[0] - _MAX_LOG_START_ERROR:
                start = trials[distances.argmin()]
        return start

    def _estimate_misfits_and_dofs(self, log_auto_values: Array, is_scan: bool = False) -> tuple[Array, Array] | None:
        estimates = self.model.estimate_misfits_and_dofs(log_auto_values, is_scan)
        if estimates:
            self.solve_count += 1
        self._report_progress()
        return estimates

    def _search_from(self, start: Array) -> list[HyperparameterMinimum]:
        """Return the minima of the energy over the logarithms of the `auto` values and the unconstrained scales."""
        model = self.model
        auto_count = len(model.auto_hyperparameters)
        is_scale = ~model.length_mask
        # If every scale is `auto`, their common factor has a closed form, so the first is fixed during the search.
        is_profiled = model.are_all_scales_auto and not self._transform
        is_free = np.ones(start.size, bool)
        dof = 0
        if is_profiled:
            is_free[:1] = False
            dof = model.residual_dof
        log_factors: dict[tuple[float, ...], float] = {}

        @cache
        def compute_cached_value(free_point: tuple[float, ...]) -> float:
            trial = start.copy()
            trial[is_free] = free_point
            value, solution = self._compute_energy(trial)
            if not (is_profiled and solution):
                return value
            misfit = solution.gaussian.misfit
            log_factor = np.log(max(misfit, _MIN_MEAN_MISFIT * dof) / max(dof, 1)) / 2
            log_factors[free_point] = log_factor
            return value - misfit / 2 + dof * (log_factor + 0.5)

        def compute_value(free_point: Array) -> float:
            return compute_cached_value(tuple(free_point))

        def restore_first_scale(minimum: HyperparameterMinimum) -> HyperparameterMinimum:
            point = start.copy()
            point[is_free] = minimum.point
            point[:auto_count][is_scale] += log_factors.get(tuple(minimum.point), 0)
            directions = np.zeros(point.size)
            directions[is_free] = minimum.unbounded_directions
            # The scales were searched as ratios to the first. If all those ratios diverge, the first vanishes.
            if is_profiled and is_scale[1:].any() and np.all(directions[1:][is_scale[1:]] > 0):
                directions[is_scale] = 0
                directions[0] = -1
            return replace(minimum, point=point, unbounded_directions=directions)

        scans_widely = np.append(is_scale, np.ones(self._start.size, bool))[is_free] & model.is_cheap
        minima = [minimise_by_differences(compute_value, start[is_free], scans_widely, model.is_stochastic)]
        if self._is_global:
            from bayescli.inference.closed_form.scans import plan_scans
            from bayescli.solvers.optimize.profile_scan import find_local_minima

            scans = plan_scans(model, self.compute_values, start, is_free)
            minima = find_local_minima(compute_value, start[is_free], minima[0], scans, model.is_stochastic)
        if minima[0].unbounded_directions.any() and not model.is_length.any():
            self._is_constant = compute_value(start[is_free]) - minima[0].value < _MAX_CONSTANT_ENERGY_CHANGE
        return [restore_first_scale(minimum) for minimum in minima]

    def _find_exact_fits(self, log_auto_values: Array) -> Array:
        """Return which of the `auto` values are noise levels of an exact fit."""
        values = self.compute_values(np.concatenate([log_auto_values, self._start]))
        return self.find_negligible_noise(values)[self.model.is_auto]

    def _find_noise_plateaus(self, minimum: HyperparameterMinimum) -> Array:
        """Return which coordinates are noise levels that have no effect at `minimum`, however small they are.

        The marginal likelihood of an exact fit keeps rising toward 0 instead.
        """
        is_on_plateau = np.zeros(minimum.point.size, bool)
        floors = self._noise_floors[self.model.is_auto]
        for index in np.flatnonzero(self.model.noise_mask):
            raised = minimum.point.copy()
            raised[index] = np.log(max(np.exp(raised[index] + 1), _PLATEAU_TEST_FLOOR_MULTIPLE * floors[index]))
            is_on_plateau[index] = self._compute_energy(raised)[0] < minimum.value + _MAX_PLATEAU_ENERGY_CHANGE
        return is_on_plateau

    def _move_noise_from_zero(self, minimum: HyperparameterMinimum, start: Array) -> HyperparameterMinimum:
        """Return a minimum with positive noise levels, if any vanish at `minimum`.

        The marginal likelihood can peak at a noise level of 0 by chance, which would leave no uncertainty. Its product
        with the noise level peaks about one standard error above 0.
        """
        model = self.model
        auto_count = len(model.auto_hyperparameters)
        padding = (0, start.size - auto_count)
        is_negligible = np.pad(self._find_exact_fits(minimum.point[:auto_count]), padding)
        if self._is_constant or not (minimum.unbounded_directions.any() or is_negligible.any()):
            return minimum
        is_vanishing = (minimum.unbounded_directions < 0) & np.pad(model.noise_mask, padding) & ~is_negligible
        is_vanishing |= self._find_noise_plateaus(minimum)
        if not is_vanishing.any() or (is_negligible & ~is_vanishing).any():
            return minimum

        def compute_value(point: Array) -> float:
            return self._compute_energy(point)[0] - point[is_vanishing].sum()

        restart = np.where(is_vanishing, start, minimum.point)
        penalised = minimise_by_differences(compute_value, restart, is_vanishing & model.is_cheap, model.is_stochastic)
        if penalised.unbounded_directions[is_vanishing].any():
            return minimum
        self._unresolved_noise_indices = np.flatnonzero(is_vanishing)
        return penalised
