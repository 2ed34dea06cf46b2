"""The search for further basins of a nonconvex objective that is too large or too nonsmooth for the dense multistart.

The starts are reflections of the first minimum through the prior's centre, two extreme points, and prior draws. Where
single elements or patches have two basins each, the minima are too many to list. Two that differ in all of those
elements then represent the rest, and their merger is the best.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from bayescli.core.arrays import Array, iter_slices
from bayescli.core.deadline import should_stop
from bayescli.distributions.terms import GaussianTerm, Term
from bayescli.geometry.domain import Domain
from bayescli.graph import compute_max_degree, find_variables
from bayescli.inference.modes.heavy_tails import (
    DescentResult,
    compare_basins,
    integrate_energy_contributions,
    label_patches,
    merge_basins,
)
from bayescli.inference.summaries.checks import format_coordinate_names
from bayescli.inference.summaries.laplace_check import add_reliability_note
from bayescli.inference.task import Task
from bayescli.posterior.hessian_operator import HessianOperator
from bayescli.posterior.objective import Objective
from bayescli.result import Check, Estimate, Note, NoteCode
from bayescli.solvers.optimize.starts import fill_start, iter_gaussian_priors

if TYPE_CHECKING:
    from bayescli.solvers.optimize.composite import CompositeMinimiser

# Every start gets a descent within this counted work. Beyond it, only a start that a barrier separates from the best
# minimum gets one, within this multiple of the cost of the first descent.
_UNSCREENED_BUDGET_NS = 3e8
_SCREENED_COST_MULTIPLE = 4
# The overhead of an iteration of splitting, and of building a convex model for it.
_SPLITTING_OVERHEAD_NS = 5e4
_CONVEX_MODEL_OVERHEAD_NS = 2e6
# This many unknowns, the smallest first, are also reflected one at a time.
_MAX_REFLECTED_UNKNOWNS = 4
# The distance of the two extreme starts from the prior's centre, in prior stds.
_EXTREME_DISTANCE = 2
# The prior draws end after this many, or when this many descents in a row have found no new value of any element.
_MAX_PRIOR_DRAW_COUNT = 12
_MAX_REPEAT_COUNT = 2
# The list of minima is incomplete if at least this many descents, and the last one, have found a new value.
_MIN_UNSATURATED_COUNT = 6
# The fractions of a segment at which a barrier is sought, and the energy that it must have.
_SEGMENT_FRACTIONS = np.linspace(0, 1, 7)
_MIN_BARRIER_HEIGHT = 0.5
# In energy. Descents to equivalent minima agree to within this.
_TIE_TOLERANCE = 0.01
# In conditional stds. Two values of an element that are farther apart lie in different basins.
_MIN_SEPARATION = 3
# Another basin is significant if its relative mass exceeds the first, or if it multiplies some variance by more than 1
# plus the second. Both leave a margin for the crude estimate of the mass.
_MAX_NEGLIGIBLE_MASS = 1e-3
_MAX_NEGLIGIBLE_VARIANCE_CHANGE = 0.02
# For each other minimum, this many of its elements and of its patches, the most probable first, are tested separately.
_TESTED_BLOCK_COUNT = 8
# The number of other minima that are returned.
_MAX_ALTERNATIVE_COUNT = 7


@dataclass
class BasinSearch[T: DescentResult]:
    """The best minimum that a search found, and points in the other basins."""

    best: T
    # The counted work of all descents in nanoseconds.
    cost_ns: float
    # The basins that have appreciable mass, as a whole or in some of their elements, and those that seem to have none.
    significant_points: list[Array] = field(default_factory=list)
    negligible_points: list[Array] = field(default_factory=list)
    # False if the descents were still finding new basins when the search ended.
    is_saturated: bool = True
    # Whether a dispersed start led to a better minimum than the specified one.
    has_improved: bool = False
    # The distance from `best` beyond which the value of an element belongs to another basin.
    separations: Array | float = 0.0

    @property
    def has_unlisted_modes(self) -> bool:
        """Whether basins that were not found may have appreciable mass. Many poor minima alone are no evidence."""
        return not self.is_saturated and (self.has_improved or bool(self.significant_points))

    def add_findings(self, task: Task, estimate: Estimate) -> None:
        """Add the number of minima to the diagnostics of a mode's `estimate`, with any check or note on the others."""
        other_count = len(self.significant_points) + len(self.negligible_points)
        if other_count:
            estimate.diagnostics["modes"] = other_count + 1
        if self.has_improved and not self.is_saturated:
            message = (
                "the descents kept ending in new local minima, so a better one may exist. Give a `start` near the "
                "mode, bounds, or a narrower prior."
            )
            estimate.checks.append(Check("modes", False, message, code="modes_unlisted"))
        elif self.significant_points:
            is_different = np.any(abs(np.array(self.significant_points) - self.best.point) > self.separations, axis=0)
            message = (
                f"another mode has appreciable mass, at other values of {format_coordinate_names(task, is_different)}."
            )
            note = Note(NoteCode.SECONDARY_MODE, message)
            if task.estimator.corrects_intervals:
                estimate.notes.append(note)
            else:
                add_reliability_note(estimate, note)


def search_basins[T: DescentResult](
    task: Task,
    objective: Objective,
    domains: Sequence[Domain],
    start: Array,
    descend: Callable[[Array], T],
    count_cost: Callable[[T], float],
    implicit_terms: Sequence[Term] = (),
) -> BasinSearch[T]:
    """Call `descend` from `start`, and from dispersed starts unless `objective` is known to have one basin.

    `count_cost` gives the nanoseconds of a descent. `implicit_terms` are priors of `objective` that only a descent can
    evaluate, because their covariance is never inverted.
    """
    costs_ns: list[float] = []

    def descend_and_count(point: Array) -> T:
        result = descend(point)
        costs_ns.append(count_cost(result))
        return result

    significant_points = []
    if implicit_terms:
        best = descend_and_count(start)
    else:
        comparison = compare_basins(task, objective, domains, start, descend_and_count)
        best = comparison.best
        outlier_point = comparison.find_alternative_point()
        significant_points = [] if outlier_point is None else [outlier_point]
    # An objective of ML may have no scale, and then has no barrier heights or masses to compare.
    if task.uses_residual_noise or has_only_linear_arguments(objective, objective.lower == objective.upper, start):
        return BasinSearch(best, sum(costs_ns), significant_points)
    explorer = _BasinExplorer(task, objective, domains, implicit_terms, best, descend_and_count)
    is_saturated = explorer.explore(start, costs_ns)
    search = BasinSearch(explorer.best, sum(costs_ns), significant_points, is_saturated=is_saturated)
    search.has_improved = explorer.best is not best
    explorer.classify_alternatives(search)
    task.record_point(search.best.point)
    return search


def estimate_splitting_cost(objective: Objective, minimiser: CompositeMinimiser) -> float:
    """Return the nanoseconds that `minimiser` has taken. An iteration applies each operator and its adjoint."""
    iteration_ns = _SPLITTING_OVERHEAD_NS + 2 * objective.program.cost_ns
    return minimiser.splitting.iteration_count * iteration_ns + minimiser.round_count * _CONVEX_MODEL_OVERHEAD_NS


def has_only_linear_arguments(objective: Objective, fixed_mask: Array, point: Array) -> bool:
    """Return whether `objective` is convex apart from heavy tails, whose basins `compare_basins` finds.

    The elements in `fixed_mask` are constants, with their values in `point`.
    """
    terms = objective.condition_on(fixed_mask, point).terms if fixed_mask.any() else objective.terms
    arguments = [term.potential.argument if term.potential else term.node for term in terms]
    return compute_max_degree(arguments, list(find_variables(*arguments))) <= 1


class _BasinExplorer[T: DescentResult]:
    """The distinct minima of `objective` so far, the best first."""

    def __init__(
        self,
        task: Task,
        objective: Objective,
        domains: Sequence[Domain],
        implicit_terms: Sequence[Term],
        first: T,
        descend: Callable[[Array], T],
    ) -> None:
        self._task = task
        self._objective = objective
        self._domains = domains
        self._implicit_terms = implicit_terms
        self._descend = descend
        self._minima = [first]
        # Quadratic terms are convex, so only the others can form a barrier.
        self._nonlinear_part = Objective(objective.nonlinear_terms, objective.x, objective.lower, objective.upper)
        self._centre = fill_start(objective, np.full(objective.size, np.nan))
        self._spans = list(iter_slices(domain.size for domain in domains))
        self._prior_stds = np.ones(objective.size)
        # The conditional stds at each minimum, by its `id`. The minimum is stored too, so that its `id` stays unique.
        self._stds: dict[int, tuple[T, Array]] = {}

    @property
    def best(self) -> T:
        """The minimum with the least energy."""
        return self._minima[0]

    def explore(self, first_start: Array, costs_ns: list[float]) -> bool:
        """Descend from further starts, and return whether they stopped finding basins. Each appends to `costs_ns`."""
        first_cost_ns = costs_ns[0]
        self._prior_stds = self._estimate_prior_stds(first_start)
        systematic_starts = self._list_systematic_starts()
        starts = chain(systematic_starts, islice(self._iter_prior_draws(), _MAX_PRIOR_DRAW_COUNT))
        new_count = 0
        repeat_count = 0
        for index, unclipped_start in enumerate(starts):
            spent_ns = sum(costs_ns) - first_cost_ns
            # The counted cost of a user's code may be far too low.
            is_affordable = spent_ns + first_cost_ns < _UNSCREENED_BUDGET_NS and not self._objective.uses_black_box
            is_exhausted = spent_ns >= _SCREENED_COST_MULTIPLE * first_cost_ns and not is_affordable
            has_repeated = index > len(systematic_starts) and repeat_count >= _MAX_REPEAT_COUNT
            if is_exhausted or has_repeated or should_stop():
                break
            start = np.clip(unclipped_start, self._objective.lower, self._objective.upper)
            is_new = self._should_descend(start, is_affordable) and self._add_minimum(self._descend(start))
            new_count += is_new
            repeat_count = 0 if is_new else repeat_count + 1
        return repeat_count > 0 or new_count < _MIN_UNSATURATED_COUNT

    def classify_alternatives(self, search: BasinSearch[T]) -> None:
        """Add the points of the other minima to the lists of `search`."""
        if len(self._minima) > 1:
            search.separations = _MIN_SEPARATION * self._get_stds(self.best)
        for other in self._minima[1 : 1 + _MAX_ALTERNATIVE_COUNT]:
            log_volume_ratio = np.log(self._get_stds(other) / self._get_stds(self.best)).sum()
            log_mass_ratio = self.best.value - other.value + max(log_volume_ratio, 0)
            is_significant = self._is_significant(other.point, log_mass_ratio) or self._has_significant_block(other)
            (search.significant_points if is_significant else search.negligible_points).append(other.point)

    def _estimate_prior_stds(self, first_start: Array) -> Array:
        """Return the stds of proper Gaussian priors, and elsewhere the distance of each unknown from the centre."""
        offsets = np.array([first_start, self.best.point]) - self._centre
        stds = np.empty(self._objective.size)
        for span in self._spans:
            stds[span] = np.sqrt(np.mean(offsets[:, span] ** 2, axis=1)).max() or 1
        for term, indices in self._iter_proper_priors():
            stds[indices] = term.scale * np.sqrt(term.covariance.compute_variances())
        widths = self._objective.upper - self._objective.lower
        # The extreme starts then stay inside two bounds.
        return np.where(np.isfinite(widths) & (widths > 0), widths / (2 * _EXTREME_DISTANCE + 1), stds)

    def _iter_proper_priors(self) -> Iterator[tuple[GaussianTerm, Array | slice]]:
        for term, indices in iter_gaussian_priors(self._objective):
            if term.covariance.has_known_rank and term.covariance.is_proper:
                yield term, indices

    def _list_systematic_starts(self) -> list[Array]:
        point = self.best.point
        reflection = 2 * self._centre - point
        starts = [reflection]
        if len(self._spans) > 1:
            for span in sorted(self._spans, key=lambda span: span.stop - span.start)[:_MAX_REFLECTED_UNKNOWNS]:
                start = point.copy()
                start[span] = reflection[span]
                starts.append(start)
        return [*starts, *(self._centre + sign * _EXTREME_DISTANCE * self._prior_stds for sign in (1, -1))]

    def _iter_prior_draws(self) -> Iterator[Array]:
        rng = self._task.create_rng("basins")
        while True:
            point = self._centre + self._prior_stds * rng.standard_normal(self._objective.size)
            for term, indices in self._iter_proper_priors():
                point[indices] = term.mean + term.scale * term.covariance.draw_approximately(rng, 1)[0]
            yield point

    def _evaluate_segment(self, origin: Array, destination: Array) -> Array:
        """Return the energy of the nonlinear terms at `_SEGMENT_FRACTIONS` of the way to `destination`."""
        points = origin + _SEGMENT_FRACTIONS[:, None] * (destination - origin)
        return self._nonlinear_part.evaluate(np.clip(points, self._objective.lower, self._objective.upper))

    def _should_descend(self, start: Array, is_affordable: bool) -> bool:
        """Return whether the density is positive at `start` and, unless `is_affordable`, may lie in another basin."""
        if is_affordable:
            return bool(np.isfinite(self._nonlinear_part.evaluate(start[None])[0]))
        for minimum in self._minima:
            energies = self._evaluate_segment(minimum.point, start)
            floors = np.maximum(np.minimum.accumulate(energies), np.minimum.accumulate(energies[::-1])[::-1])
            if not (np.isfinite(energies[-1]) and np.any(energies > floors + _MIN_BARRIER_HEIGHT)):
                return False
        return True

    def _are_distinct(self, first: T, second: T) -> bool:
        """Return whether the energy between two minima exceeds its chord, which a convex function never does."""
        energies = self._evaluate_segment(first.point, second.point)
        chord = energies[0] + _SEGMENT_FRACTIONS * (energies[-1] - energies[0])
        return bool(np.any(energies > chord + _MIN_BARRIER_HEIGHT))

    def _add_minimum(self, result: T) -> bool:
        """Record `result` and its merger with the best minimum. Return whether some element has a new value in it."""
        if not self._insert(result):
            return False
        others = [minimum for minimum in self._minima if minimum is not result]
        distances = np.min([abs(result.point - other.point) for other in others], axis=0)
        if not self._implicit_terms:
            self._insert(merge_basins(self._objective, self._domains, [others[0], result], self._descend).best)
        return bool(np.any(distances > _MIN_SEPARATION * self._get_stds(result)))

    def _insert(self, result: T) -> bool:
        """Add `result` to the minima unless its basin is known, and return whether it was added."""
        if not np.isfinite(result.value) or any(result is minimum for minimum in self._minima):
            return False
        if not all(self._are_distinct(minimum, result) for minimum in self._minima):
            return False
        # In a tie, the minimum from the specified start stays the best.
        is_best = result.value < self.best.value - _TIE_TOLERANCE
        best, other = (result, self.best) if is_best else (self.best, result)
        self._minima = [best, *sorted([other, *self._minima[1:]], key=attrgetter("value"))]
        return True

    def _get_stds(self, minimum: T) -> Array:
        """Return the approximate std of each element at `minimum`, given the others."""
        if id(minimum) not in self._stds:
            objective = self._objective
            terms = [
                term
                for term in objective.terms
                if term not in self._implicit_terms and (term.potential is None or term.potential.is_smooth)
            ]
            hessian = HessianOperator(Objective(terms, objective.x, objective.lower, objective.upper), minimum.point)
            # All minima get the same probes, so that most of the Monte Carlo error cancels in the ratio of volumes.
            curvatures = hessian.estimate_diagonal(self._task.create_rng("basin widths"))
            self._stds[id(minimum)] = minimum, np.fmax(curvatures, self._prior_stds**-2) ** -0.5
        return self._stds[id(minimum)][1]

    def _is_significant(self, point: Array, log_mass_ratio: float) -> bool:
        """Return whether a basin at `point` with this mass relative to the best one affects an interval or a std."""
        squared_distance = np.max(((point - self.best.point) / self._get_stds(self.best)) ** 2)
        max_negligible_mass = min(_MAX_NEGLIGIBLE_MASS, _MAX_NEGLIGIBLE_VARIANCE_CHANGE / squared_distance)
        return bool(log_mass_ratio > np.log(max_negligible_mass))

    def _has_significant_block(self, other: T) -> bool:
        """Return whether moving one element or one patch alone to its values in `other` reaches a significant basin."""
        if self._implicit_terms:
            return False
        origin = self.best.point
        distances = abs(other.point - origin)
        indices = np.flatnonzero(distances > _MIN_SEPARATION * self._get_stds(self.best))
        changes = integrate_energy_contributions(self._objective, origin, other.point, indices)[-1]
        for labels in indices, label_patches(distances, self._domains)[indices]:
            blocks = np.unique(labels, return_inverse=True)[1]
            for block in np.argsort(np.bincount(blocks, changes))[:_TESTED_BLOCK_COUNT]:
                point = origin.copy()
                point[indices[blocks == block]] = other.point[indices[blocks == block]]
                first, middle, last = self._objective.evaluate(np.array([origin, (origin + point) / 2, point]))
                if middle > (first + last) / 2 + _MIN_BARRIER_HEIGHT and self._is_significant(point, first - last):
                    return True
        return False
