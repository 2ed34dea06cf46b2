"""Selection of a method for a task, and its execution inside the applicable stages.

With `method: auto`, the methods that compute the estimator are examined in the order of `METHODS`:

1. If any closed-form method applies, the one with the lowest predicted time that fits in memory is selected. The
   earlier one wins a tie.
2. Otherwise the first general method that applies is selected.
3. If methods apply but none fits in memory, the spec is rejected. A closed form that is too large is not replaced by a
   general method.

A method that the spec names is the only candidate, and the spec is rejected if it does not apply.
"""

import math
from dataclasses import dataclass
from functools import partial

from bayescli.core.errors import SpecError, suggest_name
from bayescli.core.limits import describe_memory_shortage, fits_in_memory
from bayescli.inference.base import CostEstimate, Method, Stage
from bayescli.inference.corrections.stage import IntervalStage
from bayescli.inference.methods import METHODS
from bayescli.inference.stages.hyperparameters import HyperparameterRule, HyperparameterStage
from bayescli.inference.stages.periodic_embedding import PeriodicEmbeddingStage
from bayescli.inference.task import Task
from bayescli.result import Estimate
from bayescli.solvers.gaussian.base import Unsupported

# Outermost first. The spectral rule reads the data alone, so it precedes the embedding. The other rules solve the
# problem repeatedly, so they need the embedded one.
STAGES: tuple[Stage, ...] = (
    IntervalStage(),
    HyperparameterStage((HyperparameterRule.SPECTRAL_NOISE,)),
    PeriodicEmbeddingStage(),
    HyperparameterStage(
        (HyperparameterRule.SAMPLED_SCALES, HyperparameterRule.SURE, HyperparameterRule.EMPIRICAL_BAYES)
    ),
)


@dataclass
class Plan:
    """A task, the method that was selected for it, and that method's predicted cost."""

    task: Task
    method: Method
    cost: CostEstimate

    def run(self) -> Estimate:
        """Run the method inside each stage of `STAGES` that applies."""
        return _run_stages(self.method, STAGES, self.task)


def _run_stages(method: Method, stages: tuple[Stage, ...], task: Task, *, replan: bool = False) -> Estimate:
    """Run the first applicable stage around the later stages and `method`."""
    if replan:
        # The intervals are corrected once, for the original task.
        return _run_stages(create_plan(task).method, STAGES[1:], task)
    for index, stage in enumerate(stages):
        if stage.is_applicable(task, method):
            return stage.run(task, partial(_run_stages, method, stages[index + 1 :]))
    return method.run(task)


def create_plan(task: Task) -> Plan:
    """Select the method for `task` by the rule in the module's docstring, or raise `SpecError`."""
    applicable_plans: list[Plan] = []
    best_plan = None
    for method in _list_candidate_methods(task):
        if method.is_general and applicable_plans:
            break
        cost = method.estimate_cost(task, best_plan.cost.cost_ns if best_plan else math.inf)
        if isinstance(cost, Unsupported):
            if task.estimator.is_method_automatic:
                continue
            message = f"{method.name} cannot be used, because {cost.reason}. Remove this key."
            raise SpecError(message, *task.key, "method")
        if not task.estimator.is_method_automatic:
            cost.reason = f"the spec requests this method; {cost.reason}"
        applicable_plans.append(Plan(task, method, cost))
        is_fastest = best_plan is None or cost.cost_ns < best_plan.cost.cost_ns
        if is_fastest and fits_in_memory(cost.memory_bytes):
            best_plan = applicable_plans[-1]
    if best_plan is None:
        raise _create_memory_error(min(applicable_plans, key=lambda candidate: candidate.cost.memory_bytes))
    return best_plan


def _list_candidate_methods(task: Task) -> list[Method]:
    """Return the methods that compute the estimator of `task`, or only the one that the spec names."""
    estimator = task.estimator
    methods = {method.name: method for method in METHODS if estimator.type in method.estimator_types}
    if estimator.is_method_automatic:
        return list(methods.values())
    requested_name = estimator.method.lower()
    if requested_name not in methods:
        hint = suggest_name(requested_name, ["auto", *methods])
        raise SpecError(f"{estimator.type} has no method '{estimator.method}'. {hint}", *task.key, "method")
    return [methods[requested_name]]


def _create_memory_error(smallest_plan: Plan) -> SpecError:
    """Describe the memory that the smallest applicable plan lacks, and the changes that would reduce it."""
    task = smallest_plan.task
    estimator = task.estimator
    hints = ["fewer unknowns"]
    if estimator.type == "MCMC":
        hints.append("CM instead of MCMC")
    if estimator.covariance:
        hints.append("`covariance: false`")
    if not estimator.is_method_automatic:
        hints.append("`method: auto`")
    if getattr(estimator, "chains", None):
        hints.append("fewer `chains`")
    if smallest_plan.method.is_general:
        hints.append("a linear model with Gaussian noise and priors, without bounds")
    return SpecError(
        f"for {task.posterior.size:,} unknown elements and {task.posterior.problem.data_count:,} data, the method "
        f"{smallest_plan.method.name} needs {describe_memory_shortage(smallest_plan.cost.memory_bytes)}. "
        f"Use {', or '.join(hints)}.",
        *task.key,
    )
