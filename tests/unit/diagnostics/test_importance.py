"""Importance weights and the tests on them, against distributions with known tails and quantiles."""

import numpy as np
import pytest
from scipy import stats

from bayescli.diagnostics import importance

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def draw_scalar_proposal(rng, count):
    """Return scalar draws of the standard proposal, and their log-densities."""
    draws = importance.draw_standard_proposal(rng, count, 1)[:, 0]
    return draws, importance.compute_proposal_log_density(draws**2, 1)


def test_proposal_density_is_that_of_an_equal_mixture(rng):
    points = 3 * rng.normal(size=(5, 4))
    student = stats.multivariate_t(np.zeros(4), df=importance.PROPOSAL_DOF)
    expected = (stats.multivariate_normal(np.zeros(4)).pdf(points) + student.pdf(points)) / 2
    np.testing.assert_allclose(np.exp(importance.compute_proposal_log_density((points**2).sum(axis=1), 4)), expected)


def test_pareto_k_recovers_the_shape_of_each_row(rng):
    shapes = np.array([0.3, 0.6, 1.0])
    log_ratios = shapes[:, None, None] * rng.exponential(size=(3, 20, 4000))
    weights, pareto_k = importance.smooth_weights(log_ratios)
    np.testing.assert_allclose(pareto_k.mean(axis=1), shapes, atol=0.1)
    np.testing.assert_allclose(weights.sum(axis=-1), 1)


def test_degenerate_weights_have_infinite_pareto_k():
    log_ratios = np.full((3, 200), -np.inf)
    log_ratios[1, :3] = 0
    log_ratios[2] = 0
    assert importance.smooth_weights(log_ratios).pareto_k.tolist() == [np.inf, np.inf, -np.inf]


def test_summary_errors_match_the_scatter_of_repeated_runs(rng):
    target = stats.gamma(6, loc=-2, scale=0.4)
    draws, log_densities = (part.reshape(200, 1000) for part in draw_scalar_proposal(rng, 200_000))
    weights = importance.normalise_weights(target.logpdf(draws) - log_densities)
    summary = importance.summarise_weighted_values(draws[:, None], weights, 0.95)
    masses = target.cdf(summary.upper) - target.cdf(summary.lower)
    assert masses.mean() == pytest.approx(0.95, abs=0.002)
    assert summary.std.mean() == pytest.approx(target.std(), rel=0.01)
    # An error of 1 is a quarter of the tolerance of 0.02.
    assert masses.std() == pytest.approx(0.005 * summary.interval_error.mean(), rel=0.25)


@pytest.mark.parametrize(
    ("shift", "scale", "is_accurate"),
    [(0, 1, True), (0.05, 1.02, True), (0.5, 1, False), (0, 1.12, False), (0, 0.88, False)],
)
def test_gaussian_passes_only_within_the_tolerance(rng, shift, scale, is_accurate):
    draws, log_densities = (part.reshape(50, 512) for part in draw_scalar_proposal(rng, 50 * 512))
    weights = importance.normalise_weights(stats.norm(shift, scale).logpdf(draws) - log_densities)
    gaussian_weights = importance.normalise_weights(-(draws**2) / 2 - log_densities)
    _, bounds = importance.measure_gaussian_error(draws[:, None], weights, draws[:, None], gaussian_weights, 0.95)
    assert np.all((bounds <= 1) == is_accurate)
