"""Linear problems with kernel priors, against the dense kriging equations."""

import numpy as np
import pytest
from scipy import stats
from support import assert_close, make_gaussian
from support.oracles import build_grid_points, build_kernel_matrix, compute_kriging_posterior

METHODS = ["dense", "data_space", "cg"]
KERNELS = [
    {"type": "exponential"},
    {"type": "squared_exponential"},
    {"type": "matern", "nu": 2.5},
    {"type": "matern", "nu": 0.8},
]
# On the large grid a kernel uses FFT products, and conjugate gradients use the Vecchia preconditioner.
SMALL_SHAPE = (15, 11)
LARGE_SHAPE = (41, 27)
GRID_CASES = [(SMALL_SHAPE, kernel, method) for kernel in KERNELS for method in METHODS] + [
    (LARGE_SHAPE, KERNELS[0], "cg"),
    (LARGE_SHAPE, KERNELS[1], "data_space"),
    (LARGE_SHAPE, KERNELS[2], "dense"),
]


@pytest.mark.parametrize(("shape", "kernel", "method"), GRID_CASES)
def test_anisotropic_kernel_on_a_grid_with_missing_values(workspace, rng, shape, kernel, method):
    points = build_grid_points(shape, [0.1, 0.2])
    prior = 1.69 * build_kernel_matrix(points, kernel["type"], np.array([0.5, 1.1]), kernel.get("nu"))
    is_observed = rng.random(len(points)) < 0.35
    data = np.sin(build_grid_points(shape).sum(axis=1) / 7)
    noise = 0.01 * np.eye(is_observed.sum())
    mean, covariance = compute_kriging_posterior(np.eye(len(points))[is_observed], data[is_observed], noise, prior, 0.5)
    spec = {
        "unknowns": {"f": {"shape": list(shape), "extent": [[0, 0.1 * shape[0]], [-1, 0.2 * shape[1] - 1]]}},
        "forward": "identity",
        "data": np.where(is_observed, data, np.nan).reshape(shape),
        "noise": make_gaussian(std=0.1),
        "prior": make_gaussian(mean=0.5, std=1.3, kernel=kernel | {"length": [0.5, 1.1]}),
        "estimator": {"type": "CM", "method": method, "covariance": False},
    }
    result = workspace.solve(spec)
    assert_close(result["f_CM"].ravel(), mean, 1e-5)
    errors = result["f_CM_std"].ravel() / covariance.diagonal() ** 0.5 - 1
    solve_error = 1e-3 if method == "cg" else 0
    assert np.sqrt(np.mean(errors**2)) < 1.3 * result.diagnostics.get("std_error", 0) + solve_error + 1e-6


def test_scattered_points_with_an_unknown_level(workspace, rng):
    size = 1020
    points = rng.uniform(0, 10, (size, 2))
    is_observed = np.arange(size) % 6 == 0
    data = 40 + np.sin(points[:, 0])
    prior = np.pad(build_kernel_matrix(points, "matern", 2, 1.5), (0, 1))
    prior[-1, -1] = 1e4
    matrix = np.c_[np.eye(size), np.ones(size)][is_observed]
    mean, covariance = compute_kriging_posterior(matrix, data[is_observed], 0.04 * np.eye(len(matrix)), prior)
    kernel = {"type": "matern", "nu": 1.5, "length": 2, "points": points}
    spec = {
        "unknowns": {"f": {"shape": size}, "level": {}},
        "data": np.where(is_observed, data, np.nan),
        "forward": {"type": "identity", "then": "h + level"},
        "noise": make_gaussian(std=0.2),
        "prior": {"f": make_gaussian(kernel=kernel), "level": make_gaussian(std=100)},
        "estimator": "CM",
    }
    result = workspace.solve(spec)
    assert_close(np.append(result["f_CM"], result["level_CM"]), mean, 1e-7)
    assert_close(np.append(result["f_CM_std"], result["level_CM_std"]), covariance.diagonal() ** 0.5, 1e-7)


@pytest.mark.parametrize(("noise_std", "stride"), [(1e-5, 30), (1e-7, 10), (1e-8, 10), (1e-10, 10)])
def test_nearly_noiseless_kriging_is_accurate_or_fails_a_check(workspace, noise_std, stride):
    indices = np.arange(50 * stride)
    spec = {
        "data": np.where(indices % stride == 0, np.sin(0.15 * indices / stride), np.nan),
        "forward": "identity",
        "noise": make_gaussian(std=noise_std),
        "prior": make_gaussian(kernel={"type": "squared_exponential", "length": 5 * stride}),
        "estimator": {"type": "CM", "method": "data_space"},
    }
    result = workspace.solve(spec, exit_code=None)
    assert result.failed_checks == (set() if noise_std > 1e-6 else {"precision"})
    assert result.failed_checks or np.all(result["f_CM_std"][::stride] <= noise_std)
    assert not np.isnan(result["f_CM_std"]).any()


def test_smooth_field_with_an_unknown_mean(workspace):
    prior = 1.44 * build_kernel_matrix(build_grid_points((30,)), "squared_exponential", 7) + 25
    data = 3 + np.sin(np.arange(30) / 5)
    noise = 0.01 * np.eye(30)
    mean, covariance = compute_kriging_posterior(np.eye(30), data, noise, prior, 1.0)
    field_prior = make_gaussian(mean="mu", std=1.2, kernel={"type": "squared_exponential", "length": 7})
    spec = {
        "unknowns": {"f": {"shape": 30}, "mu": {}},
        "data": data,
        "forward": "identity",
        "noise": make_gaussian(std=0.1),
        "prior": {"f": field_prior, "mu": make_gaussian(mean=1, std=5)},
        "estimator": "CM",
    }
    result = workspace.solve(spec)
    assert_close(result["f_CM"], mean, 1e-7)
    assert_close(result["CM_covariance"][:30, :30], covariance, 1e-6)
    assert result.summary["log_evidence"] == pytest.approx(
        stats.multivariate_normal.logpdf(data - 1, cov=prior + noise)
    )
