"""Without a closed form, `auto` values are tuned within the bounds, and chains integrate over their default priors."""

from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats
from support import assert_moments, make_formula_model, make_gaussian
from support.sampling import assert_matches_quadrature, compute_grid_moments, make_midpoint_grid

from bayescli.inference.stages import auto_sampling

TIMES = np.arange(7.0)
DECAY_DATA = np.array([3.1, 1.9, 1.45, 0.8, 0.7, 0.3, 0.35])
DECAY = {
    "inputs": {"t": TIMES.tolist()},
    "data": DECAY_DATA.tolist(),
    "unknowns": ["a", "k"],
    "forward": make_formula_model("a * exp(-k * t)"),
    "noise": make_gaussian(std="auto"),
    "prior": {"a": {"type": "uniform", "lower": 2, "upper": 4}, "k": {"type": "uniform", "lower": 0.1, "upper": 0.8}},
}
# Two measurements of each of eight elements.
REPLICATES = np.array([[2.9, -0.4, 1.2, 0.3, -1.1, 2.2, 0.6, 3.4], [2.1, 0.5, 0.2, 1.0, -0.3, 3.1, -0.2, 2.6]])
LAPLACE = {"type": "laplace", "scale": "auto"}


def compute_hierarchy_moments(data, distribution, noise_stds, bounds=(-np.inf, np.inf), max_scale=30):
    """Return the moments of independent elements with the prior `distribution(scale)`, measured in the rows of `data`.

    The scale is flat up to `max_scale`, and the noise std is uniform over `noise_stds`.
    """
    (values,) = make_midpoint_grid(np.clip(bounds, -9, 9), count=900)
    edges = values[0] + (values[1] - values[0]) * (np.arange(values.size + 1) - 0.5)
    (log_scales,) = make_midpoint_grid(np.log([1e-3, max_scale]), count=120)
    prior = distribution(np.exp(log_scales)[:, None])
    cell_masses = np.diff(prior.cdf(edges)) / (prior.cdf(bounds[1]) - prior.cdf(bounds[0]))
    squared_errors = ((data[..., None] - values) ** 2).sum(axis=0)
    stds = np.reshape(noise_stds, (-1, 1, 1))
    likelihoods = np.exp(-squared_errors / (2 * stds**2)) / stds ** len(data)
    # Each is shaped (noise std, element, scale).
    masses, firsts, seconds = (likelihoods * values**power @ cell_masses.T + 1e-300 for power in range(3))
    weights = masses.prod(axis=1, keepdims=True) * np.exp(log_scales)
    mean, mean_square = ((weights * sums / masses).sum(axis=(0, 2)) / weights.sum() for sums in (firsts, seconds))
    return mean, np.sqrt(mean_square - mean**2)


def test_nonlinear_model_with_auto_noise_matches_quadrature(workspace):
    result = workspace.solve(DECAY | {"predict": {"t": [0.0]}, "estimator": "MCMC"})
    a, k = make_midpoint_grid((2, 4), (0.1, 0.8))
    squared_error = ((DECAY_DATA - a[..., None] * np.exp(-k[..., None] * TIMES)) ** 2).sum(axis=-1)
    log_density = -TIMES.size / 2 * np.log(squared_error)
    assert_matches_quadrature(result, log_density, a=a, k=k)
    (mean, noise_variance), (std, _) = compute_grid_moments(
        np.array([a.ravel(), squared_error.ravel() / (TIMES.size - 2)]), log_density.ravel()
    )
    assert_moments(result, "predict_data", mean, np.sqrt(std**2 + noise_variance))
    assert set(result.samples) == {"a", "k", "predict", "predict_data"}
    assert not any("log(" in name for name in result.arrays)
    assert result.summary["tuned"]["noise.std"] == pytest.approx(np.sqrt(squared_error.min() / 5), rel=0.02)


@pytest.mark.parametrize(
    ("prior", "distribution", "bounds", "max_scale"),
    [
        (LAPLACE, lambda scale: stats.laplace(0, scale), {}, 30),
        (LAPLACE, lambda scale: stats.laplace(0, scale), {"lower": 0}, 30),
        (LAPLACE | {"mean": 1}, lambda scale: stats.laplace(1, scale), {"lower": 0, "upper": 3}, 4),
        (make_gaussian(mean=1, std="auto"), lambda scale: stats.norm(1, scale), {"lower": 0}, 30),
        ({"type": "student_t", "dof": 3, "scale": "auto"}, lambda scale: stats.t(3, 0, scale), {}, 30),
    ],
    ids=["laplace", "exponential", "truncated laplace", "truncated gaussian", "student_t"],
)
def test_sweeps_over_two_scales_match_quadrature(workspace, monkeypatch, prior, distribution, bounds, max_scale):
    # The tuned values only start the chains, so they need not be precise.
    monkeypatch.setattr("bayescli.inference.stages.sure.MAX_PERTURBATION_COUNT", 1)
    spec = {
        "data": REPLICATES,
        "unknowns": {"f": {"shape": 8} | bounds},
        "forward": make_formula_model("f * ones((2, 1))"),
        "noise": make_gaussian(std="auto"),
        "prior": prior,
        "estimator": {"type": "CM", "method": "gibbs", "ess": 400, "warmup": 100},
    }
    limits = (bounds.get("lower", -np.inf), bounds.get("upper", np.inf))
    expected = compute_hierarchy_moments(REPLICATES, distribution, np.geomspace(0.15, 4, 40), limits, max_scale)
    assert_moments(workspace.solve(spec), "f", *expected)


def test_prior_scale_whose_maximum_is_at_zero_is_sampled(workspace):
    data = np.array([[0.1, -0.3, 0.2, -0.5, -0.1, -0.2, 0.3, -0.4]])
    spec = {
        "data": data[0],
        "unknowns": {"f": {"shape": 8, "lower": 0}},
        "forward": "identity",
        "noise": make_gaussian(std=1),
        "prior": make_gaussian(std="auto"),
        "estimator": "CM",
    }
    result = workspace.solve(spec)
    assert result.summary["tuned"]["prior.std"] < 1e-3
    assert_moments(result, "f", *compute_hierarchy_moments(data, lambda scale: stats.norm(0, scale), 1, (0, np.inf)))


def test_counts_with_an_auto_length_match_quadrature(workspace):
    counts = np.array([3, 9, 4])
    spec = {
        "data": counts,
        "unknowns": {"f": {"shape": 3}},
        "forward": make_formula_model("exp(f)"),
        "noise": "poisson",
        "prior": make_gaussian(mean=1.5, std=0.5, kernel={"type": "exponential", "length": "auto"}),
        "estimator": "CM",
    }
    fields = np.reshape(make_midpoint_grid(*[(-0.8, 3.6)] * 3, count=36), (3, -1))
    # The range of the length is from one cell to the extent, but at least a factor of 4.
    (log_lengths,) = make_midpoint_grid(np.log([0.75, 3]), count=12)
    distances = abs(np.arange(3)[:, None] - np.arange(3))
    priors = [
        stats.multivariate_normal([1.5] * 3, 0.25 * np.exp(-distances / length)) for length in np.exp(log_lengths)
    ]
    log_density = np.log(sum(prior.pdf(fields.T) for prior in priors)) + counts @ fields - np.exp(fields).sum(axis=0)
    assert_moments(workspace.solve(spec), "f", *compute_grid_moments(fields, log_density))


@pytest.mark.parametrize(("mean", "unit"), [(0, 1), (1, 1), (1, 1e-9)])
def test_tuned_std_maximises_the_marginal_likelihood_within_the_bounds(workspace, mean, unit):
    data = np.array([3, -2, 1, 0.5, -1.5, 4])
    spec = {
        "data": unit * data,
        "unknowns": {"f": {"shape": 6, "lower": 0}},
        "forward": "identity",
        "noise": make_gaussian(std=unit),
        "prior": make_gaussian(mean=unit * mean, std="auto"),
        "estimator": {"type": "MAP", "spread": False},
    }
    stds = np.geomspace(0.1, 10, 5000)[:, None]
    variances = stds**2 + 1
    posterior_scores = (mean + stds**2 * data) / (stds * np.sqrt(variances))
    log_masses = special.log_ndtr(posterior_scores) - special.log_ndtr(mean / stds)
    expected = stds[(stats.norm.logpdf(data, mean, np.sqrt(variances)) + log_masses).sum(axis=1).argmax(), 0]
    assert workspace.solve(spec).summary["tuned"]["prior.std"] == pytest.approx(unit * expected, rel=0.01)


def test_large_kernel_takes_the_effect_of_its_length_from_the_linearised_problem(workspace, rng):
    """The problem is linear, so the closed form is exact. The unobserved end is sensitive to the hyperparameters."""
    data = np.sin(np.arange(40) / 4) + 0.2 * rng.standard_normal(40)
    data[28:] = np.nan
    spec = {
        "data": data,
        "forward": "identity",
        "noise": make_gaussian(std=0.2),
        "prior": make_gaussian(std="auto", kernel={"type": "matern", "nu": 1.5, "length": "auto"}),
    }
    expected = workspace.solve(spec | {"estimator": "CM"})
    conditional = workspace.solve(spec | {"estimator": {"type": "MAP", "interval": "gaussian"}})
    result = workspace.solve(spec | {"estimator": {"type": "CM", "method": "hmc"}})
    assert expected["f_CM_std"][-1] > 1.2 * conditional["f_MAP_std"][-1]
    np.testing.assert_allclose(result["f_CM_std"], expected["f_CM_std"], rtol=0.08)
    np.testing.assert_allclose((result["f_CM_upper"] - expected["f_CM_upper"]) / expected["f_CM_std"], 0, atol=0.35)


def test_chains_that_were_conditional_on_auto_values_restart(workspace, monkeypatch):
    """Without promotion, the chains are those that a release before the integration stored."""
    spec = DECAY | {"estimator": {"type": "MCMC", "draws": 10, "warmup": 5, "method": "gibbs"}}
    with monkeypatch.context() as patch:
        patch.setattr(auto_sampling, "list_promotable_hyperparameters", lambda problem: [])
        conditional_draws = np.array(workspace.solve(spec, out="run", exit_code=None).samples["a"])
    assert Path("run/.checkpoint/state.npz").exists()
    expected = workspace.solve(spec, exit_code=None).samples["a"]
    restarted = workspace.solve(spec, "--resume", out="run", exit_code=None).samples["a"]
    np.testing.assert_array_equal(restarted, expected)
    assert not np.array_equal(restarted, conditional_draws)


def test_sweeps_over_a_scale_resume_to_the_same_draws(workspace, monkeypatch):
    spec = {
        "data": REPLICATES.ravel().tolist(),
        "forward": "identity",
        "noise": make_gaussian(std=0.5),
        "prior": make_gaussian(std="auto"),
        "unknowns": {"f": {"shape": 16, "lower": 0}},
    }
    options = {"type": "MCMC", "method": "gibbs", "warmup": 20}
    first = np.array(
        workspace.solve(spec | {"estimator": options | {"draws": 20}}, out="run", exit_code=3).samples["f"]
    )
    monkeypatch.setattr("bayescli.inference.sampling.estimate.select_and_warm_up", None)
    resumed = workspace.solve(spec | {"estimator": options | {"draws": 30}}, "--resume", out="run", exit_code=3)
    np.testing.assert_array_equal(resumed.samples["f"][:, :20], first)
