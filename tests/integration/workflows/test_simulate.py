"""`bayes simulate`: draws from the prior and from the likelihood."""

import numpy as np
import pytest
from scipy import stats
from support import ROOT, make_covariance, make_formula_model, make_gaussian, make_matrix_model
from support.workflow_specs import DENOISING_SPEC

# The p-value below which a Kolmogorov-Smirnov test fails.
SIGNIFICANCE = 0.002

UNOBSERVED = {"unknowns": {"f": {"shape": 2}}, "data": "simulated"}


def simulate(workspace, spec, *flags):
    """Run `bayes simulate`, and return its arrays and its standard error."""
    result = workspace.run_command("simulate", workspace.write_file(spec), "-o", "draws.npz", *flags)
    assert result.exit_code == 0, result.stderr
    with np.load(workspace.directory / "draws.npz") as archive:
        return dict(archive), result.stderr


def test_draws_have_the_specified_moments(workspace, rng):
    matrix = rng.normal(size=(3, 2))
    covariance = make_covariance(rng, 2)
    spec = DENOISING_SPEC | {
        "data": [0, "NA", 0],
        "forward": make_matrix_model(matrix),
        "prior": make_gaussian(mean=[1, -2], covariance=covariance),
    }
    draws, _ = simulate(workspace, spec, "-n", 800)
    whitened_truths = np.linalg.solve(np.linalg.cholesky(covariance), (draws["f_truth"] - [1, -2]).T)
    whitened_noise = (draws["data"] - draws["f_truth"] @ matrix.T).T / 0.5
    assert np.isnan(whitened_noise[1]).all()
    standard_normals = [*whitened_truths, *whitened_noise[::2]]
    assert abs(np.cov(standard_normals) - np.eye(4)).max() < 0.12
    assert min(stats.kstest(row, "norm").pvalue for row in standard_normals) > SIGNIFICANCE


def test_neither_data_nor_truth_is_required(workspace):
    spec = {
        "unknowns": {"rate": {"shape": 10}},
        "data": "simulated",
        "forward": make_formula_model("rate"),
        "noise": "poisson",
        "prior": {"type": "gamma", "shape": 3, "rate": 0.5},
        "estimator": "CM",
    }
    draws, _ = simulate(workspace, spec, "-n", 90)
    assert draws["data"].mean() == pytest.approx(6, abs=0.7)
    assert draws["data"].var() == pytest.approx(18, rel=0.25)


@pytest.mark.parametrize(
    ("prior", "increment_std"),
    [
        ({"type": "smoothness", "std": 2}, 2),
        (make_gaussian(whitening=np.diff(np.eye(5)).T, std=2), 2),
        ({"type": "total_variation", "scale": 2}, 8**0.5),
    ],
)
def test_improper_prior_takes_its_null_space_component_from_the_truth(workspace, prior, increment_std):
    spec = DENOISING_SPEC | {"data": [0] * 5, "truth": {"f": [3, 9, 9, 7, 7]}, "prior": prior}
    draws, stderr = simulate(workspace, spec, "-n", 300)
    np.testing.assert_allclose(draws["f_truth"].mean(axis=1), 7)
    assert np.diff(draws["f_truth"]).std() == pytest.approx(increment_std, rel=0.1)
    assert "null-space component is fixed" in stderr


@pytest.mark.parametrize(
    ("prior", "bounds", "distribution"),
    [
        ({"type": "gamma", "shape": 0.5, "rate": 2}, {}, stats.gamma(0.5, scale=0.5)),
        ({"type": "inverse_gamma", "shape": 3, "scale": 2}, {}, stats.invgamma(3, scale=2)),
        ({"type": "beta", "a": 2, "b": 5}, {}, stats.beta(2, 5)),
        ({"type": "lognormal", "log_mean": -1, "log_std": 2}, {}, stats.lognorm(2, scale=np.exp(-1))),
        ({"type": "laplace", "mean": 1, "scale": 2}, {"lower": 1}, stats.expon(1, 2)),
        ({"type": "cauchy", "scale": 2}, {"lower": 0}, stats.halfcauchy(0, 2)),
        ({"type": "student_t", "dof": 3, "location": -1, "scale": 2}, {}, stats.t(3, -1, 2)),
        ({"type": "uniform", "lower": 1, "upper": 4}, {}, stats.uniform(1, 3)),
        (make_gaussian(mean=1, std=2), {"lower": 9}, stats.truncnorm(4, np.inf, 1, 2)),
    ],
)
def test_prior_draws_match_scipy(workspace, prior, bounds, distribution):
    spec = DENOISING_SPEC | {"unknowns": {"f": {"shape": 2} | bounds}, "prior": prior}
    draws, _ = simulate(workspace, spec, "-n", 300)
    assert stats.kstest(draws["f_truth"].ravel(), distribution.cdf).pvalue > SIGNIFICANCE


def test_hierarchical_prior_is_sampled_ancestrally(workspace):
    draws, _ = simulate(workspace, (ROOT / "specs" / "hierarchical.yaml").read_text(), "-n", 400)
    standardised_effects = (draws["theta_truth"].T - draws["mu_truth"]) / draws["tau_truth"]
    assert stats.kstest(standardised_effects.ravel(), "norm").pvalue > SIGNIFICANCE
    assert stats.kstest(draws["tau_truth"], stats.halfcauchy(0, 5).cdf).pvalue > SIGNIFICANCE


def test_keep_truth_uses_the_specified_truth(workspace):
    draws, _ = simulate(workspace, DENOISING_SPEC | {"truth": {"f": [30, 40]}}, "--keep-truth")
    assert draws["f_truth"].tolist() == [30, 40]
    assert 0 < abs(draws["data"] - [30, 40]).max() < 2.5


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"prior": "flat"}, "no proper prior"),
        (UNOBSERVED | {"prior": make_gaussian(std="auto")}, "as in `prior.std: 1`"),
        (UNOBSERVED | {"noise": make_gaussian(std="auto")}, "need the true value of noise.std"),
        ({"truth": {"noise.std": 1}}, "'noise.std' is not a setting whose value is auto"),
        ({"noise": make_gaussian(std="auto"), "truth": {"noise.sd": 1}}, "'noise.sd' is not a setting"),
    ],
)
def test_spec_that_cannot_be_simulated_is_rejected(workspace, changes, expected_text):
    result = workspace.run_command("simulate", workspace.write_file(DENOISING_SPEC | changes))
    assert result.exit_code == 2
    assert expected_text in " ".join(result.stderr.split())


def test_auto_values_are_simulated_at_their_truth(workspace):
    spec = DENOISING_SPEC | UNOBSERVED | {"noise": make_gaussian(std="auto"), "prior": make_gaussian(std="auto")}
    draws, _ = simulate(workspace, spec | {"truth": {"noise.std": 0.3, "prior.std": 5}}, "-n", 500)
    assert draws["f_truth"].std() == pytest.approx(5, rel=0.1)
    assert (draws["data"] - draws["f_truth"]).std() == pytest.approx(0.3, rel=0.1)


def test_auto_value_without_a_truth_is_simulated_at_its_tuned_value(workspace):
    """With a noise std of 4, the marginal likelihood of data of magnitude 5 is greatest at a prior std of 3."""
    spec = DENOISING_SPEC | {"data": [5, -5] * 10, "noise": make_gaussian(std=4), "prior": make_gaussian(std="auto")}
    draws, _ = simulate(workspace, spec, "-n", 100)
    assert draws["f_truth"].std() == pytest.approx(3, rel=0.05)


def test_simulated_data_are_solved_with_auto_noise(workspace):
    changes = {"data": "simulated", "truth": {"f": np.zeros(400), "noise.std": 20}, "noise": make_gaussian(std="auto")}
    result = workspace.solve(DENOISING_SPEC | changes)
    assert result.summary["tuned"]["noise.std"] == pytest.approx(20, rel=0.1)


def test_unrelated_archive_is_not_overwritten(workspace):
    np.savez("unrelated.npz", g=1)
    assert workspace.run_command("simulate", workspace.write_file(DENOISING_SPEC), "-o", "unrelated.npz").exit_code == 2
    with np.load("unrelated.npz") as archive:
        assert list(archive) == ["g"]
