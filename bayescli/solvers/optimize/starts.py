"""Starting points: the specified one, and others scattered by the prior and over orders of magnitude.

An argument named `specified` holds the spec's `start` values, with NaN for each element that has none.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from bayescli.core.arrays import Array, compute_inward_moves
from bayescli.distributions.terms import GaussianTerm, Term, build_residuals
from bayescli.geometry.domain import Domain
from bayescli.graph import Program, build_jvp, compute_max_degree, make_variable
from bayescli.graph.length_scales import measure_length_scales
from bayescli.linalg.factor import solve_least_squares
from bayescli.linalg.jacobian import linearise
from bayescli.linalg.operators import SelectionOperator
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.basins import NEGLIGIBLE_ENERGY_DIFFERENCE
from bayescli.solvers.optimize.input_starts import InputScales
from bayescli.solvers.optimize.levenberg_marquardt import LevenbergMarquardt

_MAX_START_COUNT = 64
# A problem of up to this many elements gets this many starts, whatever they cost.
_MAX_SMALL_SIZE = 20
_MIN_SMALL_START_COUNT = 4
_CANDIDATES_PER_START = 8
# The budget for one iteration of all starts.
_ITERATION_BUDGET_NS = 2e6

# The levels of this many unknowns, the largest first, are fitted to the data.
_MAX_LEVEL_COUNT = 12
# A step gains 16 digits, so these reach units of 1e-60 from a start of 1.
_MAX_LEVEL_STEPS = 5
# A step that shrinks an element below this fraction has lost digits to cancellation, and is repeated.
_MIN_SHRINK_RATIO = 1e-3
# The constant values that are tried for the unspecified elements.
_TRIAL_LEVELS = np.outer([1, -1], 10.0 ** np.r_[-42:-12:2, -12:13, 14:43:2]).ravel()

# Each start is scattered with one of these stds of its log magnitude. The second set is for a user's code.
_LOG_STDS = (0.2, 0.6, 1.5, 3.0)
_CAUTIOUS_LOG_STDS = (0.2, 0.4, 0.7, 1.0)
# One of these multiplies the log std of an element that has no specified nonzero start.
_UNSPECIFIED_STD_FACTORS = (1.5, 4)
# Each start flips the signs of its elements with one of these probabilities.
_FLIP_PROBABILITIES = (0, 0.5)
# The probability that a start's flips also apply to specified elements.
_SPECIFIED_FLIP_PROBABILITY = 0.6
# An element has an offset if its length scale is below this fraction of its magnitude.
_MAX_OFFSET_LENGTH_RATIO = 0.01
# The stds of the starts of an element with an offset, in units of its length scale.
_OFFSET_STDS = (0.1, 0.3, 1, 3, 10, 30)
# The tolerance and the length of the descent that adapts the other elements to values from the inputs.
_ADAPTATION_TOLERANCE = 1e-3
_ADAPTATION_ITERATIONS = 3


def choose_start_count(objective: Objective) -> int:
    """Return the number of starts from which to descend."""
    if objective.is_quadratic:
        return 1
    min_count = _MIN_SMALL_START_COUNT if objective.size <= _MAX_SMALL_SIZE else 1
    return int(np.clip(count_affordable_starts(objective), min_count, _MAX_START_COUNT))


def count_affordable_starts(objective: Objective) -> float:
    """Return how many starts fit in the budget, if an iteration costs one Jacobian and a size**3 / 5 ns solve."""
    return _ITERATION_BUDGET_NS / (objective.size * objective.program.cost_ns + objective.size**3 / 5)


def iter_gaussian_priors(objective: Objective) -> Iterator[tuple[GaussianTerm, Array | slice]]:
    """Yield each Gaussian term whose argument is a plain selection of coordinates, with their indices."""
    for term in objective.terms:
        if isinstance(term, GaussianTerm) and compute_max_degree([term.node], [objective.x]) <= 1:
            offset, matrix = linearise(term.node, objective.x, np.zeros(objective.size))
            if isinstance(matrix, SelectionOperator) and matrix.has_unit_weights and not offset.any():
                yield term, matrix.column_index


def fill_start(objective: Objective, specified: Array) -> Array:
    """Return `specified` with each NaN replaced by the prior mean, or by a point between or near the bounds."""
    lower = objective.lower
    upper = objective.upper
    has_both_bounds = np.isfinite(lower) & np.isfinite(upper)
    default = np.where(has_both_bounds, lower / 2 + upper / 2, np.clip(0, lower + 1, upper - 1))
    for term, indices in iter_gaussian_priors(objective):
        is_interior: Array = (term.mean > lower[indices]) & (term.mean < upper[indices])
        default[indices] = np.where(is_interior, term.mean, default[indices])
    return np.where(np.isnan(specified), default, specified)


def find_feasible_start(objective: Objective, specified: Array) -> Array:
    """Return the filled start, or the best constant level if the density is zero there, as for a Poisson mean of 0."""
    start = fill_start(objective, specified)
    if not np.isnan(specified).any() or not objective.nonlinear_terms:
        return start
    nonlinear_part = Objective(objective.nonlinear_terms, objective.x, objective.lower, objective.upper)
    if np.isfinite(nonlinear_part.evaluate(start[None])[0]):
        return start
    return _search_levels(nonlinear_part, specified, start)


def fit_start_levels(likelihood: Objective, specified: Array, start: Array, domains: Sequence[Domain]) -> Array:
    """Return `start` with the unspecified elements of each unknown shifted by a constant that fits the data.

    Each unknown, whose domain is in `domains`, gets a separate level, so that units and offsets do not matter.
    """
    terms: list[Term] = [term for term in likelihood.terms if isinstance(term, GaussianTerm)]
    terms += [term for term in likelihood.terms if term.potential]
    if not (terms and np.isnan(specified).any()):
        return start
    x = likelihood.x
    residuals = build_residuals(terms)
    if compute_max_degree([residuals], [x]) > 1:
        start = _search_levels(likelihood, specified, start)
    sizes = np.array([domain.size for domain in domains])
    unknown_indices = np.repeat(np.arange(sizes.size), sizes)
    largest_unknowns = np.argsort(-sizes, kind="stable")[:_MAX_LEVEL_COUNT]
    level_directions = ((unknown_indices == largest_unknowns[:, None]) & np.isnan(specified)).astype(float)
    direction = make_variable(x.shape)
    program = Program([x, direction], [residuals, build_jvp(residuals, x, direction)])
    # Each further Gauss-Newton step recovers the digits that the last one lost, if the start was in other units.
    trials = [start]
    for _ in range(_MAX_LEVEL_STEPS):
        point = trials[-1]
        values, derivatives = program(point, level_directions)
        augmented_matrix = np.nan_to_num(np.column_stack([derivatives.T, values[0]]), posinf=0, neginf=0)
        shifts = solve_least_squares(augmented_matrix)[1]
        trials.append(np.clip(point - shifts @ level_directions, likelihood.lower, likelihood.upper))
        if np.all(abs(trials[-1]) >= _MIN_SHRINK_RATIO * abs(point)):
            break
    return min(trials, key=lambda trial: likelihood.evaluate(trial[None])[0])


def _search_levels(objective: Objective, specified: Array, start: Array) -> Array:
    """Return the best of `start` and the points whose unspecified elements all equal one trial level."""
    trials = (
        np.clip(np.where(np.isnan(specified), level, start), objective.lower, objective.upper)
        for level in _TRIAL_LEVELS
    )
    return min([start, *trials], key=lambda trial: objective.evaluate(trial[None])[0])


def draw_starts(objective: Objective, specified: Array, rng: np.random.Generator, count: int = 0) -> Array:
    """Return candidate starts within the bounds, shaped (count, size). The first is the specified start.

    About half of the others are drawn from the prior, and the rest are scattered about the first. A `count` of 0
    selects a number that suits the cost of the objective.
    """
    start_count = choose_start_count(objective)
    if not count:
        count = 1 if objective.is_quadratic else _CANDIDATES_PER_START * start_count
    lower = objective.lower
    upper = objective.upper

    def draw_uniform() -> Array:
        return lower + (upper - lower) * rng.random((count, objective.size))

    prior_draws = np.where(np.isfinite(lower) & np.isfinite(upper), draw_uniform(), np.nan)
    for term, indices in iter_gaussian_priors(objective):
        if count > 1 and term.covariance.is_proper:
            prior_draws[:, indices] = term.draw(rng, count)
    first = find_feasible_start(objective, specified)
    # A user's code has no limit on its cost, and was not written for extreme values.
    is_cautious = any(not black_box.has_step_limit for black_box in objective.numerical_error.black_boxes)
    is_scattered = np.isnan(prior_draws) | (rng.random((count, 1)) < 0.5)
    scattered = _scatter_magnitudes(first, specified, rng, count, _CAUTIOUS_LOG_STDS if is_cautious else _LOG_STDS)
    if start_count > 1:
        scattered = _scatter_offset_elements(objective, first, scattered, rng)
    points = np.where(is_scattered, scattered, prior_draws)
    # An element outside its bounds is reflected, and drawn uniformly if it is then still outside.
    points = np.where(points < lower, 2 * lower - points, np.where(points > upper, 2 * upper - points, points))
    points = np.where((points < lower) | (points > upper), draw_uniform(), points)
    points[0] = first
    return points


def _scatter_magnitudes(
    centre: Array, specified: Array, rng: np.random.Generator, count: int, log_std_choices: Sequence[float]
) -> Array:
    """Return `centre` times log-normal factors with random signs, which vary more where no start was specified."""
    shape = (count, centre.size)
    is_specified = np.nan_to_num(specified) != 0
    log_stds = rng.choice(log_std_choices, (count, 1))
    log_stds = log_stds * np.where(is_specified, 1, rng.choice(_UNSPECIFIED_STD_FACTORS, shape))
    uniforms = rng.random(shape)
    flip_probabilities = rng.choice(_FLIP_PROBABILITIES, (count, 1))
    can_flip = ~is_specified | (rng.random((count, 1)) < _SPECIFIED_FLIP_PROBABILITY)
    signs = np.where(can_flip & (uniforms < flip_probabilities), -1, 1)
    return np.where(centre == 0, 1, centre) * np.exp(log_stds * rng.standard_normal(shape)) * signs


def _scatter_offset_elements(objective: Objective, centre: Array, points: Array, rng: np.random.Generator) -> Array:
    """Return `points`, scattered additively in each element whose magnitude is an offset rather than a scale."""
    if not centre.any():
        return points
    moves = compute_inward_moves(centre, abs(centre), objective.lower, objective.upper)
    lengths = measure_length_scales(objective.evaluate, centre, moves)
    has_offset = abs(lengths) < _MAX_OFFSET_LENGTH_RATIO * abs(centre)
    if not has_offset.any():
        return points
    stds = rng.choice(_OFFSET_STDS, (len(points), 1))
    return np.where(has_offset, centre + stds * lengths * rng.standard_normal(points.shape), points)


def draw_input_starts(objective: Objective, scales: InputScales, points: Array, rng: np.random.Generator) -> Array:
    """Return `points` with the elements that `scales` covers drawn from the inputs, and the others adapted to them."""
    if not scales.mask.any():
        return points
    redrawn = scales.draw_elements(points, rng)
    redrawn = np.where((redrawn < objective.lower) | (redrawn > objective.upper), -redrawn, redrawn)
    redrawn = np.where((redrawn < objective.lower) | (redrawn > objective.upper), points, redrawn)
    if scales.mask.all() or objective.uses_black_box:
        return redrawn
    adaptation = LevenbergMarquardt(objective, redrawn, False, _ADAPTATION_TOLERANCE, scales.mask)
    return adaptation.run(_ADAPTATION_ITERATIONS).points


def screen_starts(objective: Objective, points: Array) -> Array:
    """Select the starts from candidates of nonzero density: the first, a quarter by value, and the rest in order.

    If every density is zero, return the first candidate.
    """
    ceiling = None
    if objective.numerical_error.black_boxes:
        ceiling = objective.evaluate(points[:1])[0] + NEGLIGIBLE_ENERGY_DIFFERENCE
    values = objective.evaluate(points, ceiling)
    count = choose_start_count(objective)
    feasible = np.flatnonzero(np.isfinite(values))
    if not feasible.size:
        return points[[0]]
    lowest = feasible[np.argsort(values[feasible], kind="stable")][: (count + 3) // 4]
    selected = list(dict.fromkeys([*feasible[feasible == 0], *lowest, *feasible]))
    return points[selected[: max(count, 2)]]
