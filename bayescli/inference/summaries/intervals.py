"""What all corrections of MAP's and ML's intervals share: their names, their budget, and how they alter an estimate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING

from bayescli.core.errors import format_list
from bayescli.inference.options import DEFAULT_ESS, MeanEstimator
from bayescli.inference.task import Task
from bayescli.result import Estimate, Note, NoteCode

if TYPE_CHECKING:
    from bayescli.inference.summaries.mode_search import ModeSearchResult

# The default budget of a correction is the greater of this counted work and this multiple of the mode's cost.
MIN_CORRECTION_BUDGET_NS = 2e9
MODE_COST_MULTIPLE = 2

_POSTERIOR_ESTIMATE_KEY = "posterior estimate"


class IntervalMethod(StrEnum):
    """The source of an estimate's intervals, which the summary reports as `interval`."""

    # A Gaussian or Student's t distribution: a closed form, the Laplace approximation, or Wald's interval.
    GAUSSIAN = "gaussian"
    # The Laplace approximation of a field, with each marginal shifted and rescaled by its leading corrections.
    CORRECTED_GAUSSIAN = "corrected_gaussian"
    # A mixture of Gaussians over the values of the hyperparameters.
    QUADRATURE = "quadrature"
    IMPORTANCE_SAMPLING = "importance_sampling"
    # Markov chains or independent draws.
    SAMPLING = "sampling"
    PROFILE = "profile"
    NONE = "none"


@dataclass(frozen=True)
class ModeFit:
    """What an optimising method found, for the correction of its intervals."""

    # The task that the method solved: a joint posterior, with any tuned hyperparameters fixed and any kernel field
    # embedded. `search` is in its coordinates.
    task: Task
    search: ModeSearchResult


@dataclass
class ModeEstimate(Estimate):
    """An estimate on its way from an optimising method to the interval stage, which removes `fit`."""

    fit: ModeFit | None = None


def compute_correction_budget(task: Task, mode_cost_ns: float) -> float:
    """Return the counted work in nanoseconds up to which a correction is begun, after a mode that cost this much."""
    if not task.estimator.may_omit_intervals:
        return math.inf
    return max(MIN_CORRECTION_BUDGET_NS, MODE_COST_MULTIPLE * mode_cost_ns)


def store_posterior_estimate(task: Task, options: MeanEstimator, estimate: Estimate) -> None:
    """Offer `estimate`, the CM of `task` under `options`, to a MAP that shares its cache, unless it is less precise."""
    if (options.ess or 0) >= DEFAULT_ESS and not options.proposal and all(check.passed for check in estimate.checks):
        task.cache[_POSTERIOR_ESTIMATE_KEY] = options.level, estimate


def get_posterior_estimate(task: Task, names: Iterable[str]) -> Estimate | None:
    """Return the stored CM, if it has all that the estimator of `task` writes for the quantities `names`."""
    level, estimate = task.cache.get(_POSTERIOR_ESTIMATE_KEY, (None, None))
    if level != task.estimator.level or not estimate.marginals.keys() >= set(names):
        return None
    if estimate.covariance is None and task.estimator.requires_covariance(task.posterior.problem.size):
        return None
    return estimate


def adopt_uncertainty(estimate: Estimate, source: Estimate) -> None:
    """Give each quantity of `source` its uncertainty from there, and keep its value in `estimate`."""
    for name, marginal in source.marginals.items():
        estimate.marginals[name] = replace(marginal, value=estimate.marginals[name].value, mcse=None, std_mcse=None)
    if source.covariance is not None:
        estimate.covariance = source.covariance
    if source.draws:
        estimate.draws = source.draws


def _retain_moments(estimate: Estimate) -> None:
    """Store the stds of `estimate` for the checks that run after some of them have been removed."""
    if estimate.before_omission is None:
        estimate.before_omission = Estimate(dict(estimate.marginals), estimate.covariance)


def omit_imprecise_stds(task: Task, estimate: Estimate, names: list[str]) -> None:
    """Remove the std of the quantities `names`, which draws cannot determine, and keep their intervals."""
    if not names:
        return
    _retain_moments(estimate)
    for name in names:
        estimate.marginals[name] = replace(estimate.marginals[name], std=None, covariance=None)
    if task.posterior.problem.unknowns.keys() & names:
        estimate.covariance = None
    message = (
        f"the std of {format_list(names)} is omitted, because rare extreme values dominate it, and it may be infinite. "
        "Use the credible interval."
    )
    estimate.notes.append(Note(NoteCode.HEAVY_TAILS, message))


def remove_uncertainty(task: Task, estimate: Estimate, names: list[str]) -> None:
    """Remove the intervals of the quantities `names`, and MAP's std too."""
    is_map = task.estimator.type == "MAP"
    _retain_moments(estimate)
    for name in names:
        marginal = replace(estimate.marginals[name], lower=None, upper=None)
        estimate.marginals[name] = replace(marginal, std=None, covariance=None, std_ratio=None) if is_map else marginal
    if is_map and task.posterior.problem.unknowns.keys() & names:
        estimate.covariance = None
        estimate.lazy_draws = None
    if all(marginal.lower is None for marginal in estimate.marginals.values()):
        estimate.diagnostics["interval"] = IntervalMethod.NONE


def omit_intervals(task: Task, estimate: Estimate, names: Iterable[str], cause: str) -> None:
    """Call `remove_uncertainty`, and add a note that the correction is too expensive. `cause` is a clause for it."""
    names = list(names)
    remove_uncertainty(task, estimate, names)
    is_map = task.estimator.type == "MAP"
    omitted = "the std and intervals" if is_map else "the intervals"
    message = (
        f"{omitted} of {format_list(names)} are omitted, because {cause}, and a correction would exceed the default "
        "budget. Set `spread: true` to compute it, or `interval: gaussian` for the uncorrected values."
    )
    estimate.notes.append(Note(NoteCode.INTERVAL_OMITTED, message))
