"""The correction of ML's uncertainty: profile-likelihood intervals, and a std for the elements that are off a bound."""

from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.core.errors import format_list
from bayescli.distributions.noise_sampler import NoiseSampler
from bayescli.graph import find_variables
from bayescli.inference.applicability import has_auto_hyperparameters
from bayescli.inference.base import SolveFunction
from bayescli.inference.corrections.profile_basis import ProfileBasis, build_region, compute_free_axes, find_on_bound
from bayescli.inference.corrections.profile_quantities import (
    Profiles,
    QuantityProfiler,
    add_gaussian_noise,
    has_zero_derivative,
)
from bayescli.inference.corrections.profile_region import MAX_ENERGY_ERROR, ConfidenceRegions
from bayescli.inference.modes.multistart import rescale_to_noise_level
from bayescli.inference.options import ModeEstimator
from bayescli.inference.summaries.checks import format_coordinate_names
from bayescli.inference.summaries.intervals import (
    IntervalMethod,
    ModeEstimate,
    ModeFit,
    adopt_uncertainty,
    compute_correction_budget,
    omit_intervals,
    remove_uncertainty,
)
from bayescli.inference.summaries.uncertainty import GaussianUncertainty, compute_critical_value, summarise_point
from bayescli.inference.task import Task
from bayescli.linalg.factor import InverseGramFactor
from bayescli.problem import Quantity, substitute_quantities
from bayescli.result import Check, Estimate, Marginal, Note, NoteCode
from bayescli.solvers.gaussian.dense import DensePosterior

# The number of times that the problem is solved again from a better point that a profile has found.
_MAX_RESTART_COUNT = 3
# The nanoseconds of the eigendecomposition and of the test of every coordinate, divided by size**3.
_MIN_COST_NS_PER_CUBED_SIZE = 1.2
# The interval of a new measurement with non-Gaussian noise comes from this many simulated data.
_PREDICTIVE_DRAW_COUNT = 20_000
_OMISSION_CAUSE = "the Wald intervals are not shown to agree with the profile likelihood"
_NONCONVERGENCE_CAUSE = (
    "the search for a profile-likelihood limit did not converge or was blocked by the edge of the model's domain"
)
_NONCONVERGENCE_HINT = "Give bounds, or set `interval: gaussian` for the Wald intervals."


def correct_likelihood_intervals(
    task: Task, estimate: Estimate, fit: ModeFit | None, names: list[str], solve: SolveFunction
) -> Estimate:
    """Return `estimate` with profile intervals for the quantities `names`, wherever the Wald intervals fail their test.

    `fit` is None after a closed form. If a profile finds a better maximum, the result is a new estimate from there.
    """
    for _ in range(_MAX_RESTART_COUNT):
        correction = _ProfileCorrection(task, estimate, fit)
        better_point = correction.apply(names)
        if better_point is None:
            return estimate
        starts = correction.task.evaluate_unknowns(better_point)
        estimate = solve(task.with_problem(task.posterior.problem.fix_hyperparameters({}, starts)))
        if isinstance(estimate, ModeEstimate):
            fit = estimate.fit
            estimate.fit = None
        if not all(check.passed for check in estimate.checks):
            return estimate
    message = "the profile likelihood repeatedly rose above the estimate. Give a better `start`, bounds, or a prior."
    estimate.checks.append(Check("profile", False, message, code="profile_better_maximum"))
    return estimate


class _ProfileCorrection:
    """The correction of one `estimate`. `task` is in the coordinates of `fit`."""

    def __init__(self, task: Task, estimate: Estimate, fit: ModeFit | None) -> None:
        self.task = fit.task if fit else task.with_joint_posterior()
        self._estimate = estimate
        self._search = fit.search if fit else None
        self._budget_ns = compute_correction_budget(task, fit.search.cost_ns if fit else 0)
        self._posterior = self.task.posterior
        self._objective = self._posterior.objective
        values = {name: marginal.value for name, marginal in estimate.marginals.items()}
        self._point = fit.search.point if fit else self._posterior.coordinates.to_point(values)
        self._dof: int | None = None
        if task.uses_residual_noise:
            (noise_check,) = (check for check in estimate.checks if check.name == "noise_level")
            self._dof = noise_check.figures["degrees_of_freedom"]
            self._objective = rescale_to_noise_level(self.task, self._objective, self._point[None])
        # Any other `auto` scale has been tuned and then fixed, so Student's threshold allows for its uncertainty too.
        self._has_tuned_scale = has_auto_hyperparameters(task) and not task.uses_residual_noise
        if self._has_tuned_scale:
            self._dof = max(task.posterior.problem.data_count - self._point.size, 1)
        self._critical_value = compute_critical_value(task.estimator.level, self._dof)

    def apply(self, names: list[str]) -> Array | None:
        """Correct the quantities `names` in place. If a better point than the estimate is found, return that."""
        estimate = self._estimate
        names = [name for name in names if not self._has_no_interval(name)]
        if _MIN_COST_NS_PER_CUBED_SIZE * self._point.size**3 > self._budget_ns:
            omit_intervals(self.task, estimate, names, _OMISSION_CAUSE)
            return None
        is_nonsmooth = self._is_nonsmooth()
        is_on_bound = find_on_bound(self._objective, self._point)
        if is_on_bound.any() and not is_nonsmooth:
            self._add_free_stds()
        if self.task.uses_residual_noise and self._is_exact_fit():
            return None
        region, basis = build_region(self._objective, self._point, self._critical_value, is_nonsmooth)
        profiles = self._compute_profiles(region, basis, names)
        if not np.isnan(profiles.better_points).all():
            return (basis.to_original(profiles.better_points) if basis else profiles.better_points)[0]
        self._store_limits(profiles)
        if profiles.unconverged_names and not (self._requires_all_limits() or profiles.has_no_finite_maximum[0]):
            self._omit_unconverged(profiles)
        if profiles.omitted_names:
            omit_intervals(self.task, estimate, profiles.omitted_names, _OMISSION_CAUSE)
        if profiles.quantities:
            estimate.checks.append(_check_profiles(profiles))
            estimate.notes += self._list_limit_notes(profiles, is_on_bound)
        return None

    def _requires_all_limits(self) -> bool:
        """Return whether the spec asks for the intervals, so that a limit that is not found fails a check."""
        estimator = self.task.estimator
        return estimator.requires_profile or (isinstance(estimator, ModeEstimator) and bool(estimator.spread))

    def _omit_unconverged(self, profiles: Profiles) -> None:
        """Remove each interval with a limit that was not found from the estimate and from `profiles`, with a note."""
        names = profiles.unconverged_names
        remove_uncertainty(self.task, self._estimate, names)
        message = (
            f"the interval of {format_list(names)} is omitted, because {_NONCONVERGENCE_CAUSE}. {_NONCONVERGENCE_HINT}"
        )
        self._estimate.notes.append(Note(NoteCode.INTERVAL_OMITTED, message))
        profiles.quantities = {name: profile for name, profile in profiles.quantities.items() if name not in names}
        profiles.has_converged[:] = True

    def _has_no_interval(self, name: str) -> bool:
        """Return whether `name` is a count or an indicator, which is uncertain but has no gradient to follow."""
        node = self._posterior.quantities[name].node
        x = self._posterior.x
        return name in self._posterior.problem.derived and x in find_variables(node) and has_zero_derivative(node, x)

    def _is_nonsmooth(self) -> bool:
        """Return whether the objective has no usable curvature at the estimate, even along its free coordinates."""
        search = self._search
        if search is None or search.no_std_note is None:
            return False
        if search.modes is None:
            return not self._posterior.is_gaussian
        is_smooth = not search.modes.is_nonsmooth and search.modes.modes[0].is_smooth
        return not (is_smooth and find_on_bound(self._objective, self._point).any())

    def _is_exact_fit(self) -> bool:
        """Return whether the residuals are rounding errors, so that the likelihood cannot resolve its own width."""
        return not self._objective.estimate_error(self._point) < MAX_ENERGY_ERROR

    def _add_free_stds(self) -> None:
        """Add the Wald uncertainty with the coordinates on a bound held fixed, whose own std is therefore 0."""
        free_axes = compute_free_axes(self._objective, self._point)
        axes = np.zeros((self._point.size, self._point.size))
        axes[: len(free_axes)] = free_axes
        gaussian = DensePosterior(self._point, InverseGramFactor(axes, np.ones(self._point.size), "eigen"))
        source = summarise_point(self.task, self._point, GaussianUncertainty(gaussian, dof=self._dof))
        adopt_uncertainty(self._estimate, source)
        self._estimate.notes = [note for note in self._estimate.notes if note.code != NoteCode.NO_STD]

    def _compute_profiles(self, region: ConfidenceRegions, basis: ProfileBasis | None, names: list[str]) -> Profiles:
        quantities = [self._posterior.quantities[name] for name in names]
        if basis:
            quantities = substitute_quantities(quantities, {self._posterior.x: basis.node})
        if self._search:
            known_points = self._list_other_minima(region, basis)
        else:
            # The region of a closed form is the Wald ellipsoid.
            known_points = region.points + self._critical_value * np.vstack([region.axes[0], -region.axes[0]])
        profiler = QuantityProfiler(region, dict(zip(names, quantities, strict=True)), self._budget_ns)
        minimum_count = len(known_points) if self._search else 0
        return profiler.run(self._posterior.problem.unknowns, known_points[None], minimum_count)

    def _list_other_minima(self, region: ConfidenceRegions, basis: ProfileBasis | None) -> Array:
        """Return the other minima that the intervals must cover, in the coordinates of `region`."""
        modes = self._search.modes.modes[1:] if self._search and self._search.modes else []
        if not modes:
            return region.points[:0]
        points = np.array([mode.point for mode in modes])
        if basis:
            points = np.clip(basis.from_original(points), self._objective.lower, self._objective.upper)
        energies = region.normalise_energies(np.zeros(len(points), int), region.objective.evaluate(points))
        return region.select_minima(points[None], energies[None])[0][0]

    def _store_limits(self, profiles: Profiles) -> None:
        estimate = self._estimate
        for name, profile in profiles.quantities.items():
            marginal = estimate.marginals[name]
            is_wald_usable = profile.passes_wald_test[0] and marginal.lower is not None and not self._has_tuned_scale
            if is_wald_usable and not self.task.estimator.requires_profile:
                continue
            marginal = replace(marginal, lower=np.asarray(profile.lower[0]), upper=np.asarray(profile.upper[0]))
            estimate.marginals[name] = self._add_noise(self._posterior.quantities[name], marginal)
            estimate.diagnostics["interval"] = IntervalMethod.PROFILE

    def _add_noise(self, quantity: Quantity, marginal: Marginal) -> Marginal:
        """Widen the interval of a noise-free prediction into that of a new measurement, if `quantity` is one."""
        noise = quantity.noise
        if noise is None:
            return marginal
        scale_factor, sampler = noise.resolve_auto_values(self.task.context.tuned_values)
        scales = scale_factor * self.task.evaluate(noise.scale, self._point)
        values, lower, upper = (
            np.asarray(array).ravel(noise.order) for array in (marginal.value, marginal.lower, marginal.upper)
        )
        if sampler.is_gaussian:
            half_widths = self._critical_value * sampler.compute_stds(values, scales)
            lower, upper = add_gaussian_noise(values, lower, upper, half_widths, sampler.is_multiplicative)
        else:
            lower, upper = self._simulate_limits(sampler, np.broadcast_to(scales, values.shape), values, lower, upper)
        shape = marginal.value.shape
        return replace(
            marginal, lower=lower.reshape(shape, order=noise.order), upper=upper.reshape(shape, order=noise.order)
        )

    def _simulate_limits(
        self, sampler: NoiseSampler, scales: Array, values: Array, lower: Array, upper: Array
    ) -> tuple[Array, Array]:
        """Return the quantiles of data whose centres have a split normal distribution with these limits."""
        rng = self.task.create_rng("new noise")
        level = self.task.estimator.level
        limits = np.array([lower, upper])
        is_finite = np.isfinite(limits)
        below, above = np.where(is_finite, abs(limits - values), 0) / self._critical_value
        quantiles = np.empty(limits.shape)
        for span in iter_blocks(values.size, _PREDICTIVE_DRAW_COUNT):
            scores = rng.standard_normal((_PREDICTIVE_DRAW_COUNT, 1))
            centres = np.nan_to_num(values[span]) + scores * np.where(scores < 0, below[span], above[span])
            data = sampler.select_data(span).draw_data(sampler.clip_centres(centres), scales[span], rng)
            quantiles[:, span] = np.quantile(data, [(1 - level) / 2, (1 + level) / 2], axis=0)
        limits = np.where(is_finite, quantiles, limits)
        return limits[0], limits[1]

    def _list_limit_notes(self, profiles: Profiles, is_on_bound: Array) -> list[Note]:
        """Return the notes on intervals that end at a bound or at infinity."""
        unknowns = self._posterior.problem.unknowns
        truncated_names = [
            name
            for name, profile in profiles.quantities.items()
            if name in unknowns and profile.find_truncated(unknowns[name])[0]
        ]
        unbounded_names = [name for name, profile in profiles.quantities.items() if profile.is_unbounded[0]]
        notes = []
        if truncated_names:
            message = f"the interval of {format_list(truncated_names)} ends at a bound."
            if is_on_bound.any() and self._estimate.marginals[truncated_names[0]].std is not None:
                message += (
                    f" A bound is active for {format_coordinate_names(self.task, is_on_bound)}. Every std holds those "
                    "elements fixed, so their own is 0, while the intervals let them vary."
                )
            notes.append(Note(NoteCode.INTERVAL_AT_BOUND, message))
        if unbounded_names:
            message = (
                f"the interval of {format_list(unbounded_names)} is unbounded, because the data do not exclude "
                "arbitrarily distant values. The std describes only the curvature at the estimate."
            )
            notes.append(Note(NoteCode.INTERVAL_UNBOUNDED, message))
        return notes


def _check_profiles(profiles: Profiles) -> Check:
    """Return the check `profile` of a single problem."""
    if profiles.has_no_finite_maximum[0]:
        names = [name for name, profile in profiles.quantities.items() if profile.is_unbounded[0]]
        message = (
            f"the likelihood has no finite maximum: arbitrarily distant values of {format_list(names)} fit the data "
            "as well as the estimate. Give bounds, or use MAP or CM with a prior."
        )
        return Check("profile", False, message, code="profile_no_maximum")
    if not profiles.has_converged[0]:
        message = f"{_NONCONVERGENCE_CAUSE}, so that limit is NaN. {_NONCONVERGENCE_HINT}"
        return Check("profile", False, message, code="profile_not_converged")
    return Check("profile", True, "every written limit of the profile likelihood was found")
