"""MAP and ML against SciPy's solvers and analytic results, including from misleading starts."""

import numpy as np
import pytest
from scipy import ndimage, optimize
from support import UNCORRECTED_MAP, assert_close, make_energy, make_formula_model, make_gaussian, make_matrix_model
from support.small_multistart import use_small_multistart

TIMES = np.linspace(0, 3, 25)


def make_minimisation_spec(energy, **unknown):
    return {"unknowns": {"x": unknown}, "prior": make_energy(energy), "estimator": UNCORRECTED_MAP}


def make_fit_spec(formula, data, unknowns, std=0.1, times=TIMES):
    return {
        "inputs": {"t": times},
        "unknowns": unknowns,
        "data": data,
        "forward": make_formula_model(formula),
        "noise": make_gaussian(std=std),
        "estimator": "ML",
    }


@pytest.mark.parametrize(("amplitude_unit", "time_unit"), [(1, 1), (1e-12, 1e9), (1e8, 1e-6)])
@pytest.mark.parametrize("is_noise_known", [True, False])
def test_fit_without_starts_is_independent_of_units(workspace, rng, amplitude_unit, time_unit, is_noise_known):
    data = 3 * np.exp(-TIMES / 0.8) + 0.5 + 0.05 * rng.normal(size=TIMES.size)
    expected, covariance = optimize.curve_fit(
        lambda t, a, tau, c: a * np.exp(-t / tau) + c,
        TIMES,
        data,
        p0=[3, 1, 0],
        sigma=np.full(25, 0.05),
        absolute_sigma=is_noise_known,
        xtol=1e-14,
        ftol=1e-14,
    )
    names = ["a", "tau", "c"]
    std = 0.05 * amplitude_unit if is_noise_known else "auto"
    spec = make_fit_spec("a * exp(-t / tau) + c", amplitude_unit * data, names, std, time_unit * TIMES)
    result = workspace.solve(spec)
    units = np.array([amplitude_unit, time_unit, amplitude_unit])
    assert_close([result[f"{name}_ML"] for name in names] / units, expected, 1e-7)
    assert_close(result["ML_covariance"] / np.outer(units, units), covariance, 1e-5)


def test_exact_fit_with_unknown_noise_converges(workspace):
    result = workspace.solve(make_fit_spec("a * t**b", 2 * TIMES**1.5, ["a", "b"], "auto"))
    assert_close([result["a_ML"], result["b_ML"]], [2, 1.5], 1e-12)
    assert result["b_ML_std"] < 1e-12


def test_map_std_uses_the_exact_hessian(workspace):
    spec = {
        "unknowns": ["x"],
        "data": 3,
        "forward": make_formula_model("exp(x)"),
        "noise": make_gaussian(std=0.8),
        "prior": make_gaussian(mean=-1, std=0.5),
        "derived": {"y": "x**3"},
        "estimator": UNCORRECTED_MAP,
    }
    result = workspace.solve(spec)
    mode = optimize.brentq(lambda x: (np.exp(x) - 3) * np.exp(x) / 0.64 + 4 * (x + 1), -2, 2, xtol=1e-14)
    std = ((2 * np.exp(2 * mode) - 3 * np.exp(mode)) / 0.64 + 4) ** -0.5
    assert_close([result["x_MAP"], result["x_MAP_std"], result["y_MAP_std"]], [mode, std, 3 * mode**2 * std])


def test_ml_with_gumbel_noise_solves_the_score_equations(workspace, rng):
    data = 1 + 2 * TIMES + rng.gumbel(size=TIMES.size)
    result = workspace.solve(make_fit_spec("a + b * t", data, ["a", "b"]) | {"noise": make_energy("sum(r + exp(-r))")})
    design = np.column_stack([np.ones(25), TIMES])
    weights = np.exp(design @ [result["a_ML"], result["b_ML"]] - data)
    assert abs(design.T @ (weights - 1)).max() < 1e-9
    assert_close(result["ML_covariance"], np.linalg.inv(design.T * weights @ design))


@pytest.mark.parametrize(
    ("energy", "unknown", "mode"),
    [
        pytest.param("(x**2 - 4)**2", {"start": 0}, 2, id="start_on_saddle"),
        pytest.param("(x**2 - 4)**2", {"start": -0.1}, -2, id="nearer_of_equal_modes"),
        pytest.param("(x**2 - 4)**2 + x", {"start": 2}, min(np.roots([4, 0, -16, 1])), id="deeper_basin"),
        pytest.param("x - sqrt(x)", {"start": 0, "lower": 0}, 0.25, id="start_on_bound"),
        pytest.param("x - 2 * log(x)", {}, 2, id="undefined_start"),
        pytest.param("exp(x) - 3 * x", {"lower": 0, "upper": 50}, np.log(3), id="bounded"),
        pytest.param("3 * abs(x - 20) + x**2 / 2", {}, 3, id="away_from_nonsmooth_point"),
        pytest.param(
            "sum(100 * (x[1:] - x[:-1]**2)**2 + (1 - x[:-1])**2)",
            {"shape": 8, "start": -1.2},
            np.ones(8),
            id="rosenbrock",
        ),
    ],
)
def test_regular_mode_is_found_with_a_std(workspace, energy, unknown, mode):
    result = workspace.solve(make_minimisation_spec(energy, **unknown))
    assert_close(result["x_MAP"], mode, 1e-8)
    assert np.isfinite(result["x_MAP_std"]).all()


@pytest.mark.parametrize(
    ("energy", "unknown", "mode", "cause"),
    [
        ("(x + 1)**2", {"lower": 2}, 2, "a bound is active for x"),
        ("-x**2", {"lower": -1, "upper": 2}, 2, "a bound is active for x"),
        ("3 * abs(x - 2) + x**2 / 2", {}, 2, "nonsmooth"),
        ("3e10 * maximum(x - 2e-9, 2e-9 - x)", {}, 2e-9, "nonsmooth"),
        ("(x - 3)**4", {}, 3, "no curvature"),
    ],
)
def test_mode_without_a_laplace_approximation_has_no_std(workspace, energy, unknown, mode, cause):
    result = workspace.solve(make_minimisation_spec(energy, **unknown))
    assert_close(result["x_MAP"], mode, 1e-5)
    assert "x_MAP_std" not in result
    assert cause in result.notes


@pytest.mark.parametrize(
    ("spec", "check"),
    [
        pytest.param(make_minimisation_spec("x**3"), "converged", id="inflection"),
        pytest.param(make_minimisation_spec("-x**2"), "converged", id="maximum"),
        pytest.param(
            make_minimisation_spec("where(x > 2, 3 * (x - 2), 3 * (2 - x)) + x**2 / 2"),
            "converged",
            id="undeclared_nonsmooth_point",
        ),
        pytest.param(make_minimisation_spec("exp(-x)"), "unique", id="asymptote"),
        pytest.param(make_minimisation_spec("abs(x - 1) + abs(x - 3)"), "unique", id="flat_interval"),
        pytest.param(make_minimisation_spec("50 * (sum(x**2) - 1)**2", shape=2, start=[1, 0]), "unique", id="ring"),
        pytest.param(make_fit_spec("tanh(a) * ones(25)", np.full(25, 1.5), ["a"]), "unique", id="saturated"),
    ],
)
def test_point_that_is_not_an_isolated_mode_fails_a_check(workspace, spec, check):
    assert check in workspace.solve(spec, exit_code=3).failed_checks


@pytest.mark.parametrize("estimator", ["ML", "MAP"])
def test_unidentifiable_unknowns_are_named_and_have_infinite_std(workspace, rng, monkeypatch, estimator):
    use_small_multistart(monkeypatch)
    spec = make_fit_spec("a * b * t + c", 2 * TIMES + 1 + 0.1 * rng.normal(size=25), ["a", "b", "c"])
    result = workspace.solve(spec | {"prior": "flat", "estimator": estimator}, exit_code=3)
    design = np.column_stack([TIMES, np.ones(25)])
    stds = [result[f"{name}_{estimator}_std"] for name in "abc"]
    np.testing.assert_allclose(stds, [np.inf, np.inf, 0.1 * np.linalg.inv(design.T @ design)[1, 1] ** 0.5])
    assert "a, b" in result.stderr


def test_equivalent_modes_are_noted_and_the_one_nearest_the_start_is_reported(workspace, rng):
    times = np.linspace(0, 10, 100)
    data = 2 * np.sin(3.3 * times + 1) + 0.1 * rng.normal(size=100)
    unknowns = {"a": {"start": 1}, "w": {"start": 2}, "p": {}}
    result = workspace.solve(make_fit_spec("a * sin(w * t + p)", data, unknowns, times=times))
    assert_close([result["a_ML"], result["w_ML"], result["p_ML"]], [2, 3.3, 1], 0.02)
    assert "equivalent_mode" in result.note_codes


def test_skewed_posterior_gets_a_note_on_the_laplace_approximation(workspace):
    assert "laplace_inaccurate" in workspace.solve(make_minimisation_spec("x - 2 * log(x)")).note_codes
    assert not workspace.solve(make_minimisation_spec("x - 400 * log(x)")).notes


@pytest.mark.parametrize("estimator", ["MAP", "ML"])
def test_lower_bound_gives_non_negative_least_squares(workspace, rng, estimator):
    matrix = ndimage.gaussian_filter1d(np.eye(120), 3, axis=0)
    data = matrix @ (rng.random(120) < 0.1) + 0.01 * rng.normal(size=120)
    spec = {
        "unknowns": {"f": {"shape": 120, "lower": 0}},
        "data": data,
        "forward": make_matrix_model(matrix),
        "noise": make_gaussian(std=0.01),
        "prior": make_gaussian(std=2),
        "estimator": {"type": estimator, "spread": False},
    }
    prior_weight = 0.5 if estimator == "MAP" else 0
    stacked_matrix = np.vstack([matrix / 0.01, prior_weight * np.eye(120)])
    expected, _ = optimize.nnls(stacked_matrix, np.r_[data / 0.01, np.zeros(120)], maxiter=9999)
    assert_close(workspace.solve(spec)[f"f_{estimator}"], expected, 1e-8)


@pytest.mark.parametrize("unit", [1, 1e-7])
def test_l1_energy_gives_soft_thresholding(workspace, rng, unit):
    data = rng.normal(size=40)
    spec = {
        "data": unit * data,
        "forward": "identity",
        "noise": make_gaussian(std=0.5 * unit),
        "estimator": UNCORRECTED_MAP,
    }
    result = workspace.solve(spec | {"prior": make_energy(f"2 * sum(abs(f)) / {unit}")})
    assert_close(result["f_MAP"] / unit, np.sign(data) * np.maximum(abs(data) - 0.5, 0), 1e-5)


def test_l1_regression_ignores_a_missing_value(workspace):
    spec = {
        "inputs": {"w": [1, 1, "NA", 1, 1, 1]},
        "unknowns": ["m"],
        "data": [1, 2, "NA", 7.5, 9, 30],
        "forward": make_formula_model("m * ones(6)"),
        "noise": make_energy("sum(w * abs(r))"),
        "estimator": "ML",
    }
    assert_close(workspace.solve(spec)["m_ML"], 7.5, 1e-6)


def test_search_on_subsampled_data_ends_at_the_fit_to_all_data(workspace, rng):
    times = np.linspace(0, 3, 30_000)
    data = 3 * np.exp(-0.7 * times) + 0.1 * rng.normal(size=times.size)
    expected, _ = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), times, data, [3, 1], xtol=1e-14, ftol=1e-14)
    result = workspace.solve(make_fit_spec("a * exp(-k * t)", data, ["a", "k"], times=times))
    assert_close([result["a_ML"], result["k_ML"]], expected, 1e-8)


def test_energy_that_is_undefined_everywhere_is_a_spec_error(workspace):
    assert "start" in workspace.get_spec_error(make_minimisation_spec("log(-1 - x**2)"))


@pytest.mark.parametrize("seed", range(4))
def test_frequency_is_found_among_hundreds_of_modes(workspace, seed):
    rng = np.random.default_rng(seed)
    times = rng.uniform(0, 100, 40)
    data = np.sin(13.7 * times + 1) + 0.3 * rng.normal(size=40)
    unknowns = {"a": {}, "b": {}, "w": {"lower": 0, "upper": 20}}
    spec = make_fit_spec("a * sin(w * t) + b * cos(w * t)", data, unknowns, 0.3, times)
    assert workspace.solve(spec | {"seed": seed})["w_ML"] == pytest.approx(13.7, abs=0.02)


def test_derived_indicator_has_no_linearised_std(workspace):
    spec = {"unknowns": ["x"], "prior": make_gaussian(mean=0.1, std=1), "derived": {"positive": "x > 0"}}
    result = workspace.solve(spec | {"estimator": [UNCORRECTED_MAP, "CM"]})
    assert "positive_MAP_std" not in result
    assert result["positive_CM"] == pytest.approx(0.5398, abs=0.01)
