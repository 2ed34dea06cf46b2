"""MAP and ML of a small problem without a closed form: a multistart search, and the Laplace approximation."""

from dataclasses import replace
from functools import partial

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.core.errors import format_list
from bayescli.distributions.terms import GaussianTerm
from bayescli.graph import sort_topologically
from bayescli.inference.modes.multistart import find_marginal_scale_mode, find_modes, may_have_several_modes
from bayescli.inference.summaries.black_box import has_exact_hessian
from bayescli.inference.summaries.checks import (
    create_convergence_check,
    create_no_std_note,
    create_uniqueness_check,
    format_coordinate_names,
    list_ill_posedness_notes,
    mark_fixed_scales,
)
from bayescli.inference.summaries.information import compute_signal_dofs
from bayescli.inference.summaries.laplace_check import add_reliability_note
from bayescli.inference.summaries.mode import summarise_mode
from bayescli.inference.summaries.mode_search import LaplaceApproximation, ModeSearchResult
from bayescli.inference.summaries.multimodality import create_unsearched_check
from bayescli.inference.summaries.uncertainty import GaussianUncertainty
from bayescli.inference.task import Task, UnknownValues
from bayescli.linalg.factor import InverseGramFactor
from bayescli.posterior.posterior import Posterior
from bayescli.result import Check, Estimate, Note, NoteCode
from bayescli.solvers.gaussian.dense import DensePosterior, solve_dense
from bayescli.solvers.optimize.axis_scan import evaluate_along_axes
from bayescli.solvers.optimize.finite_difference_newton import HyperparameterMinimum
from bayescli.solvers.optimize.mode import Mode, RefinedModes, compute_mode_tolerance

# A secondary mode gets a note if its mass or its density is at least this fraction of the best mode's.
_MIN_SECONDARY_MODE_FRACTION = 0.01
# Two modes whose energies differ by less than this are reported as equally good.
_EQUIVALENT_ENERGY_DIFFERENCE = 1e-6
# A mode is degenerate if the density is narrower than this fraction of its Gaussian on both sides of some axis.
_DEGENERATE_WIDTH_RATIO = 1e-3
# An element is on a plateau if a step of this fraction of it, or of 1, changes the energy by less than this amount.
_PLATEAU_STEP_FRACTION = 0.01
_MAX_PLATEAU_ENERGY_CHANGE = 1e-8
# An input has a large offset if its range is below this fraction of its magnitude.
_MAX_OFFSET_INPUT_RANGE = 1e-3
# The number of elements of an array, and of unknowns, that a note shows.
_MAX_SHOWN_ELEMENTS = 8
_MAX_SHOWN_UNKNOWNS = 6


def estimate_mode(task: Task) -> Estimate:
    """Return the MAP or ML estimate. MAP first fixes any unknown scales at their marginal mode."""
    problem = task.posterior.problem
    task = task.with_joint_posterior()
    scale_names = problem.hyperparameter_names
    is_scale = task.posterior.coordinates.get_mask(scale_names)
    if task.estimator.type == "ML" or not is_scale.any() or is_scale.all():
        return _estimate_joint_mode(task)
    point, minimum = find_marginal_scale_mode(task)
    values = task.evaluate_unknowns(point)
    scales = {name: values[name] for name in scale_names}
    starts = {name: value for name, value in values.items() if name not in scales}
    conditional = Posterior(
        problem.fix_hyperparameters(scales, starts), with_prior=True, is_joint=True, parameterisation="smooth"
    )
    estimate = _estimate_joint_mode(replace(task, posterior=conditional, cache={}))
    mark_fixed_scales(problem, scale_names, estimate)
    estimate.checks.append(_check_scales(minimum, scale_names))
    return estimate


def find_mode_values(task: Task) -> UnknownValues:
    """Return the value of each unknown at the best joint mode, without checks."""
    task = task.with_joint_posterior()
    return task.evaluate_unknowns(find_modes(task).modes[0].point)


def _check_scales(minimum: HyperparameterMinimum, scale_names: list[str]) -> Check:
    """Return the check `scales` on the search for the marginal mode that ended at `minimum`."""
    if minimum.unbounded_directions.any():
        cause = "has no mode away from 0, a bound or infinity"
    elif not minimum.is_converged:
        cause = "was not maximised, because the search did not converge"
    else:
        return Check("scales", True, "the scales are at their marginal mode")
    hint = "Give a number or a `start`, or use the estimator CM."
    return Check("scales", False, f"the marginal density of {format_list(scale_names)} {cause}. {hint}")


def _estimate_joint_mode(task: Task) -> Estimate:
    """Return the estimate at the best mode of the density of all free unknowns."""
    posterior = task.posterior
    modes = find_modes(task)
    mode = modes.modes[0]
    is_least_squares = posterior.is_gaussian and (task.estimator.type == "ML" or posterior.is_linear)
    uncertainty = GaussianUncertainty(_fit_gauss_markov(task, mode) if is_least_squares else _fit_laplace(mode))
    is_on_bound = (mode.point <= posterior.lower) | (mode.point >= posterior.upper)
    is_on_segment = _is_on_bounded_segment(task, mode)
    is_nonsmooth = modes.is_nonsmooth or not mode.is_smooth or is_on_segment
    # At a degenerate mode, such as that of x**4, the Hessian implies a far wider density than the true one.
    is_degenerate = not is_least_squares and bool(
        (mode.width_ratios[~mode.flat_axis_mask] < _DEGENERATE_WIDTH_RATIO).all(axis=1).any()
    )
    has_std = not (is_on_bound.any() or is_nonsmooth or is_degenerate)
    diagnostics = {"iterations": modes.iteration_count, "starts": modes.start_count, "modes": len(modes.modes)}
    if has_std:
        diagnostics["rank"] = uncertainty.gaussian.rank
    has_gaussian_noise = bool(posterior.likelihood) and all(
        isinstance(observation.term, GaussianTerm) for observation in posterior.problem.observations
    )
    laplace = LaplaceApproximation(
        uncertainty,
        measure_width_ratios=lambda: mode.width_ratios,
        compute_signal_dofs=partial(_compute_signal_dofs, task, uncertainty, mode.point)
        if has_gaussian_noise
        else None,
        has_curvature=bool(np.all(mode.curvatures[:1] > mode.curvature_resolution)),
    )
    search_result = ModeSearchResult(
        mode.point,
        mode.objective,
        create_convergence_check(task, modes.newton_decrement, compute_mode_tolerance(mode.objective_error)),
        diagnostics,
        laplace,
        no_std_note=None if has_std else create_no_std_note(task, is_on_bound, is_nonsmooth),
        uniqueness_check=_check_uniqueness(task, mode),
        modes=modes,
        cost_ns=_estimate_search_cost(modes),
    )
    estimate = summarise_mode(task, search_result)
    if modes.unsearched_indices:
        is_unsearched = np.isin(np.arange(mode.point.size), modes.unsearched_indices)
        estimate.checks.append(create_unsearched_check(format_coordinate_names(task, is_unsearched)))
    if not (is_least_squares or has_exact_hessian(mode.objective)):
        estimate.diagnostics["reason"] = "; the uncertainty omits the model's second derivatives"
    if has_std and all(check.passed for check in estimate.checks):
        estimate.notes += list_ill_posedness_notes(task, mode.point, uncertainty)
    if is_on_segment:
        names = format_coordinate_names(task, mode.find_affected_elements(mode.flat_axis_mask))
        message = f"the density is constant over a segment of values of {names}, and the estimate is one of them."
        estimate.notes.append(Note(NoteCode.EQUIVALENT_MODE, message))
    _note_secondary_modes(task, modes, estimate)
    return estimate


def _is_on_bounded_segment(task: Task, mode: Mode) -> bool:
    """Return whether MAP's modes fill a segment between two nonsmooth points, as a median of an even count does.

    The posterior is then proper, and the corrected intervals describe it.
    """
    is_flat = mode.flat_axis_mask
    if task.estimator.type != "MAP" or not task.estimator.corrects_intervals or is_flat.sum() != 1:
        return False
    is_bounded = mode.plateau_mask[is_flat].all() and np.isfinite(mode.width_ratios[is_flat]).all()
    return bool(is_bounded) and task.posterior.objective.is_proximable


def _check_uniqueness(task: Task, mode: Mode) -> Check:
    """Return the check `unique`. On a plateau of a nonlinear model, it asks for a start and does not blame the data."""
    if _is_on_bounded_segment(task, mode):
        return Check("unique", True, "the modes form one bounded segment", {"flat_directions": 0})
    is_affected = mode.find_affected_elements(mode.flat_axis_mask)
    check = create_uniqueness_check(task, int(mode.flat_axis_mask.sum()), is_affected)
    if check.passed or not may_have_several_modes(mode.objective):
        return check
    indices = np.flatnonzero(is_affected)
    steps = _PLATEAU_STEP_FRACTION * np.maximum(abs(mode.point[indices, None]), 1) * [-1, 1]
    values = evaluate_along_axes(mode.objective, mode.point, indices, mode.point[indices, None] + steps)
    is_constant = (abs(values - mode.value) < _MAX_PLATEAU_ENERGY_CHANGE) | np.isinf(values)
    is_affected[indices] = is_constant.all(axis=1) & np.isfinite(values).any(axis=1)
    if is_affected.any():
        check.message = (
            "the search ended on a plateau, where the model does not respond to "
            f"{format_coordinate_names(task, is_affected)}. Give each unknown a `start` at which the model responds, "
            "such as a position within the range of the data. If an unknown has no effect at any value, remove it or "
            "give it a proper prior."
        )
    elif _has_offset_input(task):
        check.message += (
            " An input of the model has a large offset, as Julian days or Unix times do, and rounding errors can then "
            "make a direction appear flat. First subtract that offset in the formula."
        )
    return check


def _has_offset_input(task: Task) -> bool:
    """Return whether a forward model has a constant array whose range is small beside its magnitude."""
    nodes = sort_topologically(*(prediction.node for prediction in task.posterior.predictions))
    constants = [node.value for node in nodes if node.value is not None and node.value.dtype == float and node.size > 1]
    return any(0 < np.ptp(values) < _MAX_OFFSET_INPUT_RANGE * abs(values).max() for values in constants)


def _estimate_search_cost(modes: RefinedModes) -> float:
    """Return the nanoseconds of the search: what black boxes counted, or a Jacobian for each start and iteration."""
    objective = modes.modes[0].objective
    if objective.uses_black_box:
        return objective.numerical_error.spent_cost
    return modes.start_count * modes.iteration_count * (objective.size + 1) * objective.program.cost_ns


def _fit_gauss_markov(task: Task, mode: Mode) -> DensePosterior:
    """Return the Gaussian at `mode` from the Jacobian, whose condition number is the square root of the Hessian's."""
    system = task.posterior.linearise(mode.point)
    if not all(np.isfinite(term.matrix.matvec(np.ones(system.size))).all() for term in system.terms):
        return _fit_laplace(mode)
    gaussian = solve_dense(system)
    # The errors of a finite-difference Jacobian can give it full rank although there are flat directions.
    if gaussian.rank > mode.point.size - mode.flat_axis_mask.sum() and mode.objective.uses_black_box:
        return _fit_laplace(mode)
    return gaussian


def _fit_laplace(mode: Mode) -> DensePosterior:
    """Return the Gaussian at `mode` from the eigenvectors of the Hessian that have a measurable curvature."""
    is_determined = ~mode.flat_axis_mask & (mode.curvatures > mode.curvature_resolution)
    scales = np.ones(mode.point.size)
    scales[mode.free_mask] = mode.scales
    directions = np.zeros(mode.axes.shape)
    directions[:, mode.free_mask] = mode.directions
    determined = None if is_determined.sum() == mode.point.size else directions[is_determined]
    return DensePosterior(
        mode.point, InverseGramFactor(mode.axes[is_determined], scales, "eigen", range_basis=determined)
    )


def _compute_signal_dofs(task: Task, uncertainty: GaussianUncertainty, point: Array) -> dict[str, float]:
    if not task.posterior.priors:
        return {"dofs": uncertainty.gaussian.rank}
    return compute_signal_dofs(task, task.posterior.linearise(point), uncertainty.gaussian)


def _note_secondary_modes(task: Task, modes: RefinedModes, estimate: Estimate) -> None:
    """Add a note if the search converged to other modes of appreciable mass or density."""
    best, *others = modes.modes
    secondary_modes = [
        mode
        for mode in others
        if mode.newton_decrement < compute_mode_tolerance(mode.objective_error)
        and max(mode.log_mass - best.log_mass, best.value - mode.value) > np.log(_MIN_SECONDARY_MODE_FRACTION)
    ]
    if not secondary_modes or best.flat_axis_mask.any():
        return
    second = secondary_modes[0]
    if second.value - best.value < _EQUIVALENT_ENERGY_DIFFERENCE:
        code = NoteCode.EQUIVALENT_MODE
        comparison = "is equally good"
    else:
        code = NoteCode.SECONDARY_MODE
        comparison = "has appreciable mass"
    count_text = f"{len(secondary_modes)} other modes were" if len(secondary_modes) > 1 else "another mode was"
    message = f"{count_text} found; the second best {comparison}, and is at {_describe_location(task, second, best)}."
    if not task.estimator.corrects_intervals:
        add_reliability_note(estimate, Note(code, f"{message} The std and intervals describe only one mode."))
        return
    if task.estimator.type == "MAP":
        scope = "The value is at one mode, and any std and intervals account for all modes."
    elif code == NoteCode.EQUIVALENT_MODE:
        scope = "The std and intervals describe only one mode."
    else:
        scope = "The std describes only one mode."
    estimate.notes.append(Note(code, f"{message} {scope}"))


def _describe_location(task: Task, mode: Mode, best: Mode) -> str:
    """Return the values of the unknowns at `mode`; or, if there are many, the elements that differ from `best`."""
    is_different = abs(mode.point - best.point) > np.sqrt(compute_squared_norms(best.covariance_factor.T))
    if is_different.any() and is_different.size > _MAX_SHOWN_ELEMENTS:
        location = f"other values of {format_coordinate_names(task, is_different)}"
    else:
        assignments = [
            f"{name} = {_format_values(values)}" for name, values in task.evaluate_unknowns(mode.point).items()
        ]
        location = format_list(assignments, _MAX_SHOWN_UNKNOWNS)
    if mode.flat_axis_mask.any():
        location += (
            f", on a plateau along {format_coordinate_names(task, mode.find_affected_elements(mode.flat_axis_mask))}"
        )
    return location


def _format_values(values: Array) -> str:
    text = np.array2string(values, threshold=_MAX_SHOWN_ELEMENTS, separator=", ", formatter={"all": "{:.5g}".format})
    return " ".join(text.split())
