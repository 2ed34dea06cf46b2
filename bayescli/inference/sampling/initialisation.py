"""The analysis before sampling: where chains start, what shapes their steps, and whether the posterior is proper."""

from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.core.limits import MAX_MARGINAL_MODE_SCALES
from bayescli.core.thresholds import MAX_LOW_DIMENSIONAL_SIZE
from bayescli.distributions.terms import has_nonsmooth_potential
from bayescli.inference.applicability import MAX_MULTISTART_SIZE
from bayescli.inference.modes.hierarchies import find_hierarchical_modes
from bayescli.inference.modes.multistart import find_modes, search_conditional_modes, search_modes
from bayescli.inference.sampling.laplace_mixture import (
    INTERIOR_MARGIN,
    build_laplace_mixture,
    can_start_chains,
    find_near_bounds,
    is_more_gaussian_unconstrained,
    move_inside_bounds,
)
from bayescli.inference.sampling.parameterisation import SamplingTarget
from bayescli.inference.sampling.records import Initialisation, ModeFindings
from bayescli.inference.summaries.checks import compute_misfits, format_coordinate_names
from bayescli.inference.summaries.identifiability import find_improper_elements
from bayescli.inference.summaries.multimodality import create_unsearched_check
from bayescli.inference.summaries.propriety import ProprietyFindings, check_tails
from bayescli.posterior.collapsed import CollapsedPosterior
from bayescli.posterior.latent_gaussian import has_unknown_length
from bayescli.posterior.unbounded import UnconstrainingTransform
from bayescli.solvers.mcmc.mode_jumps import ModeBlocks
from bayescli.solvers.optimize.basins import select_distinct_basins
from bayescli.solvers.optimize.mode import Mode, RefinedModes
from bayescli.solvers.optimize.multistart import Monitor, refine_modes, run_multistart
from bayescli.solvers.optimize.starts import find_feasible_start
from bayescli.solvers.optimize.tail_probe import TailProbe

# Up to this number of elements, the dense search serves a mode on its bounds, and transformed modes are refined.
MAX_REFINED_SIZE = 100
# A descent that only starts the chains ends when a step lowers the energy by less than this.
CENTRE_TOLERANCE = 0.01


class ChainInitialiser:
    """Approximates `target` by the best method that its size and structure allow, and sets its transform."""

    def __init__(self, target: SamplingTarget) -> None:
        self._target = target
        self._task = target.task
        self._problem = target.task.posterior.problem
        self._objective = target.bounded_objective
        posterior = target.task.posterior
        self._coordinates = posterior.scale_coordinates if target.collapsed else posterior.coordinates

    def initialise(self, keeps_bounds: bool) -> Initialisation:
        """Return the initialisation. With `keeps_bounds`, only the bounds of hyperparameters may be transformed."""
        objective = self._objective
        problem = self._problem
        scale_mask = self._coordinates.get_mask([] if self._target.collapsed else problem.hyperparameter_names)
        transformable_mask = np.isfinite(objective.lower) | np.isfinite(objective.upper)
        if keeps_bounds:
            # A proposal that the spec defines moves all unknowns as they are declared.
            transformable_mask &= False if self._task.proposal else scale_mask
            transformable_mask &= ~self._coordinates.get_mask(problem.promoted_names)
        if has_unknown_length(problem) and objective.size <= MAX_MULTISTART_SIZE:
            initialisation = self._initialise_latent_model(transformable_mask)
            if initialisation:
                return initialisation
        if self._needs_splitting(keeps_bounds):
            return self._initialise_by_splitting(transformable_mask, scale_mask)
        # The joint density of a field and its scale peaks where the field is constant, or fits the data exactly.
        is_hierarchical = any(prior.term.scale_nodes for prior in problem.priors)
        has_funnel = bool(scale_mask.any()) and (is_hierarchical or objective.size >= problem.data_count)
        if objective.size > MAX_MULTISTART_SIZE or (has_funnel and not _can_fix_scales(scale_mask)):
            return self._initialise_without_search(transformable_mask, scale_mask)
        if self._target.collapsed:
            initialisation = self._initialise_collapsed(self._target.collapsed, transformable_mask)
        elif has_funnel:
            search = find_hierarchical_modes(self._task)
            initialisation = self._initialise_from_modes(search, transformable_mask, log_mode_mask=scale_mask)
        else:
            initialisation = self._initialise_from_modes(find_modes(self._task), transformable_mask)
        return initialisation or self._initialise_without_search(transformable_mask, scale_mask)

    def _needs_splitting(self, keeps_bounds: bool) -> bool:
        """Return whether the mode has too many nonsmooth points or active bounds for the dense search."""
        objective = self._objective
        if objective.size <= MAX_LOW_DIMENSIONAL_SIZE:
            return False
        if has_nonsmooth_potential(objective.terms):
            return True
        is_bounded_field = keeps_bounds and objective.size > MAX_REFINED_SIZE and objective.is_bounded
        return is_bounded_field and objective.is_smooth_convex

    def _initialise_from_modes(
        self, search: RefinedModes, transformable_mask: Array, log_mode_mask: Array | None = None
    ) -> Initialisation | None:
        """Return the mixture of Laplace approximations at the modes of `search`, or None if none can start a chain.

        If they are not modes of the density, `log_mode_mask` marks the elements that are at the mode of their logs.
        """
        modes = [mode for mode in search.modes if can_start_chains(mode)]
        if not modes:
            return None
        best = modes[0]
        is_true_mode = log_mode_mask is None
        if is_true_mode:
            findings = self._check_mode(best)
        else:
            findings = _to_mode_findings(self._check_propriety(move_inside_bounds(best), best.stds))
        mask = transformable_mask & np.any([find_near_bounds(mode) for mode in modes], axis=0)
        if log_mode_mask is not None:
            mask |= transformable_mask & log_mode_mask
        elif (transformable_mask & ~mask).any() and is_more_gaussian_unconstrained(
            self._task, best, transformable_mask
        ):
            mask = transformable_mask
        self._target.unconstrain_elements(mask)
        transformed_modes = [mode for mode in self._transform_modes(modes, is_true_mode) if can_start_chains(mode)]
        if not transformed_modes:
            return None
        mixture = build_laplace_mixture(transformed_modes)
        initialisation = Initialisation(mask, mixture, best.point, findings, is_at_modes=True)
        return self._complete_initialisation(initialisation, search)

    def _initialise_latent_model(self, transformed_mask: Array) -> Initialisation | None:
        """Start near the marginal mode of the hyperparameters. Return None unless the target is a latent model."""
        from bayescli.inference.sampling.latent_approximation import approximate_latent_posterior

        target = self._target
        target.unconstrain_elements(transformed_mask)
        approximation = approximate_latent_posterior(target, target.latent_model) if target.latent_model else None
        if approximation is None:
            return None
        findings = self._check_point(approximation.centre, approximation.stds, misfits=None)
        initialisation = Initialisation(transformed_mask, approximation.mixture, approximation.centre, findings)
        return self._complete_initialisation(initialisation, approximation.search)

    def _complete_initialisation(self, initialisation: Initialisation, search: RefinedModes) -> Initialisation:
        """Record in the findings of `initialisation` whether `search` may have missed modes."""
        findings = initialisation.findings
        if search.unsearched_indices:
            is_unsearched = np.isin(np.arange(self._objective.size), search.unsearched_indices)
            findings.checks.append(create_unsearched_check(self._format_names(is_unsearched)))
        elif not (search.is_complete or ModeBlocks(self._target.objective, initialisation.mixture).spans_modes):
            findings = replace(findings, has_unlisted_modes=True)
        return replace(initialisation, findings=findings)

    def _initialise_collapsed(self, collapsed: CollapsedPosterior, bounded_mask: Array) -> Initialisation | None:
        """Start at the mode of the marginal density, or at the mode of its logs if that one is singular."""
        objective = collapsed.objective
        start = find_feasible_start(objective, self._coordinates.start)
        tails = TailProbe(objective, start, abs(start)).measure_tails(np.flatnonzero(bounded_mask))
        # A search would never end at a pole. At a scale of 0, rounding error hides what the data determine.
        if np.isinf(tails.divergence_heights[np.isfinite([objective.lower, objective.upper])]).all():
            search = search_modes(self._task, objective, self._coordinates.start)
            if collapsed.is_determined(move_inside_bounds(search.modes[0])):
                return self._initialise_from_modes(search, bounded_mask)
        transform = UnconstrainingTransform(objective, bounded_mask)

        def descend(starts: Array) -> Array:
            monitor = self._create_monitor()
            starts = transform.from_declared(starts)
            ends = run_multistart(transform.objective, starts, monitor, CENTRE_TOLERANCE, round_count=1).points
            ends = select_distinct_basins(transform.objective, ends, len(ends))
            return transform.to_declared(ends[np.argsort(transform.objective.evaluate(ends), kind="stable")])

        centres = descend(start[None])
        search = RefinedModes([], 0, is_nonsmooth=False)
        is_scale = self._coordinates.get_mask(self._problem.hyperparameter_names)
        if not is_scale.all() and np.isfinite(objective.evaluate(centres)[0]):
            points, search = search_conditional_modes(self._task, objective, is_scale, centres[0])
            centres = descend(points)
        if not (self._problem.has_proper_prior or collapsed.is_determined(centres[0])):
            raise SpecError(
                "the posterior is improper: the data and the prior leave a direction flat. Give a proper prior.",
                "prior",
            )
        search = replace(search, modes=[Mode(objective, centre) for centre in centres])
        return self._initialise_from_modes(search, bounded_mask, log_mode_mask=bounded_mask)

    def _transform_modes(self, modes: list[Mode], should_descend: bool) -> list[Mode]:
        """Return `modes` in the coordinates of the chains. With `should_descend`, follow the shift by the Jacobian."""
        transform = self._target.transform
        if transform is None:
            return modes
        objective = transform.objective
        # A mode on a bound is infinitely far away in these coordinates. The Jacobian moves it about one std inside.
        std_fraction = 1 if should_descend and len(modes) > 1 else INTERIOR_MARGIN
        starts = transform.from_declared(np.array([move_inside_bounds(mode, std_fraction) for mode in modes]))
        starts = starts[np.isfinite(objective.evaluate(starts))]
        if not len(starts):
            return []
        if not should_descend:
            return [Mode(objective, start) for start in starts]
        # No further starts are added, because the Jacobian turns any plateau, however low, into a descending slope.
        monitor = self._create_monitor()
        if objective.numerical_error.black_boxes or objective.size > MAX_REFINED_SIZE:
            points = run_multistart(objective, starts, monitor, CENTRE_TOLERANCE).points
            shifted = [Mode(objective, point) for point in select_distinct_basins(objective, points, len(points))]
        else:
            points = run_multistart(objective, starts, monitor).points
            shifted = refine_modes(objective, points, starts[0], monitor).modes
        if len(shifted) >= len(starts):
            return shifted
        # A step can cross a barrier. Its start then represents the basin that the descent has left.
        ends = np.array([mode.point for mode in shifted])
        points = select_distinct_basins(objective, np.vstack([ends, starts]), len(starts))
        return shifted + [Mode(objective, point) for point in points if not (point == ends).all(axis=1).any()]

    def _initialise_by_splitting(self, transformed_mask: Array, scale_mask: Array) -> Initialisation:
        from bayescli.inference.sampling.field_initialisation import initialise_by_splitting

        return initialise_by_splitting(self._target, transformed_mask, scale_mask, self._check_point)

    def _initialise_without_search(self, transformed_mask: Array, scale_mask: Array) -> Initialisation:
        from bayescli.inference.sampling.field_initialisation import initialise_without_search

        return initialise_without_search(
            self._target, transformed_mask, scale_mask, _can_fix_scales(scale_mask), self._check_point
        )

    def _check_point(self, point: Array, stds: Array, misfits: list[float] | None) -> ModeFindings:
        return _to_mode_findings(self._check_propriety(point, stds), misfits)

    def _check_mode(self, mode: Mode) -> ModeFindings:
        """Return the checks at a mode that the search found, and the misfits there."""
        findings = self._check_propriety(move_inside_bounds(mode), mode.stds)
        if np.isinf(mode.width_ratios).any() and not self._problem.has_proper_prior:
            is_flat = mode.find_affected_elements(np.isinf(mode.width_ratios.sum(axis=1)))
            findings.add_divergence(np.where(is_flat, 0, np.inf), self._format_names)
        misfits = None if self._target.collapsed else compute_misfits(self._task, mode.point)
        return _to_mode_findings(findings, misfits)

    def _check_propriety(self, point: Array, stds: Array) -> ProprietyFindings:
        """Run the tests that every initialisation needs, from a `point` of high density inside the bounds."""
        findings = check_tails(self._task, self._objective, self._coordinates, (point, stds), self._format_names)
        if self._target.collapsed or self._problem.has_proper_prior:
            return findings
        is_improper = find_improper_elements(self._task, point)
        if is_improper.any():
            findings.add_divergence(np.where(is_improper, 0, np.inf), self._format_names)
        return findings

    def _format_names(self, mask: Array) -> str:
        if self._target.collapsed:
            return ", ".join(np.array(self._coordinates.list_element_names())[mask])
        return format_coordinate_names(self._task, mask)

    def _create_monitor(self) -> Monitor:
        return Monitor(self._task.context.progress, self._task.record_point)


def _can_fix_scales(scale_mask: Array) -> bool:
    """Return whether there are few enough scales to treat them apart from the rest, and whether any rest remains."""
    return bool(scale_mask.sum() <= min(MAX_MARGINAL_MODE_SCALES, scale_mask.size - 1))


def _to_mode_findings(findings: ProprietyFindings, misfits: list[float] | None = None) -> ModeFindings:
    return ModeFindings(findings.checks, findings.notes, misfits)
