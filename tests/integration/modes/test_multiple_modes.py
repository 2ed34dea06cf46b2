"""Posteriors with several modes, against their symmetries and against quadrature."""

import numpy as np
import pytest
from scipy import special
from support import UNCORRECTED_MAP, make_energy, make_formula_model, make_gaussian

from bayescli.inference.modes import dense
from bayescli.solvers.optimize import dense_scan, widening

SHORT_CM = {"type": "CM", "ess": 400}
WALD_ML = {"type": "ML", "interval": "gaussian"}


def make_fit_spec(formula, times, data, unknowns, std):
    return {
        "inputs": {"t": times},
        "data": data,
        "unknowns": unknowns,
        "forward": make_formula_model(formula),
        "noise": make_gaussian(std=std),
    }


def make_squares_spec(size):
    spec = make_fit_spec("x**2", [0], np.full(size, 4.0), {"x": {"shape": size, "start": 1}}, 0.2)
    return spec | {"prior": make_gaussian(std=2), "estimator": SHORT_CM}


def make_frequency_spec(rng, frequency, max_frequency, std):
    times = np.sort(rng.uniform(0, 100, 30))
    data = np.sin(frequency * times + 1) + 0.2 * rng.normal(size=30)
    unknowns = {"a": {}, "b": {}, "w": {"lower": 0, "upper": max_frequency}}
    return make_fit_spec("a * sin(w * t) + b * cos(w * t)", times, data, unknowns, std) | {"estimator": WALD_ML}


def assert_mean(result, name, expected):
    assert np.all(abs(result[f"{name}_CM"] - expected) < 4.5 * result[f"{name}_CM_mcse"])


def list_check_codes(result):
    return [check["code"] for check in result.summary["checks"] if not check["passed"]]


@pytest.fixture
def short_mode_list(monkeypatch):
    monkeypatch.setattr(widening, "_MAX_MODE_COUNT", 8)


@pytest.fixture
def no_dense_multistart(monkeypatch):
    monkeypatch.setattr(
        "bayescli.inference.modes.multistart.run_dense_multistart", lambda _, ends, *__: ends.points[:0]
    )


@pytest.mark.usefixtures("short_mode_list")
def test_jumps_reach_signs_that_the_search_does_not_list(workspace):
    """A prior mean of 0.5 makes each positive sign exp(0.5) times as probable as the negative one."""
    result = workspace.solve(make_squares_spec(5) | {"prior": make_gaussian(mean=0.5, std=2)})
    grid = np.linspace(-3, 3, 2001)
    assert_mean(result, "x", special.softmax(-((grid**2 - 4) ** 2) / 0.08 - (grid - 0.5) ** 2 / 8) @ grid)
    assert result.diagnostics["method"] == "metropolis"


def test_unknown_prior_std_keeps_both_signs(workspace):
    prior = {"x": make_gaussian(std="s"), "s": {"type": "gamma", "shape": 8, "rate": 4}}
    unknowns = {"x": {"shape": 1, "start": 1}, "s": {"lower": 0}}
    estimator = SHORT_CM | {"method": "metropolis"}
    result = workspace.solve(make_squares_spec(1) | {"unknowns": unknowns, "prior": prior, "estimator": estimator})
    assert_mean(result, "x", 0)
    assert result["x_CM_std"] == pytest.approx(2, rel=0.02)


def test_low_wide_mode_is_weighed_by_its_mass(workspace):
    """The mixture has equal parts of N(0, 0.001**2) and N(3, 1) in 6 dimensions, whose heights differ by exp(41)."""
    energy = f"-logaddexp(-5e5 * sum(x**2) + {6 * np.log(1000)}, -sum((x - 3)**2) / 2)"
    result = workspace.solve({"unknowns": {"x": {"shape": 6}}, "prior": make_energy(energy), "estimator": SHORT_CM})
    assert_mean(result, "x", 1.5)
    masses = [mode["mass"] for mode in result.diagnostics["mode_summary"]["modes"]]
    assert masses == pytest.approx([0.5, 0.5], abs=0.08)


def test_phase_split_by_its_wrap_is_reported(workspace):
    """The exact data have a phase of 0.01, which is 0.45 std above the lower bound."""
    times = np.linspace(0, np.pi, 40, endpoint=False)
    unknowns = {"phi": {"lower": 0, "upper": 2 * np.pi}}
    spec = make_fit_spec("2 * cos(2 * t + phi)", times, 2 * np.cos(2 * times + 0.01), unknowns, 0.2)
    result = workspace.solve(spec | {"prior": "flat", "estimator": "CM"})
    major, minor = result.diagnostics["mode_summary"]["modes"]
    assert "multiple_modes" in result.note_codes
    assert major["mass"] == pytest.approx(special.ndtr(0.01 * np.sqrt(80) / 0.2), abs=0.04)
    assert [major["mean"]["phi"], minor["mean"]["phi"]] == pytest.approx([0, 2 * np.pi], abs=0.03)


def test_all_labellings_of_a_sum_are_listed(workspace, rng, monkeypatch):
    searches = []
    find_modes = dense.find_modes
    monkeypatch.setattr(dense, "find_modes", lambda task: searches.append(find_modes(task)) or searches[-1])
    times = np.geomspace(0.01, 20, 40)
    data = np.exp(-np.outer(times, [0.2, 1.5, 10])).sum(axis=1) + 1e-4 * rng.normal(size=40)
    unknowns = {name: {"shape": 3, "lower": 0} for name in "ak"}
    spec = make_fit_spec("exp(-outer(t, k)) @ a", times, data, unknowns, 1e-4)
    result = workspace.solve(spec | {"prior": make_gaussian(std=10), "estimator": "MAP"})
    assert searches[0].is_complete
    assert len({tuple(np.argsort(mode.point[3:])) for mode in searches[0].modes}) == 6
    assert np.all((result["k_MAP_lower"] < 0.21) & (result["k_MAP_upper"] > 9.9))


@pytest.mark.usefixtures("no_dense_multistart")
@pytest.mark.parametrize("std", [0.2, "auto"])
def test_frequency_is_found_among_thousands_of_basins(workspace, rng, std):
    frequency = rng.uniform(50, 200)
    assert workspace.solve(make_frequency_spec(rng, frequency, 200, std))["w_ML"] == pytest.approx(frequency, abs=0.01)


@pytest.mark.usefixtures("no_dense_multistart")
def test_short_period_is_found_in_a_wide_range(workspace, rng):
    spec = make_frequency_spec(rng, 2 * np.pi / 0.731, 1, 0.2)
    spec["unknowns"]["w"] = {"lower": 0.5, "upper": 100}
    spec["forward"] = make_formula_model("a * sin(2 * pi * t / w) + b * cos(2 * pi * t / w)")
    assert workspace.solve(spec)["w_ML"] == pytest.approx(0.731, abs=1e-3)


@pytest.mark.usefixtures("no_dense_multistart")
@pytest.mark.parametrize("std", [0.2, "auto"])
def test_range_of_frequencies_beyond_the_budget_needs_a_start(workspace, rng, monkeypatch, std):
    monkeypatch.setattr(dense_scan, "_BUDGET_NS", 1e8)
    spec = make_frequency_spec(rng, 1234.5, 1e4, std)
    assert list_check_codes(workspace.solve(spec, exit_code=3)) == ["modes_unsearched"]
    spec["unknowns"] |= {"a": {"start": 0.5}, "b": {"start": 0.8}}
    spec["unknowns"]["w"]["start"] = 1234.5
    assert workspace.solve(spec)["w_ML"] == pytest.approx(1234.5, abs=0.01)


@pytest.mark.usefixtures("no_dense_multistart")
def test_frequency_of_a_python_model_is_scanned_between_its_bounds(workspace, rng):
    times = np.sort(rng.uniform(0, 100, 40))
    data = np.sin(7.3 * times) + 0.4 * rng.normal(size=40)
    workspace.write_file("import numpy as np\ndef predict(w, t):\n    return np.sin(w * t)\n", "wave.py")
    spec = make_fit_spec("", times, data, {"w": {"start": 1, "lower": 0, "upper": 30}}, "auto")
    spec |= {"forward": {"type": "python", "function": "wave.py:predict"}, "estimator": WALD_ML}
    assert workspace.solve(spec)["w_ML"] == pytest.approx(7.3, abs=0.01)


@pytest.mark.usefixtures("short_mode_list", "no_dense_multistart")
def test_tempering_weighs_unlisted_modes(workspace):
    """The 3 modes per unit of the prior's std leave its mean and std unchanged."""
    spec = make_fit_spec("[sin(3 * pi * x)]", [0], [0.0], ["x"], 0.4) | {"prior": make_gaussian(mean=1, std=1)}
    result = workspace.solve(spec | {"estimator": SHORT_CM | {"chains": 8}})
    assert result.diagnostics["method"] == "tempering"
    assert_mean(result, "x", 1)
    assert result["x_CM_std"] == pytest.approx(1, rel=0.12)
    result = workspace.solve(spec | {"estimator": {"type": "CM", "method": "metropolis", "draws": 50}}, exit_code=3)
    assert "modes_unlisted" in list_check_codes(result)


@pytest.mark.parametrize("formula", ["a * exp(-((t - c) / w)**2)", "a * w**2 / ((t - c)**2 + w**2)"])
def test_peak_needs_no_start_in_any_unit(workspace, rng, formula):
    spacing, amplitude = 10 ** rng.uniform(-9, 9, 2)
    times = spacing * (3e7 + np.arange(20))
    truth = {"a": amplitude, "c": times[rng.integers(5, 15)], "w": 2.5 * spacing}
    data = eval(formula, {"exp": np.exp, "t": times, **truth}) + 0.01 * amplitude * rng.normal(size=20)
    result = workspace.solve(make_fit_spec(formula, times, data, list(truth), "auto") | {"estimator": WALD_ML})
    for name, expected in truth.items():
        assert abs(abs(result[f"{name}_ML"]) - expected) < 5 * result[f"{name}_ML_std"]


def test_plateau_asks_for_a_start(workspace):
    """No input reveals the position of the peak, since it is a literal constant."""
    spec = make_fit_spec("t * exp(-(c - 123456)**2)", [1, 2, 3], [0.5, 1, 1.5], ["c"], 0.1)
    result = workspace.solve(spec | {"prior": "flat", "estimator": UNCORRECTED_MAP}, exit_code=3)
    (check,) = [check for check in result.summary["checks"] if check["name"] == "unique"]
    assert "plateau" in check["message"]
    assert "`start`" in check["message"]
