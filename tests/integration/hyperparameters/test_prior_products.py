"""An `auto` value in a list of priors is integrated out, or its conditional uncertainty is not reported as right."""

import numpy as np
import pytest
from scipy import special
from support import make_gaussian

from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.terms import GaussianTerm, Hyperparameter
from bayescli.graph import make_constant, make_variable
from bayescli.inference import hyperpriors
from bayescli.inference.prior_products import build_product_normaliser
from bayescli.problem import Prior, Problem, Unknown

DATA = np.array([0.3, 1.9])
AUTO_SMOOTHNESS = {"type": "smoothness", "std": "auto"}
LEVEL_PRIOR = make_gaussian(mean=[0.5, 1.5], std=0.7)
EDGE_SPEC = {
    "data": [0.1, -0.2, 0.0, 0.2, 2.1, 1.8, 2.2, 1.9],
    "forward": "identity",
    "noise": make_gaussian(std=0.2),
    "prior": [{"type": "total_variation", "scale": "auto"}, make_gaussian(std=2)],
}


def compute_grid_moments(compute_noise_energies, lower, max_std):
    """Return the means and stds of two elements, with the product of priors normalised by a sum over a grid."""
    axis = (np.arange(-75, 100) + 0.5) / 20
    points = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    level_energies = np.sum((points - LEVEL_PRIOR["mean"]) ** 2, axis=1) / (2 * LEVEL_PRIOR["std"] ** 2)
    likelihoods = np.exp(-compute_noise_energies(points - DATA).sum(axis=1)) * (points > lower).all(axis=1)
    weights = np.zeros(len(points))
    for std in max_std * (np.arange(60) + 0.5) / 60:
        weights += likelihoods * special.softmax(-level_energies - np.diff(points)[:, 0] ** 2 / (2 * std**2))
    means = np.average(points, 0, weights)
    return means, np.average((points - means) ** 2, 0, weights) ** 0.5


@pytest.mark.parametrize("is_bounded", [False, True])
def test_chains_integrate_over_the_std_of_a_gaussian_factor(workspace, monkeypatch, is_bounded):
    max_std = 1.5
    monkeypatch.setattr(
        hyperpriors, "build_default_hyperprior", lambda *_: hyperpriors.Hyperprior(1, -9, np.log(max_std))
    )
    lower = 0 if is_bounded else -np.inf
    noise = make_gaussian(std=0.5) if is_bounded else {"type": "laplace", "scale": 0.5}
    spec = {"data": DATA, "unknowns": {"f": {"shape": 2, "lower": lower}}, "forward": "identity", "noise": noise}
    spec |= {"prior": [AUTO_SMOOTHNESS, LEVEL_PRIOR], "estimator": {"type": "CM", "ess": 400}}
    result = workspace.solve(spec)
    means, stds = compute_grid_moments(lambda errors: 2 * (errors**2 if is_bounded else abs(errors)), lower, max_std)
    assert np.all(abs(result["f_CM"] - means) < 4 * result["f_CM_mcse"])
    assert result["f_CM_std"] == pytest.approx(stds, rel=0.1)


def test_normaliser_of_a_product_matches_a_determinant():
    rng = np.random.default_rng(0)
    node = make_variable((3,))
    means = 100 + rng.normal(size=(2, 3))
    stds = rng.uniform(0.5, 2, (2, 3))
    factors = [
        Prior(("f",), GaussianTerm(node, mean, DiagonalCovariance(std), scale_hyperparameter=Hyperparameter(("std",))))
        for mean, std in zip(means, stds, strict=True)
    ]
    problem = Problem({"f": Unknown("f", node, np.full(3, -np.inf), np.full(3, np.inf), None)}, [], factors, "C")
    errors = []
    for scales in np.exp(2 * rng.normal(size=(4, 2))):
        graphs = {factor: (make_constant(scale), 0.7) for factor, scale in zip(factors, scales, strict=True)}
        variances = scales**2 @ stds**2
        expected = -np.sum(np.log(variances) + (means[0] - means[1]) ** 2 / variances) / 2
        errors.append(build_product_normaliser(problem, factors, graphs).value - expected)
    assert np.ptp(errors) < 1e-8


def test_mean_fails_if_the_product_cannot_be_normalised(workspace):
    result = workspace.solve(EDGE_SPEC | {"estimator": {"type": "CM", "ess": 400}}, exit_code=3)
    assert result.failed_checks == {"scales"}
    assert "cannot be integrated over prior.0.scale" in result.stderr


def test_mode_omits_its_uncertainty_if_the_product_cannot_be_normalised(workspace):
    result = workspace.solve(EDGE_SPEC | {"estimator": "MAP"})
    assert result.summary["estimates"]["MAP"]["interval"] == "none"
    assert "cannot be integrated over prior.0.scale" in result.notes
