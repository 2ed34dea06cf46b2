"""Linear-Gaussian problems, compared with the textbook formulas and with exact rational arithmetic."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import stats
from support import (
    UNCORRECTED_MAP,
    assert_close,
    make_covariance,
    make_energy,
    make_formula_model,
    make_gaussian,
    make_matrix_model,
)

from bayescli.linalg import triangular

# The keys by which a spec can define a covariance.
COVARIANCE_KEYS = ("std", "variance", "covariance", "precision", "whitening")


class ExactPosterior(NamedTuple):
    """The moments and the log marginal likelihood of a linear-Gaussian problem."""

    mean: np.ndarray
    covariance: np.ndarray
    log_evidence: float


def make_covariance_settings(key, rng, size, scale):
    """Return random settings of a Gaussian that use `key`, and the covariance that they define."""
    if key in ("std", "variance"):
        variances = scale**2 * rng.uniform(0.3, 3, size)
        return {key: variances if key == "variance" else np.sqrt(variances)}, np.diag(variances)
    if key == "whitening":
        whitening = rng.normal(size=(2 * size, size))
        return {key: whitening, "std": scale}, scale**2 * np.linalg.inv(whitening.T @ whitening)
    matrix = make_covariance(rng, size)
    return {key: matrix, "std": scale}, scale**2 * (matrix if key == "covariance" else np.linalg.inv(matrix))


def compute_exact_posterior(matrix, data, noise_covariance, prior_mean, prior_covariance):
    """Apply the Kalman update in the space of the data."""
    predictive_covariance = matrix @ prior_covariance @ matrix.T + noise_covariance
    gain = np.linalg.solve(predictive_covariance, matrix @ prior_covariance).T
    return ExactPosterior(
        prior_mean + gain @ (data - matrix @ prior_mean),
        prior_covariance - gain @ matrix @ prior_covariance,
        stats.multivariate_normal(matrix @ prior_mean, predictive_covariance).logpdf(data),
    )


def solve_in_fractions(matrix, data, weights):
    """Return the weighted least-squares solution and its covariance, by Gauss-Jordan elimination without rounding."""
    matrix, data, weights = (np.vectorize(Fraction)(np.asarray(array, float)) for array in (matrix, data, weights))
    size = matrix.shape[1]
    weighted_transpose = matrix.T * weights
    identity = np.eye(size, dtype=int).astype(object)
    rows = np.column_stack([weighted_transpose @ matrix, weighted_transpose @ data, identity])
    for pivot in range(size):
        rows[pivot] /= rows[pivot, pivot]
        rows -= np.outer(np.where(np.arange(size) == pivot, 0, rows[:, pivot]), rows[pivot])
    return rows[:, size].astype(float), rows[:, size + 1 :].astype(float)


@pytest.mark.parametrize("uses_lapack", [False, True], ids=["numpy", "lapack"])
@pytest.mark.parametrize("method", ["dense", "data_space"])
@pytest.mark.parametrize("prior_key", COVARIANCE_KEYS)
@pytest.mark.parametrize("noise_key", COVARIANCE_KEYS)
def test_posterior_is_exact_for_each_covariance_key(
    workspace, rng, monkeypatch, noise_key, prior_key, method, uses_lapack
):
    if uses_lapack:
        monkeypatch.setattr(triangular, "MAX_NUMPY_SIZE", 0)
    matrix = rng.normal(size=(7, 9))
    data = rng.normal(size=7)
    prior_mean = rng.normal(size=9)
    noise_mean = rng.normal(size=7)
    noise_settings, noise_covariance = make_covariance_settings(noise_key, rng, 7, 0.4)
    prior_settings, prior_covariance = make_covariance_settings(prior_key, rng, 9, 3)
    data[2] = np.nan
    observed = np.flatnonzero(~np.isnan(data))
    observed_covariance = noise_covariance[np.ix_(observed, observed)]
    mean, covariance, log_evidence = compute_exact_posterior(
        matrix[observed], (data - noise_mean)[observed], observed_covariance, prior_mean, prior_covariance
    )
    result = workspace.solve(
        {
            "data": data,
            "forward": make_matrix_model(matrix),
            "noise": make_gaussian(mean=noise_mean, **noise_settings),
            "prior": make_gaussian(mean=prior_mean, **prior_settings),
            "derived": {"steps": "diff(f) + 1"},
            "estimator": {"type": "CM", "method": method, "level": 0.8},
        }
    )
    std = np.sqrt(np.diag(covariance))
    differences = np.diff(np.eye(9), axis=0)
    assert_close(result["f_CM"], mean)
    assert_close(result["f_CM_std"], std)
    assert_close(result["f_CM_lower"], stats.norm.ppf(0.1, mean, std))
    assert_close(result["CM_covariance"], covariance)
    assert_close(result["CM_prediction"], matrix @ mean)
    assert_close(result["steps_CM"], differences @ mean + 1)
    assert_close(result["steps_CM_covariance"], differences @ covariance @ differences.T)
    assert result.summary["log_evidence"] == pytest.approx(log_evidence, rel=1e-10)
    assert result.summary["problem"]["missing"] == 1


@pytest.mark.parametrize("method", ["diagonal", "dense", "data_space"])
def test_independent_draws_have_the_posterior_moments(workspace, method):
    data = np.array([1.0, -2, 4])
    noise_stds = np.array([0.5, 1, 3])
    prior_mean = np.array([2.0, 1, 0])
    prior_std = 1.5
    expected = compute_exact_posterior(
        2 * np.eye(3), data, np.diag(noise_stds**2), prior_mean, prior_std**2 * np.eye(3)
    )
    result = workspace.solve(
        {
            "data": data,
            "forward": make_formula_model("2 * f"),
            "noise": make_gaussian(std=noise_stds),
            "prior": make_gaussian(mean=prior_mean, std=prior_std),
            "estimator": {"type": "MCMC", "method": method, "chains": 2, "draws": 20000},
        }
    )
    assert result.samples["f"].shape == (2, 20000, 3)
    scores = (result.samples["f"].reshape(-1, 3) - expected.mean) / np.sqrt(np.diag(expected.covariance))
    standard_error = len(scores) ** -0.5
    assert abs(scores.mean(axis=0)).max() < 4 * standard_error
    assert abs(np.cov(scores.T) - np.eye(3)).max() < 6 * standard_error
    assert_close(result["f_CM"], result.samples["f"].mean(axis=(0, 1)))
    assert result.summary["log_evidence"] == pytest.approx(expected.log_evidence)


@pytest.mark.parametrize(("shape", "method"), [((40, 5), "dense"), ((5, 400), "data_space")])
def test_solver_in_the_smaller_space_is_selected(workspace, rng, shape, method):
    spec = {
        "data": np.ones(shape[0]),
        "forward": make_matrix_model(rng.normal(size=shape)),
        "noise": make_gaussian(std=0.3),
        "prior": make_gaussian(std=2),
        "estimator": "MAP",
    }
    assert workspace.solve(spec).diagnostics["method"] == method


def test_large_diagonal_problem_forms_no_matrix(workspace):
    data = np.where(np.arange(100_000) % 2, 3.0, np.nan)
    result = workspace.solve(
        {
            "data": data,
            "forward": "identity",
            "noise": make_gaussian(std=2),
            "prior": make_gaussian(mean=1, std=2),
            "derived": {"average": "mean(f)"},
            "estimator": "CM",
        }
    )
    assert_close(result["f_CM"], np.where(np.isnan(data), 1, 2))
    assert_close(result["f_CM_std"], np.where(np.isnan(data), 2, 2**0.5))
    assert_close(result["average_CM_std"], (3 / data.size) ** 0.5)
    assert "CM_covariance" not in result


@pytest.mark.parametrize(("size", "factorisation"), [(3, "Cholesky"), (10, "QR")])
def test_gauss_markov_estimate_with_unknown_noise(workspace, rng, size, factorisation):
    matrix = np.linspace(3, 9, 30)[:, None] ** np.arange(size)
    data = np.sin(matrix[:, 1]) + 0.01 * rng.normal(size=30)
    expected, unit_covariance = solve_in_fractions(matrix, data, np.ones(30))
    dof = 30 - size
    noise_std = np.linalg.norm(data - matrix @ expected) / np.sqrt(dof)
    std = noise_std * np.sqrt(np.diag(unit_covariance))
    spec = {"data": data, "forward": make_matrix_model(matrix), "noise": make_gaussian(std="auto"), "estimator": "ML"}
    result = workspace.solve(spec)
    np.testing.assert_allclose(result["f_ML"], expected, rtol=1e-6)
    np.testing.assert_allclose(result["f_ML_std"], std, rtol=1e-6)
    np.testing.assert_allclose(result["f_ML_upper"] - result["f_ML"], stats.t.ppf(0.975, dof) * std, rtol=1e-6)
    assert result.summary["tuned"] == {"noise.std": pytest.approx(noise_std)}
    assert result.diagnostics["rank"] == size
    assert result.diagnostics["factorisation"] == factorisation


@pytest.mark.parametrize("method", ["dense", "data_space"])
def test_vague_prior_with_precise_data_is_accurate(workspace, method):
    matrix = np.array([[1.0, 0, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1e-3]])
    weights = [1e10] * 3 + [1e-10] * 4
    mean, covariance = solve_in_fractions(np.vstack([matrix, np.eye(4)]), [1, 2, 3, 0, 0, 0, 0], weights)
    result = workspace.solve(
        {
            "data": [1, 2, 3],
            "forward": make_matrix_model(matrix),
            "noise": make_gaussian(std=1e-5),
            "prior": make_gaussian(std=1e5),
            "estimator": {"type": "MAP", "method": method},
        }
    )
    np.testing.assert_allclose(result["f_MAP_std"], np.sqrt(np.diag(covariance)), rtol=1e-4)
    assert np.all(abs(result["f_MAP"] - mean) < 1e-2 * result["f_MAP_std"])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(st.lists(st.integers(-100, 100), min_size=3, max_size=3), st.integers(-100, 100))
def test_estimate_is_invariant_to_units(workspace, column_exponents, data_exponent):
    matrix = np.array([[1.0, 2, 0], [0, 1, 1], [3, 1, 1], [1, 1, 5]])
    data = np.array([1.0, 0, 2, 5])
    expected, covariance = solve_in_fractions(matrix, data, np.full(4, 4))
    column_units = 10.0 ** np.array(column_exponents)
    data_unit = 10.0**data_exponent
    result = workspace.solve(
        {
            "data": data * data_unit,
            "forward": make_matrix_model(matrix * column_units * data_unit),
            "noise": make_gaussian(std=0.5 * data_unit),
            "estimator": "ML",
        }
    )
    assert_close(result["f_ML"] * column_units, expected)
    assert_close(result["f_ML_std"] * column_units, np.sqrt(np.diag(covariance)))


def test_rank_deficiency_affects_only_the_undetermined_quantities(workspace):
    spec = {
        "data": [1, 4, 6],
        "forward": make_matrix_model([[2, 0, 0], [0, 1, 3], [0, 1, 3]]),
        "noise": make_gaussian(std=1),
        "derived": {"seen": "f[1] + 3 * f[2]", "unseen": "f[1] - f[2]"},
        "estimator": "ML",
    }
    result = workspace.solve(spec, exit_code=3)
    np.testing.assert_allclose(result["f_ML_std"], [0.5, np.inf, np.inf])
    np.testing.assert_allclose([result["seen_ML"], result["seen_ML_std"]], [5, 0.5**0.5])
    assert result["unseen_ML_std"] == np.inf
    assert np.isinf(np.diag(result["ML_covariance"])).tolist() == [False, True, True]
    assert result.diagnostics["rank"] == 2
    assert "f[1], f[2]" in " ".join(result.stderr.split())


def test_noise_level_check_fails_without_degrees_of_freedom(workspace):
    spec = {"data": [1, 2], "forward": "identity", "noise": make_gaussian(std="auto"), "estimator": "ML"}
    result = workspace.solve(spec, exit_code=3)
    assert result.failed_checks == {"noise_level"}
    assert np.isinf(result["f_ML_std"]).all()


@pytest.mark.parametrize("prior_key", ["whitening", "precision", "energy"])
def test_generalised_tikhonov_regularisation(workspace, rng, prior_key):
    matrix = rng.normal(size=(6, 12))
    data = rng.normal(size=6)
    differences = np.diff(np.eye(12), 2, axis=0)
    prior_mean = np.sin(np.arange(12))
    mean, covariance = solve_in_fractions(
        np.vstack([matrix, differences]), np.r_[data, differences @ prior_mean], [25] * 6 + [4] * 10
    )
    priors = {
        "whitening": make_gaussian(whitening=differences, std=0.5, mean=prior_mean),
        "precision": make_gaussian(precision=4 * differences.T @ differences, mean=prior_mean),
        "energy": make_energy("2 * sum(diff(f - eta, 2)**2)"),
    }
    result = workspace.solve(
        {
            "inputs": {"eta": prior_mean},
            "data": data,
            "forward": make_matrix_model(matrix),
            "noise": make_gaussian(std=0.2),
            "prior": priors[prior_key],
            "estimator": "CM",
        }
    )
    assert_close(result["f_CM"], mean)
    assert_close(result["CM_covariance"], covariance)
    assert result.summary["log_evidence"] is None


def test_improper_posterior_fails_the_uniqueness_check(workspace):
    differences = np.diff(np.eye(4), axis=0)
    spec = {
        "data": [1, 2, 3],
        "forward": make_matrix_model(differences),
        "noise": make_gaussian(std=1),
        "prior": make_gaussian(whitening=differences),
        "estimator": "CM",
    }
    result = workspace.solve(spec, exit_code=3)
    assert result.failed_checks == {"unique"}
    assert np.isinf(result["f_CM_std"]).all()


@pytest.mark.parametrize("length", [0.05, 0.09, 0.5])
@pytest.mark.parametrize("method", ["dense", "data_space", "gauss_newton"])
def test_numerically_singular_prior_covariance(workspace, rng, length, method):
    positions = np.linspace(0, 1, 30)
    correlation = np.exp(-((positions[:, None] - positions) ** 2) / (2 * length**2))
    matrix = rng.normal(size=(8, 30))
    data = rng.normal(size=8)
    expected = compute_exact_posterior(matrix, data, 0.09 * np.eye(8), np.ones(30), 4 * correlation)
    result = workspace.solve(
        {
            "data": data,
            "forward": make_matrix_model(matrix),
            "noise": make_gaussian(std=0.3),
            "prior": make_gaussian(mean=1, std=2, covariance=correlation),
            "estimator": {"type": "MAP", "method": method},
        }
    )
    assert_close(result["f_MAP"], expected.mean, 1e-8)
    assert_close(result["MAP_covariance"], expected.covariance, 1e-8)
    expected_log_evidence = None if method == "gauss_newton" else pytest.approx(expected.log_evidence)
    assert result.summary["log_evidence"] == expected_log_evidence


def test_several_observations_with_an_offset_and_a_product_of_priors(workspace, rng):
    matrix = rng.normal(size=(4, 3))
    first_data = rng.normal(size=4)
    second_data = rng.normal(size=3)
    first_covariance = make_covariance(rng, 4)
    prior_covariance = np.linalg.inv(np.linalg.inv(first_covariance) + np.eye(4) / 4)
    prior_mean = prior_covariance @ np.ones(4) / 4
    stacked_matrix = np.block([[2 * np.ones((4, 1)), matrix], [np.zeros((3, 1)), np.eye(3)]])
    mean, covariance, log_evidence = compute_exact_posterior(
        stacked_matrix, np.r_[first_data, second_data], np.diag([0.25] * 4 + [9] * 3), prior_mean, prior_covariance
    )
    first_model = make_matrix_model(matrix) | {"then": "h + 2 * c"}
    result = workspace.solve(
        {
            "unknowns": {"f": {"shape": 3}, "c": {}},
            "observations": [
                {"data": first_data, "forward": first_model, "noise": make_gaussian(std=0.5)},
                {"data": second_data, "forward": {"type": "identity", "acts_on": "f"}, "noise": make_gaussian(std=3)},
            ],
            "prior": {"c, f": [make_gaussian(covariance=first_covariance), make_gaussian(mean=1, std=2)]},
            "estimator": "CM",
        }
    )
    declared_order = [1, 2, 3, 0]
    assert_close(np.append(result["f_CM"], result["c_CM"]), mean[declared_order])
    assert_close(result["CM_covariance"], covariance[np.ix_(declared_order, declared_order)])
    assert_close(result["CM_prediction_1"], mean[1:])
    assert result.summary["log_evidence"] == pytest.approx(log_evidence)


def test_fixed_element_conditions_the_prior(workspace, rng):
    prior_covariance = make_covariance(rng, 3)
    matrix = rng.normal(size=(2, 3))
    data = rng.normal(size=2)
    # Fixing an element is equivalent to measuring it without noise.
    expected = compute_exact_posterior(
        np.vstack([matrix, [0, 1, 0]]), np.r_[data, 0.7], np.diag([0.25, 0.25, 0]), np.zeros(3), prior_covariance
    )
    result = workspace.solve(
        {
            "unknowns": {"f": {"shape": 3, "lower": [-np.inf, 0.7, -np.inf], "upper": [np.inf, 0.7, np.inf]}},
            "data": data,
            "forward": make_matrix_model(matrix),
            "noise": make_gaussian(std=0.5),
            "prior": make_gaussian(covariance=prior_covariance),
            "estimator": "CM",
        }
    )
    assert_close(result["f_CM"], expected.mean)
    assert_close(result["CM_covariance"], expected.covariance)
    assert result["f_CM_std"][1] == 0


def test_conditional_mean_of_a_nonlinear_quantity_is_averaged_over_draws(workspace):
    spec = {
        "data": 1,
        "forward": "identity",
        "noise": make_gaussian(variance=0.5),
        "prior": make_gaussian(variance=0.5),
        "derived": {"u": "exp(f)"},
    }
    result = workspace.solve(spec | {"estimator": ["MAP", "CM"]})
    expected = stats.lognorm(0.5, scale=np.exp(0.5))
    assert_close(result["u_MAP"], np.exp(0.5))
    assert result["u_MAP_std"] == pytest.approx(expected.std(), rel=0.03)
    np.testing.assert_allclose(expected.cdf([result["u_MAP_lower"], result["u_MAP_upper"]]), [0.025, 0.975], atol=0.01)
    assert_close(workspace.solve(spec | {"estimator": UNCORRECTED_MAP})["u_MAP_std"], 0.5 * np.exp(0.5))
    assert abs(result["u_CM"] - expected.mean()) < 4 * result["u_CM_mcse"] < 0.02
    assert abs(result["u_CM_std"] - expected.std()) < 4 * result["u_CM_std_mcse"] < 0.03


def test_ratio_without_a_mean_fails_the_tail_check(workspace):
    spec = {
        "data": [1, 0.2],
        "forward": "identity",
        "noise": make_gaussian(std=0.5),
        "prior": make_gaussian(std=3),
        "derived": {"ratio": "f[0] / f[1]"},
        "estimator": "CM",
    }
    assert workspace.solve(spec, exit_code=3).failed_checks == {"tails"}


@pytest.mark.parametrize(("noise_std", "expected_codes"), [(0.2, {"poor_fit"}), (1, set()), (5, {"overfit"})])
def test_misspecified_noise_level_gets_a_note(workspace, rng, noise_std, expected_codes):
    spec = {
        "data": rng.normal(size=100),
        "forward": make_matrix_model(np.ones((100, 1))),
        "noise": make_gaussian(std=noise_std),
        "estimator": "ML",
    }
    assert workspace.solve(spec).note_codes == expected_codes
