"""The probability of a box under a Gaussian, by expectation propagation (Cunningham et al., 2011)."""

import numpy as np
from scipy.special import log_ndtr

from bayescli.core.arrays import Array

# All sites are updated at once, by this fraction of their change, since a full step can oscillate.
_DAMPING = 0.6
_MAX_ITERATIONS = 100
# The iteration ends when the log probability changes by less than this. Finite differences of it need so many digits.
_TOLERANCE = 1e-8
# A bound farther than this many std from the mean is moved to that distance on the inside, where it removes no mass.
_MAX_STD_COUNT = 1e3


def compute_box_log_probability(covariance: Array, lower: Array, upper: Array) -> float:
    """Return the log probability that N(0, `covariance`) is between `lower` and `upper`, or NaN if that fails.

    The result is exact for independent elements. Each bound is replaced by a Gaussian factor, its site.
    """
    stds = np.sqrt(covariance.diagonal())
    correlation = covariance / np.outer(stds, stds)
    lower = np.maximum(lower / stds, -_MAX_STD_COUNT)
    upper = np.minimum(upper / stds, _MAX_STD_COUNT)
    # Each site is exp(shift x - precision x² / 2).
    precisions = np.zeros(stds.size)
    shifts = np.zeros(stds.size)
    previous = np.inf
    for _ in range(_MAX_ITERATIONS):
        roots = np.sqrt(precisions)
        system = np.eye(stds.size) + correlation * np.outer(roots, roots)
        posterior = correlation - (correlation * roots) @ np.linalg.solve(system, roots[:, None] * correlation)
        means = posterior @ shifts
        cavity_precisions = 1 / posterior.diagonal() - precisions
        cavity_shifts = means / posterior.diagonal() - shifts
        log_masses, tilted_means, tilted_variances = _compute_truncated_moments(
            cavity_shifts / cavity_precisions, cavity_precisions**-0.5, lower, upper
        )
        site_constants = (
            np.log1p(precisions / cavity_precisions)
            + cavity_shifts**2 / cavity_precisions
            - (cavity_shifts + shifts) ** 2 / (cavity_precisions + precisions)
        )
        gaussian_part = shifts @ means - np.linalg.slogdet(system)[1]
        log_probability = float(log_masses.sum() + (site_constants.sum() + gaussian_part) / 2)
        if not abs(log_probability - previous) > _TOLERANCE * max(1, abs(log_probability)):
            break
        previous = log_probability
        precisions += _DAMPING * (np.maximum(1 / tilted_variances - cavity_precisions, 0) - precisions)
        shifts += _DAMPING * (tilted_means / tilted_variances - cavity_shifts - shifts)
    return log_probability


def _compute_truncated_moments(means: Array, stds: Array, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Return the log mass, the mean and the variance of each Gaussian between its bounds."""
    low = (lower - means) / stds
    high = (upper - means) / stds
    # The mass is computed in the lower tail, where it keeps its relative precision.
    is_mirrored = low + high > 0
    near_tails = log_ndtr(np.where(is_mirrored, -low, high))
    log_masses = near_tails + np.log(-np.expm1(log_ndtr(np.where(is_mirrored, -high, low)) - near_tails))
    low_densities, high_densities = np.exp(-np.square([low, high]) / 2 - log_masses) / np.sqrt(2 * np.pi)
    offsets = low_densities - high_densities
    variance_ratios = 1 + low * low_densities - high * high_densities - offsets**2
    return log_masses, means + stds * offsets, stds**2 * variance_ratios
