"""MAP's std and intervals against exact posteriors, for each way in which they are tested and corrected."""

import numpy as np
import pytest
from scipy import stats
from support import UNCORRECTED_MAP, make_energy, make_formula_model, make_gaussian
from support.small_multistart import use_small_multistart

from bayescli.core.deadline import DeadlineExceeded

TIMES = np.linspace(0, 4, 12)
ONE_COUNT = {
    "data": [1],
    "unknowns": {"x": {"shape": 1, "lower": 0}},
    "forward": "identity",
    "noise": "poisson",
    "prior": "flat",
    "estimator": "MAP",
}


@pytest.fixture(autouse=True)
def reduce_multistart(monkeypatch):
    use_small_multistart(monkeypatch)


def make_density_spec(energy, **unknown):
    return {"unknowns": {"x": unknown}, "prior": make_energy(energy), "estimator": "MAP"}


def make_decay_spec(rng, std):
    return {
        "inputs": {"t": TIMES},
        "unknowns": {"a": {"lower": 0, "upper": 6}, "k": {"lower": 0, "upper": 6}},
        "data": 2 * np.exp(-TIMES) + std * rng.normal(size=TIMES.size),
        "forward": make_formula_model("a * exp(-k * t)"),
        "noise": make_gaussian(std=std),
        "prior": "flat",
        "estimator": "MAP",
    }


def assert_marginal(result, name, distribution, level=0.95):
    """Assert that the interval and the std of the scalar `name` are those of the SciPy `distribution`."""
    lower_tail = distribution.cdf(result[f"{name}_MAP_lower"])
    upper_tail = distribution.sf(result[f"{name}_MAP_upper"])
    assert np.squeeze(lower_tail + upper_tail) == pytest.approx(1 - level, rel=0.4)
    assert np.squeeze(result[f"{name}_MAP_std"]) == pytest.approx(distribution.std(), rel=0.1)


def tabulate_density(edges, densities):
    """Return the SciPy distribution with unnormalised `densities` on the cells between `edges`."""
    return stats.rv_histogram((densities, edges), density=True)


def test_accurate_laplace_approximation_is_kept(workspace, rng):
    spec = make_decay_spec(rng, 0.02) | {"derived": {"half_life": "log(2) / k"}, "predict": {"t": [0.5, 1.5]}}
    result = workspace.solve(spec)
    uncorrected = workspace.solve(spec | {"estimator": UNCORRECTED_MAP})
    assert result.diagnostics["interval"] == "gaussian"
    np.testing.assert_equal(result.arrays, uncorrected.arrays)


@pytest.mark.parametrize(
    ("spec", "mode", "distribution"),
    [
        pytest.param(ONE_COUNT, 1, stats.gamma(2), id="skewed"),
        pytest.param(ONE_COUNT | {"data": [0]}, 0, stats.expon(), id="active_bound"),
        pytest.param(make_density_spec("3e10 * abs(x - 2e-9)"), 2e-9, stats.laplace(2e-9, 1 / 3e10), id="nonsmooth"),
        pytest.param(make_density_spec("(x - 3)**4"), 3, stats.gennorm(4, 3), id="degenerate"),
        pytest.param(make_density_spec("x**2 / 2", lower=-0.5), 0, stats.truncnorm(-0.5, np.inf), id="near_bound"),
    ],
)
def test_importance_sampling_corrects_the_uncertainty_and_keeps_the_mode(workspace, spec, mode, distribution):
    result = workspace.solve(spec)
    assert result.diagnostics["interval"] == "importance_sampling"
    assert result["x_MAP"] == pytest.approx(mode, abs=1e-4 * distribution.std())
    assert_marginal(result, "x", distribution)
    assert result["x_MAP_lower"] >= distribution.support()[0]
    assert result["MAP_covariance"].item() == pytest.approx(result["x_MAP_std"].item() ** 2)
    assert not result.note_codes


def test_median_of_an_even_count_has_an_interval(workspace):
    spec = {"unknowns": ["x"], "data": [1.0, 3.0], "forward": make_formula_model("x * ones(2)"), "prior": "flat"}
    result = workspace.solve(spec | {"noise": {"type": "laplace", "scale": 1}, "estimator": "MAP"})
    edges = np.linspace(-6, 10, 1601)
    centres = edges[1:] - np.diff(edges) / 2
    assert_marginal(result, "x", tabulate_density(edges, np.exp(-abs(centres - 1) - abs(centres - 3))))
    assert result["x_MAP"] == pytest.approx(2, abs=1 + 1e-6)
    assert result.note_codes == {"equivalent_mode"}


def test_interval_holds_at_an_extreme_level(workspace):
    result = workspace.solve(ONE_COUNT | {"estimator": {"type": "MAP", "level": 0.999}})
    assert_marginal(result, "x", stats.gamma(2), 0.999)


def test_second_mode_is_weighed(workspace):
    result = workspace.solve(make_density_spec("-logaddexp(-x**2 / 2, -2 * (x - 9)**2 - 1)", start=0))
    edges = np.linspace(-6, 13, 2000)
    centres = edges[1:] - np.diff(edges) / 2
    assert_marginal(
        result, "x", tabulate_density(edges, np.exp(-(centres**2) / 2) + np.exp(-2 * (centres - 9) ** 2 - 1))
    )
    assert "secondary_mode" in result.note_codes
    assert "doubtful" not in result.diagnostics


@pytest.mark.parametrize("seed", range(4))
def test_random_curve_fit_matches_quadrature(workspace, seed):
    rng = np.random.default_rng(seed)
    std = rng.uniform(0.1, 0.6)
    spec = make_decay_spec(rng, std)
    result = workspace.solve(spec)
    edges = np.linspace(0, 6, 301)
    centres = edges[1:] - np.diff(edges) / 2
    residuals = centres[:, None, None] * np.exp(-centres[:, None] * TIMES) - spec["data"]
    densities = np.exp(-(residuals**2).sum(axis=2) / (2 * std**2))
    assert_marginal(result, "a", tabulate_density(edges, densities.sum(axis=1)))
    assert_marginal(result, "k", tabulate_density(edges, densities.sum(axis=0)))


@pytest.mark.parametrize(("plateau_height", "interval_method"), [(14, "none"), (40, "gaussian")])
def test_mass_on_a_narrow_curved_ridge_is_detected(workspace, monkeypatch, plateau_height, interval_method):
    """At a height of 14, the wide part holds 45% of the mass, and no draw of the proposal lands in it."""
    monkeypatch.setattr("bayescli.inference.corrections.chains.predict_chain_cost", lambda *_: np.inf)
    radial_energy = f"-logaddexp(-x[0]**2 / 2, -{plateau_height} - (x[0] / 1e6)**2 / 2)"
    spec = make_density_spec(f"{radial_energy} + (x[1] - logaddexp(0, 3 * (abs(x[0]) - 5)))**2 / 2", shape=2, start=0.1)
    assert workspace.solve(spec).diagnostics["interval"] == interval_method


@pytest.mark.parametrize("is_auto", [True, False])
def test_unknown_noise_level_gives_student_intervals(workspace, rng, is_auto):
    """The bound makes the problem nonlinear for the planner, and is too distant to matter."""
    data = 5 + rng.normal(size=9)
    spec = {
        "data": data,
        "unknowns": {"x": {"lower": -1000}},
        "forward": make_formula_model("x * ones(9)"),
        "noise": make_gaussian(std="auto"),
        "prior": "flat",
        "estimator": "MAP",
    }
    # The prior of `auto` is flat in the logarithm, and that of the unknown is flat in the value.
    dof = 8 if is_auto else 7
    if not is_auto:
        spec |= {"unknowns": spec["unknowns"] | {"s": {"lower": 0}}, "noise": make_gaussian(std="s")}
    result = workspace.solve(spec)
    sum_of_squares = 9 * data.var()
    assert_marginal(result, "x", stats.t(dof, data.mean(), np.sqrt(sum_of_squares / (9 * dof))))
    if not is_auto:
        limits = np.array([result["s_MAP_lower"], result["s_MAP_upper"]])
        np.testing.assert_allclose(stats.chi2(dof).sf(sum_of_squares / limits**2), [0.025, 0.975], atol=0.015)


def test_posterior_without_a_variance_has_an_interval_and_no_std(workspace):
    result = workspace.solve(make_density_spec("log1p(x**2)"))
    assert np.diff(stats.cauchy.cdf([result["x_MAP_lower"], result["x_MAP_upper"]])) == pytest.approx(0.95, abs=0.02)
    assert "x_MAP_std" not in result
    assert "heavy_tails" in result.note_codes


def test_improper_posterior_fails_a_check(workspace):
    result = workspace.solve(make_density_spec("-logaddexp(-x**2 / 2, -3)", start=0.1), exit_code=3)
    assert "proper" in result.failed_checks
    assert "x_MAP_lower" not in result


def test_nonlinear_quantities_of_a_closed_form_come_from_draws(workspace, rng):
    data = rng.normal(size=50)
    derived = {"energy": "sum(f**2)", "is_positive": "f[0] > 0", "factor": "exp(f[0] / 100)"}
    spec = {"data": data, "forward": "identity", "noise": make_gaussian(std=1), "prior": "flat", "derived": derived}
    result = workspace.solve(spec | {"estimator": "MAP"})
    assert result["energy_MAP"] == pytest.approx(data @ data)
    assert_marginal(result, "energy", stats.ncx2(50, data @ data))
    assert result["is_positive_MAP_std"] == pytest.approx(stats.bernoulli(stats.norm.cdf(data[0])).std(), rel=0.05)
    assert result["factor_MAP_std"] == pytest.approx(np.exp(data[0] / 100) / 100, rel=1e-9)
    np.testing.assert_allclose(result["f_MAP_std"], 1)


def test_prediction_of_new_data_includes_the_skewed_posterior(workspace):
    spec = ONE_COUNT | {"inputs": {"t": [1.0]}, "forward": make_formula_model("x * t"), "predict": {"t": [20.0]}}
    result = workspace.solve(spec)
    # A Poisson count whose mean has a gamma distribution is negative binomial.
    assert_marginal(result, "predict_data", stats.nbinom(2, 1 / 21))


def test_unaffordable_quantity_does_not_remove_the_other_intervals(workspace):
    result = workspace.solve(ONE_COUNT | {"derived": {"curve": "x**2 * ones(20000)"}})
    assert_marginal(result, "x", stats.gamma(2))
    assert "curve_MAP_lower" not in result
    assert result.note_codes == {"interval_omitted"}


def test_quantity_that_is_undefined_within_the_posterior_fails_a_check(workspace):
    result = workspace.solve(ONE_COUNT | {"derived": {"u": "log(x - 0.9)"}}, exit_code=3)
    assert result.failed_checks == {"finite"}


def test_map_reuses_the_draws_of_cm(workspace, monkeypatch):
    monkeypatch.setattr("bayescli.inference.corrections.posterior.MAX_IMPORTANCE_SAMPLING_SIZE", 0)
    monkeypatch.setattr("bayescli.inference.corrections.chains.predict_chain_cost", lambda *_: np.inf)
    result = workspace.solve(ONE_COUNT | {"data": [0], "estimator": ["MAP", "CM"]})
    assert list(result.summary["estimates"]) == ["MAP", "CM"]
    assert result.summary["estimates"]["MAP"]["interval"] == "sampling"
    for suffix in ("std", "lower", "upper"):
        np.testing.assert_array_equal(result[f"x_MAP_{suffix}"], result[f"x_CM_{suffix}"])


def test_correction_beyond_the_budget_is_omitted_unless_it_is_requested(workspace, monkeypatch):
    monkeypatch.setattr("bayescli.inference.summaries.intervals.MIN_CORRECTION_BUDGET_NS", 1)
    spec = make_density_spec("abs(x)")
    omitted = workspace.solve(spec)
    assert omitted.note_codes == {"interval_omitted"}
    assert omitted.diagnostics["interval"] == "none"
    assert not {"x_MAP_std", "x_MAP_lower", "MAP_covariance"} & omitted.arrays.keys()
    assert_marginal(workspace.solve(spec | {"estimator": {"type": "MAP", "spread": True}}), "x", stats.laplace())


def test_timeout_during_a_correction_keeps_only_the_point(workspace, monkeypatch):
    def raise_timeout(*_):
        raise DeadlineExceeded

    monkeypatch.setattr("bayescli.inference.corrections.proposal.MixtureProposal.draw_sample", raise_timeout)
    spec = ONE_COUNT | {"derived": {"u": "2 * x"}, "estimator": {"type": "MAP", "max_time": 100}}
    result = workspace.solve(spec, exit_code=3)
    assert result.failed_checks == {"max_time"}
    assert result["u_MAP"] == pytest.approx(2)
    assert "x_MAP_lower" not in result


@pytest.mark.parametrize("seed", range(8))
def test_limits_of_an_indicator_are_exact(workspace, seed):
    """The posterior is Gamma(2, 1), which exceeds 1.5 with probability 0.56."""
    spec = {"data": [1], "unknowns": {"f": {"shape": 1, "lower": 0}}, "forward": "identity", "noise": "poisson"}
    result = workspace.solve(spec | {"prior": "flat", "derived": {"u": "f[0] > 1.5"}, "estimator": "MAP", "seed": seed})
    assert result["u_MAP_lower"] == 0
    assert result["u_MAP_upper"] == 1
