"""The uncertainty of nonlinear quantities under the MAP of a linear-Gaussian problem, from exact draws."""

import math

import numpy as np

from bayescli.inference.base import SolveFunction
from bayescli.inference.closed_form.estimate import get_gaussian_posterior
from bayescli.inference.corrections import gaussian_test
from bayescli.inference.memory import MAX_CORRECTION_VALUE_COUNT
from bayescli.inference.methods import ClosedFormMethod
from bayescli.inference.summaries.intervals import compute_correction_budget
from bayescli.inference.task import Task
from bayescli.result import Estimate
from bayescli.solvers.gaussian.base import GaussianPosterior, Unsupported

# The cost in nanoseconds of one coordinate of a draw, in addition to the solve.
_COORDINATE_COST_NS = 25
# The number of independent draws in a default CM, and the cost in nanoseconds of the diagnostics of each value.
_CM_DRAW_COUNT = 1500
_DIAGNOSTICS_COST_NS = 300


def correct_nonlinear_quantities(task: Task, estimate: Estimate, names: list[str], solve: SolveFunction) -> None:
    """Keep the linearised uncertainty of the quantities `names` where it passes a test, and otherwise take CM's."""
    method = ClosedFormMethod(estimate.diagnostics["method"])
    cost = method.estimate_cost(task, math.inf)
    assert not isinstance(cost, Unsupported)
    budget_ns = compute_correction_budget(task, cost.cost_ns)
    # With hyperparameters, the exact posterior is a mixture of Gaussians, which only CM draws from.
    if task.hyperparameters:
        draw_cost_ns = estimate.lazy_draws[0] if estimate.lazy_draws else math.inf
    else:
        gaussian = get_gaussian_posterior(task, method.name)
        draw_cost_ns = gaussian.cost_ns + _COORDINATE_COST_NS * gaussian.mean.size
        names = _find_inaccurate_names(task, estimate, names, gaussian, draw_cost_ns, budget_ns)
    if not names:
        return
    from bayescli.inference.corrections.chains import correct_by_sampling

    size = sum(task.posterior.quantities[name].node.size for name in names)
    draw_cost_ns += gaussian_test.estimate_quantity_cost(task, names) + _DIAGNOSTICS_COST_NS * size
    cause = "linearisation was not shown to be accurate"
    correct_by_sampling(task, estimate, names, solve, _CM_DRAW_COUNT * draw_cost_ns, budget_ns, cause)


def _find_inaccurate_names(
    task: Task, estimate: Estimate, names: list[str], gaussian: GaussianPosterior, draw_cost_ns: float, budget_ns: float
) -> list[str]:
    """Return those of `names` whose linearisation does not pass its test against draws of `gaussian`."""
    tested_names = gaussian_test.list_testable_names(task, estimate, names)
    if not tested_names:
        return names
    draw_cost_ns += gaussian_test.estimate_quantity_cost(task, tested_names)
    value_count = gaussian.mean.size + sum(task.posterior.quantities[name].node.size for name in tested_names)
    max_count = min(
        budget_ns / draw_cost_ns, MAX_CORRECTION_VALUE_COUNT / value_count, gaussian_test.MAX_TEST_DRAW_COUNT
    )
    if max_count < gaussian_test.MIN_TEST_DRAW_COUNT:
        return names
    test = gaussian_test.GaussianTest(task, estimate, tested_names, gaussian.mean)
    rng = task.create_rng("linearisation test")
    count = int(min(gaussian_test.TEST_GROWTH * gaussian_test.choose_first_draw_count(draw_cost_ns), max_count))
    points = np.zeros((0, gaussian.mean.size))
    while True:
        points = np.vstack([points, gaussian.draw(rng, count - len(points))])
        weights = np.full(count, 1 / count)
        verdict = test.run(points, weights, weights)
        if not verdict.is_undecided or 2 * count > max_count:
            return [name for name in names if name in verdict.rejected_names or name not in tested_names]
        count = int(min(gaussian_test.TEST_GROWTH * count, max_count))
