"""Empirical Bayes for a problem that has no closed form.

The hyperparameters maximise the marginal likelihood of the problem linearised at its mode. The mode depends on the
hyperparameters in turn, so the two are updated alternately.
"""

from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import format_list
from bayescli.distributions.terms import GaussianTerm
from bayescli.inference.applicability import is_large
from bayescli.inference.hyperpriors import format_auto_key
from bayescli.inference.modes.multistart import choose_descent_start, find_modes
from bayescli.inference.stages.conditional_task import substitute_hyperparameters
from bayescli.inference.stages.linearisation import LinearisedProblem, linearise_problem
from bayescli.inference.stages.tuned_hyperparameters import TunedHyperparameters
from bayescli.inference.task import Task, UnknownValues
from bayescli.result import Check
from bayescli.solvers.optimize.multistart import Monitor, run_multistart
from bayescli.solvers.optimize.starts import find_feasible_start

_RULE = "the maximum marginal likelihood (evidence) of the problem linearised at its mode"
_MAX_ITERATIONS = 25
# Far from the mode a linearisation is inaccurate, so an iteration changes a log hyperparameter by at most this much.
_MAX_LOG_STEP = 2.5
# The iteration has converged when no log hyperparameter changes by this fraction of the smallest conditional std.
_RELATIVE_TOLERANCE = 0.1
# The lower bound of that tolerance if the marginal likelihood is a Monte Carlo estimate, in log units.
_STOCHASTIC_TOLERANCE = 0.03
# The iteration continues if the final search finds a mode whose energy is lower by this much.
_MIN_BASIN_IMPROVEMENT = 0.1
# At a maximum, a noise variance is at most the residual sum of squares over the number of data minus that of elements.
# A noise level fails above this multiple of that bound, which leaves room for the error of the linearisation.
_MAX_NOISE_TO_RESIDUAL_RATIO = 4


def tune_by_marginal_likelihood(task: Task) -> TunedHyperparameters:
    """Return the `auto` values and unknown scales that maximise the linearised marginal posterior of `task`."""
    posterior = task.posterior
    point = choose_descent_start(task)
    mode: UnknownValues = {}
    previous_logs = None
    was_unbounded = np.zeros(len(task.hyperparameters), bool)
    has_converged = False
    # A fixed point is scanned for another maximum only at convergence, until one is found.
    has_other_maximum = False
    for _ in range(_MAX_ITERATIONS):
        is_interior = bool(np.all((posterior.lower < point) & (point < posterior.upper)))
        # The first linearisation is not at a mode, so its other maxima are not worth a search.
        is_first = previous_logs is None
        is_mode = is_interior and not is_first
        linearised = linearise_problem(
            task, point, is_mode, is_global=not is_first, scans_fixed_point=has_other_maximum
        )
        marginal = linearised.marginal
        auto_coordinates, unconstrained_scales, minimum = marginal.mode
        scale_point = marginal.constrain_scales(unconstrained_scales)
        optimal_logs = np.log(marginal.model.compute_values(auto_coordinates, scale_point))
        is_unbounded = _find_unbounded_values(linearised)
        logs = optimal_logs
        if previous_logs is not None:
            # A search toward 0 or infinity ends at an arbitrary value, on which the mode no longer depends.
            is_at_limit = is_unbounded & was_unbounded
            clipped_logs = np.clip(optimal_logs, previous_logs - _MAX_LOG_STEP, previous_logs + _MAX_LOG_STEP)
            logs = np.where(is_at_limit, optimal_logs, clipped_logs)
            tolerance = _compute_tolerance(minimum.hessian, marginal.model.is_stochastic)
            has_converged = bool(np.all(is_at_limit | (abs(optimal_logs - previous_logs) < tolerance)))
        if has_converged and np.isnan(minimum.value) and not has_other_maximum:
            has_other_maximum = marginal.may_have_other_maximum(minimum)
            has_converged = not has_other_maximum
        scale_values = _evaluate_scale_unknowns(task, point, scale_point)
        if is_first or is_large(task):
            mode = _find_conditional_mode(task, np.exp(logs), scale_values, mode)
        else:
            conditional_task = task.with_problem(substitute_hyperparameters(task, np.exp(logs), scale_values, mode))
            mode, has_changed_basin = _follow_mode(conditional_task, searches_globally=has_converged)
            has_converged &= not has_changed_basin
        point = posterior.coordinates.to_point(mode)
        if has_converged:
            break
        previous_logs = logs
        was_unbounded = is_unbounded
    check = marginal.check_mode(posterior.scale_coordinates.list_element_names())
    if check.passed and not has_converged:
        keys = format_list(marginal.model.format_key(*pair) for pair in marginal.model.hyperparameters)
        message = f"{keys} did not converge in alternation with the mode. Give numbers for these settings."
        check = Check("scales", False, message, code="scales_not_converged")
    auto_values = marginal.model.label_auto_values(auto_coordinates)
    tuned = TunedHyperparameters(np.exp(logs), mode, auto_values, check, _RULE, scale_values)
    tuned.notes = marginal.list_notes(reports_supremum=False)
    tuned.reference_values = marginal.model.label_auto_values(marginal.log_reference_values)
    tuned.linearised = linearised
    tuned.is_exact_fit = bool(marginal.zero_noise_mask.any())
    if is_unbounded.any():
        tuned.typical_values = _find_typical_values(linearised)
    if marginal.supremum is not marginal.mode:
        tuned.supremum = _move_to_supremum(task, tuned, point)
    if posterior.is_bounded and check.passed:
        tuned = _refine_within_bounds(task, tuned)
    return tuned if tuned.is_exact_fit else _check_noise_levels(task, tuned, scale_point)


def _find_conditional_mode(task: Task, values: Array, scales: UnknownValues, starts: UnknownValues) -> UnknownValues:
    """Return the mode of `task` at the `values` of its hyperparameters, of which `scales` are the unknowns."""
    if is_large(task):
        from bayescli.inference.modes.matrix_free import find_mode_values
    else:
        from bayescli.inference.modes.dense import find_mode_values
    return find_mode_values(task.with_problem(substitute_hyperparameters(task, values, scales, starts)))


def _move_to_supremum(task: Task, tuned: TunedHyperparameters, point: Array) -> TunedHyperparameters:
    """Return the selection at the supremum of the marginal likelihood that `tuned`, whose mode is `point`, is near."""
    assert tuned.linearised
    marginal = tuned.linearised.marginal
    log_auto_values, unconstrained_scales, minimum = marginal.supremum
    values = marginal.compute_values(minimum.point)
    scale_values = _evaluate_scale_unknowns(task, point, marginal.constrain_scales(unconstrained_scales))
    return replace(
        tuned,
        values=values,
        mode=_find_conditional_mode(task, values, scale_values, tuned.mode),
        auto_values=marginal.model.label_auto_values(log_auto_values),
        scale_values=scale_values,
        notes=marginal.list_notes(reports_supremum=True),
    )


def _follow_mode(task: Task, searches_globally: bool) -> tuple[UnknownValues, bool]:
    """Return the mode that a descent from the start of `task` reaches, and whether a global search replaced it.

    That search costs many descents, so only the first and the last iteration have one.
    """
    task = task.with_joint_posterior()
    objective = task.posterior.objective
    start = find_feasible_start(objective, task.posterior.coordinates.start)
    descent = run_multistart(objective, start[None], Monitor(task.context.progress, task.record_point))
    if not searches_globally and np.isfinite(descent.values[0]):
        return task.evaluate_unknowns(descent.points[0]), False
    best = find_modes(task).modes[0]
    return task.evaluate_unknowns(best.point), bool(best.value < descent.values[0] - _MIN_BASIN_IMPROVEMENT)


def _find_unbounded_values(linearised: LinearisedProblem) -> Array:
    """Return which hyperparameters are 0 or infinite at the mode of their marginal posterior."""
    marginal = linearised.marginal
    minimum = marginal.mode.minimum
    values = marginal.compute_values(np.array([minimum.point, minimum.point - minimum.unbounded_directions]))
    return np.asarray(values[0] != values[1])


def _find_typical_values(linearised: LinearisedProblem) -> dict[str, float]:
    """Return each `auto` value at the mode of the posterior of the logarithms, by its dotted key."""
    from bayescli.inference.closed_form.hyperparameter_density import HyperparameterDensity

    marginal = linearised.marginal
    model = marginal.model
    solution = model.solve(marginal.compute_values(marginal.mode.minimum.point))
    density = HyperparameterDensity(linearised.task, marginal, solution)
    point = marginal.search_start
    if density.dimension and density.modes and not density.modes[0].unbounded_directions.any():
        point = density.to_hyperparameters(density.modes[0].point[None])[0]
    return model.label_auto_values(point[: len(model.auto_hyperparameters)])


def _refine_within_bounds(task: Task, tuned: TunedHyperparameters) -> TunedHyperparameters:
    """Return `tuned`, which ignores the bounds of `task`, with the maximum that includes them if that can be found."""
    from bayescli.inference.stages.bounded_evidence import maximise_bounded_evidence

    assert tuned.linearised
    marginal = tuned.linearised.marginal
    minimum = maximise_bounded_evidence(task, marginal)
    if minimum is None:
        return tuned
    values = np.exp(minimum.point)
    is_limiting = bool(minimum.unbounded_directions.any())
    unbounded_values = tuned.typical_values or tuned.auto_values
    # Only the first guess in a product of priors remains a reference.
    guesses = {key: value for key, value in tuned.reference_values.items() if value > tuned.auto_values[key]}
    auto_values = marginal.model.label_auto_values(minimum.point)
    return replace(
        tuned,
        values=values,
        mode=_find_conditional_mode(task, values, {}, tuned.mode),
        auto_values=auto_values,
        reference_values={key: max(guess, auto_values[key]) for key, guess in guesses.items()},
        supremum=None,
        notes=[],
        rule=f"{_RULE}, within its bounds",
        typical_values=unbounded_values if is_limiting else {},
    )


def _check_noise_levels(task: Task, tuned: TunedHyperparameters, scale_point: Array) -> TunedHyperparameters:
    """Return `tuned`, with a failed check and the level of the residuals if a noise level is far above that.

    Such a value is no maximum of the true marginal likelihood, and its default prior would exclude the posterior.
    """
    posterior = task.posterior
    point = posterior.coordinates.to_point(tuned.mode)
    for term in posterior.likelihood:
        if not (isinstance(term, GaussianTerm) and term.scale_hyperparameter) or term.length_hyperparameter:
            continue
        key = format_auto_key(term, term.scale_hyperparameter)
        residual_dof = term.node.size - posterior.size
        if key not in tuned.auto_values or residual_dof < 1:
            continue
        residual_level = float(np.linalg.norm(task.evaluate(term.whitened, point, scale_point)) / residual_dof**0.5)
        if 0 < _MAX_NOISE_TO_RESIDUAL_RATIO * residual_level < tuned.auto_values[key]:
            message = (
                f"the linearised problem gives {key} = {tuned.auto_values[key]:.3g}, but the residuals imply at most "
                f"{residual_level:.3g}. Give a number, or use CM."
            )
            check = Check("scales", False, message, code="scales_not_converged")
            tuned = replace(tuned, auto_values=tuned.auto_values | {key: residual_level}, check=check, linearised=None)
            tuned = replace(tuned, reference_values=tuned.reference_values | {key: residual_level}, supremum=None)
    return tuned


def _evaluate_scale_unknowns(task: Task, point: Array, scale_point: Array) -> UnknownValues:
    posterior = task.posterior
    return {
        name: task.evaluate(posterior.quantities[name].node, point, scale_point)
        for name, unknown in posterior.problem.unknowns.items()
        if unknown.node in posterior.scale_coordinates.declared
    }


def _compute_tolerance(hessian: Array, is_stochastic: bool) -> float:
    """Return the change of a log hyperparameter that counts as converged, from the Hessian of the marginal energy."""
    min_std = np.maximum(hessian.diagonal(), 1).max(initial=1) ** -0.5
    return float(max(_RELATIVE_TOLERANCE * min_std, _STOCHASTIC_TOLERANCE if is_stochastic else 0))
