"""Predictions at new inputs, and lognormal noise, compared with closed forms."""

import numpy as np
import pytest
from scipy import stats
from support import assert_close, assert_moments, make_energy, make_formula_model, make_gaussian, make_matrix_model

TIMES = np.linspace(0, 4, 9)
NEW_TIMES = np.array([0.5, 6.0, 9.0])
DATA = 2 - 0.5 * TIMES + 0.3 * np.sin(7 * TIMES)
DESIGN = np.vander(TIMES, 2)
NEW_DESIGN = np.vander(NEW_TIMES, 2)
RESIDUAL_DOF = 7
LINE_SPEC = {
    "inputs": {"t": TIMES, "design": {"formula": "stack([t, ones(len(t))], axis=1)"}},
    "unknowns": {"b": {"shape": 2}},
    "data": DATA,
    "forward": make_matrix_model("design"),
    "predict": {"t": NEW_TIMES},
}


def fit_line(data):
    """Return the fitted line at `NEW_TIMES`, its covariance for unit noise, and the residual variance."""
    covariance = np.linalg.inv(DESIGN.T @ DESIGN)
    coefficients = covariance @ DESIGN.T @ data
    residual_variance = np.sum((data - DESIGN @ coefficients) ** 2) / RESIDUAL_DOF
    return NEW_DESIGN @ coefficients, NEW_DESIGN @ covariance @ NEW_DESIGN.T, residual_variance


def compute_lower_prediction_bound(data):
    """Return the lower bound of the 95% Student-t prediction interval at `NEW_TIMES`."""
    mean, covariance, variance = fit_line(data)
    return mean - stats.t.ppf(0.975, RESIDUAL_DOF) * np.sqrt(variance * (covariance.diagonal() + 1))


@pytest.mark.parametrize("estimator", ["MAP", "ML", "CM", "MCMC"])
def test_known_noise_gives_gaussian_predictions(workspace, estimator):
    spec = LINE_SPEC | {"noise": make_gaussian(mean=0.1, std=0.3), "prior": "flat", "estimator": estimator}
    result = workspace.solve(spec)
    mean, covariance, _ = fit_line(DATA - 0.1)
    for name, expected_mean, expected_covariance in (
        ("predict", mean, 0.09 * covariance),
        ("predict_data", mean + 0.1, 0.09 * (covariance + np.eye(3))),
    ):
        expected_std = np.sqrt(expected_covariance.diagonal())
        if estimator == "MCMC":
            assert_moments(result, name, expected_mean, expected_std)
        else:
            assert_close(result[f"{name}_{estimator}_covariance"], expected_covariance)
            assert_close(result[f"{name}_{estimator}_upper"], expected_mean + stats.norm.ppf(0.975) * expected_std)


def test_estimated_noise_gives_the_classical_prediction_interval(workspace):
    result = workspace.solve(LINE_SPEC | {"noise": make_gaussian(std="auto"), "estimator": "ML"})
    assert_close(result["predict_data_ML_lower"], compute_lower_prediction_bound(DATA))


@pytest.mark.parametrize("method", ["auto", "sampling", "nuts"])
def test_unknown_noise_gives_a_student_t_predictive_distribution(workspace, method):
    spec = LINE_SPEC | {
        "unknowns": {"b": {"shape": 2}, "s": {}},
        "noise": make_gaussian(std="s"),
        "prior": {"b": "flat", "s": make_energy("9 * log(s)")},
        "estimator": {"type": "CM", "method": method, "ess": 1200},
    }
    mean, covariance, variance = fit_line(DATA)
    # The prior adds 8 degrees of freedom, and a Student-t variance has the divisor dof - 2.
    expected_std = np.sqrt(RESIDUAL_DOF * variance / 13 * (covariance.diagonal() + 1))
    assert_moments(workspace.solve(spec), "predict_data", mean, expected_std)


def test_lognormal_noise_is_least_squares_on_logarithms(workspace):
    spec = LINE_SPEC | {"data": np.exp(DATA), "forward": make_formula_model("exp(design @ b)"), "prior": "flat"}
    mean, covariance, variance = fit_line(DATA)
    result = workspace.solve(spec | {"noise": {"type": "lognormal", "log_std": "auto"}, "estimator": "ML"})
    assert result.summary["tuned"] == pytest.approx({"noise.log_std": variance**0.5})
    np.testing.assert_allclose(result["predict_data_ML_lower"], np.exp(compute_lower_prediction_bound(DATA)), rtol=1e-7)
    result = workspace.solve(
        spec | {"noise": {"type": "lognormal", "log_std": 0.2}, "estimator": {"type": "CM", "ess": 4000}}
    )
    expected = stats.lognorm(0.2 * np.sqrt(covariance.diagonal() + 1), scale=np.exp(mean))
    assert_moments(result, "predict_data", expected.mean(), expected.std())


def test_marginal_likelihood_under_lognormal_noise_includes_the_jacobian(workspace):
    spec = {
        "unknowns": ["x"],
        "data": [30.0, np.nan, 11.0],
        "forward": make_formula_model("exp(x) * [1, -1, 1]"),
        "noise": {"type": "lognormal", "log_std": 0.5},
        "prior": make_gaussian(mean=2, std=1),
    }
    result = workspace.solve(spec | {"estimator": {"type": "CM", "method": "tempering"}})
    expected = stats.multivariate_normal([2, 2], 1 + 0.25 * np.eye(2)).logpdf(np.log([30, 11])) - np.log(30 * 11)
    assert abs(result.summary["log_evidence"] - expected) < 4 * result.diagnostics["log_evidence_error"] < 0.3
    message = workspace.get_spec_error(spec | {"data": [3, -1, 2], "estimator": "ML"})
    assert "-1 at index [1], which lognormal noise cannot" in message


def test_every_observation_is_predicted_and_undrawable_noise_is_omitted(workspace):
    spec = {key: LINE_SPEC[key] for key in ("inputs", "unknowns", "predict")} | {"estimator": "ML"}
    spec["observations"] = [
        {"data": DATA, "forward": LINE_SPEC["forward"], "noise": make_gaussian(std=std)}
        for std in (0.3, np.full(9, 0.3))
    ]
    result = workspace.solve(spec)
    assert_close(result["predict_1_ML"], fit_line(DATA)[0])
    assert "predict_data_0_ML" in result
    assert "prediction_omitted" in result.note_codes
    assert "predict_data_1 is left out, because of observations.1.noise.std" in result.notes
    result = workspace.solve(spec | {"predict": {}})
    assert_close(result["predict_data_1_ML"], result["ML_prediction_1"])


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"predict": {"time": NEW_TIMES}}, "'time' is not an input"),
        ({"forward": make_matrix_model(DESIGN)}, "would change nothing"),
        ({"predict": {"design": np.ones((2, 3))}}, "with these inputs, forward.matrix is invalid"),
    ],
)
def test_invalid_prediction_is_rejected(workspace, changes, expected_text):
    spec = LINE_SPEC | {"noise": make_gaussian(std=1), "estimator": "ML"} | changes
    assert expected_text in workspace.get_spec_error(spec)
