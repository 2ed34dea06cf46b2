"""The choice of the test and the correction for the uncertainty of a MAP estimate without a closed form."""

from bayescli.inference.applicability import MAX_IMPORTANCE_SAMPLING_SIZE
from bayescli.inference.base import SolveFunction
from bayescli.inference.summaries.checks import format_coordinate_names
from bayescli.inference.summaries.intervals import ModeFit, compute_correction_budget
from bayescli.inference.task import Task
from bayescli.result import Estimate, NoteCode


def correct_mode_uncertainty(task: Task, estimate: Estimate, fit: ModeFit, solve: SolveFunction) -> None:
    """Keep the Laplace approximation where it passes a test. Correct the rest by importance sampling or by chains."""
    budget_ns = compute_correction_budget(task, fit.search.cost_ns)
    estimate.notes = [note for note in estimate.notes if note.code != NoteCode.NO_STD]
    names = _resolve_without_chains(task, estimate, fit, budget_ns)
    if not names:
        return
    from bayescli.inference.corrections.chains import correct_by_sampling, predict_chain_cost

    cost_ns = predict_chain_cost(task, fit.search.objective)
    correct_by_sampling(task, estimate, names, solve, cost_ns, budget_ns, _describe_cause(fit))


def _resolve_without_chains(task: Task, estimate: Estimate, fit: ModeFit, budget_ns: float) -> list[str]:
    """Test and correct `estimate` in place, and return the quantities whose uncertainty is still unknown."""
    search = fit.search
    names = list(estimate.marginals)
    if search.modes:
        from bayescli.inference.corrections.importance_sampling import ImportanceSampler
        from bayescli.inference.corrections.target import build_importance_target, has_secondary_modes

        if search.point.size <= MAX_IMPORTANCE_SAMPLING_SIZE:
            target = build_importance_target(task, estimate, fit)
            return ImportanceSampler(target, estimate, budget_ns).run() if target else names
        if has_secondary_modes(search.modes):
            return names
    if search.laplace is None or search.no_std_note:
        return names
    from bayescli.inference.corrections.large_field import find_inaccurate_quantities

    inaccurate_names = find_inaccurate_quantities(task, estimate, fit, budget_ns)
    return [name for name in names if name in inaccurate_names or estimate.marginals[name].lower is None]


def _describe_cause(fit: ModeFit) -> str:
    """Return a clause that says why the Gaussian at the mode is not used."""
    search = fit.search
    if search.laplace and not search.no_std_note:
        return "the Laplace approximation did not pass its test"
    is_on_bound = (search.point <= search.objective.lower) | (search.point >= search.objective.upper)
    if is_on_bound.any():
        return f"a bound is active for {format_coordinate_names(fit.task, is_on_bound)}"
    return "no Gaussian fits a mode that is nonsmooth or has no curvature"
