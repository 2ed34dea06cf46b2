"""Each linear-Gaussian solver on smoothness priors, correlated noise and sparse matrices, against dense algebra."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import sparse, stats
from support import assert_close, make_covariance, make_gaussian, make_matrix_model
from support.oracles import (
    build_dense_matrix,
    build_difference_matrix,
    build_grid_points,
    build_kernel_matrix,
    compute_kriging_posterior,
    compute_posterior,
    convolve,
)

from bayescli.solvers.gaussian import iterative_inverse, reduced_grid

PSF = np.outer([1, 3, 1], [1, 2, 4, 2, 1]) / 50
METHODS = ["transform", "dense", "data_space", "sparse", "cg"]


def make_smoothness(std, **settings):
    return {"type": "smoothness", "std": std} | settings


def make_convolution(psf, boundary="reflect"):
    return {"type": "convolution", "psf": psf, "boundary": boundary}


@dataclass
class DeblurringProblem:
    """A spec without an estimator, with its forward matrix and its exact posterior."""

    spec: dict
    matrix: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray


@pytest.fixture
def problem(rng):
    shape = (12, 9)
    matrix = build_dense_matrix(lambda image: convolve(image, PSF, "reflect"), shape)
    differences = build_difference_matrix(shape)
    data = rng.normal(3, 1, shape)
    prior_mean = rng.normal(size=shape)
    spec = {
        "data": data,
        "forward": make_convolution(PSF),
        "noise": make_gaussian(std=0.3),
        "prior": make_smoothness(0.7, mean=prior_mean),
    }
    precision = differences.T @ differences / 0.49
    mean, covariance = compute_posterior(matrix, data.ravel(), 0.09, precision, prior_mean.ravel())
    return DeblurringProblem(spec, matrix, mean, covariance)


@pytest.mark.parametrize("method", METHODS)
def test_estimates_and_diagnostics_match_dense_algebra(workspace, problem, method):
    estimator = {"type": "CM", "method": method, "resolution": True, "level": 0.8}
    result = workspace.solve(problem.spec | {"derived": {"rows": "sum(f, axis=1)"}, "estimator": estimator})
    row_sums = np.kron(np.eye(12), np.ones(9))
    resolution = problem.covariance @ problem.matrix.T @ problem.matrix / 0.09
    std = problem.covariance.diagonal() ** 0.5
    chi_squared = np.sum((problem.matrix @ problem.mean - problem.spec["data"].ravel()) ** 2) / 0.09
    tolerance = 1e-5 if method == "cg" else 1e-9
    assert_close(result["f_CM"].ravel(), problem.mean, tolerance)
    assert_close(result["f_CM_std"].ravel(), std, tolerance)
    assert_close(result["f_CM_upper"].ravel(), stats.norm.ppf(0.9, problem.mean, std), tolerance)
    assert_close(result["CM_covariance"], problem.covariance, tolerance)
    assert_close(result["rows_CM_covariance"], row_sums @ problem.covariance @ row_sums.T, tolerance)
    assert_close(result["CM_resolution"], resolution, tolerance)
    diagnostics = result.diagnostics
    assert diagnostics["dofs"] == pytest.approx(np.trace(resolution), rel=tolerance)
    assert diagnostics["chi_squared"] == pytest.approx(chi_squared, rel=tolerance)
    expected_range = stats.chi2.interval(0.95, 108 - diagnostics["dofs"])
    assert diagnostics["chi_squared_range"] == pytest.approx(expected_range, rel=0.002)
    assert "f_CM_std_ratio" not in result


@pytest.mark.parametrize("method", METHODS)
def test_draws_follow_the_posterior(workspace, problem, method):
    result = workspace.solve(problem.spec | {"estimator": {"type": "MCMC", "method": method, "draws": 1000}})
    draws = result.samples["f"].reshape(4000, -1)
    whitened = np.linalg.solve(np.linalg.cholesky(problem.covariance), (draws - problem.mean).T)
    assert abs(whitened.mean(axis=1)).max() < 4.5 / 4000**0.5
    assert abs(np.cov(whitened) - np.eye(108)).max() < 6 / 4000**0.5


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_results_scale_with_the_unit(workspace, problem, method, unit):
    spec = problem.spec | {
        "data": unit * problem.spec["data"],
        "noise": make_gaussian(std=0.3 * unit),
        "prior": make_smoothness(0.7 * unit, mean=unit * problem.spec["prior"]["mean"]),
        "estimator": {"type": "CM", "method": method},
    }
    result = workspace.solve(spec)
    assert_close(result["f_CM"].ravel(), unit * problem.mean, 1e-5)
    assert_close(result["f_CM_std"].ravel(), unit * problem.covariance.diagonal() ** 0.5, 1e-5)


@pytest.mark.parametrize("method", ["auto", "dense", "sparse", "data_space", "cg"])
@pytest.mark.parametrize(("boundary", "order"), [("periodic", 2), ("zero", 1), ("reflect", 2)])
def test_boundary_conditions_and_marginal_likelihood(workspace, rng, method, boundary, order):
    shape = (7, 6)
    psf = rng.random((2, 3))
    data = rng.random(shape)
    matrix = build_dense_matrix(lambda image: convolve(image, psf, boundary), shape)
    differences = build_difference_matrix(shape, boundary)
    precision = np.linalg.matrix_power(differences.T @ differences, order) / 0.16
    mean, covariance = compute_posterior(matrix, data.ravel(), 0.04, precision)
    spec = {
        "data": data,
        "forward": make_convolution(psf, boundary),
        "noise": make_gaussian(std=0.2),
        "prior": make_smoothness(0.4, order=order, boundary=boundary),
        "estimator": {"type": "MAP", "method": method},
    }
    result = workspace.solve(spec)
    assert_close(result["f_MAP"].ravel(), mean, 1e-5)
    assert_close(result["MAP_covariance"], covariance, 1e-5)
    if boundary == "zero":
        prior = np.linalg.inv(precision)
        assert_close(result["f_MAP_std_ratio"].ravel(), (covariance.diagonal() / prior.diagonal()) ** 0.5, 1e-5)
        expected = stats.multivariate_normal.logpdf(data.ravel(), cov=matrix @ prior @ matrix.T + 0.04 * np.eye(42))
        assert result.summary["log_evidence"] == (None if method == "cg" else pytest.approx(expected))


@pytest.mark.parametrize("order", [1, 2])
def test_spacing_turns_differences_into_derivatives(workspace, rng, order):
    depths = np.cumsum(rng.uniform(0.5, 3, 9))
    data = rng.normal(size=9)
    derivative = np.diff(np.eye(9), axis=0) / np.diff(depths)[:, None]
    if order == 2:
        derivative = np.diff(derivative, axis=0) * (2 / (depths[2:] - depths[:-2]))[:, None]
    spec = {"data": data, "forward": "identity", "noise": make_gaussian(std=0.5), "estimator": "CM"}
    result = workspace.solve(spec | {"prior": make_smoothness(0.3, order=order, spacing=depths)})
    assert_close(result["CM_covariance"], compute_posterior(np.eye(9), data, 0.25, derivative.T @ derivative / 0.09)[1])


@pytest.mark.parametrize("method", ["dense", "data_space", "cg"])
def test_two_observations_with_correlated_noise_and_a_missing_value(workspace, rng, method):
    matrix = rng.normal(size=(30, 20))
    indirect_data = rng.normal(size=30)
    direct_data = rng.normal(size=20)
    indirect_data[4] = np.nan
    noise = np.diag([0.0] * 30 + [9.0] * 20)
    noise[:30, :30] = 0.25 * build_kernel_matrix(build_grid_points((30,)), "exponential", 3)
    is_observed = np.arange(50) != 4
    prior = make_covariance(rng, 20)
    mean, covariance = compute_kriging_posterior(
        np.r_[matrix, np.eye(20)][is_observed],
        np.r_[indirect_data, direct_data][is_observed],
        noise[is_observed][:, is_observed],
        prior,
    )
    observations = [
        {
            "data": indirect_data,
            "forward": make_matrix_model(matrix),
            "noise": make_gaussian(std=0.5, kernel={"type": "exponential", "length": 3}),
        },
        {"data": direct_data, "forward": "identity", "noise": make_gaussian(std=3)},
    ]
    spec = {"observations": observations, "prior": make_gaussian(covariance=prior)}
    result = workspace.solve(spec | {"estimator": {"type": "CM", "method": method}})
    assert_close(result["f_CM"], mean, 1e-5)
    assert_close(result["CM_covariance"], covariance, 1e-5)


@pytest.mark.parametrize("key", ["precision", "whitening", "covariance"])
@pytest.mark.parametrize("role", ["prior", "noise"])
def test_sparse_matrix_defines_a_gaussian(workspace, rng, key, role):
    size = 600
    factor = sparse.diags_array([rng.uniform(1, 2, size), rng.normal(0, 0.4, size - 3)], offsets=[0, 3]).tocsr()
    gram = factor.T @ factor
    sparse.save_npz("matrix.npz", factor if key == "whitening" else gram)
    data = rng.normal(size=size)
    specified = 4 * (gram.toarray() if key == "covariance" else np.linalg.inv(gram.toarray()))
    covariances = {"noise": np.eye(size), "prior": np.eye(size)} | {role: specified}
    mean, covariance = compute_kriging_posterior(np.eye(size), data, covariances["noise"], covariances["prior"])
    spec = {
        "data": data,
        "forward": "identity",
        "noise": make_gaussian(std=1),
        "prior": make_gaussian(std=1),
        "estimator": "CM",
    }
    result = workspace.solve(spec | {role: make_gaussian(std=2, **{key: "matrix.npz"})})
    assert_close(result["f_CM"], mean)
    assert_close(result["f_CM_std"], covariance.diagonal() ** 0.5)
    data_covariance = stats.Covariance.from_cholesky(np.linalg.cholesky(specified + np.eye(size)))
    assert result.summary["log_evidence"] == pytest.approx(stats.multivariate_normal.logpdf(data, cov=data_covariance))


@pytest.mark.parametrize(
    ("technique", "shape", "missing_fraction"),
    [("reduced grid", (70, 60), 0), ("probing", (70, 60), 0.1), ("draws", (50, 44), 0.995)],
)
def test_estimated_std_is_within_its_reported_error(workspace, rng, monkeypatch, technique, shape, missing_fraction):
    monkeypatch.setattr(reduced_grid, "REDUCED_SIZES", (900, 1600))
    data = rng.normal(size=shape)
    psf = rng.random((3, 2))
    data[rng.random(shape) < missing_fraction] = np.nan
    spec = {
        "data": data,
        "forward": make_convolution(psf, "zero"),
        "noise": make_gaussian(std=0.3),
        "prior": make_smoothness(0.4),
    }
    exact = workspace.solve(spec | {"estimator": {"type": "CM", "method": "sparse"}})
    result = workspace.solve(spec | {"estimator": {"type": "CM", "method": "cg", "std_error": 0.05}})
    diagnostics = result.diagnostics
    errors = result["f_CM_std"] / exact["f_CM_std"] - 1
    assert technique in diagnostics["std_errors"]["f"]["by"]
    assert np.sqrt(np.mean(errors**2)) < 1.3 * diagnostics["std_error"] + 1e-3 < 0.07
    assert abs((result["f_CM"] - exact["f_CM"]) / exact["f_CM_std"]).max() < 0.01
    assert abs(diagnostics["dofs"] - exact.diagnostics["dofs"]) < 6 * diagnostics["dofs_error"] + 0.01


def test_unconverged_solve_fails_a_check(workspace, problem, monkeypatch):
    monkeypatch.setattr(iterative_inverse, "MAX_CG_ITERATIONS", 2)
    result = workspace.solve(problem.spec | {"estimator": {"type": "CM", "method": "cg"}}, exit_code=3)
    assert result.failed_checks == {"solves"}


@pytest.mark.parametrize("method", METHODS)
def test_null_direction_of_both_model_and_prior_is_reported(workspace, problem, method):
    changes = {"forward": make_convolution(np.array([[-1.0, 2, -1]])), "estimator": {"type": "CM", "method": method}}
    result = workspace.solve(problem.spec | changes, exit_code=3)
    assert result.failed_checks == {"unique"}
    assert "improper" in result.stderr
    assert np.isinf(result["f_CM_std"]).all()


def test_problem_that_exceeds_memory_is_rejected_with_its_size(workspace):
    spec = {
        "unknowns": {"f": {"shape": [250_000]}},
        "data": np.zeros(250_000),
        "forward": "identity",
        "noise": make_gaussian(std=1),
        "prior": make_smoothness(1),
        "estimator": {"type": "CM", "covariance": True},
    }
    message = workspace.get_spec_error(spec)
    assert "TB" in message
    assert "covariance: false" in message


def test_std_of_a_field_stays_exact_beside_an_unknown_background(workspace, rng):
    spec = {
        "unknowns": {"b": {}, "f": {"shape": [70, 60]}},
        "data": rng.normal(size=(70, 60)),
        "noise": make_gaussian(std=0.1),
        "forward": make_convolution(PSF) | {"acts_on": "f", "then": "h + b"},
        "prior": {"f": make_smoothness(0.3), "b": make_gaussian(std=0.2)},
    }
    exact = workspace.solve(spec | {"estimator": {"type": "CM", "method": "sparse"}})
    result = workspace.solve(spec | {"estimator": {"type": "CM", "method": "cg"}})
    assert result.diagnostics["std_error"] == 0
    np.testing.assert_allclose(result["f_CM_std"], exact["f_CM_std"], rtol=1e-5)
