"""`bayes calibrate` passes correct intervals and detects incorrect ones."""

import json

import numpy as np
import pytest
from scipy import stats
from support import UNCORRECTED_MAP, make_formula_model, make_gaussian
from support.sampling import compute_grid_moments, make_midpoint_grid
from support.workflow_specs import DENOISING_SPEC

from bayescli.core.errors import ModelError
from bayescli.inference.summaries.monte_carlo import QuantityEvaluator
from bayescli.workflows.calibrate import run_trial


def calibrate(workspace, spec, run_count):
    """Run `bayes calibrate`, and return its exit code and its row for each estimate and unknown."""
    result = workspace.run_command("calibrate", workspace.write_file(spec), "-n", run_count, "-j", 1, "--json")
    return result.exit_code, json.loads(result.stdout)["quantities"]


def test_exact_intervals_pass(workspace):
    exit_code, rows = calibrate(workspace, DENOISING_SPEC | {"data": [0] * 100, "estimator": ["MAP", "ML"]}, 30)
    assert exit_code == 0
    for row in rows:
        assert row["coverage"] == pytest.approx(0.95, abs=0.015)
        assert stats.chisquare(row["rank_histogram"]).pvalue > 0.001


@pytest.mark.parametrize(
    ("width_factor", "expected_code", "expected_fault"), [(1, 0, None), (0.7, 3, "too narrow"), (1.5, 3, "too wide")]
)
def test_sampler_with_incorrect_width_is_detected(workspace, monkeypatch, width_factor, expected_code, expected_fault):
    def rescale_draws(self, points, rng, scales=None):
        mean = 0.8 * self._task.posterior.problem.observations[0].data
        return mean + width_factor * (points - mean)

    monkeypatch.setattr(QuantityEvaluator, "__call__", rescale_draws)
    spec = DENOISING_SPEC | {"data": [0] * 14, "estimator": {"type": "MCMC", "draws": 150}}
    exit_code, (row,) = calibrate(workspace, spec, 25)
    assert exit_code == expected_code
    assert row["fault"] == expected_fault


def test_laplace_approximation_of_a_skewed_posterior_is_detected(workspace):
    spec = {
        "unknowns": {"f": {"lower": 0}},
        "data": 0,
        "forward": make_formula_model("0.01 * f"),
        "noise": make_gaussian(std=1),
        "prior": {"type": "lognormal", "log_std": 1},
    }
    exit_code, (row,) = calibrate(workspace, spec | {"estimator": UNCORRECTED_MAP}, 20)
    assert exit_code == 3
    assert row["coverage"] < 0.75
    # The datum is uninformative, so the corrected interval is that of the prior.
    corrected = workspace.solve(spec | {"estimator": "MAP"})
    probabilities = stats.lognorm.cdf([corrected["f_MAP_lower"], corrected["f_MAP_upper"]], 1)
    np.testing.assert_allclose(probabilities, [0.025, 0.975], atol=0.015)


def test_skew_is_flagged_unless_the_intervals_are_corrected(workspace):
    times = np.linspace(0, 4, 30)
    spec = {
        "inputs": {"t": times},
        "unknowns": ["a", "k"],
        "data": "simulated",
        "forward": make_formula_model("a * exp(-k * t)"),
        "truth": {"a": 3, "k": 1},
        "prior": {"a": make_gaussian(mean=3, std=0.5), "k": {"type": "lognormal", "log_std": 1}},
        "estimator": ["CM", UNCORRECTED_MAP],
    }
    precise = workspace.solve(spec | {"noise": make_gaussian(std=0.1)})
    noisy = workspace.solve(spec | {"noise": make_gaussian(std=1.2)})
    assert abs(precise["k_CM"] - precise["k_MAP"]) < 0.15 * precise["k_MAP_std"]
    assert abs(noisy["k_CM"] - noisy["k_MAP"]) > 0.4 * noisy["k_MAP_std"]
    assert "doubtful" not in precise.diagnostics
    assert noisy.diagnostics["doubtful"]
    assert "laplace_inaccurate" in noisy.note_codes
    assert "skewed" in noisy.notes

    corrected = workspace.solve(spec | {"noise": make_gaussian(std=1.2), "estimator": "MAP"})
    a, log_k = (grid.ravel() for grid in make_midpoint_grid((0.5, 5.5), (-4, 5), count=200))
    k = np.exp(log_k)
    residuals = corrected["data"] - a[:, None] * np.exp(-k[:, None] * times)
    log_density = stats.norm.logpdf(residuals, 0, 1.2).sum(axis=1) + stats.norm.logpdf(a, 3, 0.5) - log_k**2 / 2
    is_inside = (corrected["k_MAP_lower"] < k) & (k < corrected["k_MAP_upper"])
    (probability,), _ = compute_grid_moments(is_inside[None].astype(float), log_density)
    assert probability == pytest.approx(0.95, abs=0.03)
    assert "doubtful" not in corrected.diagnostics


def test_auto_noise_is_tuned_in_each_run(workspace, monkeypatch):
    noise_stds = []

    def record_noise_std(document, *arguments):
        noise_stds.append(document.values["noise"]["std"])
        return run_trial(document, *arguments)

    monkeypatch.setattr("bayescli.workflows.calibrate.run_trial", record_noise_std)
    spec = {
        "unknowns": ["x"],
        "data": [0, 0, 0],
        "forward": make_formula_model("x * ones(3)"),
        "noise": make_gaussian(std="auto"),
        "truth": {"x": 1, "noise.std": 0.1},
        "estimator": "ML",
    }
    exit_code, (row,) = calibrate(workspace, spec, 30)
    assert exit_code == 0
    assert noise_stds == ["auto"] * 30
    assert (row["runs"], row["omitted_runs"], row["untrusted_runs"]) == (30, 0, 0)


def test_calibration_with_unsolved_runs_is_untrusted(workspace, monkeypatch):
    def fail_one_trial(document, *arguments):
        if document.values["seed"] == 3:
            raise ModelError("the solver diverged.")
        return run_trial(document, *arguments)

    monkeypatch.setattr("bayescli.workflows.calibrate.run_trial", fail_one_trial)
    result = workspace.run_command("calibrate", workspace.write_file(DENOISING_SPEC), "-n", 20, "-j", 1)
    assert result.exit_code == 3
    assert "1 of 20 runs were not solved" in result.stderr
