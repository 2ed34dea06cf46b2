"""Under correlated noise, the report plots the residuals whitened with the noise covariance."""

import numpy as np
import pytest
from support import assert_close, make_covariance, make_formula_model, make_gaussian
from support.reports import ML_SPEC, get_panels, get_text, solve_and_load

from bayescli.report.fits import build_fit_section


def get_whitened_residuals(results, name="data"):
    return get_panels(build_fit_section(results), f"whitened-{name}")[0].lines[-1].get_ydata()


@pytest.mark.parametrize(("std", "unknowns"), [(0.3, ["a"]), ("auto", ["a"]), ("s", ["a", "s"])])
def test_whitened_residuals_match_a_cholesky_solve(workspace, rng, std, unknowns):
    times = np.sort(rng.uniform(0, 10, 40))
    correlation = np.exp(-abs(times - times[:, None]) / 2)
    data = 2 * times + 0.1 + 0.3 * np.linalg.cholesky(correlation) @ rng.normal(size=40)
    data[7] = np.nan
    noise = make_gaussian(mean=0.1, std=std, kernel={"type": "exponential", "length": 2, "points": "t"})
    spec = {"inputs": {"t": times}, "unknowns": unknowns, "data": data, "noise": noise}
    results = solve_and_load(workspace, ML_SPEC | spec | {"forward": make_formula_model("a * t")})
    estimated_std = results["s_ML"] if std == "s" else results.summary["tuned"].get("noise.std", std)
    observed_mask = ~np.isnan(data)
    factor = estimated_std * np.linalg.cholesky(correlation[observed_mask][:, observed_mask])
    residuals = data - 0.1 - results["a_ML"] * times
    assert_close(get_whitened_residuals(results), np.linalg.solve(factor, residuals[observed_mask]))


def test_squared_whitened_residuals_of_an_image_sum_to_chi_squared(workspace, rng):
    noise = make_gaussian(covariance=make_covariance(rng, 12).tolist())
    observation = {"data": rng.normal(size=(3, 4)), "forward": make_formula_model("a * ones((3, 4))"), "noise": noise}
    spec = {"unknowns": ["a"], "flatten": "F", "observations": [observation]}
    results = solve_and_load(workspace, spec | {"prior": make_gaussian(std=1), "estimator": "MAP"})
    whitened = get_whitened_residuals(results, "data_0")
    assert whitened @ whitened == pytest.approx(results.summary["estimates"]["MAP"]["chi_squared"])


def test_complex_residuals_are_whitened_unless_the_precision_is_in_a_file(workspace):
    precision = np.array([[2, 1, 0], [1, 3, 1], [0, 1, 4.0]])
    data = np.array([1 + 2j, 3 - 1j, 2j])
    spec = ML_SPEC | {"unknowns": ["a"], "data": data, "forward": make_formula_model("a * (1 + 1j) * ones(3)")}
    results = solve_and_load(workspace, spec | {"noise": make_gaussian(precision=precision.tolist())})
    whitened = get_whitened_residuals(results)
    residuals = data - results["ML_prediction"]
    assert whitened @ whitened == pytest.approx((residuals.conj() @ precision @ residuals).real)
    results = solve_and_load(workspace, spec | {"noise": make_gaussian(precision=precision)})
    assert "not whitened" in get_text(build_fit_section(results))
