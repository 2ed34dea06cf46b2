"""Minimisation of Gaussian terms plus convex penalties f(A x + b), within bounds, by primal-dual splitting.

The iteration is that of Chambolle and Pock (2011), over-relaxed as in Condat (2013). Each penalty's dual step size
tracks the ratio of the recent changes in its dual variable y and in A x, so the method does not depend on units.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import override

import numpy as np

from bayescli.core.arrays import Array, iter_slices
from bayescli.core.deadline import should_stop
from bayescli.covariance.base import DiagonalCovariance
from bayescli.geometry.domain import Domain
from bayescli.linalg.jacobian import GraphOperator
from bayescli.linalg.operators import LinearOperator, SelectionOperator
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.solvers.optimize.multistart import Monitor
from bayescli.solvers.optimize.penalties import BoxIndicator, Penalty, QuadraticPenalty
from bayescli.solvers.optimize.splitting_metrics import build_candidate_metrics

# The over-relaxation factor, which must be below 2.
_RELAXATION = 1.8
# The gap is checked, and the dual steps are adapted, at intervals of at least this many iterations.
_MIN_INTERVAL = 10
# Later, those intervals are the iteration count divided by these.
_CHECK_INTERVAL_DIVISOR = 12
_ADAPTATION_INTERVAL_DIVISOR = 3
# A dual step moves halfway, in its logarithm, toward this multiple of the ratio of the changes.
_DUAL_STEP_BIAS = 1.1
# The factor between a dual step and that target is clipped to this range.
_DUAL_STEP_RATIO_RANGE = (0.01, 100)
# The first dual step of a bound constraint is this fraction of the other terms' mean curvature.
_BOUND_STEP_FRACTION = 0.05
# No gap below this fraction of the objective is required, since rounding would prevent it.
_MIN_RELATIVE_GAP = 1e-13


@dataclass(eq=False)
class SplitTerm:
    """The term `penalty`(`matrix` @ x + `offset`), with its dual variable.

    A term with the `label` of one in the previous problem continues from that one's dual variable and step size.
    """

    label: Hashable
    matrix: LinearOperator
    offset: Array | float
    penalty: Penalty
    # A step of 0 selects the penalty's initial one.
    dual_step: float = 0.0
    dual: Array = field(default_factory=lambda: np.zeros(0))
    # The squared norm of `matrix` times the last primal step.
    squared_step_norm: float = 0.0

    def compute_argument(self, point: Array) -> Array:
        """Return the argument of the penalty at `point`."""
        return self.matrix.matvec(point) + self.offset

    def update_dual(self, argument: Array, primal_step: Array, needs_feasible_dual: bool) -> Array | None:
        """Advance the dual variable and `argument` in place, for the unrelaxed step `primal_step`.

        If `needs_feasible_dual`, return the dual variable before relaxation, which is in the conjugate's domain.
        """
        image = self.matrix.matvec(primal_step)
        self.squared_step_norm = float(image @ image)
        trial = 2 * image
        trial += argument
        trial *= self.dual_step
        trial += self.dual
        new_dual = self.penalty.apply_conjugate_prox(trial, self.dual_step)
        feasible_dual = new_dual.copy() if needs_feasible_dual else None
        new_dual *= _RELAXATION
        self.dual *= 1 - _RELAXATION
        self.dual += new_dual
        image *= _RELAXATION
        argument += image
        return feasible_dual


@dataclass
class _Snapshot:
    """Copies of the iterates at the last adaptation of the dual steps."""

    state: Array
    duals: list[Array]
    arguments: list[Array]


class _WhitenedOperator(LinearOperator):
    """The operator of a Gaussian term, followed by the whitening of its residual."""

    def __init__(self, block: ResidualBlock) -> None:
        self._block = block
        self.shape = (block.covariance.whitened_size, block.matrix.shape[1])
        self.cost_ns = block.matrix.cost_ns + block.covariance.cost_ns

    @override
    def matvec(self, x: Array) -> Array:
        return self._block.whiten(self._block.matrix.matvec(x))

    @override
    def rmatvec(self, y: Array) -> Array:
        return self._block.apply_precision_factor(y)


def _split_gaussian_term(label: Hashable, block: ResidualBlock) -> SplitTerm:
    covariance = block.covariance
    # Unequal weights stay in the penalty if that preserves a structure of the operator that a metric can exploit.
    if isinstance(covariance, DiagonalCovariance) and (
        covariance.common_std or not isinstance(block.matrix, GraphOperator)
    ):
        std = covariance.common_std if covariance.common_std else covariance.std
        return SplitTerm(label, block.matrix, -block.target, QuadraticPenalty((block.scale * std) ** -2.0))
    return SplitTerm(label, _WhitenedOperator(block), -block.whiten(block.target), QuadraticPenalty(1.0))


class PrimalDualSplitting:
    """A solver that retains its primal and dual variables, so that a problem similar to the last is solved quickly."""

    def __init__(
        self, start: Array, lower: Array, upper: Array, domains: Sequence[Domain], rng: np.random.Generator
    ) -> None:
        self.point = start
        self._lower = lower
        self._upper = upper
        self._domains = domains
        self._rng = rng
        self._terms: list[SplitTerm] = []
        self.iteration_count = 0
        self.metric_name = ""
        # The objective at `point`, and an estimate of its excess over the minimum.
        self.value = np.inf
        self.gap = np.inf

    def set_problem(self, gaussian_terms: Sequence[ResidualBlock], penalty_terms: Sequence[SplitTerm]) -> None:
        """Define the objective. The first call selects the type of metric, and later calls keep it."""
        previous_terms = {term.label: term for term in self._terms}
        best_score = np.inf
        for metric in build_candidate_metrics(gaussian_terms, self._domains, self.point.size, self._rng):
            if self.metric_name not in ("", metric.name):
                continue
            terms = [
                _split_gaussian_term(index, block)
                for index, block in enumerate(gaussian_terms)
                if block not in metric.absorbed_terms
            ]
            terms += penalty_terms
            terms += self._build_bound_terms(gaussian_terms, penalty_terms, previous_terms)
            for term in terms:
                _initialise_dual(term, previous_terms.get(term.label))
            metric.set_operators([term.matrix for term in terms])
            metric.set_dual_steps(np.array([term.dual_step for term in terms]))
            score = metric.mean_log_eigenvalue
            # The negation also accepts a score of NaN.
            if not score >= best_score:
                self._metric = metric
                self._terms = terms
                best_score = score
            if metric.is_exact:
                break
        self.metric_name = self._metric.name

    def _build_bound_terms(
        self,
        gaussian_terms: Sequence[ResidualBlock],
        penalty_terms: Sequence[SplitTerm],
        previous_terms: dict[Hashable, SplitTerm],
    ) -> list[SplitTerm]:
        """Return a separate constraint for each bounded unknown, since their units differ."""
        size = self.point.size
        bound_terms = []
        for elements in iter_slices(domain.size for domain in self._domains):
            lower = self._lower[elements]
            upper = self._upper[elements]
            if np.isinf(lower).all() and np.isinf(upper).all():
                continue
            indices = None if lower.size == size else np.arange(elements.start, elements.stop)
            bound_term = SplitTerm(
                ("bounds", elements.start), SelectionOperator(size, indices), 0.0, BoxIndicator(lower, upper)
            )
            bound_terms.append(bound_term)
            if bound_term.label in previous_terms:
                continue
            # A Hutchinson estimate of the trace of the other terms' curvature over this unknown.
            probe = bound_term.matrix.rmatvec(self._rng.choice([-1.0, 1.0], lower.size))
            trace: float = sum(float(probe @ block.apply_precision(probe)) for block in gaussian_terms)
            trace += sum(
                term.penalty.initial_dual_step * np.sum(term.matrix.matvec(probe) ** 2) for term in penalty_terms
            )
            dual_step = _BOUND_STEP_FRACTION * float(trace) / lower.size
            bound_term.dual_step = dual_step if dual_step else 1.0
        return bound_terms

    def compute_gap_tolerance(self, relative_tolerance: float, value: float) -> float:
        """Return the gap that is allowed at the objective `value`.

        The value is capped at its typical size, the number of rows, since outliers add a part that no point removes.
        """
        absorbed_row_count = sum(block.target.size for block in self._metric.absorbed_terms)
        split_row_count = max((term.dual.size for term in self._terms), default=0)
        typical_value = self.point.size + absorbed_row_count + split_row_count
        return max(relative_tolerance * min(value, typical_value), _MIN_RELATIVE_GAP * value)

    def run(self, relative_tolerance: float, absolute_tolerance: float, max_iterations: int, monitor: Monitor) -> None:
        """Iterate until the gap is within either tolerance, for at most `max_iterations` iterations."""
        metric = self._metric
        terms = self._terms
        point = self.point.copy()
        state = metric.to_state(point)
        arguments = [term.compute_argument(point) for term in terms]
        snapshot = self._take_snapshot(state, arguments)
        # The iteration numbers and points of earlier checks, back to about half of the current iteration.
        history = [(0, self.point)]
        next_check = _MIN_INTERVAL
        next_adaptation = _MIN_INTERVAL
        for iteration in range(1, max_iterations + 1):
            gradients = [term.matrix.rmatvec(term.dual) for term in terms]
            state_step, step = metric.compute_step(state, sum(gradients[1:], gradients[0]) if terms else 0 * point)
            is_check = iteration == next_check
            duals = [
                term.update_dual(argument, step, is_check) for term, argument in zip(terms, arguments, strict=True)
            ]
            self.iteration_count += 1
            metric.ensure_bound(state_step, sum(term.dual_step * term.squared_step_norm for term in terms))
            if is_check:
                while len(history) > 1 and history[1][0] <= iteration / 2:
                    history.pop(0)
                self.update_gap(np.clip(point + step, self._lower, self._upper), duals, history[0][1])
                history.append((iteration, self.point))
                monitor.record_point(self.point)
                monitor.progress(f"splitting: iteration {self.iteration_count:,}, objective {self.value:.7g}", None)
                tolerance = max(self.compute_gap_tolerance(relative_tolerance, self.value), absolute_tolerance)
                if self.gap <= tolerance or should_stop():
                    return
                next_check = min(iteration + max(_MIN_INTERVAL, iteration // _CHECK_INTERVAL_DIVISOR), max_iterations)
            step *= _RELAXATION
            point += step
            # A metric without a transform returns one array for both steps, which is then already relaxed.
            state += step if state_step is step else _RELAXATION * state_step
            if iteration == next_adaptation:
                self._adapt_dual_steps(snapshot, state, arguments)
                snapshot = self._take_snapshot(state, arguments)
                next_adaptation = iteration + max(_MIN_INTERVAL, iteration // _ADAPTATION_INTERVAL_DIVISOR)

    def update_gap(self, point: Array, duals: list[Array | None], earlier_point: Array) -> None:
        """Set `point`, `value` and `gap`, from a feasible dual variable for each term.

        The excess over the minimum is at most the sum of the Fenchel-Young gaps, plus the gradient of the Lagrangian
        times the distance to the minimiser. That distance is unknown, and is estimated by the distance from
        `earlier_point`, which was covered in the second half of the iterations.
        """
        absorbed_terms = self._metric.absorbed_terms
        value = sum(block.compute_misfit(point) for block in absorbed_terms) / 2
        gradient = -sum((block.compute_negative_gradient(point) for block in absorbed_terms), np.zeros(point.size))
        fenchel_gap = 0.0
        for term, dual in zip(self._terms, duals, strict=True):
            assert dual is not None
            argument = term.compute_argument(point)
            penalty = term.penalty.evaluate(argument)
            value += penalty
            fenchel_gap = fenchel_gap + penalty + term.penalty.evaluate_conjugate(dual) - dual @ argument
            gradient += term.matrix.rmatvec(dual)
        self.point = point
        self.value = float(np.nan_to_num(value, nan=np.inf, posinf=np.inf))
        if np.isfinite(value):
            self.gap = float(abs(fenchel_gap) + abs(gradient) @ abs(point - earlier_point))
        else:
            self.gap = np.nan

    def _take_snapshot(self, state: Array, arguments: list[Array]) -> _Snapshot:
        duals = [term.dual.copy() for term in self._terms]
        return _Snapshot(state.copy(), duals, [argument.copy() for argument in arguments])

    def _adapt_dual_steps(self, snapshot: _Snapshot, state: Array, arguments: list[Array]) -> None:
        """Move each dual step toward the ratio of the dual and primal changes since `snapshot`."""
        metric_norms = self._metric.compute_term_norms(state - snapshot.state)
        for index, term in enumerate(self._terms):
            dual_change = np.linalg.norm(term.dual - snapshot.duals[index])
            if metric_norms is None:
                primal_change = np.linalg.norm(arguments[index] - snapshot.arguments[index])
            else:
                primal_change = metric_norms[index]
            if 0 < primal_change + dual_change < np.inf:
                ratio = _DUAL_STEP_BIAS * dual_change / primal_change / term.dual_step
                term.dual_step *= float(np.clip(ratio, *_DUAL_STEP_RATIO_RANGE)) ** 0.5
        self._metric.set_dual_steps(np.array([term.dual_step for term in self._terms]))


def _initialise_dual(term: SplitTerm, previous: SplitTerm | None) -> None:
    """Set the dual variable and its step size, continuing from the term `previous` if there is one."""
    if previous is not None:
        term.dual_step = previous.dual_step
        term.dual = previous.dual
        return
    if not term.dual_step:
        term.dual_step = term.penalty.initial_dual_step
    term.dual = np.zeros(term.matrix.shape[0])
