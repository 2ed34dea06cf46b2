"""Sampling continues until the requested intervals, the stds and rare indicators are precise."""

import numpy as np
import pytest
from scipy import integrate, stats
from support import make_formula_model, make_gaussian

GAMMA = {"unknowns": ["x"], "prior": {"type": "gamma", "shape": 3, "rate": 1}}
# The posterior is a standard Gaussian.
CLOSED_FORM = {
    "data": [0.0],
    "forward": "identity",
    "noise": make_gaussian(std=2**0.5),
    "prior": make_gaussian(std=2**0.5),
}


def get_failed_codes(result):
    return {check["code"] for check in result.summary["checks"] if not check["passed"]}


def compute_interval_mass(result, name, distribution):
    return distribution.cdf(result[f"{name}_CM_upper"]) - distribution.cdf(result[f"{name}_CM_lower"])


@pytest.mark.parametrize("is_thinned", [False, True])
def test_interval_masses_of_a_field_are_within_their_monte_carlo_error(workspace, monkeypatch, is_thinned):
    if is_thinned:
        monkeypatch.setattr("bayescli.core.limits.MAX_RETAINED_ELEMENTS", 0)
    estimator = {"type": "MCMC", "ess": 3300 if is_thinned else 1000}
    result = workspace.solve(CLOSED_FORM | {"data": np.zeros(300), "estimator": estimator})
    errors = compute_interval_mass(result, "f", stats.norm) - 0.95
    assert np.sqrt(np.mean(errors**2)) < 0.0065
    assert abs(errors).max() < 0.03
    assert result.diagnostics["interval"] == "sampling"


def test_high_level_gets_enough_draws(workspace):
    result = workspace.solve(GAMMA | {"estimator": {"type": "CM", "level": 0.999}})
    assert 1 - compute_interval_mass(result, "x", stats.gamma(3)) == pytest.approx(0.001, rel=0.4)


@pytest.mark.parametrize("spec", [GAMMA, CLOSED_FORM], ids=["chains", "independent draws"])
@pytest.mark.parametrize("options", [{}, {"draws": 1000}], ids=["ess", "draws"])
def test_unattainable_level_fails_without_a_long_run(workspace, spec, options):
    result = workspace.solve(spec | {"estimator": {"type": "MCMC", "level": 0.999999, **options}}, exit_code=3)
    assert get_failed_codes(result) == {"ess_level"}
    assert result.diagnostics["draws"] <= 1000
    assert "level 0.999999" in result.stdout + result.stderr


def test_rare_indicators_have_errors_and_constants_have_none(workspace):
    derived = {"rare": "x > 11", "unobserved": "5 * (x > 40)", "certain": "x > 0", "zero": "x - x"}
    result = workspace.solve(GAMMA | {"derived": derived, "estimator": {"type": "CM", "ess": 250}})
    assert result["rare_CM"] == pytest.approx(stats.gamma(3).sf(11), abs=4 * result["rare_CM_mcse"])
    assert result["rare_CM_mcse"] < 0.25 * result["rare_CM"]
    assert result["unobserved_CM"] == 0
    assert 0 < result["unobserved_CM_mcse"] < 5e-4
    assert result["certain_CM_mcse"] == result["zero_CM_mcse"] == 0


def test_bounded_unknown_with_a_long_tail_has_a_precise_std(workspace):
    spec = {
        "data": [2.0],
        "unknowns": ["x"],
        "forward": make_formula_model("[x]"),
        "noise": {"type": "student_t", "dof": 1, "scale": 0.05},
        "prior": {"type": "uniform", "lower": 0, "upper": 10},
        "estimator": "CM",
    }
    result = workspace.solve(spec)
    density = stats.cauchy(2, 0.05).pdf
    mass, first, second = (integrate.quad(lambda x, n=n: x**n * density(x), 0, 10, points=[2])[0] for n in range(3))
    assert result["x_CM"] == pytest.approx(first / mass, abs=4 * result["x_CM_mcse"])
    assert result["x_CM_std"] == pytest.approx(np.sqrt(second / mass - (first / mass) ** 2), rel=0.1)
    assert not result.note_codes


def test_std_that_extreme_draws_dominate_fails_ess_and_not_tails(workspace):
    spec = CLOSED_FORM | {"derived": {"u": "exp(8 * f)"}, "estimator": {"type": "CM", "ess": 20}}
    result = workspace.solve(spec, exit_code=3)
    assert get_failed_codes(result) == {"ess_std"}


def test_interval_of_a_posterior_without_a_mean_stands(workspace):
    spec = {"unknowns": ["x"], "prior": {"type": "cauchy", "scale": 1}, "estimator": "CM"}
    result = workspace.solve(spec, exit_code=3)
    assert get_failed_codes(result) == {"tails"}
    assert result.diagnostics["no_variance"] == ["x"]
    assert compute_interval_mass(result, "x", stats.cauchy) == pytest.approx(0.95, abs=0.02)
