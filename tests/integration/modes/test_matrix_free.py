"""The matrix-free search for a mode and its Laplace approximation, against dense algebra on the same problem."""

import numpy as np
import pytest
from scipy import optimize
from support import UNCORRECTED_MAP, assert_close, assert_moments, make_energy, make_formula_model, make_gaussian
from support.small_multistart import use_small_multistart

SIZE = 120
POINTS = (np.arange(SIZE) + 0.5) / SIZE
MATERN_PRIOR = make_gaussian(mean=0.3, std=0.7, kernel={"type": "matern", "nu": 1.5, "length": 20})
SMOOTHNESS_PRIOR = {"type": "smoothness", "std": 0.05}
MATRIX_FREE_MAP = {"estimator": UNCORRECTED_MAP | {"method": "gauss_newton_cg"}}
MATRIX_FREE_ML = {"estimator": {"type": "ML", "method": "gauss_newton_cg"}}


def make_blur_spec(rng, data_count=60, width=0.03, noise_std=0.02):
    """Return a spec without a prior, in which the exponential of the unknown is blurred."""
    distances = np.linspace(0, 1, data_count)[:, None] - POINTS
    matrix = np.exp(-(distances**2) / (2 * width**2)) / (2.5 * width * SIZE)
    return {
        "inputs": {"K": matrix},
        "unknowns": {"f": {"shape": SIZE}},
        "data": matrix @ np.exp(np.sin(7 * POINTS)) + noise_std * rng.normal(size=data_count),
        "noise": make_gaussian(std=noise_std),
        "forward": make_formula_model("K @ exp(f)"),
        "estimator": UNCORRECTED_MAP,
    }


def make_regression_spec(matrix, data, noise_std):
    return {
        "inputs": {"K": matrix},
        "unknowns": {"f": {"shape": matrix.shape[1]}},
        "forward": make_formula_model("K @ exp(f)"),
        "data": data,
        "noise": make_gaussian(std=noise_std),
    }


def build_matern_covariance():
    lags = 3**0.5 * abs(np.arange(SIZE)[:, None] - np.arange(SIZE)) / 20
    return 0.49 * (1 + lags) * np.exp(-lags)


def build_prior_precision(prior):
    if prior is MATERN_PRIOR:
        return np.linalg.inv(build_matern_covariance())
    differences = np.diff(np.eye(SIZE), axis=0) / prior["std"]
    return differences.T @ differences


SPEC_VARIANTS = {
    "matern": {"prior": MATERN_PRIOR},
    "oscillating_start": {"prior": MATERN_PRIOR, "unknowns": {"f": {"shape": SIZE, "start": 4 * np.cos(40 * POINTS)}}},
    "singular_kernel": {"prior": make_gaussian(std=0.7, kernel={"type": "squared_exponential", "length": 15})},
    "first_differences": {"prior": SMOOTHNESS_PRIOR},
    "second_differences": {"prior": {"type": "smoothness", "std": 0.01, "order": 2}},
    "bounds": {"prior": SMOOTHNESS_PRIOR, "unknowns": {"f": {"shape": SIZE, "lower": -0.5, "upper": 0.8}}},
    "student": {"prior": {"type": "student_t", "dof": 30, "location": np.sin(7 * POINTS), "scale": 0.1}},
    "energy": {"prior": make_energy("sum(sqrt(0.01 + diff(f)**2)) / 0.02")},
    "unknown_mean": {
        "prior": {"f": MATERN_PRIOR | {"mean": "c"}, "c": "flat"},
        "unknowns": {"f": {"shape": SIZE}, "c": {}},
    },
    "unknown_gain": {
        "prior": {"f": MATERN_PRIOR, "c": {"type": "lognormal", "log_std": 0.3}},
        "unknowns": {"f": {"shape": SIZE}, "c": {}},
        "forward": make_formula_model("c * K @ exp(f)"),
    },
    "proportional_noise": {"prior": MATERN_PRIOR, "noise": make_gaussian(std={"formula": "0.02 * h"})},
}


@pytest.fixture(autouse=True)
def small_multistart(monkeypatch):
    """The dense method only supplies reference values here, so it needs no global search."""
    use_small_multistart(monkeypatch)


@pytest.mark.parametrize("variant", SPEC_VARIANTS)
def test_mode_and_std_match_the_dense_method(workspace, rng, variant):
    spec = make_blur_spec(rng) | SPEC_VARIANTS[variant]
    dense = workspace.solve(spec)
    result = workspace.solve(spec | MATRIX_FREE_MAP)
    assert dense.diagnostics["method"] == "gauss_newton"
    assert ("f_MAP_std" in result) == ("f_MAP_std" in dense)
    stds = dense.arrays.get("f_MAP_std", 0.1)
    assert np.all(abs(result["f_MAP"] - dense["f_MAP"]) < 2e-3 * stds)
    if "f_MAP_std" in dense:
        np.testing.assert_allclose(result["f_MAP_std"], stds, rtol=0.1)
        assert "Laplace approximation" in result.diagnostics["reason"]


@pytest.mark.parametrize("prior", [MATERN_PRIOR, SMOOTHNESS_PRIOR], ids=["proper", "improper"])
def test_low_rank_std_is_within_its_reported_bound(workspace, rng, monkeypatch, prior):
    monkeypatch.setattr("bayescli.inference.modes.matrix_free.MAX_EXACT_SOLVER_PRODUCTS", 0)
    monkeypatch.setattr("bayescli.inference.modes.matrix_free.estimate_matvec_cost", lambda system: 1)
    spec = make_blur_spec(rng, data_count=400, width=0.02, noise_std=0.1)
    result = workspace.solve(spec | MATRIX_FREE_MAP | {"prior": prior})
    jacobian = spec["inputs"]["K"] * np.exp(result["f_MAP"]) / 0.1
    covariance = np.linalg.inv(jacobian.T @ jacobian + build_prior_precision(prior))
    excess = result["f_MAP_std"] / covariance.diagonal() ** 0.5 - 1
    assert result.diagnostics["low_rank"] < 100
    assert -1e-7 < excess.min() <= excess.max() < result.diagnostics["std_error"] + 1e-7 < 0.02


def test_descent_escapes_a_start_on_a_saddle(workspace):
    spec = {
        "unknowns": {"f": {"shape": 3}},
        "data": [4, -1, -2],
        "forward": make_formula_model("f**2"),
        "noise": make_gaussian(std=0.5),
        "prior": make_gaussian(std=2),
    }
    assert_close(abs(workspace.solve(spec | MATRIX_FREE_MAP)["f_MAP"]), [np.sqrt(4 - 1 / 32), 0, 0], 1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_no_element_without_a_prior_stalls_on_a_plateau(workspace, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(200, 70))
    data = matrix @ (1e-6 * rng.uniform(1, 2, 70)) + 1e-7 * rng.normal(size=200)
    result = workspace.solve(make_regression_spec(matrix, data, 1e-7) | MATRIX_FREE_ML)
    assert_close(result["f_ML"], np.log(np.linalg.lstsq(matrix, data)[0]), 1e-4)


def test_ml_estimates_the_noise_and_reports_an_undetermined_element(workspace, rng):
    matrix = rng.normal(size=(200, 70))
    data = 1e-6 * (matrix @ rng.uniform(1, 2, 70) + 0.1 * rng.normal(size=200))
    spec = make_regression_spec(matrix, data, "auto")
    dense = workspace.solve(spec | {"unknowns": {"f": {"shape": 70, "start": -13}}, "estimator": "ML"})
    result = workspace.solve(spec | MATRIX_FREE_ML)
    assert np.all(abs(result["f_ML"] - dense["f_ML"]) < 2e-3 * dense["f_ML_std"])
    np.testing.assert_allclose(result["f_ML_upper"] - result["f_ML"], dense["f_ML_upper"] - dense["f_ML"], rtol=1e-3)
    matrix[:, 5] = 0
    result = workspace.solve(spec | MATRIX_FREE_ML, exit_code=3)
    assert result.failed_checks == {"unique"}
    assert np.flatnonzero(np.isinf(result["f_ML_std"])).tolist() == [5]


@pytest.mark.parametrize("method", ["gauss_newton", "gauss_newton_cg"])
def test_auto_maximises_the_marginal_likelihood_of_the_linearised_problem(workspace, rng, method):
    spec = make_blur_spec(rng) | {"noise": make_gaussian(std="auto"), "prior": MATERN_PRIOR | {"std": "auto"}}
    result = workspace.solve(spec | {"estimator": UNCORRECTED_MAP | {"method": method}})
    jacobian = spec["inputs"]["K"] * np.exp(result["f_MAP"])
    innovation = spec["data"] - result["MAP_prediction"] + jacobian @ (result["f_MAP"] - 0.3)
    signal_covariance = jacobian @ build_matern_covariance() @ jacobian.T / 0.49

    def compute_energy(log_stds):
        covariance = np.exp(2 * log_stds[0]) * np.eye(60) + np.exp(2 * log_stds[1]) * signal_covariance
        return np.linalg.slogdet(covariance)[1] + innovation @ np.linalg.solve(covariance, innovation)

    expected = np.exp(optimize.minimize(compute_energy, [-4, 0]).x)
    actual = [result.summary["tuned"][key] for key in ("noise.std", "prior.std")]
    np.testing.assert_allclose(actual, expected, rtol=0.02)
    assert "linearised" in result.diagnostics["tuned_by"]


def test_unknown_noise_std_is_fixed_at_its_marginal_mode(workspace, rng):
    spec = make_blur_spec(rng) | {
        "unknowns": {"f": {"shape": SIZE}, "s": {}},
        "noise": make_gaussian(std="s"),
        "prior": {"f": MATERN_PRIOR, "s": {"type": "lognormal", "log_mean": -3, "log_std": 1}},
    }
    dense = workspace.solve(spec)
    result = workspace.solve(spec | MATRIX_FREE_MAP)
    assert result["s_MAP"] == pytest.approx(dense["s_MAP"], rel=0.02)
    assert "s_MAP_std" not in result


@pytest.mark.parametrize("method", ["pcn", "nuts", "auto"])
@pytest.mark.parametrize("prior", [MATERN_PRIOR, SMOOTHNESS_PRIOR], ids=["proper", "improper"])
def test_chains_on_a_large_field_use_the_low_rank_metric(workspace, rng, monkeypatch, method, prior):
    """The data narrow a few directions by a factor of 1,000, so proposals with the prior's shape would not mix."""
    for module in ("sampling.candidates", "sampling.initialisation", "applicability"):
        monkeypatch.setattr(f"bayescli.inference.{module}.MAX_MULTISTART_SIZE", 3)
    spec = make_blur_spec(rng, data_count=8, noise_std=1e-3) | {
        "forward": make_formula_model("K @ (f + 1e-12 * f**2)"),
        "prior": prior,
        "estimator": {"type": "CM", "method": method, "ess": 1000},
    }
    matrix = spec["inputs"]["K"]
    covariance = np.linalg.inv(matrix.T @ matrix / 1e-6 + build_prior_precision(prior))
    mean = 0.3 + covariance @ matrix.T @ (spec["data"] - 0.3 * matrix.sum(axis=1)) / 1e-6
    result = workspace.solve(spec)
    assert_moments(result, "f", mean, covariance.diagonal() ** 0.5)
    diagnostics = result.diagnostics
    assert diagnostics["draws"] * diagnostics["thin"] * diagnostics["chains"] < 30_000
