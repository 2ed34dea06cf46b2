"""Expectation propagation against exact probabilities of boxes."""

import numpy as np
import pytest
from scipy import special

from bayescli.diagnostics.box_probability import compute_box_log_probability


def test_independent_elements_are_exact_far_into_the_tails():
    stds = np.array([1e-6, 2, 3e5])
    lower = np.array([20, -np.inf, -1])
    upper = np.array([np.inf, -7, 0.5])
    expected = special.log_ndtr(-20) + special.log_ndtr(-7) + np.log(special.ndtr(0.5) - special.ndtr(-1))
    assert compute_box_log_probability(np.diag(stds**2), stds * lower, stds * upper) == pytest.approx(expected)


@pytest.mark.parametrize("size", [2, 10, 50])
def test_orthant_of_equicorrelated_elements(size):
    """At a correlation of 1/2, the orthant is the event that one of size + 1 independent variables is the least."""
    covariance = (np.eye(size) + 1) / 2
    log_probability = compute_box_log_probability(covariance, np.zeros(size), np.full(size, np.inf))
    assert log_probability == pytest.approx(-np.log(size + 1), abs=0.06)
