"""Results transform exactly as they should under a change of units, of origins, or of order."""

import zlib

import numpy as np
import pytest
from scipy import optimize, stats
from support import assert_moments, make_formula_model, make_gaussian
from support.invariance import CoordinateFrame, assert_same_results, build_cases
from support.small_multistart import use_small_multistart

CASES = build_cases()
UNIX_TIME = 1_767_225_600.0
JULIAN_DATE = 2_460_310.5


@pytest.mark.parametrize("name", CASES)
def test_results_do_not_depend_on_units_origins_or_order(workspace, monkeypatch, name):
    case = CASES[name]
    if case.estimator["type"] == "CM" or name.startswith("line"):
        # These posteriors are unimodal. The other cases test the invariance of the global search.
        use_small_multistart(monkeypatch)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    results = []
    for frame in (CoordinateFrame(case), CoordinateFrame(case, rng, ("units", "offsets", "order"))):
        result = workspace.solve(frame.build_spec(workspace.directory), "-j", "1", exit_code=case.exit_code)
        if case.exit_code:
            assert "unique" in result.failed_checks
        else:
            results.append(frame.get_base_results(result))
    if results:
        assert_same_results(*results, case)


def test_slope_against_frequency_in_hertz_is_that_of_least_squares(workspace):
    frequencies = np.array([5.5, 6.1, 6.9, 7.4, 8.2, 9.6])
    voltages = np.array([0.37, 0.64, 0.93, 1.18, 1.48, 2.08])
    (slope, _), covariance = np.polyfit(frequencies, voltages, 1, w=np.full(6, 50), cov="unscaled")
    result = workspace.solve(
        {
            "inputs": {"frequency": 1e14 * frequencies},
            "data": voltages,
            "unknowns": ["slope", "offset"],
            "forward": make_formula_model("slope * frequency - offset"),
            "noise": make_gaussian(std=0.02),
            "estimator": "ML",
        }
    )
    assert 1e14 * result["slope_ML"] == pytest.approx(slope, rel=1e-9)
    assert 1e14 * result["slope_ML_std"] == pytest.approx(np.sqrt(covariance[0, 0]), rel=1e-9)


COLLINEAR_MODELS = {
    "student_line": ("{}", {"type": "student_t", "dof": 4, "scale": 0.02}, "ML"),
    "laplace_line": ("{}", {"type": "laplace", "scale": 0.02}, "ML"),
    "exponential": ("exp({})", make_gaussian(std=0.02), "ML"),
    "logistic": ("5 * expit({})", make_gaussian(std="auto"), "ML"),
    "exponential_cm": ("exp({})", make_gaussian(std=0.02), "CM"),
}


@pytest.mark.parametrize("name", COLLINEAR_MODELS)
def test_regression_on_unix_time_matches_that_on_centred_time(workspace, rng, monkeypatch, name):
    """The Hessian's condition number is about 1e18."""
    use_small_multistart(monkeypatch)
    link, noise, estimator = COLLINEAR_MODELS[name]
    elapsed = np.arange(41) / 4
    line = 0.5 + 0.05 * elapsed
    signal = {"{}": line, "exp({})": np.exp(line)}.get(link, 5 / (1 + np.exp(-line)))
    spec = {
        "data": signal + rng.normal(0, 0.02, elapsed.size),
        "unknowns": ["a", "b"],
        "forward": make_formula_model(link.format("a + b * t")),
        "noise": noise,
        "prior": "flat",
        "estimator": estimator,
    }
    expected, actual = (workspace.solve(spec | {"inputs": {"t": origin + elapsed}}) for origin in (0, UNIX_TIME))
    assert actual[f"b_{estimator}"] == pytest.approx(expected[f"b_{estimator}"], abs=1e-4)
    if f"b_{estimator}_std" in expected:
        assert actual[f"b_{estimator}_std"] == pytest.approx(expected[f"b_{estimator}_std"], rel=0.1)


@pytest.mark.parametrize("method", ["dense", "data_space"])
def test_trend_on_unix_time_beside_a_field(workspace, rng, method):
    elapsed = np.arange(30.0)
    spec = {
        "data": 0.1 * elapsed + rng.normal(size=30),
        "unknowns": {"f": {"shape": 30}, "a": {}, "b": {}},
        "forward": make_formula_model("f + a + b * t"),
        "noise": make_gaussian(std=0.5),
        "prior": {"f": make_gaussian(std=1.2), "a": "flat", "b": "flat"},
        "estimator": {"type": "CM", "method": method},
    }
    result = workspace.solve(spec | {"inputs": {"t": UNIX_TIME + elapsed}})
    (slope, _), covariance = np.polyfit(elapsed, spec["data"], 1, w=np.full(30, 1 / 1.3), cov="unscaled")
    assert result["b_CM"] == pytest.approx(slope, rel=1e-5)
    assert result["b_CM_std"] == pytest.approx(np.sqrt(covariance[0, 0]), rel=1e-5)


@pytest.mark.parametrize("origin", [0, JULIAN_DATE])
def test_epoch_is_the_alias_nearest_to_its_start(workspace, rng, origin):
    elapsed = np.sort(rng.uniform(0, 30, 50))
    result = workspace.solve(
        {
            "inputs": {"t": origin + elapsed},
            "data": 3 * np.sin(2 * np.pi * (elapsed + 0.05) / 4.2) + rng.normal(0, 0.1, 50),
            "unknowns": {"amplitude": {"start": 2}, "epoch": {"start": origin + 0.05}, "period": {"start": 4.21}},
            "forward": make_formula_model("amplitude * sin(2 * pi * (t - epoch) / period)"),
            "noise": make_gaussian(std=0.1),
            "estimator": "ML",
        }
    )
    assert abs(result["epoch_ML"] - origin + 0.05) < 4 * result["epoch_ML_std"] < 0.1
    # Aliases near 1e13 are lower than the estimate by rounding error, and must not extend the interval.
    assert result["epoch_ML_upper"] - result["epoch_ML_lower"] == pytest.approx(3.92 * result["epoch_ML_std"], rel=0.05)


@pytest.mark.parametrize("method", ["gauss_newton", "gauss_newton_cg", "splitting"])
def test_mean_of_counts_near_1e14(workspace, rng, method):
    counts = rng.poisson(1e14, 20).astype(float)
    result = workspace.solve(
        {
            "data": counts,
            "unknowns": {"level": {"start": 30, "lower": 0}},
            "forward": make_formula_model("exp(level) * ones(20)"),
            "noise": "poisson",
            "estimator": {"type": "ML", "method": method},
        }
    )
    std = counts.sum() ** -0.5
    assert result["level_ML"] == pytest.approx(np.log(counts.mean()), abs=0.01 * std, rel=0)
    assert result["level_ML_std"] == pytest.approx(std, rel=1e-3)


def test_chains_keep_their_precision_beside_a_distant_lower_bound(workspace):
    result = workspace.solve(
        {
            "data": [-0.5],
            "unknowns": {"f": {"shape": 1, "start": -1}},
            "forward": "identity",
            "noise": make_gaussian(std=1),
            "prior": {"type": "uniform", "lower": -1e30, "upper": 0},
            "estimator": "CM",
        }
    )
    expected = stats.truncnorm(-np.inf, 0.5, -0.5)
    assert_moments(result, "f", expected.mean(), expected.std())


def test_ode_state_is_accurate_beside_a_far_larger_one(workspace, rng):
    """The large state is constant, so only the small one can limit the steps."""
    times = np.linspace(0.3, 10, 30)
    data = np.sin(3 * times) / 3 + rng.normal(0, 1e-3, times.size)
    states = {"large": {"rate": "0", "initial": 1e25}, "small": {"rate": "a * cos(3 * t)", "initial": 0}}
    result = workspace.solve(
        {
            "data": data,
            "unknowns": {"a": {"start": 0.5}},
            "forward": {"type": "ode", "states": states, "times": times, "observe": "small"},
            "noise": make_gaussian(std=1e-3),
            "estimator": "ML",
        }
    )
    (expected,), _ = optimize.curve_fit(lambda t, a: a * np.sin(3 * t) / 3, times, data)
    assert result["a_ML"] == pytest.approx(expected, abs=0.01 * result["a_ML_std"])


PEAK_MODEL = """
import numpy as np

def predict(centre, t):
    return np.exp(-0.5 * ((t - centre) / 0.02) ** 2)

def jacobian(centre, t):
    return (predict(centre, t) * (t - centre) / 0.02**2)[:, None]

def doubled_jacobian(centre, t):
    return 2 * jacobian(centre, t)

def locally_wrong_jacobian(centre, t):
    return jacobian(centre, t) * (1.5 if centre < t.mean() + 0.01 else 1)
"""


def test_user_jacobian_is_tested_on_the_peak_and_again_at_the_estimate(workspace):
    (workspace.directory / "model.py").write_text(PEAK_MODEL)
    offsets = np.linspace(-0.1, 0.1, 41)

    def build_spec(jacobian):
        return {
            "inputs": {"t": JULIAN_DATE + offsets},
            "data": np.exp(-0.5 * (offsets / 0.02) ** 2),
            "unknowns": {"centre": {"start": JULIAN_DATE + 0.02}},
            "forward": {"type": "python", "function": "model.py:predict", "jacobian": f"model.py:{jacobian}"},
            "noise": make_gaussian(std=0.01),
            "estimator": "ML",
        }

    slopes = np.exp(-0.5 * (offsets / 0.02) ** 2) * offsets / 0.02**2
    assert workspace.solve(build_spec("jacobian"))["centre_ML_std"] == pytest.approx(
        0.01 / np.linalg.norm(slopes), rel=1e-4
    )
    assert "the jacobian is wrong" in workspace.get_spec_error(build_spec("doubled_jacobian"))
    assert "derivatives" in workspace.solve(build_spec("locally_wrong_jacobian"), exit_code=3).failed_checks
