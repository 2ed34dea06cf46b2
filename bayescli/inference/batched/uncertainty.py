"""The estimates of a batch of problems from their modes, with uncertainties that are propagated by linearisation."""

from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph import Node, Program, build_jvp, find_variables, make_variable
from bayescli.graph.linear import flatten
from bayescli.inference.batched.base import BatchSolution, evaluate_in_blocks, evaluate_outputs
from bayescli.inference.batched.descent import INACCURATE_LOG_WIDTH_RATIO, BatchModes
from bayescli.inference.corrections.profile_quantities import has_zero_derivative
from bayescli.inference.summaries.intervals import IntervalMethod
from bayescli.inference.summaries.uncertainty import compute_critical_value, requires_derived_covariance
from bayescli.inference.task import Task
from bayescli.posterior.posterior import Posterior
from bayescli.problem import ProblemStack
from bayescli.result import Estimate, Marginal, NoteCode


@dataclass(frozen=True)
class EstimatedNoise:
    """The noise scale of each problem under `std: auto`, and the degrees of freedom from which it is estimated."""

    scales: Array
    dofs: Array


class _BatchLinearisation:
    """Evaluates expressions, and their derivatives along the axes of the Laplace approximation, at `modes`.

    With `holds_bounds`, the elements that are on a bound are constant. Otherwise such a mode has NaN derivatives.
    """

    def __init__(self, stack: ProblemStack, posterior: Posterior, modes: BatchModes, holds_bounds: bool) -> None:
        self._x = posterior.x
        self._row = stack.row
        self._direction = make_variable(posterior.x.shape)
        self._points = modes.points[:, :-1]
        self._rows = modes.points[:, -1]
        if holds_bounds:
            self._axes = (
                np.where((self._points <= posterior.lower) | (self._points >= posterior.upper), 0, 1)[:, None]
                * modes.axes
            )
        else:
            self._axes = np.where(modes.is_on_bound[:, None, None], np.nan, modes.axes)

    def evaluate(self, *nodes: Node) -> list[Array]:
        """Return the values of `nodes`, with the problems on the first axis."""
        return evaluate_in_blocks(Program([self._x, self._row], nodes), self._points, self._rows)

    def is_piecewise_constant(self, node: Node) -> bool:
        """Return whether `node` depends on the unknowns, but has a derivative of 0 everywhere."""
        return self._x in find_variables(node) and has_zero_derivative(node, self._x)

    def compute_factors(self, node: Node) -> Array:
        """Return the change in `node` along each axis, shaped (problem, axis, ...)."""
        program = Program([self._x, self._row, self._direction], [build_jvp(node, self._x, self._direction)])
        return evaluate_in_blocks(program, self._points[:, None], self._rows[:, None], self._axes)[0]

    def compute_covariances(self, vector: Node) -> Array:
        """Return the covariance matrix of `vector` for each problem."""
        factors = self.compute_factors(vector)
        return factors.mT @ factors


def summarise_modes(
    stack: ProblemStack, task: Task, posterior: Posterior, modes: BatchModes, noise: EstimatedNoise | None
) -> BatchSolution:
    """Return the estimates at `modes`, with the uncorrected uncertainties that `task` requests."""
    problem = stack.problem
    rows = modes.points[:, -1].astype(int)
    linearisation = _BatchLinearisation(stack, posterior, modes, task.estimator.corrects_intervals)
    unknown_values = linearisation.evaluate(*(posterior.quantities[name].node for name in problem.unknowns))
    values, predictions = evaluate_outputs(stack, rows, dict(zip(problem.unknowns, unknown_values, strict=True)))
    estimate = Estimate({name: Marginal(value) for name, value in values.items()}, predictions=predictions)
    estimate.diagnostics = {"method": "gauss_newton", "reason": "the problems are solved together in one batch"}
    solution = BatchSolution(rows, estimate, modes.is_regular.copy(), np.full(len(rows), IntervalMethod.NONE, object))
    for name, value in values.items():
        if posterior.quantities[name].missing_mask is None:
            solution.is_reliable &= np.isfinite(value).reshape(len(value), -1).all(axis=1)
    if not task.estimator.requires_uncertainty(problem.size):
        return solution
    _add_uncertainties(task, posterior, linearisation, noise, estimate)
    solution.interval_methods[:] = IntervalMethod.GAUSSIAN
    if task.estimator.corrects_intervals:
        return solution
    solution.interval_methods[modes.is_on_bound] = IntervalMethod.NONE
    solution.notes[NoteCode.NO_STD] = modes.is_on_bound
    is_inaccurate = modes.log_width_ratios > INACCURATE_LOG_WIDTH_RATIO
    solution.notes[NoteCode.LAPLACE_INACCURATE] = is_inaccurate & ~modes.is_on_bound
    return solution


def _add_uncertainties(
    task: Task,
    posterior: Posterior,
    linearisation: _BatchLinearisation,
    noise: EstimatedNoise | None,
    estimate: Estimate,
) -> None:
    """Add the stds, the intervals and any requested covariance matrices to `estimate`."""
    order = posterior.problem.order
    critical_values = compute_critical_values(task.estimator.level, noise)
    for name, quantity in posterior.quantities.items():
        node = quantity.node
        if linearisation.is_piecewise_constant(node):
            continue
        marginal = estimate.marginals[name]
        variances = np.square(linearisation.compute_factors(node)).sum(axis=1)
        if quantity.noise:
            # A prediction of new data includes their noise.
            (scales,) = linearisation.evaluate(flatten(quantity.noise.scale))
            if noise:
                scales = scales * noise.scales[:, None]
            noise_stds = quantity.noise.sampler.compute_stds(marginal.value[0].ravel(), scales)
            variances += (noise_stds**2).reshape(-1, *node.shape, order=quantity.noise.order)
        marginal.std = quantity.mask_missing(np.sqrt(variances))
        half_widths = (critical_values * marginal.std.T).T
        marginal.lower = marginal.value - half_widths
        marginal.upper = marginal.value + half_widths
        if requires_derived_covariance(task, name):
            marginal.covariance = linearisation.compute_covariances(flatten(node, order))
            # This view of the diagonals is overwritten, so that they include any noise.
            diagonals = np.einsum("pii->pi", marginal.covariance)
            diagonals[:] = variances.reshape(len(variances), -1, order=order)
    if task.estimator.requires_covariance(posterior.problem.size):
        estimate.covariance = linearisation.compute_covariances(posterior.unknown_vector)


def compute_critical_values(level: float, noise: EstimatedNoise | None) -> Array:
    """Return the half-width of the interval in stds: Student's for each problem, or one Gaussian value for all."""
    if noise is None:
        return np.array([compute_critical_value(level, None)])
    dofs, indices = np.unique(np.maximum(noise.dofs, 0), return_inverse=True)
    return np.array([compute_critical_value(level, dof) for dof in dofs.tolist()])[indices]
