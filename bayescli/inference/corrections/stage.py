"""The outermost stage, which has the uncertainty of MAP and ML tested and corrected, and names each interval method."""

from typing import override

from bayescli.graph.derivatives import compute_degrees
from bayescli.inference.applicability import list_nonlinear_derived_names
from bayescli.inference.base import Method, SolveFunction, Stage
from bayescli.inference.summaries.intervals import IntervalMethod, ModeEstimate, ModeFit, store_posterior_estimate
from bayescli.inference.task import Task
from bayescli.result import Estimate, Marginal


class IntervalStage(Stage):
    """Solve the task, and pass a mode's estimate to the correction of its estimator."""

    @override
    def is_applicable(self, task: Task, method: Method) -> bool:
        return True

    @override
    def run(self, task: Task, solve: SolveFunction) -> Estimate:
        estimate = solve(task)
        fit = None
        if isinstance(estimate, ModeEstimate):
            # The record holds graphs and factorisations, which a result must not keep alive.
            fit = estimate.fit
            estimate.fit = None
        if _requires_correction(task, estimate):
            _record_point_estimate(task, estimate)
            if task.estimator.type == "ML":
                estimate = _correct_likelihood_intervals(task, estimate, fit, solve)
            else:
                _correct_posterior_intervals(task, estimate, fit, solve)
        elif task.estimator.result_name == "CM":
            store_posterior_estimate(task, task.sampling_options, estimate)
        estimate.diagnostics.setdefault("interval", _identify_interval_method(estimate))
        return estimate


def describe_interval_treatment(task: Task, method: Method) -> str | None:
    """Return how the intervals of a MAP or ML `task` will be found, or None if `method` gives them exactly."""
    estimator = task.estimator
    if estimator.result_name == "CM":
        return None
    if not estimator.requires_uncertainty(task.posterior.problem.size):
        return "none; `spread: true` requests them"
    if not (method.is_general or list_nonlinear_derived_names(task)):
        return None
    if not estimator.corrects_intervals:
        return "from the Gaussian at the mode, without a correction"
    if estimator.requires_profile:
        return "from the profile likelihood"
    approximation = "the Gaussian at the mode" if method.is_general else "linearisation"
    correction = "the profile likelihood" if estimator.type == "ML" else "draws of the posterior"
    description = f"from {approximation} where it passes a test, and otherwise from {correction}"
    return f"{description} if that is affordable" if estimator.may_omit_intervals else description


def _requires_correction(task: Task, estimate: Estimate) -> bool:
    """Return whether `estimate` is a trusted mode whose uncertainty must describe the exact density."""
    estimator = task.estimator
    return (
        estimator.type in ("MAP", "ML")
        and estimator.corrects_intervals
        and estimator.requires_uncertainty(task.posterior.problem.size)
        and all(check.passed for check in estimate.checks)
    )


def _correct_likelihood_intervals(
    task: Task, estimate: Estimate, fit: ModeFit | None, solve: SolveFunction
) -> Estimate:
    """Return `estimate` with tested or corrected intervals of ML. `fit` is None after a closed form."""
    posterior = task.posterior
    names = list(posterior.quantities)
    if fit is None:
        # The Wald interval of a linear function of a Gauss-Markov estimate is its profile interval.
        degrees = compute_degrees(
            [posterior.quantities[name].node for name in posterior.problem.derived], [posterior.x]
        )
        names = [name for name, degree in zip(posterior.problem.derived, degrees, strict=True) if degree > 1]
    if task.estimator.requires_profile:
        estimate.diagnostics["interval"] = IntervalMethod.PROFILE
    if not names:
        return estimate
    from bayescli.inference.corrections.profile import correct_likelihood_intervals

    return correct_likelihood_intervals(task, estimate, fit, names, solve)


def _correct_posterior_intervals(task: Task, estimate: Estimate, fit: ModeFit | None, solve: SolveFunction) -> None:
    """Test and correct the uncertainty of MAP in place. `fit` is None after a closed form."""
    if fit:
        from bayescli.inference.corrections.posterior import correct_mode_uncertainty

        correct_mode_uncertainty(task, estimate, fit, solve)
        return
    # The closed form itself integrates over the scales, and so treats the functions of only the scales.
    names = list_nonlinear_derived_names(task)
    if names:
        from bayescli.inference.corrections.closed_form import correct_nonlinear_quantities

        correct_nonlinear_quantities(task, estimate, names, solve)


def _record_point_estimate(task: Task, estimate: Estimate) -> None:
    """Store the values of `estimate` without their uncertainty, to be written if `max_time` interrupts a correction."""
    task.context.partial_result.estimate = ModeEstimate(
        {name: Marginal(marginal.value) for name, marginal in estimate.marginals.items()},
        predictions=estimate.predictions,
        diagnostics=estimate.diagnostics | {"interval": IntervalMethod.NONE},
        checks=list(estimate.checks),
    )


def _identify_interval_method(estimate: Estimate) -> IntervalMethod:
    """Return the source of intervals that neither a method nor a correction has named."""
    marginals = [marginal for marginal in estimate.marginals.values() if marginal.lower is not None]
    if not marginals:
        return IntervalMethod.NONE
    if all(marginal.mcse is not None for marginal in marginals):
        return IntervalMethod.SAMPLING
    return IntervalMethod.GAUSSIAN
