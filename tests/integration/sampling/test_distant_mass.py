"""Chains find a low plateau that dominates a variance, or a check fails."""

import numpy as np
import pytest
from scipy import stats
from support import make_formula_model, make_gaussian
from support.sampling import compute_grid_moments, make_midpoint_grid

TIMES = np.array([1.0, 2, 3, 4, 6])
UPTAKE_DATA = np.array([8.6, 9.9, 10.1, 9.8, 10.1])
# The model does not depend on a large `k`, so that only the prior ends that tail.
UPTAKE = {
    "inputs": {"t": TIMES},
    "unknowns": {"a": {"start": 10}, "k": {}},
    "data": UPTAKE_DATA,
    "forward": make_formula_model("a * (1 - exp(-exp(k) * t))"),
    "noise": make_gaussian(std=0.35),
    "prior": {"a": make_gaussian(std=20), "k": make_gaussian(std=2)},
}
SATURATED_DATUM = 0.86
SATURATION = {
    "data": [SATURATED_DATUM, 0.2, -0.4],
    "forward": make_formula_model("tanh(f)"),
    "noise": make_gaussian(std=0.04),
    "prior": make_gaussian(std=5),
    "unknowns": {"f": {"shape": 3}},
}


def get_failed_codes(result):
    return {check["code"] for check in result.summary["checks"] if not check["passed"]}


def test_plateau_on_a_curved_ridge_matches_quadrature(workspace):
    amplitudes, log_rates = (grid.ravel() for grid in make_midpoint_grid((8.5, 11.5), (-1, 10)))
    predictions = amplitudes * -np.expm1(-np.exp(log_rates) * TIMES[:, None])
    log_density = stats.norm.logpdf(UPTAKE_DATA[:, None], predictions, 0.35).sum(axis=0)
    log_density += stats.norm.logpdf(amplitudes, 0, 20) + stats.norm.logpdf(log_rates, 0, 2)
    _, (std,) = compute_grid_moments(log_rates[None], log_density)
    result = workspace.solve(UPTAKE | {"estimator": {"type": "CM"}})
    assert result["k_CM_std"] == pytest.approx(std, rel=0.1)


def test_plateau_of_one_element_matches_quadrature(workspace):
    (values,) = make_midpoint_grid((0, 30), count=3000)
    log_density = stats.norm.logpdf(SATURATED_DATUM, np.tanh(values), 0.04) + stats.norm.logpdf(values, 0, 5)
    (mean,), (std,) = compute_grid_moments(values[None], log_density)
    result = workspace.solve(SATURATION | {"estimator": {"type": "CM"}})
    assert result["f_CM"][0] == pytest.approx(mean, abs=0.05 * std)
    assert result["f_CM_std"][0] == pytest.approx(std, rel=0.1)


@pytest.mark.parametrize("estimator", ["CM", "MAP"])
def test_plateau_that_is_too_improbable_to_visit_gives_no_wrong_std(workspace, monkeypatch, estimator):
    monkeypatch.setattr("bayescli.solvers.mcmc.stopping.MAX_STD_COST_NS", 0)
    # The plateau has about 1e-7 of the mass, and most of the variance.
    spec = SATURATION | {"data": [0.71, 0.2, -0.4], "prior": make_gaussian(std=5000), "estimator": {"type": estimator}}
    result = workspace.solve(spec, exit_code=3 if estimator == "CM" else 0)
    if estimator == "CM":
        assert get_failed_codes(result) == {"distant_variance"}
    else:
        assert "f_MAP_std" not in result
        assert "f_MAP_lower" in result
