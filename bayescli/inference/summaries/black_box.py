"""The adaptation of black-box forward models' tolerances to the posterior, and the checks on those models."""

from typing import Any

import numpy as np

from bayescli.core.arrays import Array, iter_slices
from bayescli.forward.linear_function import LinearFunctionOffset
from bayescli.graph import Program, sort_topologically
from bayescli.graph.black_box import SAMPLING_ACCURACY, AccuracyTarget
from bayescli.graph.black_box_op import find_black_box_models, has_second_derivatives
from bayescli.graph.derivative_check import choose_test_point, find_derivative_mismatch
from bayescli.inference.task import Task
from bayescli.posterior.objective import Objective
from bayescli.problem import Problem
from bayescli.result import Check, Estimate

# The largest numerical error of a model that the check `accuracy` accepts, in standard deviations of the noise.
_MAX_MODEL_ERROR = 0.1
# The number of points around the estimate at which a model that has failed is called again.
_FAILURE_PROBE_COUNT = 200
# The std of those points relative to the estimate, if it has no std and if its std is not finite. Points this near tell
# whether a failure is what stopped the search.
_MISSING_STD_FRACTION = 1e-3
_INFINITE_STD_FRACTION = 1e-7
# Derivatives are tested at this fraction of the model's length scale from the estimate, which may be a nonsmooth point.
_TEST_OFFSET_FRACTION = 1e-3
# A relative error in the Jacobian changes a std by about as much.
_MAX_DERIVATIVE_ERROR = 0.01
# A function that is declared linear is tested at these multiples of the std from the estimate.
_LINEARITY_STEPS = (0, -2, 2)


def relax_tolerances(objective: Objective, point: Array, accuracy_target: AccuracyTarget) -> None:
    """Adapt the tolerances of the black-box models at `point` without regard to the noise, for an early search."""
    for model, argument in objective.numerical_error.compute_arguments(point).items():
        model.adapt_tolerances(argument, None, accuracy_target)


def adapt_tolerances(objective: Objective, point: Array, accuracy_target: AccuracyTarget) -> bool:
    """Adapt the tolerances of the black-box models to their effect on `objective` at `point`.

    Return whether earlier evaluations were inaccurate enough to have misled the search that led to `point`.
    """
    numerical_error = objective.numerical_error
    was_inaccurate = [
        model.adapt_tolerances(argument, numerical_error.build_error_norm(point, model), accuracy_target)
        for model, argument in numerical_error.compute_arguments(point).items()
    ]
    return any(was_inaccurate)


def freeze_tolerances(objective: Objective, point: Array) -> tuple[list[dict[str, Any]], list[Check]]:
    """Adapt the tolerances for chains around `point`. Return each model's state and the checks on them."""
    adapt_tolerances(objective, point, SAMPLING_ACCURACY)
    checks = check_model_accuracy(objective, point)
    return [model.state for model in objective.numerical_error.black_boxes], checks


def restore_tolerances(objective: Objective, states: list[dict[str, Any]]) -> None:
    """Put the black-box models of `objective` into the `states` that `freeze_tolerances` returned."""
    for model, state in zip(objective.numerical_error.black_boxes, states, strict=True):
        model.restore_state(dict(state))


def has_exact_hessian(objective: Objective) -> bool:
    """Return whether the Hessian of `objective` includes the second derivatives of all its black-box models."""
    return all(map(has_second_derivatives, objective.numerical_error.black_boxes))


def check_model_accuracy(objective: Objective, point: Array) -> list[Check]:
    """Return the checks `accuracy` and `derivatives` on the black-box models at `point`, where they apply."""
    numerical_error = objective.numerical_error
    errors_and_hints = [
        model.estimate_posterior_error(argument, numerical_error.build_error_norm(point, model))
        for model, argument in numerical_error.compute_arguments(point).items()
    ]
    if not errors_and_hints:
        return []
    error, hint = max(errors_and_hints)
    figures = {"models": [model.get_statistics() for model in numerical_error.black_boxes], "error": error}
    passed = bool(error <= _MAX_MODEL_ERROR)
    message = f"the numerical error of the model is {error:.2g} times the noise"
    if not passed:
        message += f". {hint}"
    return [Check("accuracy", passed, message, figures), *_check_user_derivatives(objective, point)]


def _check_user_derivatives(objective: Objective, point: Array) -> list[Check]:
    """Test again at the estimate, since a derivative that is right at the start may be wrong where it sets the std."""
    all_arguments = objective.numerical_error.compute_arguments(point)
    arguments = {model: argument for model, argument in all_arguments.items() if model.user_derivatives}
    if not arguments:
        return []
    for model, argument in arguments.items():
        test_point = choose_test_point(model, argument, _TEST_OFFSET_FRACTION)
        if test_point is None:
            continue
        for name, transposed in model.user_derivatives.items():
            mismatch = find_derivative_mismatch(model, test_point, transposed, _MAX_DERIVATIVE_ERROR)
            if mismatch:
                message = (
                    f"at the estimate, the {name} differs from the model's finite differences by "
                    f"{mismatch.relative_error:.1%}. Correct it, or remove it so that finite differences are used."
                )
                return [Check("derivatives", False, message, {"relative_error": mismatch.relative_error})]
    return [Check("derivatives", True, "the model's derivatives match its finite differences at the estimate")]


def list_linear_functions(problem: Problem) -> list[LinearFunctionOffset]:
    """Return the functions that are declared linear, in the graphs of the predictions and the derived quantities."""
    quantities = [*(observation.prediction for observation in problem.observations), *problem.derived.values()]
    return [
        node
        for node in sort_topologically(*(quantity.node for quantity in quantities))
        if isinstance(node, LinearFunctionOffset)
    ]


def check_linearity(task: Task, estimate: Estimate) -> list[Check]:
    """Test each function that is declared linear at the estimate, since it may saturate far from the start."""
    problem = task.posterior.problem
    functions = list_linear_functions(problem)
    if not functions:
        return []
    values = {}
    for name, unknown in problem.unknowns.items():
        marginal = estimate.marginals[name]
        std = 0 if marginal.std is None else np.nan_to_num(marginal.std, posinf=0)
        points = np.array([marginal.value + step * std for step in _LINEARITY_STEPS])
        values[name] = points.clip(unknown.lower.reshape(unknown.node.shape), unknown.upper.reshape(unknown.node.shape))
    if all(function.is_linear_at(values) for function in functions):
        return [Check("linear", True, "the function is linear at the estimate")]
    return [Check("linear", False, "the function is not linear at the estimate. Remove `linear: true`.")]


def add_failure_check(task: Task, estimate: Estimate) -> None:
    """Add the check `failures` to `estimate` if the problem has black-box models, and reset their failure counts.

    The density is taken to be zero where a model fails, which is harmless only outside the bulk of the posterior.
    """
    problem = task.posterior.problem
    models_by_node = find_black_box_models(*(observation.prediction.node for observation in problem.observations))
    if not models_by_node:
        return
    models = list(dict.fromkeys(models_by_node.values()))
    failure_count = sum(model.failure_count for model in models)
    estimate.diagnostics["failed_calls"] = failure_count
    failure_fraction = 0.0
    # A resumed run knows of earlier failures only as proposals at which the density was undefined.
    if failure_count or estimate.diagnostics.get("undefined"):
        variables = [unknown.node for unknown in problem.unknowns.values()]
        argument_program = Program(variables, [node.args[0] for node in models_by_node])
        arguments = argument_program(*_draw_probe_points(task, estimate.before_omission or estimate))
        for model, rows in zip(models_by_node.values(), arguments, strict=True):
            model.compute_values(np.array(rows))
        failure_fraction = (sum(model.failure_count for model in models) - failure_count) / _FAILURE_PROBE_COUNT
    if failure_fraction:
        last_failure = next(model.last_failure for model in models if model.failure_count)
        message = (
            f"the model fails at {failure_fraction:.1%} of the points around the estimate, so the posterior is "
            f"truncated there: {last_failure}. Fix the model, or bound the unknowns."
        )
    elif failure_count:
        message = f"{failure_count:,} calls of the model failed, none of them in the bulk of the posterior"
    else:
        message = "no call of the model failed"
    figures = {"failed_calls": failure_count, "share": failure_fraction}
    estimate.checks.append(Check("failures", not failure_fraction, message, figures))
    for model in models:
        model.failure_count = 0


def _draw_probe_points(task: Task, estimate: Estimate) -> list[Array]:
    """Return draws of each unknown from the Gaussian with the moments of `estimate`, compressed into the bounds.

    A boundary at which a model's failures stopped the chains also lies within that Gaussian.
    """
    problem = task.posterior.problem
    scores = task.create_rng("failures").standard_normal((_FAILURE_PROBE_COUNT, problem.size))
    if estimate.covariance is not None:
        stds = np.sqrt(estimate.covariance.diagonal())
        correlation = np.nan_to_num(estimate.covariance / np.outer(stds, stds))
        np.fill_diagonal(correlation, 1)
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        scores = scores * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T
    draws = []
    spans = iter_slices(unknown.node.size for unknown in problem.unknowns.values())
    for (name, unknown), span in zip(problem.unknowns.items(), spans, strict=True):
        shape = unknown.node.shape
        marginal = estimate.marginals[name]
        if marginal.std is None:
            std = _MISSING_STD_FRACTION * abs(marginal.value)
        else:
            std = np.where(np.isfinite(marginal.std), marginal.std, _INFINITE_STD_FRACTION * abs(marginal.value))
        steps = std * scores[:, span].reshape((_FAILURE_PROBE_COUNT, *shape), order=problem.order)
        bound_offsets = np.where(steps > 0, unknown.upper.reshape(shape), unknown.lower.reshape(shape)) - marginal.value
        # A step shrinks as it approaches a bound, since a skewed posterior has little mass there.
        bounded_steps = np.nan_to_num(-bound_offsets * np.expm1(-steps / bound_offsets))
        draws.append(marginal.value + np.where(np.isinf(bound_offsets), steps, bounded_steps))
    return draws
