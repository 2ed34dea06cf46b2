"""The test of each quantity's Gaussian std and interval against weighted draws of the exact posterior."""

from typing import NamedTuple

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.diagnostics.importance import compute_weighted_moments, measure_gaussian_error
from bayescli.graph import Program, find_variables
from bayescli.graph.linear import flatten
from bayescli.inference.summaries.uncertainty import compute_jacobians
from bayescli.inference.task import Task
from bayescli.result import Estimate

# The number of values that are processed at a time, and the cost of testing or summarising one in nanoseconds.
BLOCK_SIZE = 2**16
VALUE_COST_NS = 100
# The first test has as many draws as this cost in nanoseconds allows, within this range of counts.
_FIRST_TEST_COST_NS = 4e6
MIN_TEST_DRAW_COUNT = 64
_MAX_FIRST_DRAW_COUNT = 1024
# An undecided test is repeated with this many times the draws, up to this count.
TEST_GROWTH = 4
MAX_TEST_DRAW_COUNT = 8192
# A quantity may be undefined at draws with this total weight, which moves no interval appreciably.
MAX_UNDEFINED_WEIGHT = 1e-3


class Verdict(NamedTuple):
    """The quantities that did not pass, and whether more draws might let one of them pass."""

    rejected_names: list[str]
    is_undecided: bool


def choose_first_draw_count(draw_cost_ns: float) -> int:
    """Return the even number of draws for the first test."""
    return 2 * int(np.clip(_FIRST_TEST_COST_NS / draw_cost_ns, MIN_TEST_DRAW_COUNT, _MAX_FIRST_DRAW_COUNT) / 2)


def list_testable_names(task: Task, estimate: Estimate, names: list[str]) -> list[str]:
    """Return those of `names` that have a Gaussian interval, and no new noise whose scale is uncertain."""
    noise_models = {name: task.posterior.quantities[name].noise for name in names}
    return [
        name
        for name, noise in noise_models.items()
        if estimate.marginals[name].lower is not None and not (noise and find_variables(noise.scale))
    ]


def estimate_quantity_cost(task: Task, names: list[str]) -> float:
    """Return the nanoseconds that it takes to evaluate and to test or summarise the quantities `names` at one draw."""
    posterior = task.posterior
    nodes = [posterior.quantities[name].node for name in names]
    program = Program([posterior.x, posterior.scale_coordinates.x], [posterior.x, *nodes])
    return program.cost_ns + VALUE_COST_NS * sum(node.size for node in nodes)


class GaussianTest:
    """Compares the marginals `names` of `estimate`, which are linearised at the coordinates `point`, with draws.

    A prediction of new data is tested without its noise, which its interval includes exactly.
    """

    def __init__(self, task: Task, estimate: Estimate, names: list[str], point: Array) -> None:
        self._task = task
        self._estimate = estimate
        self._point = point
        self._nodes = {name: flatten(task.posterior.quantities[name].node) for name in names}
        self._program = Program([task.posterior.x], list(self._nodes.values()))
        self._centres = self._program(point)
        self._jacobians = compute_jacobians(task, list(self._nodes.values()), point)

    def run(self, points: Array, weights: Array, gaussian_weights: Array, fixed_mask: Array | None = None) -> Verdict:
        """Test at `points`, which have `weights` under the posterior and `gaussian_weights` under the Gaussian.

        `fixed_mask` marks the coordinates that the linearised marginals treat as certain.
        """
        deviations = points - self._point
        if fixed_mask is not None:
            deviations[:, fixed_mask] = 0
        # A black box is not called where the posterior is 0, such as beyond a bound.
        valid_points = np.where(weights[:, None] > 0, points, self._point)
        spans = iter_blocks(len(points), self._program.max_array_size, BLOCK_SIZE)
        outputs = zip(*(self._program(valid_points[span]) for span in spans), strict=True)
        rejected_names = []
        is_undecided = False
        for (name, node), centre, parts in zip(self._nodes.items(), self._centres, outputs, strict=True):
            linear_deviations = self._jacobians[node].matvec(deviations)
            error, bound = self._measure(name, centre, np.vstack(parts), weights, linear_deviations, gaussian_weights)
            if bound > 1:
                rejected_names.append(name)
                is_undecided |= 2 * error - bound < 1
        return Verdict(rejected_names, is_undecided)

    def _measure(
        self, name: str, centre: Array, values: Array, weights: Array, linear_deviations: Array, gaussian_weights: Array
    ) -> tuple[float, float]:
        """Return the largest error among the elements of `name`, and the largest upper bound on one."""
        quantity = self._task.posterior.quantities[name]
        deviations = values - centre
        stds = np.ravel(np.asarray(self._estimate.marginals[name].std))
        if quantity.noise:
            stds = np.sqrt(compute_weighted_moments(linear_deviations.T, gaussian_weights)[1])
            if quantity.noise.sampler.is_multiplicative:
                deviations = centre * np.log(values / centre)
        is_tested = deviations.any(axis=0)
        if quantity.missing_mask is not None:
            is_tested &= ~quantity.missing_mask.ravel()
        indices = np.flatnonzero(is_tested)
        max_error = 0.0
        max_bound = 0.0
        for span in iter_blocks(indices.size, len(values), BLOCK_SIZE):
            columns = indices[span]
            scores = deviations.T[columns] / stds[columns, None]
            is_undefined = ~np.isfinite(scores)
            if (is_undefined @ weights).max() > MAX_UNDEFINED_WEIGHT or not np.isfinite(stds[columns]).all():
                return np.inf, np.inf
            scores[is_undefined] = 0
            linear_scores = linear_deviations.T[columns] / stds[columns, None]
            level = self._task.estimator.level
            errors, bounds = measure_gaussian_error(scores, weights, linear_scores, gaussian_weights, level)
            max_error = max(max_error, np.nan_to_num(errors, nan=np.inf).max())
            max_bound = max(max_bound, bounds.max())
        return max_error, max_bound
