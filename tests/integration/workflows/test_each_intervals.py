"""The intervals of problems that `each` solves as a batch, compared with quadrature and with profiles on grids."""

import numpy as np
import pytest
from scipy import stats
from support import make_formula_model, make_gaussian

TIMES = np.linspace(0, 4, 8)
AMPLITUDES, RATES = np.meshgrid(np.linspace(0, 4, 300), np.linspace(0, 2, 300))
GRID_PREDICTIONS = AMPLITUDES[..., None] * np.exp(-RATES[..., None] * TIMES)
GRID_QUANTITIES = {"a": AMPLITUDES, "k": RATES, "late": AMPLITUDES * np.exp(-3 * RATES)}


def make_decay_spec(rng, estimator):
    """Return a spec of decays whose noise ranges from negligible to so large that the rate reaches its bounds."""
    stds = np.geomspace(0.04, 0.5, 12)
    return {
        "inputs": {"t": TIMES, "s": stds},
        "data": rng.normal(2 * np.exp(-0.35 * TIMES), stds[:, None]),
        "each": ["data", "s"],
        "unknowns": {"a": {"start": 1}, "k": {"start": 1}},
        "forward": make_formula_model("a * exp(-k * t)"),
        "noise": make_gaussian(std="s"),
        "prior": {"a": {"type": "uniform", "lower": 0, "upper": 4}, "k": {"type": "uniform", "lower": 0, "upper": 2}},
        "derived": {"late": "a * exp(-3 * k)"},
        "estimator": estimator,
    }


def compute_grid_energies(spec, index):
    """Return the energy of the problem `index` on the grid, above its minimum."""
    energies = ((spec["data"][index] - GRID_PREDICTIONS) ** 2).sum(axis=-1) / (2 * spec["inputs"]["s"][index] ** 2)
    return energies - energies.min()


def test_map_intervals_hold_their_probability(workspace, rng):
    spec = make_decay_spec(rng, "MAP")
    spec["data"][6] = np.linspace(1.9, 2.1, 8)
    result = workspace.solve(spec, "--jobs", 1)
    assert result["k_MAP"][6] == 0
    assert result.diagnostics["interval_counts"].keys() >= {"gaussian", "importance_sampling"}
    assert result.diagnostics["solved_alone"] <= 2
    for index in np.delete(np.arange(12), 6):
        weights = np.exp(-compute_grid_energies(spec, index))
        weights /= weights.sum()
        for name, values in GRID_QUANTITIES.items():
            is_inside = (values >= result[f"{name}_MAP_lower"][index]) & (values <= result[f"{name}_MAP_upper"][index])
            assert 0.92 < weights[is_inside].sum() < 0.98
            std = np.sqrt(np.cov(values.ravel(), aweights=weights.ravel(), ddof=0))
            assert result[f"{name}_MAP_std"][index] == pytest.approx(std, rel=0.1)
    np.testing.assert_allclose(result["MAP_covariance"][:, 1, 1], result["k_MAP_std"] ** 2)


def test_ml_intervals_are_profiles(workspace, rng):
    spec = make_decay_spec(rng, {"type": "ML", "interval": "profile"})
    result = workspace.solve(spec, "--jobs", 1)
    assert result.diagnostics["interval_counts"] == {"profile": 12}
    assert result.diagnostics["solved_alone"] == 0
    for index in range(12):
        is_inside = compute_grid_energies(spec, index) < stats.chi2.ppf(0.95, 1) / 2
        for name, values in GRID_QUANTITIES.items():
            limits = [result[f"{name}_ML_{side}"][index] for side in ("lower", "upper")]
            np.testing.assert_allclose(limits, [values[is_inside].min(), values[is_inside].max()], atol=0.02)


def test_uncorrected_intervals_are_symmetric(workspace, rng):
    result = workspace.solve(make_decay_spec(rng, {"type": "MAP", "interval": "gaussian"}), "--jobs", 1)
    assert result.diagnostics["interval"] == "gaussian"
    np.testing.assert_allclose(result["k_MAP_upper"], result["k_MAP"] + 1.959964 * result["k_MAP_std"])


def test_modes_on_a_bound_have_truncated_gaussian_intervals(workspace):
    data = np.linspace(-3, 3, 13)
    spec = {
        "data": data[:, None],
        "each": ["data"],
        "unknowns": {"x": {"lower": 0}},
        "forward": make_formula_model("[x]"),
        "noise": make_gaussian(std=1),
        "prior": "flat",
        "derived": {"is_large": "x > 1"},
        "estimator": "MAP",
    }
    result = workspace.solve(spec, "--jobs", 1)
    exact = stats.truncnorm(-data, np.inf, data)
    assert result.diagnostics["solved_alone"] <= 1
    np.testing.assert_allclose(exact.cdf(result["x_MAP_upper"]) - exact.cdf(result["x_MAP_lower"]), 0.95, atol=0.02)
    np.testing.assert_allclose(result["x_MAP_std"], exact.std(), rtol=0.1)
    np.testing.assert_allclose(result["is_large_MAP_std"][6], np.sqrt(exact.sf(1) * exact.cdf(1))[6], rtol=0.1)


@pytest.mark.parametrize("estimator", ["MAP", "ML"])
def test_rare_second_mode_is_covered(workspace, estimator):
    # The second datum tells the two roots apart, except in one problem.
    gains = np.full(100, 1.0)
    gains[38] = 0.02
    spec = {
        "inputs": {"gain": gains},
        "data": np.column_stack([np.full(100, 4.0), 2 * gains]),
        "each": ["data", "gain"],
        "unknowns": {"x": {"start": 1}},
        "forward": make_formula_model("[x**2, gain * x]"),
        "noise": make_gaussian(std=0.1),
        "prior": make_gaussian(std=3),
        "estimator": estimator,
    }
    result = workspace.solve(spec, "--jobs", 1)
    assert result.diagnostics["solved_alone"] == 0
    assert np.flatnonzero(result[f"x_{estimator}_lower"] < 0).tolist() == [38]
    if estimator == "MAP":
        mass = 1 / (1 + np.exp(0.32))
        assert result["x_MAP_std"][38] == pytest.approx(4 * np.sqrt(mass * (1 - mass)), rel=0.03)


def test_nonlinear_quantity_of_a_linear_batch_is_not_linearised(workspace, rng):
    data = rng.normal(size=(8, 3))
    spec = {
        "data": data,
        "each": ["data"],
        "forward": "identity",
        "noise": make_gaussian(std=1),
        "prior": "flat",
        "derived": {"power": "sum(f**2)"},
        "estimator": "MAP",
    }
    result = workspace.solve(spec, "--jobs", 1)
    exact = stats.ncx2(3, (data**2).sum(axis=1))
    assert result.diagnostics["solved_alone"] == 0
    masses = exact.cdf(result["power_MAP_upper"]) - exact.cdf(result["power_MAP_lower"])
    np.testing.assert_allclose(masses, 0.95, atol=0.02)


def test_autocorrelated_residuals_are_noted(workspace, rng):
    times = np.linspace(0, 1, 100)
    data = rng.normal(times, 0.1, (5, 100))
    data[3] += 0.3 * np.sin(12 * times)
    spec = {"inputs": {"t": times}, "data": data, "each": ["data"], "unknowns": ["k"], "estimator": "ML"}
    result = workspace.solve(spec | {"forward": make_formula_model("k * t"), "noise": make_gaussian(std="auto")})
    assert "autocorrelated in 1 of 5 problems (3)" in result.notes


# Too many problems for each to be searched, and the index of the only one that has a second mode.
PROBLEM_COUNT = 140
RARE_INDEX = 38


def assert_only_rare_problem_covers(workspace, spec, name, locations):
    """Assert that the batch gives an interval of `name` that covers both `locations` in the rare problem alone."""
    result = workspace.solve({"each": ["data"]} | spec, "--jobs", 1)
    lower, upper = (result[f"{name}_{spec['estimator']}_{side}"] for side in ("lower", "upper"))
    assert result.diagnostics["solved_alone"] <= 1
    assert np.flatnonzero((lower < min(locations)) & (upper > max(locations))).tolist() == [RARE_INDEX]


@pytest.mark.parametrize("estimator", ["MAP", "ML"])
def test_second_mode_at_a_crossing_of_the_model_is_covered(workspace, rng, estimator):
    # The curve passes through (1, 0) at both x = 4 and x = 6, which is not an extreme estimate.
    offsets = rng.choice([0.5, 1.2], PROBLEM_COUNT) + rng.uniform(0, 0.3, PROBLEM_COUNT)
    offsets[RARE_INDEX] = 1.001
    spec = {
        "data": np.column_stack([offsets**2, offsets**3 - offsets]),
        "unknowns": {"x": {"start": 7}},
        "forward": make_formula_model("[(x - 5)**2, (x - 5)**3 - (x - 5)]"),
        "noise": make_gaussian(std=0.01),
        "prior": make_gaussian(mean=5, std=5),
        "estimator": estimator,
    }
    assert_only_rare_problem_covers(workspace, spec, "x", [4.01, 5.99])


def test_alias_that_missing_data_create_is_covered(workspace, rng):
    times = np.arange(16) / 2
    data = rng.normal(2 * np.cos(2 * times), 0.1, (PROBLEM_COUNT, times.size))
    data[RARE_INDEX, 1::2] = np.nan
    spec = {
        "inputs": {"t": times},
        "data": data,
        "unknowns": {"a": {"start": 2}, "w": {"start": 2}},
        "forward": make_formula_model("a * cos(w * t)"),
        "noise": make_gaussian(std=0.1),
        "prior": {"a": make_gaussian(std=3), "w": {"type": "uniform", "lower": 0, "upper": 6}},
        "estimator": "MAP",
    }
    assert_only_rare_problem_covers(workspace, spec, "w", [2.1, 2 * np.pi - 2.1])


def test_exchange_of_peaks_that_the_prior_rarely_allows_is_covered(workspace, rng):
    times = np.linspace(0, 10, 30)
    separations = rng.uniform(2.5, 3, (PROBLEM_COUNT, 1))
    separations[RARE_INDEX] = 0.4
    spec = {
        "inputs": {"t": times},
        "data": np.exp(-2 * (times - 5 + separations) ** 2) + np.exp(-2 * (times - 5 - separations) ** 2),
        "unknowns": {"c": {"start": 2.5}, "d": {"start": 7.5}},
        "forward": make_formula_model("exp(-2 * (t - c)**2) + exp(-2 * (t - d)**2)"),
        "noise": make_gaussian(std=0.02),
        "prior": {"c": make_gaussian(mean=3.8, std=1), "d": make_gaussian(mean=6.2, std=1)},
        "estimator": "MAP",
    }
    assert_only_rare_problem_covers(workspace, spec, "c", [4.7, 5.3])
