"""MAP and ML of a nonsmooth or Poisson problem of any size, by operator splitting, which gives no uncertainty."""

from functools import partial
from typing import Any

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.deadline import has_stopped_solver
from bayescli.distributions.terms import Normaliser, list_potentials
from bayescli.graph.black_box import MODE_ACCURACY
from bayescli.inference.applicability import is_large, is_nonsmooth
from bayescli.inference.modes import dense, matrix_free
from bayescli.inference.modes.basin_search import estimate_splitting_cost, search_basins
from bayescli.inference.modes.multistart import choose_descent_start, create_undefined_start_error
from bayescli.inference.summaries.black_box import adapt_tolerances
from bayescli.inference.summaries.checks import create_no_std_note
from bayescli.inference.summaries.mode import summarise_mode
from bayescli.inference.summaries.mode_search import ModeSearchResult
from bayescli.inference.task import Task
from bayescli.result import Check, Estimate, Note, NoteCode
from bayescli.solvers.optimize.composite import CompositeMinimiser, is_convex
from bayescli.solvers.optimize.multistart import Monitor

# The gaps to the minimum, relative to the objective: that which the check `converged` allows; that which a small convex
# problem is solved to, so that its elements converge too; and that before the tolerances of black boxes are adapted.
_MAX_RELATIVE_GAP = 1e-4
_SMALL_PROBLEM_RELATIVE_GAP = 1e-8
_PRELIMINARY_RELATIVE_GAP = 0.01
# Elements.
MAX_SMALL_PROBLEM_SIZE = 2000
# The floor of the objective in the denominator of the relative gap, since its minimum may be 0.
_MIN_OBJECTIVE_SCALE = 1e-3
# The mode is nonsmooth if the argument of a norm or a Poisson mean is closer to 0 than this.
_NONSMOOTH_DISTANCE = 1e-3


def estimate_mode(task: Task) -> Estimate:
    """Return the MAP or ML estimate. If the objective is smooth at the mode, Newton's method repeats the search."""
    task = task.with_joint_posterior("none")
    posterior = task.posterior
    # A normaliser is concave, so the convex subproblems would approach the mode too slowly to measure the gap.
    if any(isinstance(term, Normaliser) for term in posterior.terms):
        return _estimate_by_newton(task)
    objective = posterior.objective
    start = task.get_resumed_point()
    if start is None:
        start = choose_splitting_start(task)
    domains = posterior.coordinates.domains
    basins = search_basins(
        task, objective, domains, start, partial(_descend, task), partial(estimate_splitting_cost, objective)
    )
    solver = basins.best
    point = solver.point
    is_on_bound = (point <= objective.lower) | (point >= objective.upper)
    is_nonsmooth_point = _is_nonsmooth_at(task, point)
    is_regular = not (is_nonsmooth_point or is_on_bound.any())
    can_use_newton = is_regular and not (is_large(task) and is_nonsmooth(task))
    if can_use_newton and task.estimator.requires_uncertainty(objective.size):
        return _estimate_by_newton(task)
    no_std_note = None
    if task.estimator.requires_uncertainty(posterior.problem.size):
        if is_regular:
            no_std_note = Note(NoteCode.NO_STD, "no std is given by splitting. Use the estimator CM to get one.")
        else:
            no_std_note = create_no_std_note(task, is_on_bound, is_nonsmooth_point)
    relative_gap = solver.gap / max(solver.value, _MIN_OBJECTIVE_SCALE)
    diagnostics: dict[str, Any] = {
        "iterations": solver.splitting.iteration_count,
        "objective": solver.value,
        "gap": relative_gap,
        "reason": f"; its linear step uses {solver.splitting.metric_name}",
    }
    if solver.round_count:
        diagnostics["reason"] += f"; {solver.round_count} convex subproblems led to a local minimum"
    search_result = ModeSearchResult(
        point,
        objective,
        _check_gap(relative_gap),
        diagnostics,
        no_std_note=no_std_note,
        cost_ns=basins.cost_ns,
        secondary_points=basins.significant_points,
    )
    estimate = summarise_mode(task, search_result)
    basins.add_findings(task, estimate)
    return estimate


def choose_splitting_start(task: Task) -> Array:
    """Return the point at which splitting starts. A nonconvex objective must be finite there."""
    objective = task.posterior.objective
    start = choose_descent_start(task, always_match_data_level=True)
    if not is_convex(objective) and not np.isfinite(objective.evaluate(start[None])[0]):
        raise create_undefined_start_error(task, start)
    return start


def _descend(task: Task, start: Array) -> CompositeMinimiser:
    objective = task.posterior.objective
    monitor = Monitor(task.context.progress, task.record_point)
    solver = CompositeMinimiser(objective, start, task.posterior.coordinates.domains, task.create_rng("starts"))
    if objective.numerical_error.black_boxes:
        solver.minimise(objective, _PRELIMINARY_RELATIVE_GAP, monitor)
        adapt_tolerances(objective, solver.point, MODE_ACCURACY)
    is_small_and_convex = objective.size <= MAX_SMALL_PROBLEM_SIZE and is_convex(objective)
    solver.minimise(objective, _SMALL_PROBLEM_RELATIVE_GAP if is_small_and_convex else _MAX_RELATIVE_GAP, monitor)
    return solver


def _is_nonsmooth_at(task: Task, point: Array) -> bool:
    """Return whether the argument of a norm is 0 at `point`, or a Poisson mean is at the edge of its domain."""
    potentials = list_potentials(task.posterior.objective.terms)
    arguments = [
        potential.argument for potential in potentials if not potential.is_smooth or potential.has_nonnegative_domain
    ]
    return any(abs(task.evaluate(argument, point)).min() < _NONSMOOTH_DISTANCE for argument in arguments)


def _estimate_by_newton(task: Task) -> Estimate:
    if is_nonsmooth(task) or not is_large(task):
        estimate = dense.estimate_mode(task)
        estimate.diagnostics["method"] = "gauss_newton"
    else:
        estimate = matrix_free.estimate_mode(task)
        estimate.diagnostics["method"] = "gauss_newton_cg"
    return estimate


def _check_gap(relative_gap: float) -> Check:
    """Return the check `converged` for a gap to the minimum that is relative to the objective."""
    figures = {"gap": relative_gap}
    if relative_gap <= _MAX_RELATIVE_GAP:
        return Check(
            "converged", True, f"the objective is within a fraction {relative_gap:.1g} of its minimum", figures
        )
    cause = "max_time ran out" if has_stopped_solver() else "the search stopped"
    message = (
        f"{cause} while the relative gap between the objective and its minimum was up to {relative_gap:.2g}. There may "
        "be no minimum. Give a better `start`, bounds, or a narrower prior."
    )
    return Check("converged", False, message, figures)
