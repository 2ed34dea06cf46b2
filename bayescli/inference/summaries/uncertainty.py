"""Estimates at a point with a Gaussian uncertainty, which is exact for linear quantities and linearised for others."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from bayescli.core.arrays import Array, Shape, iter_blocks
from bayescli.distributions.noise_sampler import NoiseModel
from bayescli.graph import Node, Program, find_variables, make_constant, make_variable, substitute
from bayescli.graph.derivatives import build_jvps, find_dependents
from bayescli.graph.linear import Gather, concatenate, flatten
from bayescli.inference.summaries.schur_complement import build_conditional_system, compute_explained_variances
from bayescli.inference.task import Task
from bayescli.linalg.jacobian import linearise
from bayescli.linalg.operators import DenseOperator, LinearOperator, SelectionOperator
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.result import Estimate, Marginal
from bayescli.solvers.gaussian.base import GaussianPosterior
from bayescli.solvers.gaussian.selection import Workload, select_exact_or_iterative

if TYPE_CHECKING:
    from bayescli.solvers.gaussian.stochastic_variance import VarianceEstimate

# The key of the concatenated unknowns in a dictionary of covariances. No quantity has this name.
ALL_UNKNOWNS = ""

# Variances get one solve each up to this many elements, or this many nanoseconds in all. Otherwise they are estimated.
_MAX_SMALL_QUANTITY_SIZE = 300
_MAX_EXACT_VARIANCE_NS = 3e9
# The number of elements in a block of those solves.
_SOLVE_BLOCK_SIZE = 2**22
# Nanoseconds. The conditional variances of a field come from an exact solver if one costs less than this.
_MAX_EXACT_SOLVER_NS = 1e10
# From this many small quantities, one dense Jacobian of up to this many entries is cheaper than one for each.
_MIN_JOINED_COUNT = 8
_MAX_JOINED_ENTRIES = 2**25
# A derived quantity beyond this power of two, or its inverse, is rescaled so that its variance stays in range.
_MAX_UNSCALED_EXPONENT = 400
# The predicted nanoseconds for each element of a draw for plots, in addition to the solve.
_NS_PER_DRAWN_ELEMENT = 20
# Predictive intervals under non-Gaussian noise come from about this many simulated data, in this range of draws.
_PREDICTIVE_ELEMENT_COUNT = 2e7
_MIN_PREDICTIVE_DRAW_COUNT = 2000
_MAX_PREDICTIVE_DRAW_COUNT = 100_000


@dataclass
class GaussianUncertainty:
    """The uncertainty of the coordinates: `gaussian`, with every standard deviation multiplied by `factor`."""

    gaussian: GaussianPosterior
    # The linear system whose solution `gaussian` is, if there is one.
    system: LinearGaussianSystem | None = None
    factor: float = 1.0
    # The degrees of freedom with which `factor` was estimated, if it was. The intervals are then Student's.
    dof: int | None = None
    # The stochastic estimates so far, by the name of the quantity and the requested relative error.
    variance_estimates: dict[tuple[str, float], VarianceEstimate] = field(default_factory=dict)

    def compute_variances(
        self, task: Task, name: str, matrix: LinearOperator, shape: Shape, std_error: float, stream_index: int = 0
    ) -> Array:
        """Return the variances of `matrix @ x`, the flattened quantity `name` of this `shape`.

        An undetermined element has an infinite variance. If the variances are estimated, their square roots have the
        relative rms error `std_error`, and the errors for different values of `stream_index` are independent.
        """
        variances = self._compute_unscaled_variances(task, name, matrix, shape, std_error, stream_index)
        if self.factor == 1:
            return variances
        return np.where(np.isinf(variances) | (variances == 0), variances, variances * self.factor**2)

    def compute_covariance(self, matrix: LinearOperator) -> Array:
        """Return the covariance of `matrix @ x`. An undetermined element has infinite variance and NaN covariances."""
        covariance = self.gaussian.compute_covariance(matrix) * self.factor**2
        if self.gaussian.rank < matrix.shape[1]:
            is_undetermined = self.gaussian.find_undetermined(matrix.to_dense())
            covariance[is_undetermined] = np.nan
            covariance[:, is_undetermined] = np.nan
            covariance[is_undetermined, is_undetermined] = np.inf
        return covariance

    def _compute_unscaled_variances(
        self, task: Task, name: str, matrix: LinearOperator, shape: Shape, std_error: float, stream_index: int
    ) -> Array:
        gaussian = self.gaussian
        row_count, size = matrix.shape
        if isinstance(matrix, SelectionOperator) and not np.any(matrix.weights):
            return np.zeros(row_count)
        if isinstance(matrix, SelectionOperator) and gaussian.variances is not None:
            variances = gaussian.variances[matrix.column_index]
            if matrix.has_unit_weights:
                return variances
            return np.where(matrix.weights == 0, 0, variances * np.square(matrix.weights))
        if (
            row_count <= _MAX_SMALL_QUANTITY_SIZE
            or row_count * (gaussian.cost_ns + matrix.cost_ns) < _MAX_EXACT_VARIANCE_NS
        ):
            parts = []
            for span in iter_blocks(row_count, size, _SOLVE_BLOCK_SIZE):
                rows = matrix.to_dense_rows(span)
                parts.append(np.where(gaussian.find_undetermined(rows), np.inf, gaussian.compute_variances(rows)))
            return np.concatenate(parts)
        key = (name, std_error)
        if key not in self.variance_estimates:
            self.variance_estimates[key] = self._estimate_variances(task, name, matrix, shape, std_error, stream_index)
        is_undetermined = matrix.matvec(gaussian.undetermined_mask * task.create_rng("names").uniform(1, 2, size)) != 0
        return np.where(is_undetermined, np.inf, self.variance_estimates[key].variances)

    def _estimate_variances(
        self, task: Task, name: str, matrix: LinearOperator, shape: Shape, std_error: float, stream_index: int
    ) -> VarianceEstimate:
        """Estimate the variances from a reduced grid or a Schur complement if possible, and otherwise from draws."""
        from bayescli.solvers.gaussian.reduced_grid import estimate_variances_on_reduced_grid
        from bayescli.solvers.gaussian.stochastic_variance import VarianceEstimate, VarianceEstimator

        gaussian = self.gaussian
        system = self.system
        progress = task.context.progress
        rng = task.create_rng(f"std {stream_index} of {name}")
        if (
            system
            and isinstance(matrix, SelectionOperator)
            and matrix.has_unit_weights
            and gaussian.rank == system.size
        ):
            if matrix.columns is None:
                reduced_grid_estimate = estimate_variances_on_reduced_grid(system, gaussian, std_error, rng, progress)
                if reduced_grid_estimate:
                    return reduced_grid_estimate
            elif not task.posterior.shifted_names:
                field_system = build_conditional_system(task, system, name)
                if field_system:
                    solver_class = select_exact_or_iterative(
                        field_system, Workload(needs_variances=True), _MAX_EXACT_SOLVER_NS
                    )
                    conditional = GaussianUncertainty(
                        solver_class(field_system, rng, progress).solve(field_system.scales), field_system
                    )
                    identity = SelectionOperator(field_system.size)
                    variances = conditional.compute_variances(task, name, identity, shape, std_error, stream_index)
                    if all(check.passed for check in conditional.gaussian.get_checks()):
                        exact = VarianceEstimate(variances, 0, 0, 0, "an exact solver")
                        estimate = conditional.variance_estimates.get((name, std_error), exact)
                        return replace(
                            estimate, variances=variances + compute_explained_variances(gaussian, matrix.columns)
                        )
        return VarianceEstimator(gaussian, matrix, shape, rng, progress).estimate_variances(std_error)


def summarise_point(
    task: Task,
    point: Array,
    uncertainty: GaussianUncertainty | None,
    scales: Array | None = None,
    skipped_names: Collection[str] = (),
) -> Estimate:
    """Return the estimate of every quantity at the coordinates `point`, without checks.

    `uncertainty` is propagated to all quantities except `skipped_names`, if the estimator asks for it. `scales` are the
    values of the unknown scales, which are treated as certain.
    """
    posterior = task.posterior
    estimator = task.estimator
    estimate = Estimate({}, predictions=compute_predictions(task, point, scales))
    values = evaluate_nodes(task, [quantity.node for quantity in posterior.quantities.values()], point, scales)
    for (name, quantity), value in zip(posterior.quantities.items(), values, strict=True):
        estimate.marginals[name] = Marginal(quantity.mask_missing(value))
    if uncertainty is None or not estimator.requires_uncertainty(posterior.problem.size):
        return estimate
    skipped = set(skipped_names)
    names = [name for name in posterior.quantities if name not in skipped]
    _propagate_uncertainty(task, point, uncertainty, scales, names, estimate)
    if estimator.requires_covariance(posterior.problem.size):
        estimate.covariance = uncertainty.compute_covariance(
            compute_jacobian(task, posterior.unknown_vector, point, scales)
        )
    add_std_error_diagnostics(estimate, [(1.0, uncertainty)], estimator.std_error)
    if uncertainty.gaussian.rank == point.size:
        attach_lazy_draws(task, point, uncertainty, scales, estimate)
    return estimate


def attach_lazy_draws(
    task: Task, point: Array, uncertainty: GaussianUncertainty, scales: Array | None, estimate: Estimate
) -> None:
    """Let `estimate` generate draws for plots on request, from `uncertainty` about `point`."""
    draw_cost_ns = uncertainty.gaussian.cost_ns + _NS_PER_DRAWN_ELEMENT * point.size
    estimate.lazy_draws = (draw_cost_ns, partial(_draw_for_plots, task, point, uncertainty, scales))


def _propagate_uncertainty(
    task: Task,
    point: Array,
    uncertainty: GaussianUncertainty,
    scales: Array | None,
    names: list[str],
    estimate: Estimate,
) -> None:
    """Add the std, the interval and any requested covariance to the marginals `names`, by the delta method."""
    posterior = task.posterior
    order = posterior.problem.order
    nodes = _select_differentiable_quantities(task, names)
    covariance_nodes = {
        name: flatten(node, order) for name, node in nodes.items() if requires_derived_covariance(task, name)
    }
    units = {name: _choose_unit(estimate.marginals[name].value) for name in nodes if name in posterior.problem.derived}
    nodes |= {name: nodes[name] / unit for name, unit in units.items() if unit != 1}
    jacobians = compute_jacobians(task, [*nodes.values(), *covariance_nodes.values()], point, scales)
    critical_value = compute_critical_value(task.estimator.level, uncertainty.dof)
    for name, node in nodes.items():
        quantity = posterior.quantities[name]
        marginal = estimate.marginals[name]
        variances = uncertainty.compute_variances(task, name, jacobians[node], node.shape, task.estimator.std_error)
        marginal.std = quantity.mask_missing(units.get(name, 1) * np.sqrt(variances).reshape(node.shape))
        if name in covariance_nodes:
            covariance = uncertainty.compute_covariance(jacobians[covariance_nodes[name]])
            marginal.covariance = quantity.mask_missing_covariance(covariance, order)
        marginal.lower, marginal.upper = _compute_interval(marginal, critical_value)
        if quantity.noise:
            noise_scales = task.evaluate(quantity.noise.scale, point, scales)
            _add_predictive_noise(task, quantity.noise, noise_scales, marginal, critical_value)


def compute_critical_value(level: float, dof: int | None) -> float:
    """Return the half-width in std of an equal-tailed interval: Student's with `dof`, and otherwise the Gaussian."""
    if dof is None:
        return -NormalDist().inv_cdf((1 - level) / 2)
    from scipy.special import stdtrit

    # Without degrees of freedom the std is infinite, so any positive factor gives the same interval.
    return -float(stdtrit(dof, (1 - level) / 2)) if dof else 1.0


def compute_jacobian(task: Task, node: Node, point: Array, scales: Array | None = None) -> LinearOperator:
    """Return the Jacobian of `node` with respect to the coordinates at `point`, for fixed unknown `scales`."""
    replacements = {} if scales is None else {task.posterior.scale_coordinates.x: make_constant(scales)}
    return linearise(substitute([node], replacements)[0], task.posterior.x, point)[1]


def compute_jacobians(
    task: Task, nodes: Sequence[Node], point: Array, scales: Array | None = None
) -> dict[Node, LinearOperator]:
    """Return the Jacobian of each of `nodes`. Many small ones take one pass, since they may share most of a graph."""
    small_nodes = [
        node for node in dict.fromkeys(nodes) if node.size <= _MAX_SMALL_QUANTITY_SIZE and not _is_selection(node)
    ]
    entry_count = sum(node.size for node in small_nodes) * point.size
    jacobians: dict[Node, LinearOperator] = {}
    if len(small_nodes) >= _MIN_JOINED_COUNT and entry_count <= _MAX_JOINED_ENTRIES:
        rows = compute_jacobian(task, concatenate([flatten(node) for node in small_nodes]), point, scales).to_dense()
        boundaries = np.cumsum([node.size for node in small_nodes[:-1]])
        jacobians = dict(zip(small_nodes, map(DenseOperator, np.split(rows, boundaries)), strict=True))
    return {
        node: jacobians[node] if node in jacobians else compute_jacobian(task, node, point, scales) for node in nodes
    }


def evaluate_nodes(task: Task, nodes: Sequence[Node], point: Array, scales: Array | None = None) -> list[Array]:
    """Return the value of each of `nodes`, and compute their common subexpressions once."""
    program = Program([task.posterior.x, task.posterior.scale_coordinates.x], nodes)
    return [np.asarray(value) for value in program(point, np.zeros(0) if scales is None else scales)]


def compute_predictions(task: Task, point: Array, scales: Array | None = None) -> list[Array]:
    """Return the noise-free prediction of each observation at `point`."""
    return [
        prediction.mask_missing(task.evaluate(prediction.node, point, scales))
        for prediction in task.posterior.predictions
    ]


def requires_derived_covariance(task: Task, name: str) -> bool:
    """Return whether `name` is a derived array whose covariance is written."""
    node = task.posterior.quantities[name].node
    return name in task.posterior.problem.derived and node.ndim > 0 and task.estimator.requires_covariance(node.size)


def add_std_error_diagnostics(
    estimate: Estimate, weighted_uncertainties: Sequence[tuple[float, GaussianUncertainty]], std_error: float
) -> None:
    """Add the errors of each std that is a weighted average of stochastic estimates with the target `std_error`."""
    errors_by_name: dict[str, dict[str, Any]] = {}
    for name in estimate.marginals:
        parts = [
            (weight, uncertainty.variance_estimates[name, std_error])
            for weight, uncertainty in weighted_uncertainties
            if (name, std_error) in uncertainty.variance_estimates
        ]
        if not parts:
            continue
        weighted_errors = [(weight * part.rms_error, weight * part.max_local_error) for weight, part in parts]
        rms_error, worst_error = np.linalg.norm(weighted_errors, axis=0)
        solve_count = sum(part.solve_count for _, part in parts)
        _, first_part = parts[0]
        errors_by_name[name] = {
            "rms": rms_error,
            "worst_region": worst_error,
            "by": first_part.technique,
            "solves": solve_count,
        }
    if errors_by_name:
        estimate.diagnostics["std_error"] = max(errors["rms"] for errors in errors_by_name.values())
        estimate.diagnostics["std_errors"] = errors_by_name


def _is_selection(node: Node) -> bool:
    while isinstance(node.op, Gather):
        node = node.args[0]
    return node.op is None


def _select_differentiable_quantities(task: Task, names: Sequence[str]) -> dict[str, Node]:
    """Return the node of each quantity in `names` that the delta method applies to.

    That excludes functions of only the fixed scales, and counts or indicators, which are uncertain but have zero
    gradient.
    """
    coordinates = task.posterior.x
    nodes = [task.posterior.quantities[name].node for name in names]
    coordinate_dependents = find_dependents(nodes, coordinates)
    scale_dependents = find_dependents(nodes, task.posterior.scale_coordinates.x)
    tangents = build_jvps(nodes, {coordinates: make_variable(coordinates.shape)})
    selected = {}
    for name, node, tangent in zip(names, nodes, tangents, strict=True):
        has_gradient = node in coordinate_dependents and tangent.value is None
        is_constant = node not in coordinate_dependents and node not in scale_dependents
        if has_gradient or is_constant:
            selected[name] = node
    return selected


def _choose_unit(values: Array) -> float:
    """Return 1, or the largest of `values` in magnitude if its square would overflow or underflow."""
    largest = float(np.max(abs(values), initial=0, where=np.isfinite(values)))
    return largest if abs(np.frexp(largest)[1]) > _MAX_UNSCALED_EXPONENT and largest > sys.float_info.min else 1


def _draw_for_plots(
    task: Task, point: Array, uncertainty: GaussianUncertainty, scales: Array | None, count: int
) -> dict[str, Array]:
    """Return approximate draws of the uncertain unknowns, shaped like one chain of `count` draws."""
    posterior = task.posterior
    points = (
        point
        + uncertainty.factor * uncertainty.gaussian.draw_approximate_deviations(task.create_rng("plots"), count)[None]
    )
    nodes = {name: posterior.quantities[name].node for name in posterior.problem.unknowns}
    return {
        name: task.evaluate(node, points, scales) for name, node in nodes.items() if posterior.x in find_variables(node)
    }


def _compute_interval(
    marginal: Marginal, critical_value: float, is_multiplicative: bool = False
) -> tuple[Array, Array]:
    """Return an interval that is symmetric about the value, or about its logarithm if `is_multiplicative`."""
    value = marginal.value
    half_width = critical_value * np.asarray(marginal.std)
    if is_multiplicative:
        return value * np.exp(-half_width / value), value * np.exp(half_width / value)
    return value - half_width, value + half_width


def _add_predictive_noise(
    task: Task, noise: NoiseModel, noise_scales: Array, marginal: Marginal, critical_value: float
) -> None:
    """Widen `marginal`, that of a noise-free prediction, into the predictive distribution of a new measurement."""
    scale_factor, sampler = noise.resolve_auto_values(task.context.tuned_values)
    noise_scales = scale_factor * noise_scales
    shape = marginal.value.shape
    centres = marginal.value.ravel(noise.order)
    centre_stds = np.asarray(marginal.std).ravel(noise.order)
    noise_stds = sampler.compute_stds(centres, noise_scales)
    marginal.std = np.hypot(centre_stds, noise_stds).reshape(shape, order=noise.order)
    if marginal.covariance is not None:
        indices = np.arange(noise_stds.size).reshape(shape, order=noise.order).ravel(task.posterior.problem.order)
        marginal.covariance = marginal.covariance + sampler.build_covariance(noise_stds)[np.ix_(indices, indices)]
    if sampler.is_gaussian:
        marginal.lower, marginal.upper = _compute_interval(marginal, critical_value, sampler.is_multiplicative)
        return
    rng = task.create_rng("new noise")
    level = task.estimator.level
    draw_count = int(
        np.clip(_PREDICTIVE_ELEMENT_COUNT / noise_stds.size, _MIN_PREDICTIVE_DRAW_COUNT, _MAX_PREDICTIVE_DRAW_COUNT)
    )
    parts = []
    for span in iter_blocks(noise_stds.size, draw_count):
        drawn_centres = sampler.clip_centres(centres[span] + centre_stds[span] * rng.standard_normal((draw_count, 1)))
        block_scales = np.broadcast_to(noise_scales, noise_stds.shape)[span]
        data = sampler.select_data(span).draw_data(drawn_centres, block_scales, rng)
        parts.append(np.quantile(data, [(1 - level) / 2, (1 + level) / 2], axis=0))
    lower, upper = np.hstack(parts)
    marginal.lower = lower.reshape(shape)
    marginal.upper = upper.reshape(shape)
