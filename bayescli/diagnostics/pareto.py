"""The Pareto k diagnostic: the shape of a generalised Pareto distribution that is fitted to each tail of the draws.

A distribution has finite moments of order below 1 / k. Above k = 0.7, an average of draws converges too slowly to be
used (Vehtari, Simpson, Gelman, Yao and Gabry, 2024).
"""

import numpy as np

from bayescli.core.arrays import Array

# A tail holds 3 * sqrt(n) of the n draws, but at most this fraction.
MAX_TAIL_FRACTION = 0.2
# No shape is estimated from a shorter tail, or from one with fewer than half as many distinct values.
MIN_TAIL_LENGTH = 20
# An isolated group of this many distinct values is a distant mode, and not a heavy tail.
MIN_CLUSTER_SIZE = 5
# The grid of the estimator has this many points, plus the square root of the tail's length.
MIN_GRID_SIZE = 30
# The first quartile of the excesses is at least this fraction of the largest, so that ties cannot make it 0.
MIN_QUARTILE_FRACTION = 1e-12
# The estimate is shrunk toward this shape, with the weight of this many draws.
PRIOR_SHAPE = 0.5
PRIOR_DRAW_COUNT = 10
# A power law continues to the most extreme draws, whereas a shoulder ends. A tail of at least twice this length is
# therefore fitted to this many draws too, and a shape below this value replaces the first. It is 3.7 standard errors
# below a shape of 1.
EXTREME_TAIL_LENGTH = 100
MAX_SHOULDER_SHAPE = 0.25
# Among at least this many draws, a tail that ends within this many stds of the mean is not heavy. It can have a large
# shape if it consists of a narrow mode and a few draws of a wide one.
MIN_BOUNDED_DRAW_COUNT = 2000
MAX_BOUNDED_DISTANCE = 4


def estimate_pareto_k(sorted_draws: Array) -> Array:
    """Return the greater shape of the two tails of each sorted row, or NaN if neither can be estimated."""
    count = sorted_draws.shape[1]
    tail_length = int(min(MAX_TAIL_FRACTION * count, 3 * np.sqrt(count)))
    if tail_length < MIN_TAIL_LENGTH:
        return np.full(len(sorted_draws), np.nan)
    upper_shapes = _estimate_confirmed_shape(sorted_draws[:, -tail_length - 1 :])
    lower_shapes = _estimate_confirmed_shape(-sorted_draws[:, tail_length::-1])
    if count >= MIN_BOUNDED_DRAW_COUNT:
        distances = abs(sorted_draws[:, [0, -1]].T - sorted_draws.mean(axis=1)) / sorted_draws.std(axis=1)
        for shapes, is_bounded in zip((lower_shapes, upper_shapes), distances < MAX_BOUNDED_DISTANCE, strict=True):
            shapes[is_bounded] = np.minimum(shapes[is_bounded], MAX_SHOULDER_SHAPE)
    return np.fmax(upper_shapes, lower_shapes)


def _estimate_confirmed_shape(tails: Array) -> Array:
    """Return the shape of each row of `tails`, or that of its most extreme draws if those show that it is light."""
    shapes = _estimate_tail_shape(tails)
    rows = np.flatnonzero(shapes > MAX_SHOULDER_SHAPE)
    if rows.size and tails.shape[1] > 2 * EXTREME_TAIL_LENGTH:
        extreme_shapes = _estimate_tail_shape(tails[rows, -EXTREME_TAIL_LENGTH - 1 :])
        shapes[rows] = np.where(extreme_shapes < MAX_SHOULDER_SHAPE, extreme_shapes, shapes[rows])
    return shapes


def _estimate_tail_shape(tails: Array) -> Array:
    """Fit each row of `tails`, which holds a threshold followed by the draws above it in increasing order."""
    shapes = fit_pareto_shape(tails[:, 1:] - tails[:, :1])
    spacings = np.diff(tails, axis=1)
    shapes[(spacings > 0).sum(axis=1) < MIN_TAIL_LENGTH // 2] = np.nan
    # A small distant mode resembles a heavy tail, but it is narrower than the spacing before it.
    distinct_counts_above = np.cumsum(spacings[:, ::-1] > 0, axis=1)[:, ::-1]
    starts_cluster = (spacings > tails[:, -1:] - tails[:, 1:]) & (distinct_counts_above >= MIN_CLUSTER_SIZE)
    return np.where(starts_cluster.any(axis=1), np.nan, shapes)


def fit_pareto_shape(excesses: Array) -> Array:
    """Return the estimate of Zhang and Stephens (2009) for each sorted row of `excesses` over a threshold.

    It averages theta = -shape / scale over a grid, with the profile likelihood as the weight.
    """
    count = excesses.shape[1]
    grid_size = MIN_GRID_SIZE + int(np.sqrt(count))
    maxima = excesses[:, -1:]
    quartiles = np.maximum(excesses[:, int(count / 4 + 0.5) - 1], MIN_QUARTILE_FRACTION * excesses[:, -1])
    thetas = (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (3 * quartiles[:, None]) + 1 / maxima
    # Single precision is enough for the weights of the grid.
    scaled_thetas = (-thetas * maxima).astype(np.float32)
    scaled_excesses = (excesses / maxima).astype(np.float32)
    shapes = np.log1p(scaled_thetas[..., None] * scaled_excesses[:, None]).mean(axis=2).astype(float)
    log_likelihoods = count * (np.log(-thetas / shapes) - shapes - 1)
    weights = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
    theta = (thetas * weights).sum(axis=1) / weights.sum(axis=1)
    shape = np.log1p(-theta[:, None] * excesses).mean(axis=1)
    return (count * shape + PRIOR_DRAW_COUNT * PRIOR_SHAPE) / (count + PRIOR_DRAW_COUNT)
