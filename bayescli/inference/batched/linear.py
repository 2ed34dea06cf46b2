"""Linear-Gaussian problems that differ only in their data and means, and so share one factorisation.

They have the same posterior covariance C. The mean of each is one Newton step from that of a solved problem:
mean = solved mean + C @ (solved gradient - gradient), with both gradients taken at the solved mean.
"""

from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.distributions.terms import GaussianTerm, Term
from bayescli.graph import Node, build_gradient, compute_max_degree, make_variable
from bayescli.graph.derivatives import build_jvps
from bayescli.graph.linear import concatenate, flatten
from bayescli.inference.batched.base import BatchSolution, count_data, depends_on_row, evaluate_outputs, evaluate_rows
from bayescli.inference.closed_form.estimate import get_gaussian_posterior
from bayescli.inference.planner import Plan
from bayescli.inference.summaries.uncertainty import compute_jacobian
from bayescli.inference.task import Task
from bayescli.posterior.objective import build_energy
from bayescli.problem import Problem, ProblemStack
from bayescli.result import Estimate, Marginal
from bayescli.solvers.gaussian.base import GaussianPosterior
from bayescli.solvers.gaussian.selection import GAUSSIAN_SOLVERS

# The gradient of a term needs its whitening, which may store at most this many numbers.
MAX_WHITENING_ELEMENTS = 1e8


def solve_batch(
    stack: ProblemStack, rows: Array, plan: Plan, pilot_row: int, pilot_estimate: Estimate
) -> BatchSolution | None:
    """Solve those of `rows` that have no missing data, or return None if the problems cannot share a factorisation.

    `pilot_estimate` is the estimate that `plan` gave for the problem `pilot_row`.
    """
    problem = stack.problem
    task = plan.task
    if plan.method.name not in GAUSSIAN_SOLVERS or task.hyperparameters or task.estimator.type == "MCMC":
        return None
    gradient = _build_varying_gradient(stack, task)
    if gradient is None or count_data(stack, np.array([pilot_row]))[0] < problem.data_count:
        return None
    rows = rows[count_data(stack, rows) == problem.data_count]
    if not len(rows):
        return None

    pilot_means = {name: pilot_estimate.marginals[name].value for name in problem.unknowns}
    repeated_means = {name: np.broadcast_to(mean, (len(rows) + 1, *mean.shape)) for name, mean in pilot_means.items()}
    (gradients,) = evaluate_rows(stack, [gradient], np.append(pilot_row, rows), repeated_means)
    right_hand_sides = gradients[0] - gradients[1:]
    is_reliable = np.isfinite(right_hand_sides).all(axis=1)
    right_hand_sides[~is_reliable] = 0
    gaussian = get_gaussian_posterior(task, plan.method.name)
    means = _add_steps(problem, pilot_means, _compute_newton_steps(task, gaussian, right_hand_sides))
    is_reliable &= all(check.passed for check in [*pilot_estimate.checks, *gaussian.get_checks()])

    quantities, predictions = evaluate_outputs(stack, rows, means)
    marginals = {name: _recentre(pilot_estimate.marginals[name], values) for name, values in quantities.items()}
    diagnostics = {"method": plan.method.name, "reason": "the problems share one factorisation"}
    estimate = replace(pilot_estimate, marginals=marginals, predictions=predictions, diagnostics=diagnostics)
    solution = BatchSolution(
        rows, estimate, is_reliable, np.full(len(rows), pilot_estimate.diagnostics["interval"], object)
    )
    if "chi_squared" in pilot_estimate.diagnostics:
        chi_squared = 2 * build_energy([observation.term for observation in problem.observations])
        (misfits,) = evaluate_rows(stack, [chi_squared], rows, means)
        solution.check_fit(misfits, pilot_estimate.diagnostics["chi_squared_expected"])
    solution.check_autocorrelation(stack, task, pilot_estimate.diagnostics.get("dofs", 0) / max(problem.data_count, 1))
    return solution


def _build_varying_gradient(stack: ProblemStack, task: Task) -> Node | None:
    """Return the gradient of the terms that differ between problems, or None unless all uncertainties are the same."""
    problem = stack.problem
    terms = [observation.term for observation in problem.observations] if task.estimator.type == "ML" else problem.terms
    varying_terms = [term for term in terms if depends_on_row(stack, *term.nodes)]
    if not all(map(_is_fixed_gaussian, varying_terms)):
        return None
    unknown_nodes = [unknown.node for unknown in problem.unknowns.values()]
    gradient = concatenate(
        [flatten(build_gradient(build_energy(varying_terms), node), problem.order) for node in unknown_nodes]
    )
    quantities = problem.quantities.values()
    quantity_nodes = [quantity.node for quantity in quantities]
    # The Hessian and the Jacobians of the reported quantities must be the same for all problems.
    derivatives = build_jvps([gradient, *quantity_nodes], {node: make_variable(node.shape) for node in unknown_nodes})
    if compute_max_degree(quantity_nodes, unknown_nodes) > 1 or depends_on_row(stack, *derivatives):
        return None
    if any(quantity.noise and quantity.noise.scale.value is None for quantity in quantities):
        return None
    return gradient


def _is_fixed_gaussian(term: Term) -> bool:
    """Return whether `term` is a Gaussian with a known covariance that can be whitened accurately and cheaply."""
    if not isinstance(term, GaussianTerm) or term.hyperparameters or not term.covariance.can_whiten:
        return False
    return not term.covariance.is_ill_conditioned and term.covariance.whitening_element_count <= MAX_WHITENING_ELEMENTS


def _compute_newton_steps(task: Task, gaussian: GaussianPosterior, right_hand_sides: Array) -> Array:
    """Multiply each row of `right_hand_sides` by the posterior covariance of the unknowns as they are declared."""
    jacobian = compute_jacobian(task, task.posterior.unknown_vector, gaussian.mean)
    spans = iter_blocks(*right_hand_sides.shape)
    return np.concatenate(
        [jacobian.matvec(gaussian.apply_covariance(jacobian.rmatvec(right_hand_sides[span]))) for span in spans]
    )


def _add_steps(problem: Problem, means: dict[str, Array], steps: Array) -> dict[str, Array]:
    """Return `means` plus `steps`, whose rows hold the elements of all unknowns."""
    boundaries = np.cumsum([unknown.node.size for unknown in problem.unknowns.values()])[:-1]
    return {
        name: mean + step.reshape(-1, *mean.shape, order=problem.order)
        for (name, mean), step in zip(means.items(), np.split(steps, boundaries, axis=1), strict=True)
    }


def _recentre(marginal: Marginal, values: Array) -> Marginal:
    """Return `marginal` with the same uncertainty about each of `values`."""
    if marginal.lower is None or marginal.upper is None:
        return Marginal(values)
    half_width = marginal.upper - marginal.value
    return replace(marginal, value=values, lower=values - half_width, upper=values + half_width)
