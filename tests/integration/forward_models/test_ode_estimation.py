"""Estimation with ODE forward models, against closed forms and SciPy."""

import numpy as np
import pytest
from scipy import integrate, optimize
from support import assert_moments, make_formula_model, make_gaussian
from support.graphs import ODE_TIMES as TIMES
from support.graphs import make_ode_model

DECAY_STATES = {"c": ("-k * c", "1")}


@pytest.mark.parametrize("unit", [1e-12, 1, 1e9])
def test_every_estimator_matches_the_closed_form_model_in_any_unit(workspace, unit):
    times = TIMES / 2
    spec = {
        "inputs": {"t": times},
        "unknowns": {"a": {"start": 2 * unit}, "k": {"start": 1, "lower": 0, "upper": 3}},
        "data": unit * (3 * np.exp(-0.7 * times) + 0.05 * np.sin(9 * times)),
        "noise": make_gaussian(std=0.05 * unit),
        "prior": make_gaussian(std=[5 * unit, 2]),
        "estimator": ["ML", "MAP", {"type": "CM", "ess": 50_000}],
    }
    expected = workspace.solve(spec | {"forward": make_formula_model("a * exp(-k * t)")}, "-j", "1")
    spec["estimator"][-1] = "CM"
    result = workspace.solve(spec | {"forward": make_ode_model({"c": ("-k * c", "a")}, times="t")}, "-j", "1")
    for key in ("a_ML", "k_MAP", "ML_covariance", "MAP_covariance"):
        np.testing.assert_allclose(result[key], expected[key], rtol=1e-4)
    assert_moments(result, "k", expected["k_CM"], expected["k_CM_std"])


def test_tolerance_adapts_to_the_noise_unless_it_is_specified(workspace):
    times = TIMES / 16
    spec = {
        "unknowns": {"w": {"start": 3.02, "lower": 2.5, "upper": 3.5}},
        "data": np.cos(3 * times),
        "forward": make_ode_model({"x": ("v", "1"), "v": ("-w**2 * x", "0")}, times, observe="x"),
        "noise": make_gaussian(std=1e-8),
        "estimator": "ML",
    }
    result = workspace.solve(spec)
    assert abs(result["w_ML"] - 3) < 0.02 * result["w_ML_std"]
    assert "accuracy" in workspace.solve(spec, "--set", "forward.rtol=1e-4", exit_code=3).failed_checks


def solve_robertson_system(rate_constants, times):
    """Return the first two concentrations of Robertson's stiff reaction system, shaped (time, 2)."""

    def compute_rates(time, concentrations):
        first, second, third = concentrations
        conversion = rate_constants[0] * first - 1e4 * second * third
        dimerisation = rate_constants[1] * second**2
        return [-conversion, conversion - dimerisation, dimerisation]

    return integrate.odeint(compute_rates, [1, 0, 0], [0, *times], rtol=1e-11, atol=1e-16, mxstep=10**5, tfirst=True)[
        1:, :2
    ]


def test_fit_of_a_stiff_reaction_matches_scipy(workspace):
    times = 10 * TIMES
    true_constants = [0.04, 3e7]
    data = solve_robertson_system(true_constants, times) * np.exp(0.02 * np.sin(np.arange(12))).reshape(6, 2)

    def compute_residuals(log_constants):
        return np.log(solve_robertson_system(np.exp(log_constants), times) / data).ravel() / 0.02

    fit = optimize.least_squares(compute_residuals, np.log(true_constants), "3-point", diff_step=1e-4)
    states = {"A": ("1e4 * B * C - a * A", 1), "B": ("a * A - 1e4 * B * C - b * B**2", 0), "C": ("b * B**2", 0)}
    spec = {
        "unknowns": {
            "a": {"start": 0.05, "lower": 0.03, "upper": 0.06},
            "b": {"start": 2.5e7, "lower": 2e7, "upper": 4e7},
        },
        "data": data,
        "forward": make_ode_model(states, times, observe=["A", "B"]),
        "noise": {"type": "lognormal", "log_std": 0.02},
        "estimator": "ML",
    }
    result = workspace.solve(spec)
    np.testing.assert_allclose([result["a_ML"], result["b_ML"]], np.exp(fit.x), rtol=1e-4)
    expected_stds = np.exp(fit.x) * np.linalg.inv(fit.jac.T @ fit.jac).diagonal() ** 0.5
    np.testing.assert_allclose([result["a_ML_std"], result["b_ML_std"]], expected_stds, rtol=1e-3)
    accuracy_check = next(check for check in result.summary["checks"] if check["name"] == "accuracy")
    assert accuracy_check["figures"]["models"][0]["stiff"]


def test_rate_constants_that_enter_only_as_a_sum_are_reported_as_unidentifiable(workspace):
    times = TIMES / 2
    spec = {
        "unknowns": {"a": {"start": 1}, "k": {"start": 0.2}, "j": {"start": 0.3}},
        "data": 3 * np.exp(-0.7 * times),
        "forward": make_ode_model({"c": ("-k * c - j * c", "a")}, times),
        "noise": make_gaussian(std=0.05),
        "estimator": "ML",
    }
    result = workspace.solve(spec, exit_code=3)
    assert result.failed_checks == {"unique"}
    assert "for k, j." in result.stderr
    assert result["a_ML_std"] < 1 < result["k_ML_std"] == np.inf


@pytest.mark.parametrize(
    ("forward", "expected_text"),
    [
        (make_ode_model({"c": ("-k * cc", "1")}), "states.c.rate: the formula uses 'cc'"),
        (make_ode_model(DECAY_STATES, observe="d"), "observe: there is no state 'd'"),
        (make_ode_model(DECAY_STATES, start_time=1), "0.5 is before start_time"),
        (make_ode_model({"c": ("-k * c * [1, 2]", "1")}), "but the state is a single number"),
        (make_ode_model({"c": ("-c", "1")}), "use no unknown"),
        (make_ode_model({"k": ("-k", "1")}, observe="k"), "'k' is already in use"),
        (
            make_ode_model(DECAY_STATES, events={"times": [1, 2], "add": {"c": [1, 2, 3]}}),
            "one for each of the 2 times",
        ),
        (make_ode_model({"c": ("k * (t % 1e-9 < 1e-10)", "1")}), "would take more than"),
    ],
)
def test_invalid_system_is_rejected_with_its_cause(workspace, forward, expected_text):
    spec = {"unknowns": ["k"], "data": TIMES, "forward": forward, "noise": make_gaussian(std=1), "estimator": "ML"}
    assert expected_text in workspace.get_spec_error(spec)
