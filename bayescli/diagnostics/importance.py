"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024), and the tests that rest on it.

Every function accepts any leading batch axes. Weights are shaped (..., draw) and sum to 1. Values are shaped
(..., element, draw), and must be finite, even where the weight is 0.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bayescli.core.arrays import Array
from bayescli.diagnostics.pareto import MAX_TAIL_FRACTION, fit_pareto_shape

# Above this shape of the tail of the weights, their averages converge too slowly to be used.
MAX_PARETO_K = 0.7
# Weights below this multiple of their mean have no tail. A shape fitted to them would only describe small ripples.
_MAX_BOUNDED_WEIGHT = 4.0
# The standard proposal is an equal mixture of the standard Gaussian and Student's t with these degrees of freedom.
PROPOSAL_DOF = 3

# The tolerated error in the probability of an interval: this fraction of the probability outside it, but at most this
# much. The guarantee allows 0.03 at a level of 0.95, which leaves 0.01 for mass that no draw reached.
_RELATIVE_MASS_TOLERANCE = 0.4
_MAX_MASS_TOLERANCE = 0.02
# The tolerated relative error of a std.
STD_TOLERANCE = 0.07
# Distant regions that the draws miss may hold this fraction of the tolerated error in probability, and of any variance.
MAX_MISSED_MASS_FRACTION = 0.25
MAX_MISSED_VARIANCE_FRACTION = 0.06
# The Gaussian passes if its error is within the tolerance by this many Monte Carlo standard errors.
_TEST_STANDARD_ERRORS = 2.0
# The test needs this many draws outside an interval, on average over the elements, to estimate the standard error.
_MIN_OUTSIDE_DRAW_COUNT = 4
# Weighted draws replace the Gaussian if this many of their standard errors are within the tolerance: for an
# interval, and for a std.
_INTERVAL_STANDARD_ERRORS = 4.0
_STD_STANDARD_ERRORS = 3.0


class SmoothedWeights(NamedTuple):
    """Normalised importance weights, and the Pareto shape of their tail.

    The shape is -inf if the weights have no tail, and inf if too few are positive to estimate it.
    """

    weights: Array
    pareto_k: Array


class WeightedSummary(NamedTuple):
    """The std and the equal-tailed interval of weighted values, each shaped (..., element)."""

    std: Array
    lower: Array
    upper: Array
    # The Monte Carlo errors relative to the largest that are acceptable. They fall as 1 / sqrt(draw count).
    interval_error: Array
    std_error: Array


def draw_standard_proposal(rng: np.random.Generator, count: int, size: int) -> Array:
    """Return draws of the standard proposal, shaped (count, size). Every second one is Gaussian."""
    draws = rng.standard_normal((count, size))
    draws[1::2] /= np.sqrt(rng.chisquare(PROPOSAL_DOF, (count // 2, 1)) / PROPOSAL_DOF)
    return draws


def compute_proposal_log_density(squared_norms: Array, size: int) -> Array:
    """Return the normalised log-density of the standard proposal at points with these `squared_norms`."""
    gaussian = -(squared_norms + size * math.log(2 * math.pi)) / 2
    exponent = (PROPOSAL_DOF + size) / 2
    constant = math.lgamma(exponent) - math.lgamma(PROPOSAL_DOF / 2) - size * math.log(PROPOSAL_DOF * math.pi) / 2
    student = constant - exponent * np.log1p(squared_norms / PROPOSAL_DOF)
    return np.logaddexp(gaussian, student) - math.log(2)


def normalise_weights(log_ratios: Array) -> Array:
    """Return the weights that are proportional to exp(`log_ratios`). They are NaN if every ratio is 0."""
    weights = np.exp(log_ratios - log_ratios.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def compute_effective_count(weights: Array) -> Array:
    """Return Kish's effective number of draws."""
    return 1 / np.vecdot(weights, weights)


def smooth_weights(log_ratios: Array) -> SmoothedWeights:
    """Normalise the ratios, and replace the largest by the quantiles of a generalised Pareto distribution."""
    count = log_ratios.shape[-1]
    weights = normalise_weights(log_ratios).reshape(-1, count)
    shapes = np.where(np.isnan(weights[:, 0]), np.inf, -np.inf)
    rows = np.flatnonzero(weights.max(axis=1) * count > _MAX_BOUNDED_WEIGHT)
    if rows.size:
        tail_length = int(min(MAX_TAIL_FRACTION * count, 3 * math.sqrt(count)))
        columns = np.argsort(weights[rows], axis=1)[:, -tail_length - 1 :]
        tails, shapes[rows] = _smooth_tails(weights[rows[:, None], columns])
        weights[rows[:, None], columns[:, 1:]] = tails
        weights /= weights.sum(axis=1, keepdims=True)
    return SmoothedWeights(weights.reshape(log_ratios.shape), shapes.reshape(log_ratios.shape[:-1]))


def _smooth_tails(tails: Array) -> tuple[Array, Array]:
    """Return the smoothed tail and its shape, for rows of a threshold followed by the larger weights in order."""
    thresholds = tails[:, :1]
    excesses = tails[:, 1:] - thresholds
    shapes = np.where(thresholds[:, 0] > 0, np.nan_to_num(fit_pareto_shape(excesses), nan=np.inf), np.inf)
    probabilities = (np.arange(excesses.shape[1]) + 0.5) / excesses.shape[1]
    quantiles = np.expm1(-shapes[:, None] * np.log1p(-probabilities)) / shapes[:, None]
    # The scale preserves the total weight of the tail.
    smoothed = thresholds + quantiles * (excesses.sum(axis=1) / quantiles.sum(axis=1))[:, None]
    return np.where(np.isfinite(smoothed), np.minimum(smoothed, tails[:, -1:]), tails[:, 1:]), shapes


def compute_weighted_moments(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return the mean and the variance of each element."""
    weights = weights[..., None, :]
    means = np.vecdot(values, weights)
    return means, np.vecdot((values - means[..., None]) ** 2, weights)


def compute_weighted_quantiles(values: Array, weights: Array, probabilities: list[float]) -> list[Array]:
    """Return, for each probability, the least value of each element whose cumulative weight reaches it."""
    order = np.argsort(values, axis=-1)
    cumulative_weights = np.cumsum(np.take_along_axis(weights[..., None, :], order, axis=-1), axis=-1)
    ranks = [(cumulative_weights[..., :-1] < probability).sum(axis=-1, keepdims=True) for probability in probabilities]
    return [np.take_along_axis(values, np.take_along_axis(order, rank, axis=-1), axis=-1)[..., 0] for rank in ranks]


def compute_mass_tolerance(level: float) -> float:
    """Return the tolerated error in the probability of an interval at `level`."""
    return min(_RELATIVE_MASS_TOLERANCE * (1 - level), _MAX_MASS_TOLERANCE)


def summarise_weighted_values(values: Array, weights: Array, level: float) -> WeightedSummary:
    """Return the std and the interval of each element, with their Monte Carlo errors."""
    tail = (1 - level) / 2
    lower, upper = compute_weighted_quantiles(values, weights, [tail, 1 - tail])
    variances, variance_terms = _compute_variance_terms(values, weights)
    # A limit counts as outside, so that a draw with a large weight enters the error of the quantile that it sets. Ties
    # of a discrete quantity are given their part of the nominal probability.
    squared_weights = weights[..., None, :] ** 2
    mass_variances = (1 - level) ** 2 * squared_weights.sum(axis=-1)
    for is_outside in (values <= lower[..., None], values >= upper[..., None]):
        mass = np.vecdot(is_outside, weights[..., None, :])
        is_tied = is_outside.sum(axis=-1) > 1
        fraction = np.where(is_tied, tail / mass, 1)
        mass_variances = mass_variances + fraction * np.vecdot(is_outside, squared_weights)
    return WeightedSummary(
        np.sqrt(variances),
        lower,
        upper,
        _INTERVAL_STANDARD_ERRORS * np.sqrt(mass_variances) / compute_mass_tolerance(level),
        _STD_STANDARD_ERRORS * np.linalg.norm(variance_terms, axis=-1) / (2 * STD_TOLERANCE),
    )


def _compute_variance_terms(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return each variance, and each draw's contribution to its relative error, which is 0 for a constant."""
    weights = weights[..., None, :]
    squares = (values - np.vecdot(values, weights)[..., None]) ** 2
    variances = np.vecdot(squares, weights)
    return variances, weights * (squares - variances[..., None]) / np.where(variances > 0, variances, 1)[..., None]


def measure_gaussian_error(
    scores: Array, weights: Array, linear_scores: Array, gaussian_weights: Array, level: float
) -> tuple[Array, Array]:
    """Return the error of each element's Gaussian interval and std relative to the tolerance, and an upper bound on it.

    The Gaussian passes if the bound is at most 1. If only the error is, more draws may decide.

    `scores` are the deviations of the values from the Gaussian's centre in units of its std, and `linear_scores` those
    of the linearised values. `gaussian_weights` have the Gaussian as their target. The same statistics under that
    Gaussian are known, so they serve as control variates, and a nearly Gaussian density passes with few draws.
    """
    critical_value = -NormalDist().inv_cdf((1 - level) / 2)
    mass_tolerance = compute_mass_tolerance(level)
    comparisons = []
    for sign in (-1, 1):
        mass, terms = _compute_mass_terms(sign * scores > critical_value, weights)
        gaussian_mass, gaussian_terms = _compute_mass_terms(sign * linear_scores > critical_value, gaussian_weights)
        comparisons.append(((mass - gaussian_mass) / mass_tolerance, (terms - gaussian_terms) / mass_tolerance))
    (lower_error, lower_terms), (upper_error, upper_terms) = comparisons
    comparisons.append((lower_error + upper_error, lower_terms + upper_terms))
    variances, terms = _compute_variance_terms(scores, weights)
    gaussian_variances, gaussian_terms = _compute_variance_terms(linear_scores, gaussian_weights)
    std_errors = np.log(variances / gaussian_variances) / (2 * STD_TOLERANCE)
    comparisons.append((std_errors, (terms - gaussian_terms) / (2 * STD_TOLERANCE)))

    errors = np.abs([error for error, _ in comparisons])
    standard_errors = np.sqrt([np.vecdot(terms, terms) for _, terms in comparisons])
    bounds = (errors + _TEST_STANDARD_ERRORS * standard_errors).max(axis=0)
    outside_counts = (abs(linear_scores) > critical_value).sum(axis=-1)
    has_tails = outside_counts.mean(axis=-1, keepdims=True) >= _MIN_OUTSIDE_DRAW_COUNT
    return errors.max(axis=0), np.where(has_tails & ~np.isnan(bounds), bounds, np.inf)


def _compute_mass_terms(is_inside: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weight of the draws that are true in `is_inside`, and each draw's contribution to its error."""
    weights = weights[..., None, :]
    mass = np.vecdot(is_inside, weights)
    return mass, weights * (is_inside - mass[..., None])
