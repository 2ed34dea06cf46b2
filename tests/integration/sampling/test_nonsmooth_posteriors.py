"""Draws under nonsmooth terms, bounds and counts match quadrature, and the samplers agree with each other."""

import numpy as np
import pytest
from support import assert_moments, make_gaussian
from support.oracles import convolve
from support.sampling import LINEAR, LINEAR_DATA, LINEAR_MATRIX, compute_grid_moments, make_staggered_grid

# Each has its block of a spec, and its elementwise log-density of the prediction h and the data g, or of the unknown f.
NOISES = {
    "gaussian": (make_gaussian(std=0.8), lambda h, g: -(((g - h) / 0.8) ** 2) / 2),
    "laplace": ({"type": "laplace", "scale": 0.5}, lambda h, g: -abs(g - h) / 0.5),
    "student_t": ({"type": "student_t", "dof": 4, "scale": 0.5}, lambda h, g: -2.5 * np.log1p((g - h) ** 2)),
    "poisson": ({"type": "poisson", "background": 0.2}, lambda h, g: g * np.log(h + 0.2) - h),
}
PRIORS = {
    "total_variation": ({"type": "total_variation", "scale": 0.6}, lambda f: -abs(np.diff(f, axis=0)) / 0.6),
    "laplace": ({"type": "laplace", "mean": 0.4, "scale": 0.7}, lambda f: -abs(f - 0.4) / 0.7),
    "exponential": ({"type": "laplace", "scale": 0.7}, lambda f: -abs(f) / 0.7),
}


def make_mean_estimator(method, ess=1000):
    return {"estimator": {"type": "CM", "method": method, "ess": ess}}


def assert_linear_model_matches_quadrature(workspace, noise, prior, bounds, method):
    noise_block, compute_log_likelihood = NOISES[noise]
    prior_block, compute_log_prior = PRIORS[prior]
    points = make_staggered_grid(bounds.get("lower", -5), bounds.get("upper", 6.5), 56, 3)
    log_density = compute_log_prior(points).sum(axis=0)
    log_density += compute_log_likelihood(LINEAR_MATRIX @ points, LINEAR_DATA[:, None]).sum(axis=0)
    spec = LINEAR | {"unknowns": {"f": {"shape": 3} | bounds}, "noise": noise_block, "prior": prior_block}
    assert_moments(workspace.solve(spec | make_mean_estimator(method)), "f", *compute_grid_moments(points, log_density))


@pytest.mark.parametrize(
    ("noise", "prior", "bounds", "method"),
    [
        ("gaussian", "total_variation", {}, "gibbs"),
        ("laplace", "laplace", {}, "gibbs"),
        ("gaussian", "exponential", {"lower": 0}, "gibbs"),
        ("gaussian", "total_variation", {"lower": 0, "upper": 1.5}, "gibbs"),
        ("laplace", "laplace", {"lower": 0}, "gibbs"),
        ("student_t", "total_variation", {}, "gibbs"),
        ("student_t", "laplace", {"lower": 0, "upper": 1.5}, "gibbs"),
        ("poisson", "total_variation", {"lower": 0}, "leapfrog"),
        ("student_t", "laplace", {"lower": 0, "upper": 1.5}, "leapfrog"),
        ("poisson", "total_variation", {"lower": 0}, "billiards"),
        ("gaussian", "exponential", {"lower": 0, "upper": 1.5}, "billiards"),
        ("poisson", "exponential", {"lower": 0}, "auto"),
    ],
)
def test_linear_model_matches_quadrature(workspace, noise, prior, bounds, method):
    assert_linear_model_matches_quadrature(workspace, noise, prior, bounds, method)


@pytest.mark.parametrize(("prior", "upper"), [("exponential", 6.5), ("total_variation", 1.5)])
def test_axis_sweep_matches_quadrature(workspace, monkeypatch, prior, upper):
    monkeypatch.setattr("bayescli.solvers.mcmc.gibbs.MIN_TIME_FOR_AXES", 0)
    monkeypatch.setattr("bayescli.solvers.mcmc.slice_sweeps.STENCILS", [])
    assert_linear_model_matches_quadrature(workspace, "gaussian", prior, {"lower": 0, "upper": upper}, "gibbs")


def test_isotropic_total_variation_matches_quadrature(workspace):
    data = np.array([[0.9, 0.1], [-0.4, 0.5]])
    points = make_staggered_grid(-2.4, 2.8, 24, 4)
    top_left, top_right, bottom_left, bottom_right = points
    variation = np.hypot(bottom_left - top_left, top_right - top_left)
    variation += abs(bottom_right - top_right) + abs(bottom_right - bottom_left)
    mean, std = compute_grid_moments(points, -2 * ((points - data.reshape(4, 1)) ** 2).sum(axis=0) - variation / 0.6)
    spec = {"data": data, "forward": "identity", "noise": make_gaussian(std=0.5), "prior": PRIORS["total_variation"][0]}
    assert_moments(workspace.solve(spec | make_mean_estimator("gibbs")), "f", mean.reshape(2, 2), std.reshape(2, 2))


@pytest.mark.parametrize("is_blurred", [True, False])
def test_image_sweep_agrees_with_block_sweep(workspace, rng, monkeypatch, is_blurred):
    psf = np.outer([0.1, 0.6, 0.3], [0.2, 0.1, 0.5, 0.1, 0.1])
    truth = np.where(np.indices((3, 5)).sum(axis=0) > 2, 1.0, 0.0)
    noise = 0.1 * rng.normal(size=truth.shape)
    if is_blurred:
        data = convolve(truth, psf, "zero") + noise
        forward = {"type": "convolution", "psf": psf, "boundary": "zero"}
    else:
        data = truth + noise
        data[1, 3] = np.nan
        forward = "identity"
    prior = {"type": "total_variation", "scale": 0.3}
    spec = {"data": data, "forward": forward, "noise": make_gaussian(std=0.1), "prior": prior}
    expected = workspace.solve(spec | make_mean_estimator("gibbs", 15_000))
    monkeypatch.setattr("bayescli.solvers.mcmc.gibbs.MAX_BLOCK_PIXELS", 0)
    monkeypatch.setattr("bayescli.solvers.mcmc.gaussian_sweeps.BlockSweep.update_points", None)
    result = workspace.solve(spec | make_mean_estimator("auto", 1000))
    assert_moments(result, "f", expected["f_CM"], expected["f_CM_std"])


def test_reflective_hmc_agrees_with_gibbs_on_a_smooth_field(workspace, rng):
    size = 14
    spec = {
        "unknowns": {"f": {"shape": size, "lower": 0}},
        "data": np.maximum(np.sin(np.arange(size) / 3), 0) + 0.3 * rng.normal(size=size),
        "forward": "identity",
        "noise": make_gaussian(std=0.3),
        "prior": make_gaussian(std=1, kernel={"type": "matern", "nu": 1.5, "length": 6}),
    }
    result = workspace.solve(spec | make_mean_estimator("billiards", 1000))
    expected = workspace.solve(spec | make_mean_estimator("gibbs", 1000))
    for key in ("f_CM", "f_CM_std"):
        combined_mcse = np.hypot(result[f"{key}_mcse"], expected[f"{key}_mcse"])
        assert np.all(abs(result[key] - expected[key]) < 4.5 * combined_mcse)
