"""The search over the hyperparameters where a fixed point is not the global maximum, or precision limits the noise."""

import numpy as np
import pytest
from support import make_formula_model, make_gaussian

from bayescli.inference.closed_form.scans import may_have_other_maximum
from bayescli.solvers.optimize.finite_difference_newton import solve_mackay_fixed_point

AUTO = make_gaussian(std="auto")


def test_noise_free_data_under_a_squared_exponential_kernel(workspace):
    truth = np.sin(np.arange(40) / 6)
    indices = np.arange(0, 40, 3)
    spec = {"inputs": {"i": indices}, "data": truth[indices], "unknowns": {"f": {"shape": 40}}, "noise": AUTO}
    spec["prior"] = AUTO | {"kernel": {"type": "squared_exponential", "length": 15}}
    result = workspace.solve(spec | {"forward": make_formula_model("f[i]"), "estimator": "CM"})
    assert result.summary["tuned"]["noise.std"] < 1e-4
    assert np.all((result["f_CM_lower"] < truth) & (truth < result["f_CM_upper"]))
    assert result["f_CM_std"].max() < 1e-3


@pytest.mark.parametrize(
    ("samples", "prior_std"),
    [([[5, 5.1, 4.95]], 1.1), ([[10.1, 10.12], [12, 13.3, 11.1, 12.1, 10.9, 12.6], [11, 12, 12.4]], np.inf)],
)
def test_noise_level_has_no_lower_end_if_the_data_cannot_be_fitted(workspace, samples, prior_std):
    """A prior that is flat in the logarithm leaves each sum of squares to the power of minus half the sample size."""
    observations = [
        {"data": sample, "forward": make_formula_model(f"mu * ones({len(sample)})"), "noise": AUTO}
        for sample in samples
    ]
    spec = {"unknowns": ["mu"], "observations": observations, "prior": "flat"}
    if np.isfinite(prior_std):
        spec["prior"] = make_gaussian(std=prior_std)
    result = workspace.solve(spec | {"estimator": "CM"})
    means = np.linspace(-10, 20, 30_000)
    weights = np.exp(-((means / prior_std) ** 2) / 2)
    for sample in samples:
        weights *= np.sum((means[:, None] - sample) ** 2, axis=1) ** (-len(sample) / 2)
    mean = np.average(means, weights=weights)
    std = np.average((means - mean) ** 2, weights=weights) ** 0.5
    assert result["mu_CM"] == pytest.approx(mean, abs=0.05 * std)
    assert result["mu_CM_std"] == pytest.approx(std, rel=0.03)


@pytest.mark.parametrize("has_two_maxima", [False, True])
def test_scan_of_the_slope_detects_a_second_maximum(has_two_maxima):
    """Independent data have the variances noise² + gain prior². The middle group may be signal or noise."""
    gains = np.repeat([1e4, 1, 1e-4], [1000, 1000, 2000])
    squared_data = np.repeat([1e4, 1e3 if has_two_maxima else 2, 1], [1000, 1000, 2000])

    def estimate_misfits_and_dofs(log_scales):
        parts = np.exp(2 * log_scales[:, None]) * [np.ones(gains.size), gains]
        fractions = parts / parts.sum(axis=0)
        return fractions @ (squared_data / parts.sum(axis=0)), fractions.sum(axis=1)

    fixed_point = solve_mackay_fixed_point(estimate_misfits_and_dofs, np.array([3.0, 0]))
    log_ratios = np.linspace(-8, 8, 100)
    variances = 1 + np.exp(2 * log_ratios[:, None]) * gains
    energies = np.log(variances).mean(axis=1) + np.log((squared_data / variances).mean(axis=1))
    assert np.count_nonzero(np.diff(np.sign(np.diff(energies))) > 0) == 1 + has_two_maxima
    assert may_have_other_maximum(estimate_misfits_and_dofs, fixed_point.point, True) == has_two_maxima
