"""Checks and notes that several methods share."""

from collections.abc import Collection
from typing import Any

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms, format_element_name
from bayescli.core.deadline import has_stopped_solver
from bayescli.core.errors import format_key_path, format_list
from bayescli.distributions.terms import GaussianTerm
from bayescli.graph import find_variables
from bayescli.inference.summaries.uncertainty import GaussianUncertainty
from bayescli.inference.task import Task
from bayescli.problem import Observation, Problem
from bayescli.result import Check, Estimate, Marginal, Note, NoteCode

# A message names up to this many elements of one array, and counts them if there are more.
_MAX_NAMED_ELEMENTS = 6
# A misfit gets a note only if it is this many standard errors from its expectation, and beyond these ratios to it.
_MAX_MISFIT_SCORE = 4.0
_MAX_MISFIT_RATIO = 1.2
_MIN_MISFIT_RATIO = 0.7
# The normal quantiles of the central 95% range of chi-squared that is reported.
_CHI_SQUARED_RANGE_SCORES = (-1.96, 1.96)
# At this ratio, the nugget's std adds 2% to a posterior std.
_MIN_STD_TO_NUGGET_RATIO = 5
# ML is ill-posed if correlations inflate its variances by this factor, and over half of its elements are within this
# many std of zero.
_MIN_ILL_POSED_INFLATION = 100
_INSIGNIFICANT_STD_COUNT = 3


def _format_element_names(masks: dict[str, Array]) -> str:
    """Return the names of the elements at which `masks` are true. An array that is true throughout is named once."""
    names: list[str] = []
    for name, mask in masks.items():
        indices = np.flatnonzero(mask)
        if indices.size == mask.size:
            names.append(name if mask.size == 1 else f"all of {name}")
        elif indices.size > _MAX_NAMED_ELEMENTS:
            names.append(f"{indices.size:,} elements of {name}")
        else:
            names += [format_element_name(name, mask.shape, int(index)) for index in indices]
    return format_list(names)


def format_coordinate_names(task: Task, mask: Array) -> str:
    """Return the names of the unknowns' elements that depend on the coordinates at which `mask` is true."""
    posterior = task.posterior
    origin = np.zeros(mask.size)
    # Random shifts do not cancel in a linear combination.
    shifted = np.where(mask, task.create_rng("names").uniform(1, 2, mask.size), 0)
    scales = np.ones(posterior.scale_coordinates.x.size)
    element_masks = {}
    for name in posterior.problem.unknowns:
        node = posterior.quantities[name].node
        element_masks[name] = task.evaluate(node, shifted, scales) != task.evaluate(node, origin, scales)
    return _format_element_names(element_masks)


def create_uniqueness_check(task: Task, flat_count: int, undetermined_mask: Array) -> Check:
    """Return the check `unique`, for `flat_count` flat directions that move the coordinates in `undetermined_mask`."""
    figures = {"flat_directions": flat_count}
    if not flat_count:
        return Check("unique", True, "no direction is flat", figures)
    if task.estimator.type == "ML":
        cause = "the data leave"
        hint = "Use MAP or CM with a prior"
    else:
        cause = "the posterior is improper: the data and the prior leave"
        hint = "Give them a proper prior"
    message = (
        f"{cause} {flat_count:,} of {task.posterior.size:,} directions undetermined, so other values are equally good "
        f"for {format_coordinate_names(task, undetermined_mask)}. {hint}, or remove unknowns that are not identifiable."
    )
    return Check("unique", False, message, figures)


def create_convergence_check(task: Task, distance: float, tolerance: float) -> Check:
    """Return the check `converged`, for a search that ended an estimated `distance` from the mode, in std."""
    figures = {"distance_left": distance}
    if distance < tolerance:
        return Check("converged", True, f"the mode is within {distance:.1g} std", figures)
    cause = "max_time ran out" if has_stopped_solver() else "the search stopped"
    message = (
        f"{cause} where the objective still decreases. It may have no minimum, a discontinuity, a nonsmooth point that "
        "is not written with abs, minimum or maximum, or a boundary beyond which the model is undefined. "
        "Give a better `start`, bounds, or a prior."
    )
    if task.posterior.problem.has_black_box_model:
        message += " If the model's output is rounded or noisy, compute it to more digits."
    return Check("converged", False, message, figures)


def check_finiteness(task: Task, estimate: Estimate) -> Check:
    """Return the check `finite`. It fails if a value is not finite or a std is NaN, unless an input is missing."""
    invalid_masks = {}
    for name, marginal in estimate.marginals.items():
        is_invalid = ~np.isfinite(marginal.value)
        if marginal.std is not None:
            is_invalid = is_invalid | np.isnan(marginal.std)
        missing_mask = task.posterior.quantities[name].missing_mask
        if missing_mask is not None:
            is_invalid = is_invalid & ~missing_mask
        invalid_masks[name] = is_invalid
    if not any(mask.any() for mask in invalid_masks.values()):
        return Check("finite", True, "every estimate is finite")
    hint = "Check that each formula is defined for all possible values of the unknowns, and bound them if it is not."
    return Check("finite", False, f"the estimate of {_format_element_names(invalid_masks)} is not finite. {hint}")


def check_nuggets(task: Task, estimate: Estimate) -> list[Check]:
    """Return a failed check for each unknown whose std is inflated by the nugget on its prior's covariance."""
    if not task.posterior.priors:
        return []
    checks = []
    for prior in task.posterior.problem.priors:
        term = prior.term
        if not (isinstance(term, GaussianTerm) and term.covariance.nugget) or term.hyperparameters:
            continue
        nugget_std = term.scale * np.sqrt(term.covariance.nugget * term.covariance.compute_variances().min())
        for name in prior.names:
            std = estimate.marginals[name].std
            if std is not None and np.any((std > 0) & (std < _MIN_STD_TO_NUGGET_RATIO * nugget_std)):
                message = (
                    f"the bounds of {name} require the inverse of its prior covariance, which is too smooth to invert "
                    "to the precision of these data. Remove the bounds, or use a rougher kernel."
                )
                checks.append(Check("precision", False, message, code="precision_nugget"))
    return checks


def estimate_noise_level(task: Task, misfit: float, uncertainty: GaussianUncertainty | None) -> Check:
    """Estimate ML's `std: auto` from `misfit`, the residual sum of squares at a std of 1, and return its check.

    The estimate is recorded in the context of `task`. It also rescales `uncertainty`, whose confidence intervals then
    use Student's t distribution.
    """
    (observation,) = task.posterior.problem.observations
    fitted_count = uncertainty.gaussian.rank if uncertainty else task.posterior.size
    dof = observation.data_count - fitted_count
    if dof > 0:
        noise_level = float(np.sqrt(misfit / dof))
        message = f"the noise level is estimated from the residual sum of squares, with {dof:,} degrees of freedom"
    else:
        noise_level = np.inf
        message = "no degree of freedom is left to estimate the noise from. Give noise.std a number, or add data."
    if uncertainty:
        uncertainty.dof = dof
        uncertainty.factor = noise_level
    task.context.tuned_values[format_key_path((*observation.term.key, *observation.term.hyperparameters[0].key))] = (
        noise_level
    )
    return Check("noise_level", dof > 0, message, {"degrees_of_freedom": dof})


def create_no_std_note(task: Task, is_on_bound: Array, is_nonsmooth: bool) -> Note:
    """Return the note that explains why a mode has no Laplace approximation. `is_on_bound` is a coordinate mask."""
    if is_on_bound.any():
        cause = f"a bound is active for {format_coordinate_names(task, is_on_bound)}"
    elif is_nonsmooth:
        cause = "the objective is nonsmooth or at the edge of its domain at the mode"
    else:
        cause = "the objective has no curvature at the mode"
    message = f"no std is given, because {cause}, so no Gaussian fits there. Use the estimator CM to get one."
    return Note(NoteCode.NO_STD, message)


def mark_fixed_scales(
    problem: Problem, names: Collection[str], estimate: Estimate, procedure: str = "by the Laplace approximation"
) -> None:
    """Record that the scales `names` were fixed at their marginal mode, which `procedure` found.

    Being fixed does not make them certain, so the std of each quantity that depends only on them is removed.
    """
    scale_variables = {problem.unknowns[name].node for name in names}
    for name, quantity in problem.quantities.items():
        if find_variables(quantity.node) <= scale_variables:
            estimate.marginals[name] = Marginal(estimate.marginals[name].value)
    reason = estimate.diagnostics.get("reason", "")
    estimate.diagnostics["reason"] = f"{reason}; {format_list(names)} fixed at the marginal mode, {procedure}"


def compute_misfits(task: Task, point: Array) -> list[float]:
    """Return the sum of squared whitened residuals of each Gaussian likelihood at `point`."""
    terms = [term for term in task.posterior.likelihood if isinstance(term, GaussianTerm)]
    return [float(compute_squared_norms(task.evaluate(term.whitened, point))) for term in terms]


def add_goodness_of_fit(task: Task, misfits: list[float], estimate: Estimate) -> None:
    """Compare the `misfits` of the Gaussian likelihoods with chi-squared, and add the notes and diagnostics.

    The degrees of freedom are the number of data minus the degrees of freedom for signal in `estimate`.
    """
    problem = task.posterior.problem
    signal_dof = estimate.diagnostics.get("dofs")
    observations = [observation for observation in problem.observations if isinstance(observation.term, GaussianTerm)]
    for observation, misfit in zip(observations, misfits, strict=True):
        # A noise level that was estimated from the data cannot be tested against them.
        if not (observation.term.hyperparameters or observation.has_inflated_noise):
            estimate.notes += _list_misfit_notes(task, observation, misfit, signal_dof)
    if misfits and signal_dof is not None and len(misfits) == len(problem.observations):
        expected = max(problem.data_count - signal_dof, 0)
        # Below one degree of freedom, the misfit is a fraction of one squared normal variable.
        variance = 2 / (9 * max(expected, 1))
        bounds = [expected * max(1 - variance + score * variance**0.5, 0) ** 3 for score in _CHI_SQUARED_RANGE_SCORES]
        estimate.diagnostics |= {
            "chi_squared": sum(misfits),
            "chi_squared_expected": expected,
            "chi_squared_range": bounds,
        }


def _list_misfit_notes(task: Task, observation: Observation, misfit: float, signal_dof: float | None) -> list[Note]:
    """Return a note if `misfit` is implausibly large or small for the noise of `observation`."""
    data_count = observation.data_count
    noise_key = format_key_path(observation.term.key)
    # With several observations, or without `signal_dof`, the fit may use none of this one's degrees of freedom.
    max_expected: float = data_count
    if signal_dof and len(task.posterior.problem.observations) == 1:
        max_expected -= signal_dof
    # The noise alone leaves this misfit, however wide the prior is.
    fitted_dof = task.posterior.size if signal_dof is None else signal_dof
    min_expected = max(data_count - fitted_dof, 0) ** 2 / data_count
    if is_poor_fit(misfit, max_expected):
        message = (
            f"the fit is poor: chi-squared is {misfit:,.1f} where {max_expected:,.0f} is expected. The model may be "
            f"wrong, the prior too narrow or {noise_key} too small, and the uncertainty accounts for none of these."
        )
        return [Note(NoteCode.POOR_FIT, message)]
    if (
        min_expected > 1
        and _compute_normal_score(misfit, min_expected) < -_MAX_MISFIT_SCORE
        and misfit < _MIN_MISFIT_RATIO * min_expected
    ):
        message = (
            f"the fit is closer than the noise allows: chi-squared is {misfit:,.4g} where at least {min_expected:,.0f} "
            f"is expected. Unless the data are synthetic, {noise_key} overstates the noise, and the stds are too large."
        )
        return [Note(NoteCode.OVERFIT, message)]
    return []


def is_poor_fit(misfit: Any, expected: Any) -> Any:
    """Return whether `misfit` is too large for chi-squared with `expected` degrees of freedom. Both may be arrays."""
    is_significant = _compute_normal_score(misfit, np.maximum(expected, 1)) > _MAX_MISFIT_SCORE
    return is_significant & (misfit > _MAX_MISFIT_RATIO * expected)


def _compute_normal_score(misfit: float, dof: float) -> float:
    """Transform a chi-squared variable into a nearly standard normal one (Wilson and Hilferty, 1931)."""
    variance = 2 / (9 * dof)
    return ((misfit / dof) ** (1 / 3) - 1 + variance) / variance**0.5


def list_ill_posedness_notes(task: Task, point: Array, uncertainty: GaussianUncertainty) -> list[Note]:
    """Return a note if the ML estimate `point` is correct but useless, because it consists of amplified noise."""
    if task.estimator.type != "ML":
        return []
    inflation = uncertainty.gaussian.variance_inflation or 1
    if inflation < _MIN_ILL_POSED_INFLATION:
        return []
    stds = uncertainty.factor * np.sqrt(np.asarray(uncertainty.gaussian.variances))
    insignificant_count = int(np.sum(abs(point) < _INSIGNIFICANT_STD_COUNT * stds))
    if 2 * insignificant_count <= point.size or np.isinf(stds).any():
        return []
    message = (
        "the problem is ill-posed and this estimate is mostly noise: nearly dependent columns amplify the noise about "
        f"{inflation**0.5:,.2g} times, and {insignificant_count:,} of {point.size:,} elements are within "
        f"{_INSIGNIFICANT_STD_COUNT} std of zero. Use MAP or CM with a prior."
    )
    return [Note(NoteCode.ILL_POSED, message)]


def compare_with_truth(task: Task, estimate: Estimate) -> None:
    """Add the errors and the interval coverage of each quantity with a known true value to the diagnostics."""
    comparisons = {}
    for name, truth in task.posterior.problem.truth.items():
        marginal = estimate.marginals[name]
        is_known = ~np.isnan(truth)
        error_norm = np.linalg.norm((marginal.value - truth)[is_known])
        comparisons[name] = {
            "rms_error": error_norm / np.sqrt(is_known.sum()),
            "relative_error": error_norm / np.linalg.norm(truth[is_known]),
        }
        if marginal.lower is not None and marginal.upper is not None:
            comparisons[name]["coverage"] = ((marginal.lower <= truth) & (truth <= marginal.upper))[is_known].mean()
    if comparisons:
        estimate.diagnostics["truth"] = comparisons
