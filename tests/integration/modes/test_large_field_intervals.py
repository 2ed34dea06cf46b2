"""The test and correction of the Laplace approximation for fields, against quadrature and independent chains."""

import numpy as np
import pytest
from support import make_formula_model, make_gaussian
from support.field_reference import draw_reference_chains
from support.small_multistart import use_small_multistart

import bayescli

SIZE = 40
MATRIX_FREE_MAP = {"type": "MAP", "method": "gauss_newton_cg"}


@pytest.fixture(autouse=True)
def disable_chains(monkeypatch):
    """A rejected approximation is then omitted, as it is for a field that is too large for chains."""
    monkeypatch.setattr("bayescli.inference.corrections.chains.predict_chain_cost", lambda *_: np.inf)


@pytest.fixture(autouse=True)
def screen_all_starts(monkeypatch):
    """The search for basins is then as short as for an expensive model."""
    monkeypatch.setattr("bayescli.inference.modes.basin_search._UNSCREENED_BUDGET_NS", 0)


def get_interval_method(result):
    return result.summary["estimates"]["MAP"]["interval"]


def make_count_spec(counts, prior_std, **unknown):
    return {
        "data": counts,
        "unknowns": {"f": {"shape": counts.size, **unknown}},
        "forward": make_formula_model("5 * exp(f)"),
        "noise": "poisson",
        "prior": make_gaussian(std=prior_std),
        "estimator": MATRIX_FREE_MAP,
    }


def assert_right(result, name, values, weights):
    """`values` of the quantity `name` and their unnormalised `weights` are shaped (point, element)."""
    weights = weights / weights.sum(axis=0)
    masses = np.sum(weights * ((result[f"{name}_MAP_lower"] < values) & (values < result[f"{name}_MAP_upper"])), axis=0)
    stds = np.sqrt(np.sum(weights * (values - np.sum(weights * values, axis=0)) ** 2, axis=0))
    np.testing.assert_allclose(masses, 0.95, atol=0.025)
    np.testing.assert_allclose(result[f"{name}_MAP_std"] / stds, 1, rtol=0.09)


def compute_count_weights(counts, prior_std):
    grid = np.linspace(-8, 5, 4001)[:, None]
    log_densities = counts * grid - 5 * np.exp(grid) - (grid / prior_std) ** 2 / 2
    return grid, np.exp(log_densities - log_densities.max(axis=0))


def test_gauss_newton_widths_of_counts_are_corrected():
    """The Gauss-Newton curvature is the count, and the exact one is the fitted mean."""
    counts = np.tile([1, 3, 5, 12], SIZE // 4)
    result = bayescli.solve(make_count_spec(counts, 0.3))
    grid, weights = compute_count_weights(counts, 0.3)
    assert get_interval_method(result) == "corrected_gaussian"
    assert_right(result, "f", grid, weights)
    np.testing.assert_allclose(np.diag(result["MAP_covariance"]), result["f_MAP_std"] ** 2)


@pytest.mark.parametrize("seed", range(4))
def test_random_counts_are_right_or_omitted(seed):
    rng = np.random.default_rng(seed)
    prior_std = 0.15 * 2**seed
    counts = rng.poisson(5 * np.exp(prior_std * rng.standard_normal(SIZE)))
    result = bayescli.solve(make_count_spec(counts, prior_std) | {"seed": seed})
    if seed < 2 or "f_MAP_std" in result:
        assert_right(result, "f", *compute_count_weights(counts, prior_std))


@pytest.mark.parametrize(
    "spec",
    [make_count_spec(np.zeros(SIZE), 3), make_count_spec(np.full(SIZE, 5), 0.3, lower=-0.1)],
    ids=["skewed", "near_bound"],
)
def test_inaccurate_approximation_is_rejected(spec):
    result = bayescli.solve(spec)
    assert get_interval_method(result) == "none"
    assert "interval_omitted" in [note["code"] for note in result.summary["note_details"]]


def make_curved_spec(noise_std):
    """Each datum confines a pair of elements to a parabola, which Laplace draws leave by many noise stds."""
    return {
        "data": np.zeros(SIZE),
        "unknowns": {"f": {"shape": SIZE}, "g": {"shape": SIZE}},
        "forward": make_formula_model("f - g - 0.05 * g**2"),
        "noise": make_gaussian(std=noise_std),
        "prior": make_gaussian(std=1),
    }


@pytest.mark.parametrize("method", ["gauss_newton", "gauss_newton_cg"])
def test_precise_data_on_a_curved_set_pass(monkeypatch, method):
    use_small_multistart(monkeypatch)
    result = bayescli.solve(make_curved_spec(1e-3) | {"estimator": {"type": "MAP", "method": method}})
    g = np.linspace(-6, 6, 4001)[:, None]
    f = g + 0.05 * g**2
    assert get_interval_method(result) == "gaussian"
    assert_right(result, "f", f, np.exp(-(f**2 + g**2) / 2))


def test_log_determinant_shifts_an_average():
    """With f = log(g) for precise g, the mean of f is -1.5 std² from the mode, and two thirds are the determinant's."""
    size = 100
    result = bayescli.solve(
        {
            "data": np.ones(size),
            "unknowns": {"f": {"shape": size}},
            "forward": make_formula_model("exp(f)"),
            "noise": make_gaussian(std=0.08),
            "prior": make_gaussian(std=1),
            "derived": {"average": "mean(f)"},
            "estimator": MATRIX_FREE_MAP,
        }
    )
    grid = np.linspace(-1, 1, 4001)
    expected = np.average(grid, weights=np.exp(-(((np.exp(grid) - 1) / 0.08) ** 2 + grid**2) / 2))
    centre = (result["average_MAP_lower"] + result["average_MAP_upper"]) / 2
    assert abs(expected) > result["average_MAP_std"]
    assert centre == pytest.approx(expected, abs=0.25 * result["average_MAP_std"])


@pytest.mark.parametrize(
    "prior",
    [make_gaussian(std=0.7, kernel={"type": "matern", "nu": 1.5, "length": 4}), {"type": "smoothness", "std": 0.25}],
    ids=["kernel", "improper"],
)
def test_blur_matches_independent_chains(prior):
    indices = np.arange(SIZE)
    matrix = np.exp(-(((indices[:, None] - indices) / 2) ** 2) / 2) / 5
    spec = {
        "inputs": {"A": matrix},
        "data": matrix @ np.exp(0.7 * np.sin(indices / 4)),
        "unknowns": {"f": {"shape": SIZE}},
        "forward": make_formula_model("A @ exp(f)"),
        "noise": make_gaussian(std=0.08),
        "prior": prior,
        "derived": {"squares": "sum(f**2)"},
    }
    result = bayescli.solve(spec | {"estimator": MATRIX_FREE_MAP})
    draws = draw_reference_chains(spec, result["f_MAP"], 600).reshape(-1, SIZE)
    assert_right(result, "f", draws, np.ones((len(draws), 1)))
    assert_right(result, "squares", np.sum(draws**2, axis=1, keepdims=True), np.ones((len(draws), 1)))


GRID = np.sinh(np.linspace(-4, 4, 4001))[:, None]
SMALL_DATA = np.linspace(-0.2, 0.2, SIZE)


def make_student(dof, scale):
    return {"type": "student_t", "dof": dof, "scale": scale}


def make_elementwise_spec(formula, data, noise, prior):
    return {
        "data": data,
        "unknowns": {"f": {"shape": data.size}},
        "forward": make_formula_model(formula),
        "noise": noise,
        "prior": prior,
        "estimator": MATRIX_FREE_MAP,
    }


def compute_log_density(distribution, values):
    """Return the unnormalised log-density of a centred Gaussian or Student's t `distribution`."""
    if distribution["type"] == "gaussian":
        return -((values / distribution["std"]) ** 2) / 2
    dof = distribution["dof"]
    return -(dof + 1) / 2 * np.log1p((values / distribution["scale"]) ** 2 / dof)


def compute_grid_weights(predictions, data, noise, prior):
    """Return the posterior weights of `GRID` for each independent element, given the `predictions` at `GRID`."""
    log_densities = compute_log_density(noise, data - predictions) + compute_log_density(prior, GRID)
    return np.exp(log_densities - log_densities.max(axis=0)) * np.gradient(GRID, axis=0)


def assert_right_or_omitted(result, weights):
    if get_interval_method(result) != "none":
        assert_right(result, "f", GRID, weights)


@pytest.mark.parametrize(
    ("noise", "prior", "must_pass"),
    [
        (make_student(5, 0.3), make_gaussian(std=3), False),
        (make_student(30, 0.3), make_gaussian(std=3), True),
        (make_student(1, 1), make_gaussian(std=0.5), True),
        (make_gaussian(std=1), make_student(3, 0.2), False),
        (make_gaussian(std=1), make_student(20, 0.4), True),
    ],
    ids=["noise_dof_5", "noise_dof_30", "cauchy_noise", "prior_dof_3", "prior_dof_20"],
)
def test_heavy_tails_are_right_or_omitted(noise, prior, must_pass):
    result = bayescli.solve(make_elementwise_spec("f", SMALL_DATA, noise, prior))
    assert_right_or_omitted(result, compute_grid_weights(GRID, SMALL_DATA, noise, prior))
    assert "f_MAP_std" in result or not must_pass


@pytest.mark.parametrize("budget_ns", [1e12, 0], ids=["all_elements", "suspect_elements"])
@pytest.mark.parametrize("datum", [0.6, -0.82, 0.86])
def test_plateau_of_one_element_is_right_or_omitted(monkeypatch, datum, budget_ns):
    monkeypatch.setattr("bayescli.inference.corrections.large_field._TAIL_COST_FRACTION", 0)
    monkeypatch.setattr("bayescli.inference.corrections.large_field._MIN_TAIL_BUDGET_NS", budget_ns)
    data = np.where(np.arange(SIZE) == 17, datum, SMALL_DATA)
    noise = make_gaussian(std=0.04)
    prior = make_gaussian(std=5)
    result = bayescli.solve(make_elementwise_spec("tanh(f)", data, noise, prior))
    assert_right_or_omitted(result, compute_grid_weights(np.tanh(GRID), data, noise, prior))
    assert "f_MAP_std" in result or abs(datum) > 0.8


def test_plateau_off_the_line_of_conditional_means_is_right_or_omitted():
    """The offset g acts as further noise. It is correlated with f at the mode, but constant on the plateau."""
    data = np.where(np.arange(SIZE) == 17, 0.8, SMALL_DATA)
    prior = make_gaussian(std=5)
    priors = {"f": prior, "g": make_gaussian(std=0.02)}
    spec = make_elementwise_spec("tanh(f) + g", data, make_gaussian(std=0.04), priors)
    result = bayescli.solve(spec | {"unknowns": {"f": {"shape": SIZE}, "g": {"shape": SIZE}}})
    total_noise = make_gaussian(std=np.hypot(0.02, 0.04))
    assert_right_or_omitted(result, compute_grid_weights(np.tanh(GRID), data, total_noise, prior))


def test_light_tails_are_right_or_omitted():
    """The data do not add to the curvature at the mode, but they truncate the prior at 1.5 stds."""
    data = np.zeros(SIZE)
    noise = make_gaussian(std=1)
    prior = make_gaussian(std=0.7)
    result = bayescli.solve(make_elementwise_spec("f**3", data, noise, prior))
    assert_right_or_omitted(result, compute_grid_weights(GRID**3, data, noise, prior))


def test_propagated_draws_have_no_point_mass_at_a_bound():
    """The posterior is a product of standard Gaussians around 2.6, truncated at 0."""
    spec = make_elementwise_spec("f", np.full(SIZE, 2.6), make_gaussian(std=1), "flat")
    spec |= {"unknowns": {"f": {"shape": SIZE, "lower": 0}}, "derived": {"minimum": "min(f)"}}
    result = bayescli.solve(spec)
    draws = 2.6 + np.random.default_rng(0).standard_normal((20000, SIZE))
    minima = draws.min(axis=1)
    minima = minima[minima > 0, None]
    assert result["minimum_MAP_lower"] > 0
    assert_right(result, "minimum", minima, np.ones(minima.shape))
