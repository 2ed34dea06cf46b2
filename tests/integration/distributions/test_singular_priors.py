"""Bounds with a prior whose covariance is numerically singular, as that of a squared exponential kernel is."""

import numpy as np
import pytest
from scipy import optimize
from support import assert_moments, make_gaussian
from support.small_multistart import use_small_multistart

SIZE = 30
POSITIONS = np.arange(float(SIZE))
COVARIANCE = 4 * np.exp(-0.5 * (np.subtract.outer(POSITIONS, POSITIONS) / 6) ** 2)
PRIORS = {
    "kernel": make_gaussian(mean=0.2, std=2, kernel={"type": "squared_exponential", "length": 6}),
    "matrix": make_gaussian(mean=0.2, covariance=COVARIANCE),
}


@pytest.fixture(autouse=True)
def small_multistart(monkeypatch):
    use_small_multistart(monkeypatch)


def build_spec(data, prior, estimator, noise_std=0.2, lower=0):
    return {
        "data": data,
        "unknowns": {"f": {"shape": SIZE, "lower": lower}},
        "forward": "identity",
        "noise": make_gaussian(std=noise_std),
        "prior": PRIORS[prior],
        "estimator": estimator,
    }


def compute_unbounded_posterior(data, noise_std=0.2):
    """Return the mean, and a factor of the covariance with a column for each direction that has some variance."""
    gain = np.linalg.solve(COVARIANCE + noise_std**2 * np.eye(SIZE), COVARIANCE)
    values, vectors = np.linalg.eigh(noise_std**2 * gain)
    return 0.2 + gain @ (data - 0.2), vectors[:, -16:] * np.sqrt(abs(values[-16:]))


@pytest.mark.parametrize("prior", PRIORS)
def test_mode_on_an_active_bound_matches_a_quadratic_programme(workspace, rng, prior):
    data = np.sin(POSITIONS / 4) + 0.5 + rng.normal(0, 0.2, SIZE)
    mean, factor = compute_unbounded_posterior(data)
    constraint = optimize.LinearConstraint(factor, -mean)
    latent = optimize.minimize(lambda z: z @ z, np.zeros(16), method="SLSQP", constraints=constraint, tol=1e-12).x
    assert mean.min() < -0.2
    np.testing.assert_allclose(
        workspace.solve(build_spec(data, prior, "MAP"))["f_MAP"], mean + factor @ latent, atol=1e-3
    )


def test_mean_near_a_bound_matches_rejection_sampling(workspace, rng):
    data = np.sin(POSITIONS / 4) + 1 + rng.normal(0, 0.2, SIZE)
    mean, factor = compute_unbounded_posterior(data)
    draws = mean + rng.standard_normal((200_000, 16)) @ factor.T
    draws = draws[draws.min(axis=1) > 0]
    assert 10_000 < len(draws) < 180_000
    assert_moments(workspace.solve(build_spec(data, "kernel", "CM")), "f", draws.mean(axis=0), draws.std(axis=0))


@pytest.mark.parametrize(("noise_std", "exit_code"), [(1e-2, 0), (1e-5, 3)])
def test_std_is_correct_or_the_nugget_fails_a_check(workspace, noise_std, exit_code):
    data = np.sin(POSITIONS / 9)
    result = workspace.solve(build_spec(data, "kernel", "MAP", noise_std, lower=-5), exit_code=exit_code)
    if exit_code:
        assert "precision" in result.failed_checks
    else:
        factor = compute_unbounded_posterior(data, noise_std)[1]
        np.testing.assert_allclose(result["f_MAP_std"], np.linalg.norm(factor, axis=1), rtol=1e-3)
