"""Minimisation of an objective of Gaussian terms and potentials by splitting.

A convex objective is solved directly. Any other is solved by a prox-linear method: a sequence of convex models, each
fitted at the current point and followed by a line search.
"""

from collections.abc import Sequence

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.deadline import should_stop
from bayescli.distributions.potentials import Potential
from bayescli.distributions.terms import GaussianTerm
from bayescli.geometry.domain import Domain
from bayescli.graph import Node, compute_max_degree
from bayescli.linalg.jacobian import linearise
from bayescli.posterior.hessian_operator import approximate_by_gaussian
from bayescli.posterior.objective import Objective, linearise_terms
from bayescli.solvers.optimize.multistart import Monitor
from bayescli.solvers.optimize.splitting import PrimalDualSplitting, SplitTerm

# The limits on splitting iterations for a convex objective and for one convex model, and on the number of models.
_MAX_ITERATIONS = 20_000
_MAX_MODEL_ITERATIONS = 2000
_MAX_ROUNDS = 200
# In energy. A gap this small is always accepted.
_ABSOLUTE_TOLERANCE = 1e-8
# A model is solved to the last decrease divided by the first, or to the final tolerance divided by the second.
_DECREASE_TOLERANCE_DIVISOR = 30
_FINAL_TOLERANCE_DIVISOR = 10
# The largest ratio of successive decreases that is assumed when the remaining ones are summed.
_MAX_CONVERGENCE_RATE = 0.97
# A lower bound on a decrease that is used as a divisor.
_MIN_DECREASE = 1e-300
# The line search tries these fractions of a step, and accepts this fraction of the predicted decrease.
_STEP_FRACTIONS = 0.5 ** np.arange(20)
_ARMIJO_FRACTION = 0.2


def is_convex(objective: Objective) -> bool:
    """Return whether `objective` is a convex problem that splitting solves without a sequence of models."""
    return objective.is_proximable


def _should_split(potential: Potential, x: Node) -> bool:
    """Return whether to use the proximal map. A quadratic model is preferred if the argument is nonlinear in `x`."""
    return potential.has_conjugate_prox and (
        not potential.has_curvature or compute_max_degree([potential.argument], [x]) <= 1
    )


class CompositeMinimiser:
    """A minimiser for objectives with the bounds of `objective`. Each call of `minimise` continues from the last."""

    def __init__(self, objective: Objective, start: Array, domains: Sequence[Domain], rng: np.random.Generator) -> None:
        # The splitting solves for the step from the start, so that an offset in the unknowns costs it no digits.
        self._origin = start
        self._min_steps = objective.lower - start
        self._max_steps = objective.upper - start
        self.splitting = PrimalDualSplitting(np.zeros(start.size), self._min_steps, self._max_steps, domains, rng)
        # The number of convex models that have been solved.
        self.round_count = 0
        self.point = start
        # The objective at `point`, and an estimate of its excess over the minimum.
        self.value = np.inf
        self.gap = np.inf

    def minimise(self, objective: Objective, relative_tolerance: float, monitor: Monitor) -> None:
        """Minimise to within `relative_tolerance` of the minimum, which is a local one unless `objective` is convex."""
        if not is_convex(objective):
            self._minimise_nonconvex(objective, relative_tolerance, monitor)
            return
        self._set_convex_model(objective, self._origin)
        self.splitting.run(relative_tolerance, _ABSOLUTE_TOLERANCE, _MAX_ITERATIONS, monitor)
        self.point = self._get_solution(objective)
        self.value = self.splitting.value
        self.gap = self.splitting.gap

    def _minimise_nonconvex(self, objective: Objective, relative_tolerance: float, monitor: Monitor) -> None:
        splitting = self.splitting
        self.value = float(objective.evaluate(self.point[None])[0])
        self.gap = np.inf
        last_decrease = np.inf
        for _ in range(_MAX_ROUNDS):
            splitting.point = self.point - self._origin
            self.round_count += 1
            model_value = self._set_convex_model(objective, self.point)
            if not model_value < np.inf or should_stop():
                return
            tolerance = max(splitting.compute_gap_tolerance(relative_tolerance, self.value), _ABSOLUTE_TOLERANCE)
            # Each model is solved only as accurately as the expected decrease requires.
            min_model_tolerance = tolerance / _FINAL_TOLERANCE_DIVISOR
            model_tolerance = max(min(last_decrease, self.value) / _DECREASE_TOLERANCE_DIVISOR, min_model_tolerance)
            splitting.run(0, model_tolerance, _MAX_MODEL_ITERATIONS, monitor)
            predicted_decrease = max(model_value - splitting.value, 0)
            # The decreases shrink by a steady factor, so the remaining ones form a geometric series.
            rate = min(predicted_decrease / last_decrease, _MAX_CONVERGENCE_RATE)
            self.gap = (predicted_decrease + splitting.gap) / (1 - rate)
            step = self._get_solution(objective) - self.point
            has_moved = predicted_decrease > 0 and self._search_line(objective, step, predicted_decrease)
            if self.gap <= tolerance or not (has_moved or splitting.gap > min_model_tolerance):
                return
            last_decrease = max(predicted_decrease, splitting.gap, _MIN_DECREASE)

    def _get_solution(self, objective: Objective) -> Array:
        """Return the splitting's point in the objective's coordinates, exactly on each bound that it has reached."""
        step = self.splitting.point
        point = np.clip(self._origin + step, objective.lower, objective.upper)
        point = np.where(step <= self._min_steps, objective.lower, point)
        return np.where(step >= self._max_steps, objective.upper, point)

    def _search_line(self, objective: Objective, step: Array, predicted_decrease: float) -> bool:
        """Move by the longest fraction of `step` that meets the Armijo condition. Return whether there is one."""
        for fraction in _STEP_FRACTIONS:
            trial = np.clip(self.point + fraction * step, objective.lower, objective.upper)
            value = float(objective.evaluate(trial[None])[0])
            if value <= self.value - _ARMIJO_FRACTION * fraction * predicted_decrease:
                self.point = trial
                self.value = value
                return True
        return False

    def _set_convex_model(self, objective: Objective, point: Array) -> float:
        """Give the splitting a convex model at `point`, and return its value there, or inf if there is none."""
        x = objective.x
        step = point - self._origin
        gaussian_terms = []
        split_terms = []
        for index, term in enumerate(objective.terms):
            if isinstance(term, GaussianTerm):
                gaussian_terms.append(term)
            elif term.potential and _should_split(term.potential, x):
                argument, matrix = linearise(term.potential.argument, x, point)
                split_terms.append(SplitTerm(("term", index), matrix, argument - matrix.matvec(step), term.potential))
            else:
                approximation = approximate_by_gaussian(term, x, point, safeguarded=True)
                if approximation:
                    gaussian_terms.append(approximation)
                elif linearise(term.node, x, point)[1].to_dense().any():
                    return np.inf
        blocks = linearise_terms(gaussian_terms, x, point)
        if step.any():
            for block in blocks:
                block.target = block.target + block.matrix.matvec(step)
        self.splitting.set_problem(blocks, split_terms)
        misfit = sum(block.compute_misfit(step) for block in blocks)
        return misfit / 2 + sum(term.penalty.evaluate(term.compute_argument(step)) for term in split_terms)
