"""Sampled hyperparameters match quadrature, which tests the normalising constants that depend on them."""

import numpy as np
import pytest
from scipy import optimize, stats
from support import POINT_MAP, assert_moments, make_formula_model, make_gaussian, make_matrix_model
from support.oracles import build_grid_points, build_kernel_matrix
from support.sampling import (
    LINEAR,
    assert_matches_quadrature,
    compute_grid_moments,
    compute_linear_log_likelihood,
    make_estimator,
    make_midpoint_grid,
    make_staggered_grid,
)

# Four of the eight schools of Rubin (1981).
SCHOOL_EFFECTS = np.array([28.0, -3, -1, 18])
SCHOOL_STDS = np.array([15.0, 16, 9, 10])


@pytest.mark.parametrize(
    ("method", "formula", "reason"),
    [
        ("auto", "theta", "integrated over"),
        ("sampling", "theta", "integrated out"),
        ("gibbs", "theta", "integrated out"),
        ("auto", "theta + 1e-12 * theta**2", "non-centred"),
    ],
)
def test_funnel_is_reparameterised_automatically(workspace, method, formula, reason):
    mu, tau = make_midpoint_grid((-20, 30), (0, 40), count=200)
    log_density = stats.norm.logpdf(SCHOOL_EFFECTS, mu[..., None], np.hypot(SCHOOL_STDS, tau[..., None])).sum(axis=-1)
    log_density -= mu**2 / 50 + tau**2 / 98
    spec = {
        "unknowns": {"theta": {"shape": 4}, "mu": {}, "tau": {}},
        "data": SCHOOL_EFFECTS,
        "forward": make_formula_model(formula),
        "noise": make_gaussian(std=SCHOOL_STDS),
        "prior": {
            "theta": make_gaussian(mean="mu", std="tau"),
            "mu": make_gaussian(std=5),
            "tau": make_gaussian(std=7),
        },
    }
    result = workspace.solve(spec | make_estimator(method))
    assert_matches_quadrature(result, log_density, mu=mu, tau=tau)
    clauses = result.diagnostics["reason"].split("; ")
    assert any(reason in clause for clause in clauses if "was less efficient" not in clause)


@pytest.mark.parametrize(
    ("bounds", "child"),
    [
        ({"lower": 1, "upper": 2}, make_gaussian(mean="s", std=0.5)),
        ({"lower": 1}, make_gaussian(std="s")),
        ({"lower": 0}, make_gaussian(std="s")),
        ({"upper": 2}, {"type": "lognormal", "log_std": "s"}),
        ({"lower": 1, "upper": 4}, {"type": "cauchy", "scale": "s"}),
        ({}, {"type": "gamma", "shape": "s", "rate": {"formula": "s**2"}}),
        ({}, {"type": "inverse_gamma", "shape": 9, "scale": "s"}),
        ({}, {"type": "beta", "a": "s", "b": 2}),
        ({}, {"type": "student_t", "dof": {"formula": "6 * s"}, "scale": "s"}),
    ],
)
def test_normalised_conditional_prior_leaves_the_hyperprior_unchanged(workspace, bounds, child):
    prior = {"x": child, "s": {"type": "uniform", "lower": 1, "upper": 3}}
    result = workspace.solve({"unknowns": {"x": bounds, "s": {}}, "prior": prior} | make_estimator(ess=1000))
    assert_moments(result, "s", 2, 3**-0.5)


def test_prior_that_cannot_be_normalised_is_rejected(workspace):
    prior = {"x": {"type": "gamma", "shape": 2, "rate": "s"}, "s": make_gaussian(std=1)}
    spec = {"unknowns": {"x": {"upper": 1}, "s": {}}, "prior": prior}
    assert "normalising constant" in workspace.get_spec_error(spec | make_estimator())


def test_noise_that_grows_with_the_prediction(workspace):
    def compute_log_likelihood(x):
        return stats.norm.logpdf([3.0, 4.4, 2.1], x, 0.2 + 0.3 * x).sum(axis=-1)

    (x,) = make_midpoint_grid((0, 30), count=9000)
    spec = {
        "unknowns": {"x": {"lower": 0}},
        "data": [3.0, 4.4, "NA", 2.1],
        "forward": make_matrix_model(np.ones((4, 1))),
        "noise": make_gaussian(std={"formula": "0.2 + 0.3 * h"}),
        "prior": make_gaussian(std=5),
        "estimator": ["ML", "MAP", {"type": "CM", "ess": 1500}],
    }
    result = workspace.solve(spec)
    assert_matches_quadrature(result, compute_log_likelihood(x[:, None]) - x**2 / 50, x=x)
    expected_ml = optimize.fminbound(lambda x: -compute_log_likelihood(x), 1, 9, xtol=1e-9)
    expected_map = optimize.fminbound(lambda x: x**2 / 50 - compute_log_likelihood(x), 1, 9, xtol=1e-9)
    assert result["x_ML"] == pytest.approx(expected_ml, rel=1e-6)
    assert result["x_MAP"] == pytest.approx(expected_map, rel=1e-6)


@pytest.mark.parametrize(("role", "kernel_type"), [("prior", "squared_exponential"), ("noise", "exponential")])
def test_unknown_correlation_length_in_a_nonlinear_problem(workspace, role, kernel_type):
    data = np.array([0.9, 1.2, 0.6, -0.2, -0.5])
    (lengths,) = make_midpoint_grid((0.5, 4), count=100)
    points = build_grid_points((5,))
    covariances = [build_kernel_matrix(points, kernel_type, length) + 0.49 * np.eye(5) for length in lengths]
    log_density = np.array([stats.multivariate_normal.logpdf(data, cov=covariance) for covariance in covariances])
    blocks = {"prior": make_gaussian(std=0.7), "noise": make_gaussian(std=0.7)}
    blocks[role] = make_gaussian(kernel={"type": kernel_type, "length": "length"})
    spec = {
        "unknowns": {"f": {"shape": 5}, "length": {}},
        "data": data,
        "forward": make_formula_model("f + 1e-12 * f**2"),
        "noise": blocks["noise"],
        "prior": {"f": blocks["prior"], "length": {"type": "uniform", "lower": 0.5, "upper": 4}},
    }
    assert_matches_quadrature(workspace.solve(spec | make_estimator()), log_density, length=lengths)


def test_map_puts_a_scale_at_its_marginal_mode_by_the_laplace_approximation(workspace, rng):
    """The approximation is exact here, since the model is nonlinear only by a negligible term."""
    spec = {
        "inputs": {"K": rng.normal(size=(9, 4))},
        "unknowns": {"f": {"shape": 4}, "s": {}},
        "data": rng.normal(size=9),
        "noise": make_gaussian(std="s"),
        "prior": {"f": make_gaussian(std=2), "s": make_gaussian(std=1)},
        "estimator": {"type": "MAP", "interval": "gaussian"},
    }
    expected = workspace.solve(spec | {"forward": make_formula_model("K @ f")})
    result = workspace.solve(spec | {"forward": make_formula_model("K @ f + 1e-12 * f[0]**2")})
    assert "Laplace" in result.diagnostics["reason"]
    assert "s_MAP_std" not in result
    for key in ("s_MAP", "f_MAP", "f_MAP_std"):
        np.testing.assert_allclose(result[key], expected[key], rtol=2e-3)


def test_truncated_hierarchy_does_not_drift_into_rounding_error(workspace):
    data = np.array([0.3, 1.6, 0.9])
    mu, tau = make_midpoint_grid((-12, 8), (0, 7), count=200)
    means = mu[..., None]
    stds = tau[..., None]
    marginal_stds = np.hypot(stds, 0.7)
    posterior_scores = (data * stds**2 + 0.49 * means) / marginal_stds / (0.7 * stds)
    log_mass_ratios = stats.norm.logcdf(posterior_scores) - stats.norm.logcdf(means / stds)
    log_density = (stats.norm.logpdf(data, means, marginal_stds) + log_mass_ratios).sum(axis=-1)
    log_density += stats.lognorm.logpdf(tau, 0.4) - mu**2 / 8
    spec = {
        "unknowns": {"x": {"shape": 3, "lower": 0}, "mu": {}, "tau": {}},
        "data": data,
        "forward": "identity",
        "noise": make_gaussian(std=0.7),
        "prior": {
            "x": make_gaussian(mean="mu", std="tau"),
            "mu": make_gaussian(std=2),
            "tau": {"type": "lognormal", "log_std": 0.4},
        },
    }
    assert_matches_quadrature(workspace.solve(spec | make_estimator()), log_density, mu=mu, tau=tau)


@pytest.mark.parametrize(
    ("prior", "compute_arguments"),
    [
        pytest.param({"type": "total_variation"}, lambda f: np.diff(f, axis=0), id="total_variation"),
        pytest.param({"type": "laplace", "mean": 0.4}, lambda f: f - 0.4, id="laplace"),
    ],
)
def test_unknown_scale_of_a_nonsmooth_prior_is_normalised(workspace, prior, compute_arguments):
    points = make_staggered_grid(-3, 3.5, 60, 3)
    scales = np.linspace(0.01, 4, 400)
    arguments = compute_arguments(points)
    likelihood = np.exp(compute_linear_log_likelihood(points))
    masses, edges = np.histogram(abs(arguments).sum(axis=0), 3000, weights=likelihood)
    norms = (edges[1:] + edges[:-1]) / 2
    log_density = np.log(np.exp(-norms / scales[:, None]) @ masses) - len(arguments) * np.log(scales)
    log_density += stats.lognorm.logpdf(scales, 0.4, scale=0.6)
    (mean,), (std,) = compute_grid_moments(scales[None], log_density)
    spec = LINEAR | {
        "unknowns": {"f": {"shape": 3}, "s": {}},
        "prior": {"f": prior | {"scale": "s"}, "s": {"type": "lognormal", "log_mean": np.log(0.6), "log_std": 0.4}},
        "estimator": ["MAP", "CM"],
    }
    result = workspace.solve(spec)
    assert_moments(result, "s", mean, std)
    assert abs(result["s_MAP"] - scales[log_density.argmax()]) < 0.2 * std
    conditional = workspace.solve(LINEAR | {"prior": prior | {"scale": result["s_MAP"].item()}, "estimator": POINT_MAP})
    np.testing.assert_allclose(result["f_MAP"], conditional["f_MAP"], atol=1e-4)
