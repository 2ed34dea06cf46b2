"""The conversion of a mode into an estimate with its checks, which every optimising method shares."""

from bayescli.core.arrays import Array
from bayescli.inference.summaries.black_box import check_model_accuracy
from bayescli.inference.summaries.checks import (
    add_goodness_of_fit,
    compute_misfits,
    create_uniqueness_check,
    estimate_noise_level,
)
from bayescli.inference.summaries.identifiability import check_uniqueness
from bayescli.inference.summaries.information import compute_resolution_matrix
from bayescli.inference.summaries.intervals import ModeEstimate, ModeFit
from bayescli.inference.summaries.laplace_check import check_laplace_approximation
from bayescli.inference.summaries.mode_search import CheckGroup, LaplaceApproximation, ModeSearchResult
from bayescli.inference.summaries.uncertainty import summarise_point
from bayescli.inference.task import Task
from bayescli.result import Check, Estimate, Note, NoteCode


def summarise_mode(task: Task, mode: ModeSearchResult) -> Estimate:
    """Return the estimate at `mode`, with all the checks, diagnostics and notes that apply to a mode."""
    point = mode.point
    laplace = mode.laplace
    groups: dict[CheckGroup, list[Check]] = {
        "convergence": [mode.convergence_check],
        "uniqueness": [],
        "model_accuracy": [],
        "noise_level": [],
        "linear_solver": [],
    }
    if mode.uniqueness_check:
        groups["uniqueness"] = [mode.uniqueness_check]
    elif laplace is None:
        groups["uniqueness"] = [check_uniqueness(task, point)]
    if task.uses_residual_noise:
        # This rescales the uncertainty, so it precedes the std.
        misfit = sum(compute_misfits(task, point))
        groups["noise_level"] = [estimate_noise_level(task, misfit, laplace.uncertainty if laplace else None)]
    reported_laplace = None if mode.no_std_note else laplace
    estimate = summarise_point(task, point, reported_laplace.uncertainty if reported_laplace else None)
    estimate.diagnostics = mode.diagnostics | estimate.diagnostics
    groups["model_accuracy"] = check_model_accuracy(mode.objective, point)
    if laplace and not mode.uniqueness_check:
        gaussian = laplace.uncertainty.gaussian
        groups["uniqueness"] = [create_uniqueness_check(task, point.size - gaussian.rank, gaussian.undetermined_mask)]
        # These cover all solves so far, including those for the std.
        groups["linear_solver"] = gaussian.get_checks()
    for group in dict.fromkeys((*mode.check_order, *groups)):
        estimate.checks += groups[group]

    _add_information(task, point, reported_laplace, estimate)
    if not task.uses_residual_noise:
        add_goodness_of_fit(task, compute_misfits(task, point), estimate)
    if mode.no_std_note:
        estimate.notes.append(mode.no_std_note)
    elif laplace and _has_uncorrected_intervals(task, estimate):
        width_ratios = laplace.measure_width_ratios()
        check_laplace_approximation(
            task, mode.objective, point, laplace.uncertainty, width_ratios, laplace.has_curvature, estimate
        )
    return ModeEstimate(**vars(estimate), fit=ModeFit(task, mode))


def _has_uncorrected_intervals(task: Task, estimate: Estimate) -> bool:
    """Return whether `estimate` has passed its checks, and has intervals that the interval stage does not test."""
    estimator = task.estimator
    is_uncorrected = estimator.requires_uncertainty(task.posterior.problem.size) and not estimator.corrects_intervals
    return is_uncorrected and all(check.passed for check in estimate.checks)


def _add_information(task: Task, point: Array, laplace: LaplaceApproximation | None, estimate: Estimate) -> None:
    """Add the degrees of freedom for signal and any requested resolution matrix, or a note that it is undefined."""
    if laplace and laplace.compute_signal_dofs:
        estimate.diagnostics |= laplace.compute_signal_dofs()
        if task.estimator.resolution:
            estimate.resolution = compute_resolution_matrix(task, laplace.uncertainty.gaussian, point, None, None)
    elif task.estimator.resolution:
        message = "no resolution matrix is given, because it needs Gaussian noise of known size and a std at the mode."
        estimate.notes.append(Note(NoteCode.NO_RESOLUTION, message))
