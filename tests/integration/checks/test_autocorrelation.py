"""The note on autocorrelated residuals, and the noise model that it suggests."""

import re

import numpy as np
import pytest
import yaml
from scipy import signal
from support import make_formula_model, make_gaussian

from bayescli.inference.summaries.autocorrelation import measure_autocorrelation

CODE = "autocorrelated_residuals"
COEFFICIENT = 0.8
TIMES = np.linspace(0, 2, 200)
LINE_SPEC = {
    "inputs": {"t": TIMES},
    "unknowns": ["a", "b"],
    "forward": make_formula_model("a + b * t"),
    "noise": make_gaussian(std="auto"),
    "prior": make_gaussian(std=100),
    "estimator": "ML",
}


def draw_autoregression(rng, shape):
    """Return stationary AR(1) noise of variance 1 along the last axis."""
    innovations = rng.normal(size=(*shape[:-1], shape[-1] + 50))
    return signal.lfilter([np.sqrt(1 - COEFFICIENT**2)], [1, -COEFFICIENT], innovations)[..., 50:]


def parse_suggestion(result):
    """Return the YAML that the only note of `result` quotes."""
    assert result.note_codes == {CODE}
    return yaml.safe_load(re.search("`(.*?)`", result.notes)[1])


@pytest.mark.parametrize("estimator", ["ML", "MAP", "CM"])
def test_suggested_noise_gives_the_generalised_least_squares_std(workspace, rng, estimator):
    """The data are shuffled and some are missing, so only the order of `t` shows the correlation."""
    data = 1 + 2 * TIMES + 0.1 * draw_autoregression(rng, TIMES.shape)
    data[::9] = np.nan
    order = rng.permutation(TIMES.size)
    spec = LINE_SPEC | {"inputs": {"t": TIMES[order]}, "data": data[order], "estimator": estimator}
    result = workspace.solve(spec)
    assert result.stderr.splitlines()[-1].count("with 1 note.") == 1

    corrected = workspace.solve(spec | {"noise": parse_suggestion(result)})
    indices = np.flatnonzero(~np.isnan(data))
    covariance = 0.01 * COEFFICIENT ** abs(indices[:, None] - indices)
    design = np.vander(TIMES[indices], 2)
    expected_std = np.linalg.inv(design.T @ np.linalg.solve(covariance, design))[0, 0] ** 0.5
    assert not corrected.note_codes
    assert corrected[f"b_{estimator}_std"] == pytest.approx(expected_std, rel=0.35)
    assert result[f"b_{estimator}_std"] < 0.5 * expected_std


def test_suggested_kernel_has_a_length_for_each_axis(workspace, rng):
    data = 3 + draw_autoregression(rng, (12, 40))
    spec = LINE_SPEC | {
        "inputs": {},
        "unknowns": ["a"],
        "forward": make_formula_model("a * ones([12, 40])"),
        "data": data,
    }
    result = workspace.solve(spec)
    noise = parse_suggestion(result)
    assert "along axis 1" in result.notes
    assert noise["kernel"]["length"][0] < 0.6
    assert noise["kernel"]["length"][1] == pytest.approx(-1 / np.log(COEFFICIENT), rel=0.4)
    assert not workspace.solve(spec | {"noise": noise}).note_codes


def test_suggested_kernel_keeps_the_specified_stds(workspace, rng):
    stds = np.geomspace(0.01, 1, TIMES.size)
    noise = make_gaussian(std=stds)
    spec = LINE_SPEC | {"data": TIMES + stds * draw_autoregression(rng, TIMES.shape), "noise": noise}
    assert not workspace.solve(spec | {"noise": noise | parse_suggestion(workspace.solve(spec))}).note_codes


def test_suggested_latent_field_models_correlated_counts(workspace, rng):
    counts = rng.poisson(200 * np.exp(0.3 * draw_autoregression(rng, (80,))))
    spec = {
        "data": counts,
        "unknowns": {"a": {"start": 100}},
        "forward": make_formula_model("a * ones(80)"),
        "noise": "poisson",
        "prior": {"a": make_gaussian(std=1000)},
        "estimator": {"type": "MAP", "interval": "gaussian"},
    }
    changes = {
        "unknowns": spec["unknowns"] | {"e": {"shape": 80}},
        "forward": make_formula_model("a * exp(e)"),
        "prior": spec["prior"] | {"e": parse_suggestion(workspace.solve(spec))},
    }
    assert CODE not in workspace.solve(spec | changes).note_codes


def test_correlation_beyond_the_specified_one_is_noted(workspace, rng):
    noise = make_gaussian(std="auto", kernel={"type": "exponential", "length": 0.5})
    result = workspace.solve(LINE_SPEC | {"data": draw_autoregression(rng, TIMES.shape), "noise": noise})
    assert "whitened residuals" in result.notes


def test_chains_note_a_missing_feature(workspace, rng):
    data = rng.laplace(np.exp(-TIMES[::4]) + 0.2 * np.sin(5 * TIMES[::4]), 0.02)
    spec = LINE_SPEC | {"inputs": {"t": TIMES[::4]}, "data": data, "forward": make_formula_model("a * exp(-b * t)")}
    result = workspace.solve(spec | {"noise": {"type": "laplace", "scale": 0.1}, "estimator": "CM"})
    assert result.note_codes == {CODE}


def test_mean_between_two_modes_is_not_a_misfit(workspace, rng):
    spec = LINE_SPEC | {
        "unknowns": ["a"],
        "forward": make_formula_model("a**2 * t"),
        "data": rng.normal(4 * TIMES, 0.5),
    }
    result = workspace.solve(spec | {"noise": make_gaussian(std=0.5), "estimator": "CM"})
    assert abs(result["a_CM"]) < 1
    assert CODE not in result.note_codes


def test_known_mean_of_the_noise_is_not_a_misfit(workspace, rng):
    mean = np.sin(9 * TIMES)
    spec = LINE_SPEC | {"data": rng.normal(mean, 0.1), "noise": make_gaussian(mean=mean, std=0.1)}
    assert not workspace.solve(spec).note_codes


def test_fit_that_removes_high_frequencies_is_not_noted(workspace, rng):
    """The residuals of this correct model are a low-pass filter of the noise, with a lag-1 correlation near 0.35."""
    spec = {"unknowns": {"f": {"shape": 401}}, "forward": make_formula_model("diff(f)"), "prior": make_gaussian(std=1)}
    data = rng.normal(np.diff(rng.normal(size=401)))
    assert not workspace.solve(spec | {"data": data, "noise": make_gaussian(std=1), "estimator": "MAP"}).note_codes


def test_false_alarms_are_rare_and_correlation_is_detected(rng):
    shape = (4000, 100)
    rates = np.geomspace(0.01, 3, shape[1])
    independent_residuals = [
        (rng.normal(size=shape), True),
        (rng.standard_cauchy(shape), True),
        (rng.normal(size=shape) * np.geomspace(1e-200, 1e-196, shape[1]), True),
        ((rng.poisson(rates, shape) - rates) / np.sqrt(rates), False),
    ]
    for residuals, is_symmetric in independent_residuals:
        assert measure_autocorrelation(residuals, 0, is_symmetric)[1].mean() < 0.002
    correlations, is_significant = measure_autocorrelation(draw_autoregression(rng, shape), 0, True)
    assert is_significant.mean() > 0.99
    assert correlations.mean() == pytest.approx(COEFFICIENT, abs=0.05)
