"""Each noise type gives its posterior under each applicable method, and so does one with only the required methods.

The samplers that only evaluate the energy and its gradient treat all noise types alike. Set BAYES_FULL_GRID=1 to run
them too.
"""

import os

import numpy as np
import pytest
from scipy import optimize, special, stats
from support import make_gaussian
from support.edge_problems import make_total_variation
from support.hierarchies import COUNTS, DATA, NOISES
from support.small_multistart import use_small_multistart

from bayescli.distributions import NOISE_TYPES
from bayescli.solvers.mcmc import SAMPLERS

PRIOR_MEAN = 0.4
PRIOR_STD = 0.7
LOWER_BOUND = 0.05
GRID = np.linspace(LOWER_BOUND, 6, 60_000)[:, None]
OUTCOMES = np.array([1.0, 0, 1])
MEAN_METHODS = ["auto", *SAMPLERS] if os.environ.get("BAYES_FULL_GRID") else ["gibbs"]
MAX_Z_SCORE = 4.5
# Each noise type has settings, data, and the log-likelihood as a function of the data, prediction and settings.
CASES = {
    name: (settings, COUNTS if name == "poisson" else DATA, log_likelihood)
    for name, (settings, log_likelihood) in NOISES.items()
} | {
    "energy": ({"energy": "sum(r**4) / 0.01"}, DATA, lambda g, h, energy: -((g - h) ** 4) / 0.01),
    "bernoulli": ({}, OUTCOMES, lambda g, h: stats.bernoulli.logpmf(g, special.expit(h))),
}
# The pairs of a noise type and a method for the mode that must be rejected, with a part of the reason.
UNSUPPORTED = {
    ("laplace", "gauss_newton_cg"): "cannot be used",
    ("energy", "splitting"): "formula",
    ("bernoulli", "splitting"): "neither a proximal map nor a curvature",
}


@pytest.fixture(autouse=True)
def register_bernoulli(monkeypatch):
    monkeypatch.setitem(NOISE_TYPES, "bernoulli", "support.minimal_likelihood:Bernoulli")


@pytest.fixture(autouse=True)
def small_multistart(monkeypatch):
    use_small_multistart(monkeypatch)


def build_spec(noise_type, estimator):
    settings, data, _ = CASES[noise_type]
    return {
        "unknowns": {"x": {"shape": data.size, "lower": LOWER_BOUND}},
        "data": data,
        "forward": "identity",
        "noise": {"type": noise_type} | settings,
        "prior": make_gaussian(mean=PRIOR_MEAN, std=PRIOR_STD),
        "estimator": estimator,
    }


def compute_log_densities(noise_type):
    """Return the unnormalised log posterior of each element on the grid, shaped (node, element)."""
    settings, data, log_likelihood = CASES[noise_type]
    return log_likelihood(data, GRID, **settings) + stats.norm.logpdf(GRID, PRIOR_MEAN, PRIOR_STD)


def test_every_noise_type_has_a_case():
    assert CASES.keys() == NOISE_TYPES.keys()


@pytest.mark.parametrize("method", ["gauss_newton", "gauss_newton_cg", "splitting"])
@pytest.mark.parametrize("noise_type", CASES)
def test_mode_matches_a_grid_search_or_the_method_is_rejected(workspace, noise_type, method):
    spec = build_spec(noise_type, {"type": "MAP", "method": method})
    if (noise_type, method) in UNSUPPORTED:
        assert UNSUPPORTED[noise_type, method] in workspace.get_spec_error(spec)
        return
    expected = GRID[compute_log_densities(noise_type).argmax(axis=0), 0]
    np.testing.assert_allclose(workspace.solve(spec)["x_MAP"], expected, atol=5e-3)


@pytest.mark.parametrize("method", MEAN_METHODS)
@pytest.mark.parametrize("noise_type", CASES)
def test_mean_and_std_match_quadrature(workspace, noise_type, method):
    result = workspace.solve(build_spec(noise_type, {"type": "CM", "method": method, "ess": 400, "warmup": 30}))
    weights = special.softmax(compute_log_densities(noise_type), axis=0)
    mean = np.sum(weights * GRID, axis=0)
    std = np.sqrt(np.sum(weights * (GRID - mean) ** 2, axis=0))
    assert np.all(abs(result["x_CM"] - mean) < MAX_Z_SCORE * result["x_CM_mcse"])
    assert np.all(abs(result["x_CM_std"] - std) < MAX_Z_SCORE * result["x_CM_std_mcse"])


def test_minimal_potential_is_solved_with_a_nonsmooth_prior(workspace, rng):
    """At this size, a potential with a proximal map would be solved by splitting."""
    outcomes = rng.integers(0, 2, 32).astype(float)
    spec = {"data": outcomes, "forward": "identity", "noise": "bernoulli", "estimator": "MAP"}
    result = workspace.solve(spec | {"prior": {"type": "laplace", "scale": 5}})
    np.testing.assert_allclose(result["f_MAP"], special.logit(0.8) * (2 * outcomes - 1), atol=1e-3)


def test_minimal_potential_uses_the_data_of_each_problem_in_a_batch(workspace, rng):
    outcomes = rng.integers(0, 2, (6, 3)).astype(float)
    spec = build_spec("bernoulli", "MAP") | {"unknowns": {"x": {"shape": 3}}, "data": outcomes, "each": ["data"]}

    def find_mode(outcome):
        return optimize.brentq(lambda x: special.expit(x) - outcome + (x - PRIOR_MEAN) / PRIOR_STD**2, -5, 5)

    expected = np.where(outcomes, find_mode(1), find_mode(0))
    np.testing.assert_allclose(workspace.solve(spec, "--jobs", "1")["x_MAP"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"prior": make_total_variation("auto")}, "provides no risk estimate"),
        ({"prior": make_gaussian(std="auto")}, "provides no curvature"),
        ({"data": "simulated", "truth": {"x": [1, 2, 3]}}, "cannot be drawn from noise of the type bernoulli"),
    ],
)
def test_minimal_potential_is_rejected_where_a_capability_is_missing(workspace, changes, expected):
    assert expected in workspace.get_spec_error(build_spec("bernoulli", "MAP") | changes)
