"""Each sampler matches quadrature, and `auto` uses the structure of a problem."""

import arviz
import numpy as np
import pytest
from scipy import special, stats
from support import assert_moments, make_covariance, make_energy, make_formula_model, make_gaussian, make_matrix_model
from support.sampling import (
    DECAY,
    DECAY_DATA,
    DECAY_TIMES,
    assert_matches_quadrature,
    make_estimator,
    make_midpoint_grid,
)


@pytest.mark.parametrize("method", ["metropolis", "gibbs", "pcn", "hmc", "nuts", "tempering"])
def test_sampler_matches_quadrature(workspace, method):
    amplitudes, rates = make_midpoint_grid((-3, 9), (0, 2))
    predictions = amplitudes[..., None] * np.exp(-rates[..., None] * DECAY_TIMES)
    log_density = stats.norm.logpdf(DECAY_DATA, predictions, 0.5).sum(axis=-1)
    log_density += stats.norm.logpdf(amplitudes, 2, 1.5) + stats.gamma.logpdf(rates, 1.5) - stats.gamma.logcdf(2, 1.5)
    # The bound on the error of the marginal likelihood needs more draws than the moments do.
    result = workspace.solve(DECAY | make_estimator(method, ess=2000 if method == "tempering" else 1000))
    assert_matches_quadrature(result, log_density, a=amplitudes, k=rates)
    assert result.diagnostics["method"] == method
    assert arviz.rhat(arviz.from_dict({"posterior": result.samples})).dataset.to_dataarray().max() < 1.01
    if method == "tempering":
        grid_area = 24
        expected = special.logsumexp(log_density) + np.log(grid_area / log_density.size)
        assert abs(result.summary["log_evidence"] - expected) < 4 * result.diagnostics["log_evidence_error"] < 0.1


def test_gibbs_samples_a_truncated_gaussian(workspace):
    x, y = make_midpoint_grid((2, 3.5), (-6, -2))
    spec = {
        "unknowns": {"f": {"shape": 2, "lower": [2, -np.inf], "upper": [3.5, -2]}},
        "derived": {"x": "f[0]", "y": "f[1]"},
        "prior": make_gaussian(mean=[1, 1], precision=[[2, 1], [1, 1.5]]),
    }
    result = workspace.solve(spec | make_estimator("gibbs", ess=1500))
    assert_matches_quadrature(result, -((x - 1) ** 2) - (x - 1) * (y - 1) - 0.75 * (y - 1) ** 2, x=x, y=y)


def test_field_with_many_active_bounds(workspace, rng):
    data = rng.normal(size=40)
    spec = {
        "unknowns": {"f": {"shape": 40, "lower": 0}},
        "data": data,
        "forward": "identity",
        "noise": make_gaussian(std=1),
        "prior": "flat",
    }
    expected = stats.truncnorm(-data, np.inf, data)
    assert_moments(workspace.solve(spec | make_estimator(ess=1500)), "f", expected.mean(), expected.std())


def test_field_with_inactive_bounds(workspace, rng):
    matrix = rng.normal(size=(8, 16))
    data = rng.normal(size=8)
    spec = {
        "unknowns": {"f": {"shape": 16, "lower": -6, "upper": 6}},
        "data": data,
        "forward": make_matrix_model(matrix),
        "noise": make_gaussian(std=0.5),
        "prior": make_gaussian(std=1),
        "estimator": "CM",
    }
    covariance = np.linalg.inv(matrix.T @ matrix / 0.25 + np.eye(16))
    assert_moments(workspace.solve(spec), "f", covariance @ matrix.T @ data / 0.25, np.sqrt(np.diag(covariance)))


@pytest.mark.parametrize(("method", "options"), [("auto", {}), ("nuts", {"metric": "diagonal"})])
def test_field_under_an_exponential_model(workspace, rng, method, options):
    data = rng.uniform(0.5, 3, 14)
    grid = np.linspace(-6, 3, 3000)[:, None]
    weights = np.exp(-((data - np.exp(grid)) ** 2) / 0.32 - grid**2 / 0.98)
    mean = (weights * grid).sum(axis=0) / weights.sum(axis=0)
    std = np.sqrt((weights * (grid - mean) ** 2).sum(axis=0) / weights.sum(axis=0))
    spec = {
        "unknowns": {"f": {"shape": 14}},
        "data": data,
        "forward": make_formula_model("exp(f)"),
        "noise": make_gaussian(std=0.4),
        "prior": make_gaussian(std=0.7),
    }
    assert_moments(workspace.solve(spec | make_estimator(method, **options)), "f", mean, std)


@pytest.mark.parametrize("method", ["pcn", "sampling"])
def test_field_that_is_too_large_for_a_mode_search(workspace, rng, monkeypatch, method):
    for module in ("sampling.candidates", "sampling.initialisation", "applicability"):
        monkeypatch.setattr(f"bayescli.inference.{module}.MAX_MULTISTART_SIZE", 3)
    matrix = rng.normal(size=(3, 6))
    prior_covariance = make_covariance(rng, 6)
    data = rng.normal(size=3)
    spec = {
        "data": data,
        "forward": make_matrix_model(matrix),
        "noise": make_gaussian(std=2),
        "prior": make_gaussian(mean=5, covariance=prior_covariance),
    }
    covariance = np.linalg.inv(matrix.T @ matrix / 4 + np.linalg.inv(prior_covariance))
    mean = 5 + covariance @ matrix.T @ (data - 5 * matrix.sum(axis=1)) / 4
    assert_moments(workspace.solve(spec | make_estimator(method, ess=1500)), "f", mean, covariance.diagonal() ** 0.5)


@pytest.mark.parametrize("method", ["auto", "nuts", "gibbs", "tempering"])
def test_modes_are_sampled_in_proportion_to_their_mass(workspace, method):
    (x,) = make_midpoint_grid((-4, 4), count=4000)
    spec = {
        "unknowns": {"x": {"start": 2}},
        "data": 4,
        "forward": make_formula_model("x**2"),
        "noise": make_gaussian(std=0.5),
        "prior": make_gaussian(mean=1, std=2),
    }
    result = workspace.solve(spec | make_estimator(method))
    assert_matches_quadrature(result, -2 * (4 - x**2) ** 2 - (x - 1) ** 2 / 8, x=x)


@pytest.mark.parametrize("method", ["metropolis", "gibbs", "nuts"])
def test_undefined_proposal_is_rejected_and_counted(workspace, method):
    (x,) = make_midpoint_grid((0, 8), count=8000)
    spec = {
        "unknowns": {"x": {"start": 1}},
        "data": 1.3,
        "forward": make_formula_model("sqrt(x)"),
        "noise": make_gaussian(std=0.4),
        "prior": make_gaussian(std=1),
    }
    result = workspace.solve(spec | make_estimator(method))
    assert_matches_quadrature(result, -((1.3 - x**0.5) ** 2) / 0.32 - x**2 / 2, x=x)
    assert result.diagnostics["undefined"] > 0


def test_nonlinear_model_with_skewed_noise(workspace):
    amplitudes, rates = make_midpoint_grid((-3, 8), (0, 3))
    residuals = (DECAY_DATA - amplitudes[..., None] * np.exp(-rates[..., None] * DECAY_TIMES)) / 0.3
    log_density = -(residuals + np.exp(-residuals)).sum(axis=-1) - (amplitudes - 1) ** 2 / 4.5
    spec = DECAY | {
        "unknowns": ["a", "k"],
        "noise": make_energy("sum(r / 0.3 + exp(-r / 0.3))"),
        "prior": {"a": make_gaussian(mean=1, std=1.5), "k": {"type": "uniform", "lower": 0, "upper": 3}},
        "estimator": {"type": "CM", "ess": 2000},
    }
    result = workspace.solve(spec)
    assert_matches_quadrature(result, log_density, a=amplitudes, k=rates)
    assert not (result.directory / "samples.npz").exists()
