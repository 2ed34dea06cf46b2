"""ML's intervals, compared with closed forms and with profiles that are computed on grids."""

import numpy as np
import pytest
from scipy import optimize, stats
from support import make_formula_model, make_gaussian

from bayescli.solvers.optimize.multistart import refine_modes

TIMES = np.array([0, 1, 2, 3, 4, 6, 8.0])
COUNTS = np.array([50, 33, 23, 15, 11, 5, 2.0])
DECAY_SPEC = {
    "inputs": {"t": TIMES},
    "data": COUNTS,
    "unknowns": {"a": {"start": 50}, "k": {"start": 0.4}},
    "forward": make_formula_model("a * exp(-k * t)"),
    "noise": make_gaussian(std=8),
    "estimator": "ML",
}
THRESHOLD = stats.chi2.ppf(0.95, 1) / 2
AMPLITUDES, RATES = np.meshgrid(np.linspace(25, 75, 500), np.linspace(0.1, 0.9, 500))
GRID_PREDICTIONS = AMPLITUDES[..., None] * np.exp(-RATES[..., None] * TIMES)


def get_limits(result, name):
    """Return the lower and the upper limit of the quantity `name`."""
    return np.array([result[f"{name}_ML_lower"], result[f"{name}_ML_upper"]])


def assert_limits_match(result, name, values, tolerance=0.01):
    """Assert that the interval of `name` is the range of `values`, to within `tolerance` times its length."""
    np.testing.assert_allclose(get_limits(result, name), [min(values), max(values)], 0, tolerance * np.ptp(values))


def find_profile_limits(compute_energy, minimum, brackets, threshold=THRESHOLD):
    """Return the roots, one in each of `brackets`, at which the profile `compute_energy` is `threshold` too high."""
    level = compute_energy(minimum) + threshold
    return [optimize.brentq(lambda value: compute_energy(value) - level, *bracket) for bracket in brackets]


@pytest.mark.parametrize("noise", ["gaussian", "auto", "poisson", "laplace", "student_t", "bounded"])
def test_intervals_are_the_ranges_over_the_likelihood_region(workspace, noise):
    residuals = COUNTS - GRID_PREDICTIONS
    squares = (residuals**2).sum(axis=-1)
    data = COUNTS + (np.array([4, -5, 5, -4, 3, -3, 2]) if noise == "auto" else 0)
    auto_squares = ((data - GRID_PREDICTIONS) ** 2).sum(axis=-1)
    changes, energies = {
        "gaussian": ({}, squares / 128),
        "auto": (
            {"noise": make_gaussian(std="auto"), "data": data},
            THRESHOLD * 5 * auto_squares / auto_squares.min() / stats.f.ppf(0.95, 1, 5),
        ),
        "poisson": (
            {"noise": {"type": "poisson"}},
            (GRID_PREDICTIONS - COUNTS * np.log(GRID_PREDICTIONS)).sum(axis=-1),
        ),
        "laplace": ({"noise": {"type": "laplace", "scale": 6}}, abs(residuals).sum(axis=-1) / 6),
        "student_t": (
            {"noise": {"type": "student_t", "dof": 3, "scale": 6}},
            2 * np.log1p(residuals**2 / 108).sum(axis=-1),
        ),
        "bounded": (
            {"unknowns": {"a": {"start": 50, "upper": AMPLITUDES[0, 300]}, "k": {"start": 0.4}}},
            np.where(np.arange(500) <= 300, squares / 128, np.inf),
        ),
    }[noise]
    result = workspace.solve(DECAY_SPEC | changes | {"derived": {"area": "a / k"}, "predict": {"t": [10]}})
    is_inside = energies <= energies.min() + THRESHOLD
    assert result.diagnostics["interval"] == "profile"
    assert ("interval_at_bound" in result.note_codes) == (noise == "bounded")
    assert_limits_match(result, "a", AMPLITUDES[is_inside])
    assert_limits_match(result, "k", RATES[is_inside])
    assert_limits_match(result, "area", (AMPLITUDES / RATES)[is_inside])
    predictions = (AMPLITUDES * np.exp(-10 * RATES))[is_inside]
    np.testing.assert_allclose(get_limits(result, "predict").ravel(), [min(predictions), max(predictions)], rtol=0.04)


def test_wald_interval_is_kept_where_it_passes(workspace):
    spec = DECAY_SPEC | {"noise": make_gaussian(std=0.5)}
    result = workspace.solve(spec)
    assert result.diagnostics["interval"] == "gaussian"
    assert result["k_ML_upper"] == pytest.approx(result["k_ML"] + 1.959964 * result["k_ML_std"])
    profiled = workspace.solve(spec | {"estimator": {"type": "ML", "interval": "profile"}})
    assert profiled.diagnostics["interval"] == "profile"
    assert 0 < profiled["k_ML_upper"] - result["k_ML_upper"] < 0.04 * result["k_ML_std"]


@pytest.mark.parametrize(("offset", "bounds"), [(0, {}), (1.7e9, {}), (1.7e9, {"lower": -100})])
def test_line_has_the_intervals_of_student_and_fieller(workspace, rng, offset, bounds):
    x = np.arange(6.0)
    data = 0.7 * (x - 2) + rng.normal(0, 0.4, 6)
    result = workspace.solve(
        {
            "inputs": {"x": x + offset},
            "data": data,
            "unknowns": {"a": {}, "b": bounds},
            "forward": make_formula_model("a + b * x"),
            "noise": make_gaussian(std="auto"),
            "derived": {"root": "-a / b"},
            "estimator": {"type": "ML", "interval": "profile"},
        }
    )
    (slope, intercept), covariance = np.polyfit(x, data, 1, cov=True)
    t = stats.t.ppf(0.975, 4)
    assert_limits_match(result, "b", slope + t * covariance[0, 0] ** 0.5 * np.array([-1, 1]), 1e-4)
    quadratic = np.outer([slope, intercept], [slope, intercept]) - t**2 * covariance
    assert_limits_match(
        result, "root", offset + np.roots([quadratic[0, 0], 2 * quadratic[0, 1], quadratic[1, 1]]), 3e-3
    )


def test_active_bound_gives_the_std_of_the_free_elements(workspace, rng):
    matrix = rng.normal(size=(12, 3))
    data = matrix @ [2, -0.3, 1] + rng.normal(0, 0.1, 12)
    result = workspace.solve(
        {
            "data": data,
            "unknowns": {"f": {"shape": 3, "lower": 0}},
            "forward": {"type": "matrix", "matrix": matrix},
            "noise": make_gaussian(std=0.5),
            "estimator": "ML",
        }
    )
    free_columns = matrix[:, [0, 2]]
    stds = 0.5 * np.sqrt(np.linalg.inv(free_columns.T @ free_columns).diagonal())
    np.testing.assert_allclose(result["f_ML_std"], [stds[0], 0, stds[1]])

    def compute_energy(value):
        return optimize.nnls(free_columns, data - value * matrix[:, 1])[1] ** 2 / 0.5

    np.testing.assert_allclose(
        get_limits(result, "f")[:, 1], [0, *find_profile_limits(compute_energy, 0, [(0, 5)])], rtol=3e-3
    )


def test_unknown_noise_scale_has_an_asymmetric_interval(workspace, rng):
    data = rng.normal(3, 2, 8)
    result = workspace.solve(
        {
            "data": data,
            "unknowns": {"m": {}, "s": {"lower": 0, "start": 1}},
            "forward": make_formula_model("m * ones(8)"),
            "noise": make_gaussian(std="s"),
            "estimator": "ML",
        }
    )
    std = data.std()
    assert_limits_match(result, "m", data.mean() + std * np.sqrt(np.expm1(THRESHOLD / 4)) * np.array([-1, 1]), 3e-3)
    limits = find_profile_limits(lambda s: 8 * np.log(s) + 4 * (std / s) ** 2, std, [(0.1, std), (std, 99)])
    assert_limits_match(result, "s", limits, 3e-3)


@pytest.mark.parametrize("unit", [1e-12, 1e9])
def test_saturating_model_has_an_unbounded_interval(workspace, unit):
    result = workspace.solve(
        {
            "data": [0.9],
            "unknowns": {"k": {"start": unit}},
            "forward": make_formula_model(f"[1 - exp(-k / {unit})]"),
            "noise": make_gaussian(std=0.1),
            "derived": {"scaled": f"k / {unit}", "inverse": f"{unit} / k"},
            "estimator": "ML",
        }
    )
    lower = -np.log(0.1 + 0.1959964)
    np.testing.assert_allclose(get_limits(result, "scaled"), [lower, np.inf], rtol=3e-3)
    np.testing.assert_allclose(get_limits(result, "inverse"), [0, 1 / lower], rtol=3e-3, atol=0.01)
    assert result["k_ML_upper"] == np.inf
    assert "interval_unbounded" in result.note_codes


def test_interval_is_the_hull_over_other_modes(workspace):
    grid = np.linspace(-3, 3, 60_001)
    energies = (grid**2 - 4) ** 2 / 0.08 + (0.1 * grid - 0.05) ** 2 / 0.08
    result = workspace.solve(
        {
            "data": [4, 0.05],
            "unknowns": {"x": {"start": 1}},
            "forward": make_formula_model("[x**2, 0.1 * x]"),
            "noise": make_gaussian(std=0.2),
            "derived": {"wave": "sin(x)"},
            "estimator": "ML",
        }
    )
    inside = grid[energies < energies.min() + THRESHOLD]
    assert_limits_match(result, "x", inside, 1e-3)
    assert_limits_match(result, "wave", np.sin(inside), 1e-3)


def test_quantity_with_an_interior_extremum(workspace):
    spec = {"data": [0.3, 0], "forward": "identity", "noise": make_gaussian(std=1), "estimator": "ML"}
    result = workspace.solve(spec | {"derived": {"power": "sum(f**2)", "square": "f[1]**2", "growth": "exp(5 * f[0])"}})
    assert_limits_match(result, "power", [0, (0.3 + 1.959964) ** 2], 3e-3)
    assert_limits_match(result, "square", [0, 1.959964**2], 3e-3)
    np.testing.assert_allclose(get_limits(result, "growth"), np.exp(1.5 + 9.8 * np.array([-1, 1])), rtol=0.06)


def test_likelihood_without_a_finite_maximum_fails(workspace):
    x = np.arange(20.0)
    spec = {
        "inputs": {"x": x},
        "data": (x > 11.5) + 0.05 * np.where(x > 11.5, 1, -1) * (x % 2 == (x < 11.5)),
        "unknowns": {name: {"start": 0.5} for name in "abc"},
        "forward": make_formula_model("a / (1 + exp(-(b + c * x)))"),
        "noise": make_gaussian(std=0.05),
        "estimator": "ML",
    }
    workspace.solve(spec, exit_code=3)


def test_profile_follows_the_edge_at_which_a_poisson_mean_is_zero(workspace):
    times = np.arange(6.0)
    counts = np.array([5, 3, 2, 1, 1, 0.0])
    intercepts, end_values = np.meshgrid(np.linspace(1, 8, 400), np.linspace(1e-12, 2, 400))
    slopes = (end_values - intercepts) / 5
    means = intercepts[..., None] + slopes[..., None] * times
    energies = (means - counts * np.log(means)).sum(axis=-1)
    changes = {"inputs": {"t": times}, "data": counts, "noise": {"type": "poisson"}}
    result = workspace.solve(DECAY_SPEC | changes | {"forward": make_formula_model("a + k * t")})
    assert_limits_match(result, "a", intercepts[energies < energies.min() + THRESHOLD])
    assert_limits_match(result, "k", slopes[energies < energies.min() + THRESHOLD])


def test_profile_that_an_oblique_edge_blocks_is_omitted_unless_requested(workspace):
    spec = {
        "data": [0.5, 1],
        "unknowns": {"x": {"start": 2}, "y": {"start": 1}},
        "forward": make_formula_model("[sqrt(x - y), y]"),
        "noise": make_gaussian(std=1),
        "estimator": "ML",
    }
    result = workspace.solve(spec)
    assert "interval_omitted" in result.note_codes
    assert "x_ML_lower" not in result
    assert result["x_ML_std"] == pytest.approx(np.sqrt(2))
    for options in ({"spread": True}, {"interval": "profile"}):
        assert workspace.solve(spec | {"estimator": {"type": "ML"} | options}, exit_code=3).failed_checks == {"profile"}


@pytest.mark.parametrize(
    ("model", "unknown", "formula", "expected"),
    [
        ("sqrt(x)", {}, "log(x)", -np.inf),
        ("sqrt(x - 1)", {}, "log(x - 1)", -np.inf),
        ("x", {"lower": 0}, "log(x)", -np.inf),
        ("x", {"lower": 0}, "-1 / x", -np.inf),
        ("x", {"lower": 0}, "log(x + 1e-9)", np.log(1e-9)),
        ("x", {"lower": 0}, "sqrt(x)", 0),
    ],
)
def test_limit_is_infinite_only_at_a_singularity(workspace, model, unknown, formula, expected):
    spec = {
        "data": [0.5],
        "unknowns": {"x": unknown | {"start": 2}},
        "forward": make_formula_model(f"[{model}]"),
        "noise": make_gaussian(std=1),
        "derived": {"q": formula},
        "estimator": "ML",
    }
    assert workspace.solve(spec)["q_ML_lower"] == pytest.approx(expected, abs=0.01)


def test_minimum_without_curvature_has_a_finite_interval(workspace):
    spec = {"data": [0], "unknowns": {"x": {"start": 1}}, "forward": make_formula_model("[x**2]"), "estimator": "ML"}
    assert_limits_match(workspace.solve(spec | {"noise": make_gaussian(std=1)}), "x", [-1.4, 1.4], 2e-3)


def test_profile_that_finds_a_better_maximum_restarts_the_search(workspace, monkeypatch):
    # Only the specified start is followed, which ends in the shallower of two adjacent minima.
    monkeypatch.setattr(
        "bayescli.inference.modes.multistart.refine_modes",
        lambda objective, ends, start, monitor: refine_modes(objective, start[None], start, monitor),
    )
    spec = {"data": [1, 0.5], "unknowns": {"x": {"start": -1}}, "forward": make_formula_model("[x**2, 0.4 * x]")}
    spec["noise"] = make_gaussian(std=1)
    assert workspace.solve(spec | {"estimator": {"type": "ML", "interval": "gaussian"}})["x_ML"] < 0
    assert workspace.solve(spec | {"estimator": "ML"})["x_ML"] == pytest.approx(max(np.roots([2, 0, -1.84, -0.2])))


def test_new_measurement_combines_the_profile_with_the_noise(workspace):
    result = workspace.solve(DECAY_SPEC | {"predict": {"t": [6]}})
    half_widths = np.hypot(get_limits(result, "predict") - result["predict_ML"], 1.959964 * 8)
    np.testing.assert_allclose(abs(get_limits(result, "predict_data") - result["predict_ML"]), half_widths)


def test_black_box_and_formula_agree(workspace):
    workspace.write_file("import numpy as np\ndef predict(a, k, t):\n    return a * np.exp(-k * t)\n", "model.py")
    expected = workspace.solve(DECAY_SPEC)
    result = workspace.solve(DECAY_SPEC | {"forward": {"type": "python", "function": "model.py:predict"}}, "--jobs", 1)
    assert_limits_match(result, "k", get_limits(expected, "k"), 3e-3)


def test_intervals_beyond_the_budget_are_omitted(workspace, monkeypatch):
    monkeypatch.setattr("bayescli.inference.summaries.intervals.MIN_CORRECTION_BUDGET_NS", 100)
    monkeypatch.setattr("bayescli.inference.summaries.intervals.MODE_COST_MULTIPLE", 0)
    result = workspace.solve(DECAY_SPEC)
    assert "k_ML_std" in result
    assert "k_ML_lower" not in result
    assert "interval_omitted" in result.note_codes
    assert "k_ML_lower" in workspace.solve(DECAY_SPEC | {"estimator": {"type": "ML", "spread": True}})
