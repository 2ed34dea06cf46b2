"""The multistart search for modes, with which both the dense optimiser and the samplers begin."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bayescli.core.arrays import Array, describe_first_index
from bayescli.core.errors import SpecError
from bayescli.core.thresholds import MAX_LOW_DIMENSIONAL_SIZE
from bayescli.distributions.terms import GaussianTerm, has_heavy_tails, list_potentials
from bayescli.graph import find_variables, make_constant, sort_topologically
from bayescli.graph.black_box import BASIN_SEARCH_ACCURACY, MODE_ACCURACY, SCREENING_ACCURACY
from bayescli.graph.linear import Gather
from bayescli.inference.modes.heavy_tails import compare_basins
from bayescli.inference.modes.model_structure import ModelStructure
from bayescli.inference.summaries.black_box import adapt_tolerances, relax_tolerances
from bayescli.inference.task import Task
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.dense_scan import DenseScanner
from bayescli.solvers.optimize.finite_difference_newton import HyperparameterMinimum
from bayescli.solvers.optimize.marginal import find_marginal_mode
from bayescli.solvers.optimize.mode import RefinedModes
from bayescli.solvers.optimize.multistart import (
    Monitor,
    has_many_basins,
    refine_modes,
    run_dense_multistart,
    run_multistart,
    scan_for_basins,
)
from bayescli.solvers.optimize.starts import (
    choose_start_count,
    draw_input_starts,
    draw_starts,
    fill_start,
    find_feasible_start,
    fit_start_levels,
    screen_starts,
)
from bayescli.solvers.optimize.widening import WideningSearch

# The floor of ML's noise level, relative to the data. It is far enough above rounding for an exact fit to converge.
_MIN_RELATIVE_NOISE = 1e-13
# The tolerances of the descents from all starts, and of those that only need to identify a basin.
_EXPLORATION_TOLERANCE = 1e-9
_BASIN_TOLERANCE = 1e-3
# The number of the best end points on a subsample of the data that are refined on all data.
_REFINED_POINT_COUNT = 8
# The number of times that the tolerances of black-box models are adapted and the descents repeated.
_MAX_ADAPTATION_ROUNDS = 4
# The number of alternations between the search over the scales and that over the other unknowns.
_MAX_SCALE_ROUNDS = 4
# A new basin must lower the energy by this much for the search over the scales to be repeated.
_MIN_BASIN_IMPROVEMENT = 1e-3
# For each start, this many candidates are drawn from the inputs. The lowest replace this fraction of the starts.
_INPUT_CANDIDATES_PER_START = 2
_INPUT_START_FRACTION = 0.4
# The least numbers of those candidates, and of the other starts that are retained.
_MIN_INPUT_CANDIDATE_COUNT = 32
_MIN_RETAINED_START_COUNT = 4


class _EndPoint(NamedTuple):
    point: Array
    value: float


def find_modes(task: Task) -> RefinedModes:
    """Return the modes of the posterior of `task`, which are cached for other estimators."""
    return task.get_or_compute(
        ("modes", _needs_all_modes(task)),
        lambda: search_modes(task, task.posterior.objective, task.posterior.coordinates.start),
    )


def _needs_all_modes(task: Task) -> bool:
    """Return whether the result depends on every mode of appreciable mass, rather than on the highest alone."""
    estimator = task.estimator
    has_intervals = estimator.corrects_intervals and estimator.requires_uncertainty(task.posterior.problem.size)
    return estimator.type != "ML" and has_intervals


def search_modes(task: Task, objective: Objective, start: Array) -> RefinedModes:
    """Return the modes of `objective`, best first. `start` is NaN where the spec gives no starting value."""
    rng = task.create_rng("starts")
    monitor = Monitor(task.context.progress, task.record_point)
    subsampled = objective.subsample_data(rng)
    candidate_points = draw_starts(subsampled, start, rng)
    default_start = candidate_points[0]
    relax_tolerances(objective, default_start, SCREENING_ACCURACY)
    subsampled.numerical_error.reset_spent_cost()
    structure = ModelStructure(task, subsampled)
    starts = _add_input_starts(
        subsampled, structure, screen_starts(subsampled, candidate_points), candidate_points, rng
    )
    draw_more_starts = partial(_draw_mixed_starts, subsampled, structure, start, rng)
    resumed_point = task.get_resumed_point()
    if resumed_point is not None and resumed_point.size == objective.size:
        starts = np.vstack([starts, resumed_point])
    relax_tolerances(objective, starts[subsampled.evaluate(starts).argmin()], BASIN_SEARCH_ACCURACY)
    # Where the linear unknowns are integrated out, each step is expensive, and the modes only initialise the chains.
    round_count = 1 if task.posterior.scale_coordinates.declared else None
    tolerance = 0 if task.uses_residual_noise else _EXPLORATION_TOLERANCE
    descent = run_multistart(subsampled, starts, monitor, tolerance=tolerance, round_count=round_count)
    end_points = descent.points[np.isfinite(descent.values)]
    iteration_count = int(descent.iteration_counts[descent.values.argmin()])
    search = None

    def begin_widening(density: Objective, points: Array) -> WideningSearch:
        rescaled = rescale_to_noise_level(task, density, points)
        return WideningSearch(rescaled, points, _needs_all_modes(task), draw_more_starts, monitor, rng)

    if len(end_points):
        end_points = np.vstack([end_points, run_dense_multistart(subsampled, descent, draw_more_starts, monitor)])
        end_points = scan_for_basins(rescale_to_noise_level(task, subsampled, end_points), end_points, monitor, rng)
        if may_have_several_modes(subsampled):
            search = begin_widening(subsampled, end_points)
            location_ranges = structure.input_scales.location_ranges
            _widen_search(task, search, location_ranges, default_start, has_many_basins(descent))
            end_points = search.points
    unsearched_indices = tuple(np.flatnonzero(search.unsearched_mask).tolist()) if search else ()
    if len(end_points) and subsampled is not objective:
        end_points = end_points[np.argsort(subsampled.evaluate(end_points))[:_REFINED_POINT_COUNT]]
        # The subsample may miss a narrow feature, so the specified start is also followed on all data.
        if not np.isnan(start).all():
            end_points = np.vstack([end_points, default_start])
        descent = run_multistart(
            rescale_to_noise_level(task, objective, end_points), end_points, monitor, tolerance=_BASIN_TOLERANCE
        )
        end_points = descent.points[np.isfinite(descent.values)]
        if search and len(end_points) > 1 and _needs_all_modes(task):
            search = begin_widening(objective, end_points)
            search.apply_symmetries()
            end_points = search.points
    if not len(end_points):
        raise create_undefined_start_error(task, default_start, has_tried_others=True)
    if objective.size > MAX_LOW_DIMENSIONAL_SIZE and has_heavy_tails(objective.terms) and not objective.uses_black_box:
        best_point = end_points[objective.evaluate(end_points).argmin()]
        end_points = np.vstack([end_points, _search_outlier_basins(task, objective, best_point, monitor)])
    if objective.numerical_error.black_boxes:
        end_points = _refine_with_adapted_tolerances(task, objective, end_points, monitor)
    modes = refine_modes(rescale_to_noise_level(task, objective, end_points), end_points, default_start, monitor)
    modes.iteration_count += iteration_count
    modes.start_count = len(starts)
    modes.is_complete = not unsearched_indices and (search is None or search.is_complete)
    modes.unsearched_indices = unsearched_indices
    return modes


def _add_input_starts(
    objective: Objective, structure: ModelStructure, starts: Array, candidates: Array, rng: np.random.Generator
) -> Array:
    """Return `starts` with its last rows replaced by the lowest of `candidates` after a draw from the inputs."""
    if objective.is_quadratic or not structure.input_scales.mask.any():
        return starts
    start_count = choose_start_count(objective)
    candidates = candidates[: max(_INPUT_CANDIDATES_PER_START * start_count, _MIN_INPUT_CANDIDATE_COUNT)]
    candidates = draw_input_starts(objective, structure.input_scales, candidates, rng)
    count = math.ceil(_INPUT_START_FRACTION * start_count)
    lowest = np.argsort(objective.evaluate(candidates), kind="stable")[:count]
    return np.vstack([starts[: max(start_count - count, _MIN_RETAINED_START_COUNT)], candidates[lowest]])


def _draw_mixed_starts(
    objective: Objective, structure: ModelStructure, specified: Array, rng: np.random.Generator, count: int
) -> Array:
    """Return `count` random starts, half of which are drawn from the inputs where possible."""
    points = draw_starts(objective, specified, rng, count + 1)[1:]
    points[::2] = draw_input_starts(objective, structure.input_scales, points[::2], rng)
    return points


def may_have_several_modes(objective: Objective) -> bool:
    """Return False if `objective` is convex, or if its basins are those of the outliers of a linear model."""
    if objective.is_smooth_convex or objective.is_proximable:
        return False
    return objective.size <= MAX_LOW_DIMENSIONAL_SIZE or not objective.is_gaussian_mixture


def _widen_search(
    task: Task, search: WideningSearch, location_ranges: dict[int, Array], start: Array, is_rugged: bool
) -> None:
    """Extend `search` by each means for which there is evidence.

    `start` is the centre of an infinite range. `is_rugged` is whether the first starts led to many distinct basins.
    """
    structure = ModelStructure(task, search.objective)
    oscillating_indices = search.scan_axes(structure.list_domain_sizes())
    limits: dict[int, Array | None] = dict.fromkeys(oscillating_indices.tolist())
    if not search.objective.numerical_error.black_boxes:
        limits |= location_ranges
    elif is_rugged:
        # A black box is not called with extreme values, so only the elements between two bounds are scanned.
        is_bounded = np.isfinite([search.objective.lower, search.objective.upper]).all(axis=0)
        limits = dict.fromkeys(np.flatnonzero(is_bounded).tolist())
    if limits:
        data_count = task.posterior.problem.data_count
        is_poor_fit = structure.has_poor_fit(search.best_point)
        scanner = DenseScanner(search.objective, structure.build_prior(), structure.outputs, data_count, is_poor_fit)
        search.scan_densely(scanner, limits, start)
    search.apply_symmetries()
    search.add_batches(structure.has_poor_fit(search.best_point))


def _search_outlier_basins(task: Task, objective: Objective, point: Array, monitor: Monitor) -> Array:
    """Return the best point near `point`. Each outlier doubles the basins, so random starts rarely find that one."""

    def descend(start: Array) -> _EndPoint:
        descent = run_multistart(objective, start[None], monitor, tolerance=_BASIN_TOLERANCE, round_count=2)
        return _EndPoint(descent.points[0], descent.values[0])

    domains = task.posterior.coordinates.get_domains(objective.size)
    return compare_basins(task, objective, domains, point, descend).best.point


def _refine_with_adapted_tolerances(task: Task, objective: Objective, points: Array, monitor: Monitor) -> Array:
    """Repeat the descents from `points` for as long as the black-box models need tighter tolerances at the best."""
    for _ in range(_MAX_ADAPTATION_ROUNDS):
        rescaled = rescale_to_noise_level(task, objective, points)
        if not adapt_tolerances(rescaled, points[rescaled.evaluate(points).argmin()], MODE_ACCURACY):
            break
        points = run_multistart(rescaled, points, monitor).points
    return points


def find_marginal_scale_mode(task: Task, of_log_scales: bool = False) -> tuple[Array, HyperparameterMinimum]:
    """Return the point with the scales at their marginal mode and the other unknowns at their conditional mode.

    The second result describes the search over the scales. With `of_log_scales`, the mode is that of their logarithms.
    """
    posterior = task.posterior
    coordinates = posterior.coordinates
    is_scale = coordinates.get_mask(posterior.problem.hyperparameter_names)
    monitor = Monitor(task.context.progress, task.record_point)
    point = choose_scale_start(posterior.objective, coordinates.start, is_scale)
    objective = add_implicit_scale_bounds(posterior.objective, point, is_scale)
    minimum = None
    # The best basin of the other unknowns may depend on the scales, so it is searched for again at the new scales.
    # A default start in the wrong units can be several search ranges away from the mode.
    for _ in range(_MAX_SCALE_ROUNDS):
        points, _ = search_conditional_modes(task, objective, is_scale, point)
        if minimum is not None and not minimum.is_at_range_limit:
            current_value, new_value = objective.evaluate(np.array([point, points[0]]))
            if new_value > current_value - _MIN_BASIN_IMPROVEMENT:
                break
        point, minimum = find_marginal_mode(objective, is_scale, points[0], monitor, of_log_scales)
        # The mode of the logs only starts the chains, so another round is useful only if it may find another basin.
        is_adequate_start = of_log_scales and not minimum.is_at_range_limit
        if is_adequate_start and not may_have_several_modes(fix_scales(objective, is_scale, point)):
            break
    assert minimum is not None
    return point, minimum


def search_conditional_modes(
    task: Task, objective: Objective, is_scale: Array, point: Array
) -> tuple[Array, RefinedModes]:
    """Search with the scales fixed as in `point`. Return each mode as a row of all coordinates, and the search."""
    posterior = task.posterior
    coordinates = posterior.coordinates if objective.x is posterior.x else posterior.scale_coordinates
    search = task.get_or_compute(
        ("conditional modes", _needs_all_modes(task), point[is_scale].tobytes()),
        lambda: search_modes(task, fix_scales(objective, is_scale, point), coordinates.start[~is_scale]),
    )
    points = np.tile(point, (len(search.modes), 1))
    points[:, ~is_scale] = [mode.point for mode in search.modes]
    free_indices = np.flatnonzero(~is_scale).tolist()
    return points, replace(search, unsearched_indices=tuple(free_indices[index] for index in search.unsearched_indices))


def fix_scales(objective: Objective, is_scale: Array, point: Array) -> Objective:
    """Return the objective of the other elements up to a constant, with the scales fixed as in `point`.

    The scales become constants of the graphs, so that a conditionally linear problem is recognised as one.
    """
    constants = {}
    for node in sort_topologically(*(term.node for term in objective.terms)):
        if isinstance(node.op, Gather) and node.args[0] is objective.x and node.op.evaluate(is_scale).all():
            constants[node] = make_constant(node.op.evaluate(point))
    terms = [term.substitute(constants) for term in objective.terms]
    terms = [term for term in terms if find_variables(term.node)]
    return Objective(terms, objective.x, objective.lower, objective.upper).condition_on(is_scale, point)


def choose_scale_start(objective: Objective, specified_start: Array, is_scale: Array) -> Array:
    """Return a start at which each scale is nonzero and strictly within its bounds."""
    lower = objective.lower
    upper = objective.upper
    start = fill_start(objective, specified_start)
    is_on_bound = (start <= lower) | (start >= upper)
    start = np.where(is_scale & is_on_bound, np.fmin(lower + 1, lower / 2 + upper / 2), start)
    start[is_scale & (start == 0)] = 1
    return start


def add_implicit_scale_bounds(objective: Objective, start: Array, is_scale: Array) -> Objective:
    """Return `objective` with a lower bound of 0 on each scale in a formula that has no density at negative values."""
    lower = objective.lower.copy()
    for index in np.flatnonzero(is_scale & (lower < 0) & (start > 0)):
        negated = np.where(np.arange(start.size) == index, -start, start)
        start_value, negated_value = objective.evaluate(np.array([start, negated]))
        if np.isfinite(start_value) and np.isinf(negated_value):
            lower[index] = 0
    return Objective(objective.terms, objective.x, lower, objective.upper)


def choose_descent_start(task: Task, always_match_data_level: bool = False) -> Array:
    """Return the start of a single descent, at which the objective is defined if possible.

    A Newton step only doubles a Poisson mean that is far too low, so for counts the start matches the level of the
    data. `always_match_data_level` does that for any likelihood.
    """
    posterior = task.posterior
    specified_start = posterior.coordinates.start
    start = find_feasible_start(posterior.objective, specified_start)
    has_counts = any(potential.has_nonnegative_domain for potential in list_potentials(posterior.likelihood))
    if not (always_match_data_level or has_counts):
        return start
    likelihood = Objective(posterior.likelihood, posterior.x, posterior.lower, posterior.upper)
    return fit_start_levels(likelihood, specified_start, start, posterior.coordinates.domains)


def create_undefined_start_error(task: Task, start: Array, has_tried_others: bool = False) -> SpecError:
    """Return the error for an objective that is not finite at `start`, with the most specific cause that is known."""
    posterior = task.posterior
    location = "at the start, nor at any other point that was tried" if has_tried_others else "at the start"
    for observation, prediction in zip(posterior.problem.observations, posterior.predictions, strict=True):
        if observation.is_multiplicative and start.size == posterior.size:
            is_invalid = (task.evaluate(prediction.node, start) <= 0) & (observation.data > 0)
            if is_invalid.any():
                return SpecError(
                    "lognormal noise needs a prediction above 0, and the prediction"
                    f"{describe_first_index(is_invalid)} is not positive {location}. Write NA for that datum, or give "
                    "another `start`.",
                    *observation.term.key,
                )
    models = posterior.objective.numerical_error.black_boxes
    causes = "".join(f" The last failure was: {model.last_failure}." for model in models if model.failure_count)
    return SpecError(
        f"the model, an energy or a derivative is not finite {location}. "
        f"Give each unknown a `start` at which every formula is defined.{causes}",
        "unknowns",
    )


def rescale_to_noise_level(task: Task, objective: Objective, points: Array) -> Objective:
    """Return `objective` with ML's `auto` noise level estimated from the best of `points`, or else unchanged.

    Tolerances are in standard deviations, so they need the approximate noise level, even if the fit is exact.
    """
    if not task.uses_residual_noise:
        return objective
    (term,) = objective.terms
    (observation,) = task.posterior.problem.observations
    assert isinstance(term, GaussianTerm)
    data_magnitude = 1 if observation.is_multiplicative else (np.nanmax(abs(observation.data)) or 1)
    whitened_magnitudes = term.covariance.whiten(np.full(term.mean.size, data_magnitude))
    variance = 2 * objective.evaluate(points).min() / max(term.mean.size - objective.size, 1)
    noise_level = np.sqrt(max(variance, _MIN_RELATIVE_NOISE**2 * np.mean(whitened_magnitudes**2)))
    return Objective([replace(term, scale=noise_level)], objective.x, objective.lower, objective.upper)
