"""Scales and lengths that are `auto` or unknowns, against the marginal likelihood from dense algebra."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from scipy import linalg, ndimage, optimize, special, stats
from support import assert_close, make_gaussian
from support.oracles import build_difference_matrix, build_grid_points, build_kernel_matrix

SIZE = 60
BLUR = ndimage.gaussian_filter1d(np.eye(SIZE), 1.5, axis=0)
DIFFERENCES = build_difference_matrix((SIZE,))
RNG = np.random.default_rng(2718)
DATA = BLUR @ np.cumsum(RNG.normal(0, 0.3, SIZE)) + 0.05 * RNG.normal(size=SIZE)
BLUR_SPEC = {"data": DATA, "forward": {"type": "convolution", "psf": make_gaussian(std=1.5)}}
AUTO_SMOOTHNESS = {"type": "smoothness", "std": "auto"}
HIERARCHICAL_SPEC = BLUR_SPEC | {
    "unknowns": {"f": {"shape": SIZE}, "noise": {}, "step": {}},
    "noise": make_gaussian(std="noise"),
    "prior": {
        "f": {"type": "smoothness", "std": "step"},
        "noise": {"type": "cauchy", "scale": 0.1},
        "step": {"type": "gamma", "shape": 2, "rate": 5},
    },
}
# The columns of EIGENVECTORS diagonalise both Gram matrices, with the eigenvalues BLUR_GAINS and 1 - BLUR_GAINS.
BLUR_GAINS, EIGENVECTORS = linalg.eigh(BLUR.T @ BLUR, BLUR.T @ BLUR + DIFFERENCES.T @ DIFFERENCES)


class ConditionalPosterior(NamedTuple):
    """The posterior of the signal at fixed scales, with the log marginal likelihood up to a constant."""

    mean: np.ndarray
    variances: np.ndarray
    log_marginal_likelihood: float


def compute_conditional_posterior(noise_std, step_std):
    precisions = BLUR_GAINS / noise_std**2 + (1 - BLUR_GAINS) / step_std**2
    mean = EIGENVECTORS @ (DATA @ BLUR @ EIGENVECTORS / noise_std**2 / precisions)
    misfit = np.sum((DATA - BLUR @ mean) ** 2) / noise_std**2 + np.sum((DIFFERENCES @ mean) ** 2) / step_std**2
    log_normaliser = -SIZE * np.log(noise_std) - (SIZE - 1) * np.log(step_std)
    log_marginal_likelihood = log_normaliser - (np.log(precisions).sum() + misfit) / 2
    return ConditionalPosterior(mean, EIGENVECTORS**2 @ (1 / precisions), log_marginal_likelihood)


def find_maximiser(log_density, *start):
    """Return the positive arguments that maximise `log_density`."""
    return np.exp(optimize.fmin(lambda logs: -log_density(*np.exp(logs)), np.log(start), xtol=1e-7, disp=False))


@cache
def compute_scale_quadrature():
    """Return a grid of (noise, step) pairs, their posterior weights, and the conditional means and variances."""
    grid = np.array([(noise, step) for noise in np.linspace(0.02, 0.11, 46) for step in np.linspace(0.08, 0.9, 42)])
    posteriors = [compute_conditional_posterior(*scales) for scales in grid]
    means, variances, log_densities = map(np.array, zip(*posteriors, strict=True))
    log_densities += stats.cauchy.logpdf(grid[:, 0], 0, 0.1) + stats.gamma.logpdf(grid[:, 1], 2, scale=1 / 5)
    return grid, special.softmax(log_densities), means, variances


@pytest.mark.parametrize("method", ["transform", "dense", "data_space", "sparse", "cg"])
def test_auto_maximises_the_marginal_likelihood_with_every_solver(workspace, method):
    expected = find_maximiser(lambda *scales: compute_conditional_posterior(*scales).log_marginal_likelihood, 0.05, 0.3)
    spec = BLUR_SPEC | {"noise": make_gaussian(std="auto"), "prior": AUTO_SMOOTHNESS}
    result = workspace.solve(spec | {"estimator": {"type": "MAP", "method": method, "interval": "gaussian"}})
    scales = [result.summary["tuned"][key] for key in ("noise.std", "prior.std")]
    assert scales == pytest.approx(expected, rel=0.03 if method == "cg" else 1e-3)
    assert_close(result["f_MAP_std"], np.sqrt(compute_conditional_posterior(*scales).variances), 1e-5)
    assert "marginal likelihood" in result.diagnostics["tuned_by"]


@pytest.mark.parametrize("method", ["dense", "data_space", "cg"])
def test_auto_kernel_length_is_a_local_maximum(workspace, rng, method):
    shape = (11, 11)
    points = build_grid_points(shape)

    def factorise_covariance(noise_std, std, length):
        kernel = build_kernel_matrix(points, "matern", length, 1.5)
        return np.linalg.cholesky(std**2 * kernel + noise_std**2 * np.eye(len(points)))

    data = factorise_covariance(0.2, 2, 4) @ rng.normal(size=len(points))

    def compute_log_marginal_likelihood(hyperparameters):
        factor = factorise_covariance(*hyperparameters)
        return -np.log(factor.diagonal()).sum() - np.sum(np.linalg.solve(factor, data) ** 2) / 2

    spec = {"data": data.reshape(shape), "forward": "identity", "noise": make_gaussian(std="auto")}
    spec["prior"] = make_gaussian(std="auto", kernel={"type": "matern", "nu": 1.5, "length": "auto"})
    tuned = workspace.solve(spec | {"estimator": {"type": "MAP", "method": method, "spread": False}}).summary["tuned"]
    optimum = np.array([tuned[key] for key in ("noise.std", "prior.std", "prior.kernel.length")])
    neighbours = optimum * np.exp(0.15 * np.r_[np.eye(3), -np.eye(3), [[0, 1.5, 1], [0, -1.5, -1]]])
    assert compute_log_marginal_likelihood(optimum) > max(map(compute_log_marginal_likelihood, neighbours))


def test_auto_in_a_product_of_priors_is_normalised(workspace):
    def compute_log_marginal_likelihood(step_std):
        covariance = np.linalg.inv(DIFFERENCES.T @ DIFFERENCES / step_std**2 + np.eye(SIZE) / 0.25)
        return stats.multivariate_normal.logpdf(DATA, cov=BLUR @ covariance @ BLUR.T + 0.0025 * np.eye(SIZE))

    priors = [make_gaussian(std=0.5), AUTO_SMOOTHNESS]
    result = workspace.solve(BLUR_SPEC | {"noise": make_gaussian(std=0.05), "prior": priors, "estimator": "MAP"})
    (expected,) = find_maximiser(compute_log_marginal_likelihood, 0.3)
    assert result.summary["tuned"] == pytest.approx({"prior.1.std": expected}, rel=1e-3)
    assert result.summary["log_evidence"] == pytest.approx(compute_log_marginal_likelihood(expected))


def test_maximum_at_zero_fails_only_a_conditional_interval(workspace):
    spec = {"data": np.tile([0.1, -0.1], 20), "forward": "identity", "noise": make_gaussian(std=1)}
    spec |= {"prior": AUTO_SMOOTHNESS}
    assert workspace.solve(spec | {"estimator": "MAP"})["f_MAP_std"].min() > 1.2 / np.sqrt(40)
    result = workspace.solve(spec | {"estimator": {"type": "MAP", "interval": "gaussian"}}, exit_code=3)
    assert result.failed_checks == {"scales"}
    assert "prior.std tends to 0" in result.stderr


@pytest.mark.parametrize(
    "estimator",
    [
        {"type": "CM"},
        {"type": "CM", "method": "sparse"},
        {"type": "MCMC", "ess": 400},
        {"type": "MCMC", "method": "dense", "ess": 400},
    ],
    ids=lambda estimator: f"{estimator['type']}-{estimator.get('method', 'auto')}",
)
def test_unknown_scales_are_marginalised(workspace, estimator):
    grid, weights, means, variances = compute_scale_quadrature()
    noise_stds, step_stds = grid.T
    result = workspace.solve(HIERARCHICAL_SPEC | {"derived": {"ratio": "step / noise"}, "estimator": estimator})
    tolerance = 4.5 / np.sqrt(result.diagnostics["ess_min"]) if estimator["type"] == "MCMC" else 2e-3
    conditional_moments = {
        "f": (means, variances),
        "noise": (noise_stds, 0),
        "step": (step_stds, 0),
        "ratio": (step_stds / noise_stds, 0),
    }
    for name, (conditional_means, conditional_variances) in conditional_moments.items():
        mean = weights @ conditional_means
        std = np.sqrt(weights @ (conditional_variances + (conditional_means - mean) ** 2))
        assert np.all(abs(result[f"{name}_CM"] - mean) < tolerance * std)
        np.testing.assert_allclose(result[f"{name}_CM_std"], std, rtol=tolerance)
    lower_tail_probabilities = weights @ stats.norm.cdf(result["f_CM_lower"], means, np.sqrt(variances))
    assert abs(lower_tail_probabilities - 0.025).max() < 0.16 * tolerance


def test_map_fixes_scales_at_their_marginal_mode(workspace):
    def compute_log_density(noise_std, step_std):
        log_prior = -np.log1p((noise_std / 0.1) ** 2) + np.log(step_std) - 5 * step_std
        return compute_conditional_posterior(noise_std, step_std).log_marginal_likelihood + log_prior

    expected = find_maximiser(compute_log_density, 0.05, 0.3)
    result = workspace.solve(HIERARCHICAL_SPEC | {"estimator": {"type": "MAP", "interval": "gaussian"}})
    assert [result["noise_MAP"], result["step_MAP"]] == pytest.approx(expected, rel=1e-3)
    assert_close(result["f_MAP_std"], np.sqrt(compute_conditional_posterior(*expected).variances), 1e-3)


def test_uncorrected_noise_std_whose_optimum_is_zero_is_one_standard_error_above_it(workspace):
    data = np.sin(np.arange(SIZE) / 5)
    covariance = build_kernel_matrix(build_grid_points((SIZE,)), "exponential", 5)

    def compute_log_density(noise_std):
        return np.log(noise_std) + stats.multivariate_normal.logpdf(data, cov=covariance + noise_std**2 * np.eye(SIZE))

    spec = {"data": data, "forward": "identity", "noise": make_gaussian(std="auto")}
    spec["estimator"] = {"type": "MAP", "interval": "gaussian"}
    result = workspace.solve(spec | {"prior": make_gaussian(std=1, kernel={"type": "exponential", "length": 5})})
    (expected,) = find_maximiser(compute_log_density, 0.1)
    assert result.summary["tuned"]["noise.std"] == pytest.approx(expected, rel=0.01)
    assert "noise.std from 0" in result.notes


def test_auto_with_large_counts_and_an_active_bound(workspace, rng):
    truth = 4000 * np.maximum(np.sin(np.arange(240) / 15), 0)
    spec = {"unknowns": {"f": {"shape": 240, "lower": 0}}, "forward": "identity", "estimator": "MAP"}
    spec |= {"data": rng.poisson(truth + 0.5).astype(float), "noise": {"type": "poisson", "background": 0.5}}
    result = workspace.solve(spec | {"prior": AUTO_SMOOTHNESS})
    assert result.summary["tuned"]["prior.std"] == pytest.approx(np.diff(truth).std(), rel=0.2)


def test_auto_ignores_a_bound_that_truncates_the_prior(workspace):
    spec = BLUR_SPEC | {"noise": make_gaussian(std=0.05), "prior": make_gaussian(mean=1, std="auto")}
    spec["estimator"] = "MAP"
    bounded = workspace.solve(spec | {"unknowns": {"f": {"shape": SIZE, "lower": -50}}})
    assert bounded.summary["tuned"] == pytest.approx(workspace.solve(spec).summary["tuned"], rel=0.01)
