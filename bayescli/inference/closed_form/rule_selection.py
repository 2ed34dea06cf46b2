"""The choice of the rule that integrates over the hyperparameters, and of the nodes at which a mixture is evaluated."""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.inference.closed_form.hyperparameter_density import HyperparameterDensity
from bayescli.inference.closed_form.importance_rule import BATCH_SIZE, ImportanceRule
from bayescli.inference.closed_form.laplace_rule import LaplaceRule
from bayescli.inference.closed_form.quadrature import (
    MAX_COARSE_ERROR,
    NO_CONVERGENCE_MESSAGE,
    Lattice,
    QuadratureRule,
    compute_variance_distances,
)
from bayescli.inference.task import Task

_MAX_LATTICE_DIMENSION = 3
# The predicted number of nodes along each axis of a lattice, and of batches in importance sampling.
_NODES_PER_AXIS = 10
_PREDICTED_BATCH_COUNT = 5
# Nanoseconds. A lattice or importance sampling that is predicted to cost more is used only if the Laplace rule fails.
_MAX_PREFERRED_COST_NS = 1e9
# The Laplace rule is not tried at the tuned values if another maximum is within this energy of theirs.
_MIN_SECOND_MAXIMUM_EXCESS = 15

# The spacing of the nodes in std. It is fine for cheap solves of a task that `requires_lattice`, in up to two and
# in three dimensions; medium for other cheap solves; and coarse for expensive ones.
_FINE_SPACING = 0.6
_FINE_SPACING_3D = 0.8
_MEDIUM_SPACING = 1.0
_COARSE_SPACING = 1.3
# The std that the spacing refers to is at most this, in log units, since a plateau ends within about one unit.
_MAX_FINE_STD = 1
_MAX_STD = 0.65
# The increase in energy that the lattice covers, for a fine one and otherwise. The second omits a mass of about 4e-4,
# and is raised so that this is the given fraction of the mass outside an interval.
_WIDE_ENERGY_RANGE = 14
_NARROW_ENERGY_RANGE = 8
_REFERENCE_TAIL_MASS = 0.05
# The error of the lattice of every other node in std, below which a fine and a medium lattice are not refined.
_FINE_TARGET_ERROR = 0.02
_MEDIUM_TARGET_ERROR = 0.25
# The factor by which a refinement multiplies the spacing of a fine lattice, and that of any other.
_FINE_REFINEMENT = 0.5
_REFINEMENT = 0.65
# There are at most this many lattices, and none is refined if it has more than this many nodes.
_MAX_LATTICE_COUNT = 3
_MAX_REFINED_NODE_COUNT = 4000

# Beyond this product of nodes and elements, a mixture uses only the coarse lattice, if that has converged.
_MAX_FULL_MIXTURE_SIZE = 2e5
# A mixture omits the nodes that have this fraction of the variance in all, relative to the mass outside an interval.
_OMITTED_FRACTION = 2e-3
# A mixture is resampled to this product of nodes and elements, and to this many nanoseconds for its variances, but to
# no fewer than this many nodes. So many give a std to about 2%.
_MAX_MIXTURE_SIZE = 2e6
_MAX_MIXTURE_COST_NS = 3e9
_MIN_COMPONENT_COUNT = 48
# Unless it `requires_lattice`, a mixture has no more solves than this, which give a std to about 0.5%.
_MAX_COMPONENT_COUNT = 500
# The limit for three unknowns of which one is a length, whose lattice has several thousand nodes.
_MAX_KERNEL_COMPONENT_COUNT = 1000
# The nanoseconds that a covariance matrix costs for each of its entries at each node.
_NS_PER_COVARIANCE_ENTRY = 20


def build_tuned_laplace_rule(task: Task, density: HyperparameterDensity) -> LaplaceRule | None:
    """Return the untested Laplace rule at the tuned values, or None unless they are the only maximum."""
    marginal_posterior = density.marginal_posterior
    best, *others = marginal_posterior.maxima
    if best.unbounded_directions.any() or any(
        other.value < best.value + _MIN_SECOND_MAXIMUM_EXCESS for other in others
    ):
        return None
    return _build_laplace_rule(task, density, np.zeros(density.dimension), density.compute_tuned_hessian())


def select_rule(
    task: Task, density: HyperparameterDensity, tuned_rule: LaplaceRule | None, budget_ns: float
) -> QuadratureRule | None:
    """Return an accurate rule, or None if that is predicted to cost more than `budget_ns`.

    `tuned_rule` is the result of `build_tuned_laplace_rule`.
    """
    model = density.model
    has_lattice = density.dimension <= _MAX_LATTICE_DIMENSION
    solve_count = _NODES_PER_AXIS**density.solved_dimension if has_lattice else _PREDICTED_BATCH_COUNT * BATCH_SIZE
    component_cost_ns = _estimate_component_cost(task, density)
    cost_ns = solve_count * model.solve_cost.cost_ns
    is_cheap = cost_ns + solve_count * component_cost_ns < _MAX_PREFERRED_COST_NS and not model.is_stochastic
    if not (is_cheap or requires_lattice(task, density)):
        if tuned_rule and tuned_rule.correct_skew():
            return tuned_rule
        if cost_ns + min(solve_count, _MIN_COMPONENT_COUNT) * component_cost_ns > budget_ns:
            return None
    if not density.modes:
        message = "the density is zero at every value of the scales that was tried. Give each scale a `start`."
        raise SpecError(message, "unknowns")
    if not (is_cheap or requires_lattice(task, density)) and len(density.modes) == 1:
        rule = _build_laplace_rule(task, density, density.modes[0].point, density.modes[0].hessian)
        if rule and rule.correct_skew():
            return rule
    if has_lattice:
        lattice = _build_lattice(task, density, is_cheap or model.is_cheap)
        # A ridge that bends can be too narrow for the axes of a lattice.
        if lattice.explain_failure() != NO_CONVERGENCE_MESSAGE or not model.is_cheap:
            return lattice
    return ImportanceRule(density, task.create_rng("hyperparameters"))


def requires_lattice(task: Task, density: HyperparameterDensity) -> bool:
    """Return whether all hyperparameters are unknowns whose means are the estimate, and so deserve any cost."""
    return task.estimator.type != "MAP" and not density.model.auto_hyperparameters


def select_components(task: Task, density: HyperparameterDensity, rule: QuadratureRule) -> tuple[Array, Array]:
    """Return the points and the weights of an affordable mixture that stands for `rule`."""
    if isinstance(rule, LaplaceRule):
        return rule.points[rule.weights > 0], rule.weights[rule.weights > 0]
    size = task.reported_size
    # In a large problem the scales are narrow and nearly Gaussian, so every other node is sufficient.
    weights = rule.get_coarse_weights() if len(rule.points) * size > _MAX_FULL_MIXTURE_SIZE else rule.weights
    scores = weights * (1 + np.exp(2 * compute_variance_distances(density, rule.points)))
    scores /= scores.sum()
    order = np.argsort(scores)
    is_omitted = np.cumsum(scores[order]) < _OMITTED_FRACTION * (1 - task.estimator.level)
    indices = np.sort(order[~is_omitted])
    points = rule.points[indices]
    weights = weights[indices]
    max_count = _MAX_MIXTURE_SIZE / size
    affordable_count = _MAX_MIXTURE_COST_NS / _estimate_component_cost(task, density)
    if not requires_lattice(task, density):
        affordable_count = min(affordable_count, _MAX_COMPONENT_COUNT)
    elif density.dimension >= _MAX_LATTICE_DIMENSION and density.model.is_length.any():
        affordable_count = min(affordable_count, _MAX_KERNEL_COMPONENT_COUNT)
    if len(density.group_by_solve(points)) > affordable_count:
        max_count = min(max_count, affordable_count)
    weights = weights * _resample(scores[indices], int(max(max_count, _MIN_COMPONENT_COUNT)))
    return points[weights > 0], weights[weights > 0] / weights.sum()


def _resample(scores: Array, count: int) -> Array:
    """Return a factor for the weight of each node that is 0 for all but `count` (Fearnhead and Clifford, 2003).

    The nodes of high `scores` keep their weights, and the others are selected at equal steps of their cumulative score.
    """
    if scores.size <= count:
        return np.ones(scores.size)
    descending = np.sort(scores)[::-1]
    thresholds = np.cumsum(descending[::-1])[::-1][:count] / (count - np.arange(count))
    probabilities = np.minimum(scores / thresholds[np.argmax(descending[:count] <= thresholds)], 1)
    is_certain = probabilities == 1
    is_selected = np.diff(np.floor(0.5 + np.cumsum(np.where(is_certain, 0, probabilities))), prepend=0) > 0
    return (is_certain | is_selected) / probabilities


def _estimate_component_cost(task: Task, density: HyperparameterDensity) -> float:
    """Return the nanoseconds that the variances and the covariance of one conditional posterior take."""
    model = density.model
    size = task.posterior.problem.size
    covariance_cost_ns = _NS_PER_COVARIANCE_ENTRY * size**2 if task.estimator.requires_covariance(size) else 0
    return model.solve_cost.cost_ns + model.variance_cost_ns + covariance_cost_ns


def _build_laplace_rule(
    task: Task, density: HyperparameterDensity, centre: Array, hessian: Array
) -> LaplaceRule | None:
    if not (np.isfinite(hessian).all() and np.linalg.eigvalsh(hessian)[0] > 1):
        return None
    return LaplaceRule(density, centre, hessian, task.create_rng("hyperparameters"))


def _build_lattice(task: Task, density: HyperparameterDensity, is_cheap: bool) -> Lattice:
    """Return the first of a few ever finer lattices that has converged, or else the last."""
    spacing = _MEDIUM_SPACING if is_cheap else _COARSE_SPACING
    target_error = (
        _MEDIUM_TARGET_ERROR if is_cheap and density.solved_dimension < _MAX_LATTICE_DIMENSION else MAX_COARSE_ERROR
    )
    refinement = _REFINEMENT
    max_std = _MAX_STD
    energy_range = _NARROW_ENERGY_RANGE + max(np.log(_REFERENCE_TAIL_MASS / (1 - task.estimator.level)), 0)
    if is_cheap and requires_lattice(task, density):
        spacing = _FINE_SPACING if density.dimension < _MAX_LATTICE_DIMENSION else _FINE_SPACING_3D
        target_error = _FINE_TARGET_ERROR
        max_std = _MAX_FINE_STD
        refinement = _FINE_REFINEMENT
        energy_range = max(energy_range, _WIDE_ENERGY_RANGE)
    lattice = Lattice(density, spacing, max_std, energy_range)
    for _ in range(_MAX_LATTICE_COUNT - 1):
        can_refine = lattice.is_complete and len(lattice.points) <= _MAX_REFINED_NODE_COUNT
        if lattice.coarse_error < target_error or not can_refine:
            break
        spacing *= refinement
        lattice = Lattice(density, spacing, max_std, energy_range)
    return lattice
