"""The moments and quantiles of one-dimensional Gaussian mixtures, for many elements at once."""

import numpy as np

from bayescli.core.arrays import Array, Shape, iter_blocks
from bayescli.result import Marginal

# The search for the quantiles: its block size in elements, its iteration limit, and its tolerance in std.
_QUANTILE_BLOCK_SIZE = 2**18
_MAX_QUANTILE_ITERATIONS = 50
_QUANTILE_TOLERANCE = 3e-4
# A positive number that only prevents a division by zero.
_TINY = 1e-300


def summarise_gaussian_mixtures(weights: Array, means: Array, stds: Array, level: float, shape: Shape) -> Marginal:
    """Return the moments and credible intervals of mixtures. `means` and `stds` are shaped (component, element)."""
    parts = []
    for span in iter_blocks(means.shape[1], len(weights), _QUANTILE_BLOCK_SIZE):
        block_means = means[:, span]
        block_stds = np.maximum(stds[:, span], _TINY)
        mean = weights @ block_means
        std = np.sqrt(weights @ (block_stds**2 + (block_means - mean) ** 2))
        lower = _find_mixture_quantiles(weights, block_means, block_stds, mean, std, (1 - level) / 2)
        upper = _find_mixture_quantiles(weights, block_means, block_stds, mean, std, (1 + level) / 2)
        parts.append([mean, std, lower, upper])
    return Marginal(*np.concatenate(parts, axis=1).reshape(4, *shape))


def _find_mixture_quantiles(
    weights: Array, means: Array, stds: Array, mixture_mean: Array, mixture_std: Array, probability: float
) -> Array:
    """Return a quantile of each mixture by Newton's method, with bisection where a step would leave the bracket."""
    from scipy.special import ndtr, ndtri

    component_quantiles = means + ndtri(probability) * stds
    lower = component_quantiles.min(axis=0)
    upper = component_quantiles.max(axis=0)
    quantiles = mixture_mean + ndtri(probability) * mixture_std
    for _ in range(_MAX_QUANTILE_ITERATIONS):
        scores = (quantiles - means) / stds
        excess = weights @ ndtr(scores) - probability
        lower = np.where(excess < 0, quantiles, lower)
        upper = np.where(excess < 0, upper, quantiles)
        step = -excess * np.sqrt(2 * np.pi) / (weights @ (np.exp(-(scores**2) / 2) / stds))
        candidates = quantiles + step
        previous = quantiles
        quantiles = np.where((candidates >= lower) & (candidates <= upper), candidates, (lower + upper) / 2)
        if not np.any(abs(quantiles - previous) > _QUANTILE_TOLERANCE * mixture_std):
            break
    return quantiles
