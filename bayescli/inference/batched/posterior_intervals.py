"""The test and the correction of the Laplace approximations of a batch of MAP estimates."""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph import find_variables
from bayescli.inference.batched.base import BatchSolution
from bayescli.inference.batched.descent import BatchMinimiser, BatchModes
from bayescli.inference.batched.quantities import BatchQuantities
from bayescli.inference.batched.screen import GaussianScreen
from bayescli.inference.corrections.target import MAX_MODE_COUNT, MIN_MODE_INFLUENCE
from bayescli.inference.summaries.intervals import IntervalMethod
from bayescli.inference.summaries.uncertainty import requires_derived_covariance
from bayescli.inference.task import Task
from bayescli.posterior.objective import Objective
from bayescli.problem import Quantity
from bayescli.result import NoteCode

# In stds. Another mode only centres a proposal, so it need not be located more accurately than this.
_OTHER_MODE_TOLERANCE = 0.3


def correct_posterior_intervals(
    task: Task,
    objective: Objective,
    quantities: dict[str, Quantity],
    minimiser: BatchMinimiser,
    modes: BatchModes,
    solution: BatchSolution,
) -> None:
    """Replace each Laplace approximation in `solution` that fails the screen by the result of importance sampling.

    `quantities` are graphs of the objective's point. A problem that needs Markov chains is marked as unreliable.
    """
    vector = BatchQuantities(quantities, objective.x)
    other_points, other_counts = _select_other_modes(minimiser, modes, solution)
    is_pending = solution.is_reliable.copy()
    screened = np.flatnonzero(is_pending & ~modes.is_on_bound & (other_counts == 0))
    if screened.size and _has_testable_gaussian(task, solution):
        screen = GaussianScreen(objective, vector, task.estimator.level, task.create_rng("screen"))
        is_pending[screened] = ~screen.run(modes.select(screened))
    solution.notes[NoteCode.SECONDARY_MODE] = other_counts > 0
    solution.notes[NoteCode.HEAVY_TAILS] = np.zeros(len(is_pending), bool)
    for other_count in np.unique(other_counts[is_pending]).tolist():
        indices = np.flatnonzero(is_pending & (other_counts == other_count))
        others = [minimiser.analyse(other_points[indices, rank]) for rank in range(other_count)]
        _correct_by_importance_sampling(task, objective, vector, [modes.select(indices), *others], indices, solution)


def _has_testable_gaussian(task: Task, solution: BatchSolution) -> bool:
    """Return whether every quantity has a Gaussian interval, and no new noise whose scale is uncertain."""
    posterior = task.posterior
    noise_scales = [quantity.noise.scale for quantity in posterior.quantities.values() if quantity.noise]
    has_intervals = all(marginal.lower is not None for marginal in solution.estimate.marginals.values())
    return has_intervals and not find_variables(*noise_scales)


def _select_other_modes(minimiser: BatchMinimiser, modes: BatchModes, solution: BatchSolution) -> tuple[Array, Array]:
    """Return each problem's other modes that may change a std, ahead of the rest, and their number.

    A problem is marked as unreliable if it has too many, or if a start ended on a plateau.
    """
    is_significant = np.zeros(modes.other_heights.shape, bool)
    problems, ranks = np.nonzero(np.isfinite(modes.other_heights) & solution.is_reliable[:, None])
    if problems.size:
        best = modes.select(problems)
        others = minimiser.analyse(modes.other_points[problems, ranks], _OTHER_MODE_TOLERANCE)
        solution.is_reliable[problems[~others.is_regular]] = False
        positions = best.compute_positions(others.points[:, None])[:, 0]
        log_influences = others.log_masses - best.log_masses + np.log1p(np.vecdot(positions, positions))
        is_significant[problems, ranks] = log_influences > np.log(MIN_MODE_INFLUENCE)
    counts = np.asarray(is_significant.sum(axis=1))
    solution.is_reliable &= (counts < MAX_MODE_COUNT) & np.isinf(modes.other_heights[:, -1])
    order = np.argsort(~is_significant, axis=1, kind="stable")
    return np.take_along_axis(modes.other_points, order[..., None], axis=1), counts


def _correct_by_importance_sampling(
    task: Task,
    objective: Objective,
    vector: BatchQuantities,
    modes: list[BatchModes],
    indices: Array,
    solution: BatchSolution,
) -> None:
    """Overwrite the uncertainty of the problems `indices`, whose best and other `modes` are given."""
    from bayescli.inference.batched.importance import BatchImportanceSampler

    problem = task.posterior.problem
    estimate = solution.estimate
    # The indices of each quantity in the vector, in the order in which a covariance matrix has them.
    elements = {
        name: np.arange(span.start, span.stop).reshape(vector.quantities[name].node.shape).ravel(problem.order)
        for name, span in vector.spans.items()
    }
    posterior = task.posterior
    is_gaussian = posterior.is_gaussian and posterior.is_linear and not posterior.is_bounded
    covariances = []
    if estimate.covariance is not None and not is_gaussian:
        covariances.append((estimate.covariance, np.concatenate([elements[name] for name in problem.unknowns])))
    for name, marginal in estimate.marginals.items():
        if requires_derived_covariance(task, name):
            if marginal.covariance is None:
                marginal.covariance = np.full((len(solution.rows), *2 * elements[name].shape), np.nan)
            covariances.append((marginal.covariance, elements[name]))
    sampler = BatchImportanceSampler(task, objective, vector, problem.size, [pair[1] for pair in covariances])
    weighted = sampler.run(modes)

    solution.is_reliable[indices] = weighted.is_accurate
    solution.interval_methods[indices] = IntervalMethod.IMPORTANCE_SAMPLING
    solution.notes[NoteCode.HEAVY_TAILS][indices] = np.isnan(weighted.std).any(axis=1)
    for (matrices, _), new_matrices in zip(covariances, weighted.covariances, strict=True):
        matrices[indices] = new_matrices
    for name, marginal in estimate.marginals.items():
        if is_gaussian and name in problem.unknowns:
            continue
        for field_name in ("std", "lower", "upper"):
            if getattr(marginal, field_name) is None:
                setattr(marginal, field_name, np.full(marginal.value.shape, np.nan))
            values = getattr(weighted, field_name)[:, vector.spans[name]].reshape(-1, *marginal.value.shape[1:])
            getattr(marginal, field_name)[indices] = vector.quantities[name].mask_missing(values)
