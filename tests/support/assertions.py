"""Assertions on arrays and on Monte Carlo estimates."""

import numpy as np
from scipy import stats

# The probability that `assert_moments` rejects a correct mean, or a correct std, in any element.
FALSE_ALARM_PROBABILITY = 1e-4
# In posterior stds. A larger Monte Carlo standard error would let a biased sampler pass.
MAX_RELATIVE_MCSE = 0.035


def assert_close(actual, expected, tolerance=1e-9):
    """Assert equal shapes, and equal values to within `tolerance` times the largest magnitude in `expected`."""
    expected = np.asarray(expected, float)
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max())


def assert_moments(result, name, mean, std):
    """Assert that the CM estimate of `name` and its std match `mean` and `std` within their Monte Carlo errors.

    The bound has a Bonferroni correction: it is 3.9 standard errors for one element, and 4.9 for 100.
    """
    max_z_score = stats.norm.isf(FALSE_ALARM_PROBABILITY / 2 / result[f"{name}_CM"].size)
    assert np.all(abs(result[f"{name}_CM"] - mean) < max_z_score * result[f"{name}_CM_mcse"])
    assert np.all(abs(result[f"{name}_CM_std"] - std) < max_z_score * result[f"{name}_CM_std_mcse"])
    assert np.all(result[f"{name}_CM_mcse"] < MAX_RELATIVE_MCSE * std)
