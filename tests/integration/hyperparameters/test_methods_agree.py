"""Every method that accepts a problem gives its posterior. Set BAYES_FULL_GRID=1 to run all the combinations."""

import os
from itertools import permutations, product

import numpy as np
import pytest
from scipy import stats
from support import POINT_MAP, make_gaussian
from support.hierarchies import Hierarchy, list_hierarchies
from support.small_multistart import use_small_multistart

from bayescli.solvers.mcmc import SAMPLERS

MODE_METHODS = ("auto", "gauss_newton", "gauss_newton_cg", "splitting")
MEAN_METHODS = ("auto", "dense", *SAMPLERS)
# One correct estimate in a million is farther than this many Monte Carlo errors from the exact value.
MAX_Z_SCORE = 4.9
# The error of the reference quadrature, in posterior standard deviations.
QUADRATURE_ERROR = 2e-3

if os.environ.get("BAYES_FULL_GRID"):
    SOLVABLE = [hierarchy for hierarchy in list_hierarchies() if hierarchy.has_closed_form_normaliser]
    # An unknown exponent below 1 makes the density unbounded at an end of its support, so that it has no mode.
    EXPONENT_SETTINGS = ("prior.shape", "prior.a", "prior.b")
    HAS_MODE = [hierarchy for hierarchy in SOLVABLE if hierarchy.unknown_setting not in EXPONENT_SETTINGS]
    MODE_CASES = list(product(HAS_MODE, MODE_METHODS))
    MEAN_CASES = list(product(SOLVABLE, MEAN_METHODS))
else:
    MODE_CASES = [
        (Hierarchy("laplace", "gaussian", "lower", "prior.mean"), "splitting"),
        (Hierarchy("laplace", "poisson", "interval", "prior.mean"), "gauss_newton"),
        (Hierarchy("cauchy", "gaussian", "interval", "prior.location"), "splitting"),
        (Hierarchy("cauchy", "student_t", "lower", "prior.location"), "gauss_newton_cg"),
        (Hierarchy("gaussian", "laplace", "lower", "prior.mean"), "splitting"),
        (Hierarchy("student_t", "gaussian", "unbounded", "prior.dof"), "auto"),
    ]
    MEAN_CASES = [
        (Hierarchy("laplace", "gaussian", "lower", "prior.mean"), "gibbs"),
        (Hierarchy("cauchy", "gaussian", "interval", "prior.location"), "gibbs"),
        (Hierarchy("gaussian", "gaussian", "unbounded", "prior.std"), "dense"),
        (Hierarchy("gaussian", "poisson", "interval", "prior.std"), "auto"),
        (Hierarchy("lognormal", "lognormal", "lower", "prior.log_mean"), "hmc"),
        (Hierarchy("gamma", "laplace", "unbounded", "noise.scale"), "metropolis"),
    ]


@pytest.fixture(autouse=True)
def small_multistart(monkeypatch):
    if not os.environ.get("BAYES_FULL_GRID"):
        use_small_multistart(monkeypatch)


def solve_or_skip(workspace, hierarchy, estimator):
    """Return the result, or in the full grid skip a named method that is not applicable."""
    result = workspace.solve(hierarchy.build_spec(estimator), "--jobs", "1", exit_code=None)
    if result.exit_code == 2 and "cannot be used" in result.stderr and os.environ.get("BAYES_FULL_GRID"):
        pytest.skip("the method is not applicable")
    assert result.exit_code == 0, result.stderr
    return result


@pytest.mark.parametrize(("hierarchy", "method"), MODE_CASES, ids=str)
def test_mode_minimises_the_scipy_density(workspace, hierarchy, method):
    result = solve_or_skip(workspace, hierarchy, POINT_MAP | {"method": method})
    theta = float(result["theta_MAP"])
    # MAP puts a scale at its marginal mode, and x at its mode given that scale.
    expected = hierarchy.minimise_energy(theta if hierarchy.is_scale_unknown else None)
    assert hierarchy.compute_energy(theta, result["x_MAP"]) < expected + 1e-3
    if hierarchy.is_scale_unknown:
        mean, std = hierarchy.compute_moments()["theta"]
        assert mean - std < theta < mean


@pytest.mark.parametrize(("hierarchy", "method"), MEAN_CASES, ids=str)
def test_mean_and_std_match_quadrature(workspace, hierarchy, method):
    estimator = {"type": "CM", "method": method, "ess": 400}
    if method == "gibbs":
        estimator["warmup"] = 30
    result = solve_or_skip(workspace, hierarchy, estimator)
    for name, (mean, std) in hierarchy.compute_moments().items():
        for key, expected in ((f"{name}_CM", mean), (f"{name}_CM_std", std)):
            tolerance = MAX_Z_SCORE * result.arrays.get(f"{key}_mcse", 0) + QUADRATURE_ERROR * std
            np.testing.assert_array_less(abs(result[key] - expected), tolerance, err_msg=key)


def test_evidence_includes_the_mass_of_a_truncated_prior(workspace):
    hierarchy = Hierarchy("laplace", "gaussian", "lower", "prior.mean")
    result = solve_or_skip(workspace, hierarchy, {"type": "CM", "method": "tempering", "ess": 400})
    error = result.summary["log_evidence"] - hierarchy.compute_log_evidence()
    assert abs(error) < MAX_Z_SCORE * result.diagnostics["log_evidence_error"] < 0.5


def test_truncated_prior_without_a_closed_form_mass_is_rejected(workspace):
    for hierarchy in list_hierarchies():
        if not hierarchy.has_closed_form_normaliser and hierarchy.noise == "gaussian":
            assert "has no closed form" in workspace.get_spec_error(hierarchy.build_spec("CM")), hierarchy


@pytest.mark.parametrize("prior_type", ["gaussian", "laplace", "cauchy"])
def test_order_of_prior_factors_does_not_change_the_mode(workspace, prior_type):
    """Two uniform factors give the bounds of the reference problem."""
    setting = "prior.location" if prior_type == "cauchy" else "prior.mean"
    hierarchy = Hierarchy(prior_type, "gaussian", "interval", setting)
    spec = hierarchy.build_spec(POINT_MAP) | {"unknowns": {"x": {"shape": 3}, "theta": {}}}
    uniforms = [{"type": "uniform", "lower": 0.2, "upper": 4}, {"type": "uniform", "lower": -1, "upper": 0.95}]
    expected = hierarchy.minimise_energy()
    for factors in list(permutations([spec["prior"]["x"], *uniforms]))[::5]:
        result = workspace.solve(spec | {"prior": spec["prior"] | {"x": list(factors)}})
        assert hierarchy.compute_energy(float(result["theta_MAP"]), result["x_MAP"]) < expected + 1e-3


@pytest.mark.parametrize(
    "factor",
    [
        make_gaussian(mean="theta", std=1),
        make_gaussian(std="theta"),
        {"type": "laplace", "mean": "theta", "scale": 1},
        {"type": "student_t", "dof": "theta", "scale": 1},
        {"type": "gamma", "shape": "theta", "rate": 1},
        {"type": "total_variation", "scale": "theta"},
    ],
    ids=lambda factor: "-".join(map(str, factor.values())),
)
@pytest.mark.parametrize("method", ["auto", "gauss_newton_cg"])
def test_product_without_a_closed_form_mass_is_rejected_in_any_order(workspace, factor, method):
    spec = Hierarchy("gaussian", "gaussian", "unbounded", "prior.std").build_spec({"type": "MAP", "method": method})
    for factors in permutations([factor, {"type": "cauchy", "location": 3, "scale": 0.5}]):
        assert "product of priors" in workspace.get_spec_error(spec | {"prior": spec["prior"] | {"x": list(factors)}})


def test_prior_of_a_scale_is_normalised_above_zero(workspace):
    """Without data, normalised conditional priors leave `centre` at its own prior."""
    estimator = {"type": "CM", "method": "metropolis", "ess": 400}
    prior = {"x": make_gaussian(std="s"), "s": make_gaussian(mean="centre", std=1), "centre": make_gaussian(std=1)}
    result = workspace.solve({"unknowns": ["x", "s", "centre"], "prior": prior, "estimator": estimator})
    assert abs(result["centre_CM"]) < MAX_Z_SCORE * result["centre_CM_mcse"]


def test_laplace_prior_is_normalised_far_outside_its_bounds(workspace):
    """Below the bound the mean has no effect on x, so its posterior is its prior, at over 745 scales from the bound."""
    prior = {"x": {"type": "laplace", "mean": "centre", "scale": 1}, "centre": make_gaussian(mean=-900, std=100)}
    spec = {"unknowns": {"x": {"lower": 0}, "centre": {}}, "prior": prior, "estimator": {"type": "CM", "ess": 400}}
    result = workspace.solve(spec)
    assert abs(result["centre_CM"] + 900) < MAX_Z_SCORE * result["centre_CM_mcse"]
    assert abs(result["x_CM"] - stats.expon.mean()) < MAX_Z_SCORE * result["x_CM_mcse"]
