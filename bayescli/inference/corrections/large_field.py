"""The test and the correction of the Laplace approximation for fields, one marginal at a time.

Among many elements, joint importance weights degenerate even where every marginal is right. Instead, probes estimate by
how much each element's mean and std differ from the Gaussian's, and whether those leading terms suffice.
The probes are local, so the tails of the elements are then tested separately.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array, Shape, iter_blocks
from bayescli.core.deadline import should_stop
from bayescli.graph import Program
from bayescli.graph.transforms import smooth_nonsmooth_ops
from bayescli.inference.corrections.large_field_marginals import (
    NONSMOOTH_LIMITS,
    SMOOTH_LIMITS,
    ExpansionLimits,
    MarginalChange,
    Outcome,
    apply_marginal_change,
    measure_marginal_change,
)
from bayescli.inference.corrections.large_field_probes import FieldProber, Probes
from bayescli.inference.corrections.large_field_tails import FieldElements, TailTest
from bayescli.inference.summaries.intervals import IntervalMethod, ModeFit
from bayescli.inference.summaries.uncertainty import GaussianUncertainty, compute_jacobians
from bayescli.inference.task import Task
from bayescli.result import Estimate, Marginal

# The first test has as many probes as this cost in nanoseconds allows, within this range of counts.
_FIRST_TEST_COST_NS = 3e7
_MIN_PROBE_COUNT = 16
_MAX_FIRST_PROBE_COUNT = 128
# An undecided test is repeated with this many times the probes, up to this count, or this many values in each array.
_PROBE_GROWTH = 1.5
_MAX_PROBE_COUNT = 512
_MAX_STORED_VALUE_COUNT = 4e6
# The cost in nanoseconds of the statistics of one element at one probe.
_ELEMENT_COST_NS = 200
# The test of the tails may cost this fraction of the probes, or this many nanoseconds if that is more.
_TAIL_COST_FRACTION = 0.5
_MIN_TAIL_BUDGET_NS = 1e8
# The number of elements in the arrays of one batch of evaluations.
_BATCH_ELEMENT_COUNT = 2**21
# In stds. A nearer bound cuts off over 1% of a marginal. One beyond the second distance has no effect.
_MIN_BOUND_DISTANCE = 2.3
_MAX_BOUND_DISTANCE = 6
# A nonlinear quantity is summarised from this many Laplace draws, which give the mass of a 95% interval to 0.004, if
# they have at most this many values in all.
_PROPAGATED_DRAW_COUNT = 3000
_MAX_PROPAGATED_VALUE_COUNT = 1.5e7
# The draws outside the bounds are discarded, and at least this fraction must remain.
_MIN_RETAINED_FRACTION = 0.5
# The cost in nanoseconds of drawing or summarising one element, apart from the solve.
_PROPAGATED_VALUE_COST_NS = 80


def find_inaccurate_quantities(task: Task, estimate: Estimate, fit: ModeFit, budget_ns: float) -> list[str]:
    """Correct the marginals of `estimate` in place where that is reliable, and return those not shown to be right.

    `task` is the original one, whose hyperparameters `fit` has fixed. `fit` must have a Laplace approximation.
    """
    names = [name for name, marginal in estimate.marginals.items() if marginal.lower is not None]
    unknown_names = [name for name in names if name in task.posterior.problem.unknowns]
    if fit.search.secondary_points or not unknown_names:
        return names
    assert fit.search.laplace
    test = _FieldTest(fit, fit.search.laplace.uncertainty, {name: estimate.marginals[name] for name in names})
    changes = test.run(unknown_names, budget_ns)
    if not changes:
        return names
    estimate.diagnostics["interval_probes"] = test.probe_count
    nonlinear_names = [name for name in names if name not in changes]
    fitted_unknowns = fit.task.posterior.problem.unknowns
    is_conditional = bool(task.hyperparameters) or any(
        unknown.has_free_elements and not fitted_unknowns[name].has_free_elements
        for name, unknown in task.posterior.problem.unknowns.items()
    )
    if nonlinear_names and not is_conditional:
        changes |= test.propagate_draws(nonlinear_names, estimate, budget_ns)
    for name, change in changes.items():
        if change.outcome is Outcome.CORRECTABLE:
            embedded_shape = fit.task.posterior.quantities[name].node.shape
            corner = _get_corner(estimate.marginals[name].value.shape)
            shifts, ratios = (array.reshape(embedded_shape)[corner] for array in (change.shifts, change.std_ratios))
            apply_marginal_change(task.posterior.problem, estimate, name, shifts, ratios)
            estimate.diagnostics["interval"] = IntervalMethod.CORRECTED_GAUSSIAN
    inaccurate_names = [name for name in names if name not in changes]
    if is_conditional:
        from bayescli.inference.stages.linearised_integral import integrate_mode_hyperparameters

        inaccurate_names += integrate_mode_hyperparameters(task, estimate, budget_ns)
    return inaccurate_names


class _FieldTest:
    """Compares `marginals`, which come from the Laplace approximation `uncertainty` of `fit`, with probes."""

    def __init__(self, fit: ModeFit, uncertainty: GaussianUncertainty, marginals: dict[str, Marginal]) -> None:
        self._task = fit.task
        self._point = fit.search.point
        self._uncertainty = uncertainty
        self._quantities = {
            name: quantity for name, quantity in fit.task.posterior.quantities.items() if name in marginals
        }
        nodes = [quantity.node for quantity in self._quantities.values()]
        jacobians = compute_jacobians(fit.task, nodes, self._point)
        self._jacobians = {name: jacobians[node] for name, node in zip(self._quantities, nodes, strict=True)}
        self._program = Program([fit.task.posterior.x], nodes)
        self._centres = dict(zip(self._quantities, map(np.ravel, self._program(self._point)), strict=True))
        self._stds = {name: self._pad_stds(name, marginal) for name, marginal in marginals.items()}
        is_nonsmooth = smooth_nonsmooth_ops([term.node for term in fit.task.posterior.terms], fit.task.posterior.x)[1]
        self._limits = NONSMOOTH_LIMITS if is_nonsmooth else SMOOTH_LIMITS
        # The latest nonlinearity of each unknown. They are measured before the other quantities.
        self._nonlinearities: dict[str, float] = {}
        # The shift of the mean by the bounds, which is zero unless one is near.
        self._bound_shift = np.zeros(self._point.size)
        self._batches: Iterator[Probes] = iter([])
        self._probes = Probes(*np.zeros((len(Probes._fields), 0, self._point.size)))

    @property
    def probe_count(self) -> int:
        """The number of probes so far."""
        return len(self._probes.deviations)

    def run(self, unknown_names: list[str], budget_ns: float) -> dict[str, MarginalChange]:
        """Return the change of each quantity that is accurate or correctable, or of none unless all unknowns are."""
        bound_force = self._compute_bound_force(unknown_names)
        if bound_force is None:
            return {}
        if bound_force.any():
            (self._bound_shift,) = self._uncertainty.gaussian.apply_covariance(bound_force[None])
        prober = FieldProber(self._task.posterior, self._point, self._uncertainty)
        self._batches = self._iter_batches(prober, budget_ns)
        changes: dict[str, MarginalChange] = {}
        while self._add_probes():
            values = self._evaluate(self._get_corrected_deviations())
            for name, jacobian in self._jacobians.items():
                linear_deviations = jacobian.matvec(self._probes.deviations)
                changes[name] = self._measure(name, np.array([linear_deviations, -linear_deviations]), values[name])
            if any(changes[name].outcome is Outcome.REJECTED for name in unknown_names) or _are_decided(changes):
                break
        changes = _select_reliable(changes)
        if not changes.keys() >= set(unknown_names):
            return {}
        return changes if self._test_tails(prober, {name: changes[name] for name in unknown_names}) else {}

    def propagate_draws(self, names: list[str], estimate: Estimate, budget_ns: float) -> dict[str, MarginalChange]:
        """Give the quantities `names` the uncertainty of their values at Laplace draws, and test it like a Gaussian."""
        from bayescli.inference.corrections.weighted_summary import WeightedQuantities

        gaussian = self._uncertainty.gaussian
        count = _PROPAGATED_DRAW_COUNT
        value_count = self._point.size + sum(self._centres[name].size for name in names)
        program = Program([self._task.posterior.x], [self._quantities[name].node for name in names])
        cost_ns = count * (gaussian.cost_ns + program.cost_ns + _PROPAGATED_VALUE_COST_NS * value_count)
        if cost_ns > budget_ns or count * value_count > _MAX_PROPAGATED_VALUE_COUNT:
            return {}
        points = self._point + gaussian.draw_deviations(self._task.create_rng("field draws"), count)
        points = points[self._task.posterior.objective.contains(points)]
        if len(points) < _MIN_RETAINED_FRACTION * count:
            return {}
        summary = WeightedQuantities(self._task, names, points, np.full(len(points), 1 / len(points)))
        marginals = summary.create_estimate(names).marginals
        precise_names = [name for name in names if max(summary.get_errors(name)) <= 1]
        self._stds |= {name: self._pad_stds(name, marginals[name]) for name in precise_names}
        while True:
            references = self._evaluate(np.array([self._probes.deviations, -self._probes.deviations]))
            values = self._evaluate(self._get_corrected_deviations())
            changes = {
                name: self._measure(name, references[name], values[name], is_linearised=False) for name in precise_names
            }
            if _are_decided(changes) or not self._add_probes():
                break
        changes = _select_reliable(changes)
        for name in changes:
            estimate.marginals[name] = replace(marginals[name], value=estimate.marginals[name].value)
            estimate.diagnostics["interval"] = IntervalMethod.CORRECTED_GAUSSIAN
        return changes

    def _test_tails(self, prober: FieldProber, changes: dict[str, MarginalChange]) -> bool:
        """Return whether the stds of the unknowns, after their `changes`, match the density far from the mode."""
        unknowns = self._task.posterior.problem.unknowns
        elements = FieldElements(
            jacobians=[self._jacobians[name] for name in changes],
            stds=np.concatenate([np.where(unknowns[name].free_mask, self._stds[name], 0) for name in changes]),
            std_ratios=np.concatenate([change.applied_std_ratios for change in changes.values()]),
            corrections=np.concatenate(
                [abs(change.shifts) + abs(change.std_ratios - 1) for change in changes.values()]
            ),
        )
        budget_ns = max(_TAIL_COST_FRACTION * self.probe_count * prober.probe_cost_ns, _MIN_TAIL_BUDGET_NS)
        test = TailTest(prober, self._point, self._uncertainty.gaussian, elements)
        return test.is_passed(self._probes.deviations, self._task.create_rng("field tails"), budget_ns)

    def _pad_stds(self, name: str, marginal: Marginal) -> Array:
        """Return the flat stds of `name`, with NaN for a missing element and in the margin of an embedded field."""
        stds = np.full(self._quantities[name].node.shape, np.nan)
        stds[_get_corner(np.shape(np.asarray(marginal.std)))] = marginal.std
        return stds.ravel()

    def _compute_bound_force(self, unknown_names: list[str]) -> Array | None:
        """Return the mean force of the bounds on the coordinates, or None if a bound is too near for a Gaussian.

        Each bound acts as if it alone truncated the marginal of its element.
        """
        force = np.zeros(self._point.size)
        for name in unknown_names:
            unknown = self._task.posterior.problem.unknowns[name]
            stds = self._stds[name]
            for sign, bounds in (1, unknown.lower), (-1, unknown.upper):
                distances = sign * (self._centres[name] - bounds) / stds
                indices = np.flatnonzero(unknown.free_mask & (distances < _MAX_BOUND_DISTANCE))
                if np.any(distances[indices] < _MIN_BOUND_DISTANCE):
                    return None
                # The Gaussian's mass within the bound is nearly 1, so the force is its density there.
                densities = np.zeros(stds.size)
                densities[indices] = np.exp(-(distances[indices] ** 2) / 2) / np.sqrt(2 * np.pi) / stds[indices]
                force += sign * self._jacobians[name].rmatvec(densities)
        return force

    def _add_probes(self) -> bool:
        """Append the next batch of probes, and return whether the budget and the deadline allowed one."""
        batch = None if should_stop() else next(self._batches, None)
        if batch:
            self._probes = Probes(*map(np.vstack, zip(self._probes, batch, strict=True)))
        return batch is not None

    def _iter_batches(self, prober: FieldProber, budget_ns: float) -> Iterator[Probes]:
        """Yield further probes, as far as `budget_ns` allows."""
        rng = self._task.create_rng("field probes")
        for count in self._iter_probe_counts(prober.probe_cost_ns, budget_ns):
            yield prober.draw_probes(rng, count - self.probe_count)

    def _iter_probe_counts(self, probe_cost_ns: float, budget_ns: float) -> Iterator[int]:
        """Yield the growing total numbers of probes that the budget allows, which may be none."""
        element_count = sum(centre.size for centre in self._centres.values())
        cost_ns = probe_cost_ns + 2 * self._program.cost_ns + _ELEMENT_COST_NS * element_count
        storable_count = max(_MAX_STORED_VALUE_COUNT / max(element_count, self._point.size), _MIN_PROBE_COUNT)
        max_count = int(min(budget_ns / cost_ns, storable_count, _MAX_PROBE_COUNT))
        if max_count < _MIN_PROBE_COUNT:
            return
        count = int(np.clip(_FIRST_TEST_COST_NS / cost_ns, _MIN_PROBE_COUNT, _MAX_FIRST_PROBE_COUNT))
        while count < max_count:
            yield count
            count = int(_PROBE_GROWTH * count)
        yield max_count

    def _get_corrected_deviations(self) -> Array:
        """Return the corrected draws minus the mode, shaped (sign, probe, coordinate)."""
        odd_parts = self._probes.deviations + self._probes.odd_steps / 2
        return self._probes.even_steps + np.array([odd_parts, -odd_parts])

    def _clip(self, points: Array) -> Array:
        return np.clip(points, self._task.posterior.lower, self._task.posterior.upper)

    def _evaluate(self, deviations: Array) -> dict[str, Array]:
        """Return each flat quantity minus its value at the mode, for `deviations` shaped (sign, probe, coordinate)."""
        rows = deviations.reshape(-1, self._point.size)
        spans = iter_blocks(len(rows), self._program.max_array_size, _BATCH_ELEMENT_COUNT)
        outputs = zip(
            *(self._program(self._clip(self._point + np.nan_to_num(rows[span]))) for span in spans), strict=True
        )
        values = {}
        for (name, centre), parts in zip(self._centres.items(), outputs, strict=True):
            if name in self._task.posterior.problem.unknowns:
                # The probes treat the bounds as a force, and so do not truncate the draws of an unknown.
                changes = self._jacobians[name].matvec(rows)
            else:
                changes = np.concatenate(parts).reshape(len(rows), -1) - centre
            values[name] = changes.reshape(*deviations.shape[:2], -1)
        return values

    def _measure(self, name: str, references: Array, values: Array, is_linearised: bool = True) -> MarginalChange:
        """Return the change of `name` from the deviations `references` to `values`, over all of its elements."""
        stds = self._stds[name]
        # A quantity that is not linearised is summarised from draws that the bounds have already truncated.
        bound_shift = self._bound_shift if is_linearised else 0
        determinant_shifts = self._jacobians[name].matvec(self._probes.determinant_shifts + bound_shift)
        # An element with a std of 0 is tested too unless it is constant, and then fails.
        is_tested = ~np.isnan(stds) & values.any(axis=(0, 1))
        is_unknown = name in self._task.posterior.problem.unknowns
        limits = self._limits if is_unknown else ExpansionLimits.create_for_derived(max(self._nonlinearities.values()))
        change = measure_marginal_change(
            references[..., is_tested] / stds[is_tested],
            values[..., is_tested] / stds[is_tested],
            determinant_shifts[:, is_tested] / stds[is_tested],
            limits=limits,
            is_linearised=is_linearised,
            has_noise=self._quantities[name].noise is not None,
        )
        if is_unknown:
            self._nonlinearities[name] = change.nonlinearity
        shifts = np.zeros(stds.size)
        std_ratios = np.ones(stds.size)
        shifts[is_tested] = change.shifts
        std_ratios[is_tested] = change.std_ratios
        return replace(change, shifts=shifts, std_ratios=std_ratios)


def _are_decided(changes: dict[str, MarginalChange]) -> bool:
    return all(change.outcome is not Outcome.UNDECIDED for change in changes.values())


def _select_reliable(changes: dict[str, MarginalChange]) -> dict[str, MarginalChange]:
    return {name: item for name, item in changes.items() if item.outcome in (Outcome.ACCURATE, Outcome.CORRECTABLE)}


def _get_corner(shape: Shape) -> tuple[slice, ...]:
    """Return the index of a quantity of this `shape` within its periodic embedding, if it has one."""
    return tuple(map(slice, shape))
