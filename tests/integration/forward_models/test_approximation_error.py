"""Inexact forward models: the approximation error method, and data that are simulated on a finer grid."""

import numpy as np
import pytest
import yaml
from scipy import ndimage, stats
from support import ROOT, assert_close, make_covariance, make_formula_model, make_gaussian, make_matrix_model
from support.oracles import build_grid_points, build_kernel_matrix
from support.small_multistart import use_small_multistart

NOISELESS_SPEC = {"noise": make_gaussian(std=1e-9), "prior": make_gaussian(std=1e-9), "estimator": "MAP"}


@pytest.mark.parametrize("method", ["dense", "data_space", "cg"])
def test_error_of_a_linear_model_matches_its_closed_form(workspace, rng, method):
    matrix = rng.normal(size=(9, 4))
    error_matrix = 0.3 * rng.normal(size=(9, 4))
    prior_covariance = make_covariance(rng, 4)
    prior_mean = np.array([1, -2, 3, 0.5])
    data = 3 * rng.normal(size=9)
    is_observed = np.arange(9) != 4
    spec = {
        "data": np.where(is_observed, data, np.nan),
        "forward": make_matrix_model(matrix),
        "noise": make_gaussian(std=0.1, mean=0.2),
        "approximation_error": {"forward": {"matrix": matrix + error_matrix}, "draws": 10_000},
        "prior": make_gaussian(mean=prior_mean, covariance=prior_covariance),
        "estimator": {"type": "CM", "method": method},
    }
    result = workspace.solve(spec)
    matrix = matrix[is_observed]
    error_matrix = error_matrix[is_observed]
    noise_covariance = error_matrix @ prior_covariance @ error_matrix.T + 0.01 * np.eye(8)
    gain = prior_covariance @ matrix.T @ np.linalg.inv(matrix @ prior_covariance @ matrix.T + noise_covariance)
    std = np.sqrt(np.diag(prior_covariance - gain @ matrix @ prior_covariance))
    mean = prior_mean + gain @ (data[is_observed] - 0.2 - (matrix + error_matrix) @ prior_mean)
    np.testing.assert_allclose(result["f_CM_std"], std, rtol=0.03)
    assert np.all(abs(result["f_CM"] - mean) < 0.3 * std)


@pytest.mark.parametrize(
    ("unknowns", "priors", "distribution"),
    [
        ({"a": {"lower": 0}}, {"a": make_gaussian(std=2)}, stats.halfnorm(scale=2)),
        ({"a": {}}, {"a": {"type": "gamma", "shape": 3, "rate": 2}}, stats.gamma(3, scale=0.5)),
        (
            {"a": {}, "m": {}},
            {"a": make_gaussian(mean="m", std=0.6), "m": make_gaussian(mean=2, std=0.8)},
            stats.norm(2, 1),
        ),
    ],
)
def test_error_is_sampled_from_any_proper_prior(workspace, monkeypatch, unknowns, priors, distribution):
    use_small_multistart(monkeypatch)
    spec = {
        "unknowns": {"f": {}} | unknowns,
        "data": 5,
        "forward": make_formula_model("f"),
        "noise": make_gaussian(std=0.01),
        "approximation_error": {"forward": {"formula": "f + a"}, "draws": 4000, "prior": {"f": make_gaussian(std=1)}},
        "prior": {"f": "flat"} | priors,
        "estimator": "CM",
    }
    result = workspace.solve(spec)
    assert abs(result["f_CM"] - 5 + distribution.mean()) < 0.1 * distribution.std()
    assert result["f_CM_std"] == pytest.approx(distribution.std(), rel=0.1)


def test_coarse_mesh_covers_the_truth_only_with_the_approximation_error(workspace, rng):
    spec = yaml.safe_load((ROOT / "specs" / "coarse_mesh.yaml").read_text())
    spec |= {"data": {"simulated": {"mesh": 32}}, "approximation_error": {"forward": {"mesh": 24}, "draws": 200}}
    covariance = 0.16 * build_kernel_matrix(build_grid_points((8, 8), 1 / 8), "matern", 0.4, 1.5)
    coverages = []
    for seed, truth in enumerate(rng.multivariate_normal(np.zeros(64), covariance, 4)):
        seeded_spec = spec | {"truth": {"f": truth.reshape(8, 8)}, "seed": seed}
        results = [workspace.solve(seeded_spec), workspace.solve(seeded_spec, "--set", "approximation_error=null")]
        coverages.append([result.diagnostics["truth"]["f"]["coverage"] for result in results])
    coverage_with_error, coverage_without_error = np.mean(coverages, axis=0)
    assert coverage_with_error > 0.92
    assert coverage_without_error < 0.7


def test_insufficient_draws_fail_a_check(workspace):
    spec = {"data": np.zeros(40), "forward": "identity", "noise": make_gaussian(std=0.01), "estimator": "MAP"}
    spec |= {"approximation_error": {"forward": {"then": "h + sin(h)"}}, "prior": make_gaussian(std=1)}
    assert not workspace.solve(spec).failed_checks
    result = workspace.solve(spec, "--set", "approximation_error.draws=30", exit_code=3)
    assert result.failed_checks == {"approximation"}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"noise": make_gaussian(std="auto")}, "noise of a known size"),
        ({"prior": {"type": "smoothness", "std": 1}}, "improper or missing"),
        ({"prior": make_gaussian(std="auto")}, "whose prior is auto"),
        ({"approximation_error": {"forward": {"then": "h[1:]"}}}, "approximation_error.forward: this model gives"),
        ({"approximation_error": {"forward": {"then": "log(h - 9)"}}}, "undefined at 100 of 100 draws"),
        ({"approximation_error": {"forward": {"mash": 3}}}, "approximation_error.forward.mash"),
    ],
)
def test_unsupported_specs_are_rejected_with_their_cause(workspace, changes, expected):
    spec = {"data": [1, 2, 3], "forward": "identity", "noise": make_gaussian(std=1), "prior": make_gaussian(std=1)}
    spec |= {"approximation_error": {"forward": {"then": "h**2"}}, "estimator": "MAP"}
    assert expected in workspace.get_spec_error(spec | changes)


def test_data_are_simulated_from_the_finer_model_and_truth(workspace, rng):
    def bin_to_coarse_grid(image):
        return image.reshape(4, 3, 6, 3).mean(axis=(1, 3))

    truth = rng.random((12, 18))
    spec = NOISELESS_SPEC | {"unknowns": {"f": {"shape": [4, 6]}}, "truth": {"f": truth}}
    blur = {"type": "convolution", "psf": {"type": "gaussian", "std": 0.5}}
    result = workspace.solve(spec | {"data": {"simulated": {"then": "h**2"}}, "forward": blur})
    assert_close(result["data"], bin_to_coarse_grid(ndimage.gaussian_filter(truth, 1.5) ** 2), 1e-7)
    assert_close(result["f_truth"], bin_to_coarse_grid(truth))
    radon = {"type": "radon", "angles": [0], "detectors": 6}
    result = workspace.solve(spec | {"data": {"simulated": {}}, "forward": radon})
    assert_close(result["data"][0], truth[:, 1::3].sum(axis=0) / 3, 1e-7)


@pytest.mark.parametrize("formula", ["sum(f, axis=0)", "abs(fft2(f))", "f[[1, 2]]"])
def test_model_that_depends_on_the_grid_is_rejected(workspace, formula):
    truth = np.outer(np.arange(8.0) ** 2, np.arange(1, 13))
    spec = NOISELESS_SPEC | {"unknowns": {"f": {"shape": [4, 6]}}, "truth": {"f": truth}}
    invalid_model = {"forward": make_formula_model(formula), "data": {"simulated": {}}}
    assert "finer grid" in workspace.get_spec_error(spec | invalid_model)
    spec |= {"forward": make_formula_model("sum(f, axis=0)"), "data": {"simulated": {"formula": "sum(f, axis=0) / 2"}}}
    assert_close(workspace.solve(spec)["data"], truth.reshape(8, 6, 2).sum(axis=(0, 2)) / 4)
