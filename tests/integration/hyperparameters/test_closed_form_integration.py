"""Closed forms integrate over their hyperparameters, against Student's t distribution and dense quadrature."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import fft, ndimage, special, stats
from support import make_formula_model, make_gaussian
from support.oracles import build_grid_points, build_kernel_matrix

from bayescli.inference.closed_form import scans
from bayescli.inference.hyperpriors import MIN_NOISE_FRACTION

AUTO = make_gaussian(std="auto")
LINE_DATA = np.array([1.1, 2.7, 5.4, 6.8, 9.1, 10.6, 13.5])
SCHOOL_EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SCHOOL_STDS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


class Mixture(NamedTuple):
    """A Gaussian for each node of a dense quadrature. `means` and `variances` are shaped (node, element)."""

    log_weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def assert_describes(self, result, key, tolerance):
        """Compare the std, the mass of the interval and any mean. `tolerance` is in units of the std."""
        weights = special.softmax(self.log_weights)
        mean = weights @ self.means
        std = np.sqrt(weights @ (self.variances + (self.means - mean) ** 2))
        np.testing.assert_allclose(result[f"{key}_std"], std, rtol=tolerance)
        lower, upper = (
            weights @ special.ndtr((result[f"{key}_{end}"] - self.means) / np.sqrt(self.variances))
            for end in ("lower", "upper")
        )
        np.testing.assert_allclose(upper - lower, 0.95, atol=tolerance / 4)
        assert key.endswith("MAP") or np.all(abs(result[key] - mean) < tolerance * std)


def build_log_midpoints(lower, upper, count):
    return lower * (upper / lower) ** ((np.arange(count) + 0.5) / count)


def build_line_spec(count):
    spec = {"inputs": {"t": np.arange(float(count))}, "data": LINE_DATA[:count], "unknowns": ["a", "b"]}
    return spec | {"forward": make_formula_model("a + b * t"), "noise": AUTO, "prior": "flat"}


def build_group_mixture(data):
    """Return the posterior of effects with a mean of 0 and unit noise, under a flat prior on their std."""
    stds = build_log_midpoints(1e-3, 1e4, 200)[:, None]
    gains = stds**2 / (1 + stds**2)
    log_weights = stats.norm.logpdf(data, scale=np.hypot(1, stds)).sum(axis=1) + np.log(stds[:, 0])
    return Mixture(log_weights, gains * data, gains + 0 * data)


def build_kernel_mixture(data, indices, kernels, noise_stds, prior_stds):
    """Return the posterior of a field that is observed at `indices`, on the product of three logarithmic grids."""
    noise_variances, prior_variances = (grid.reshape(-1, 1) ** 2 for grid in np.meshgrid(noise_stds, prior_stds))
    parts = []
    for kernel in kernels:
        eigenvalues, eigenvectors = np.linalg.eigh(kernel[np.ix_(indices, indices)])
        variances = prior_variances * np.maximum(eigenvalues, 0) + noise_variances
        coefficients = data @ eigenvectors
        cross = eigenvectors.T @ kernel[indices]
        log_weights = np.log(prior_variances[:, 0]) - (coefficients**2 / variances + np.log(variances)).sum(axis=1)
        means = prior_variances * (coefficients / variances) @ cross
        parts.append((log_weights / 2, means, prior_variances - prior_variances**2 / variances @ cross**2))
    return Mixture(*map(np.concatenate, zip(*parts, strict=True)))


def build_ripple(amplitude, noise_std, size):
    """Return a trend plus a ripple, which a long and a short kernel explain in different ways."""
    times = np.arange(float(size))
    signal = np.sin(times / 10) + amplitude * np.sin(times * 1.1)
    return signal + noise_std * np.random.default_rng(3).normal(size=size)


def build_squared_exponentials(size, lengths):
    return [build_kernel_matrix(build_grid_points((size,)), "squared_exponential", length) for length in lengths]


@pytest.mark.parametrize(("count", "estimator"), [(3, "MAP"), (4, "CM"), (5, "MAP"), (7, "CM")])
def test_auto_noise_gives_the_student_distribution(workspace, count, estimator):
    fit = stats.linregress(np.arange(count), LINE_DATA[:count])
    result = workspace.solve(build_line_spec(count) | {"estimator": {"type": estimator, "level": 0.99}})
    interval = [result[f"b_{estimator}_{end}"] for end in ("lower", "upper")]
    assert stats.t.cdf(interval, count - 2, fit.slope, fit.stderr) == pytest.approx([0.005, 0.995], abs=1e-4)
    expected_std = fit.stderr * np.sqrt((count - 2) / (count - 4)) if count > 4 else np.inf
    assert result[f"b_{estimator}_std"] == pytest.approx(expected_std, rel=0.005)
    assert result[f"{estimator}_covariance"][1, 1] == pytest.approx(expected_std**2, rel=0.01)
    assert result.diagnostics["interval"] == "quadrature"


@pytest.mark.parametrize(("estimator", "tolerance"), [("MAP", 1e-3), ({"type": "MCMC", "ess": 4000}, 0.01)])
def test_new_data_have_the_integrated_noise(workspace, estimator, tolerance):
    fit = stats.linregress(np.arange(7), LINE_DATA)
    expected = stats.t(5, fit.intercept + 3 * fit.slope, fit.stderr * np.sqrt(28 * (1 + 1 / 7)))
    result = workspace.solve(build_line_spec(7) | {"predict": {"t": [3.0]}, "estimator": estimator})
    key = "predict_data_MAP" if estimator == "MAP" else "predict_data_CM"
    mass = expected.cdf(result[f"{key}_upper"]) - expected.cdf(result[f"{key}_lower"])
    assert mass == pytest.approx(0.95, abs=tolerance)


@pytest.mark.parametrize(
    ("spec", "check"),
    [
        (build_line_spec(2), "scales"),
        (build_line_spec(3), "tails"),
        ({"data": [2.0], "forward": "identity", "noise": make_gaussian(std=1), "prior": AUTO}, "quadrature"),
        ({"data": SCHOOL_EFFECTS, "forward": "identity", "noise": AUTO, "prior": AUTO}, "scales"),
    ],
    ids=["no residual", "no mean", "one group", "white noise on a white prior"],
)
def test_undetermined_scale_fails_a_check(workspace, spec, check):
    assert workspace.solve(spec | {"estimator": "CM"}, exit_code=3).failed_checks == {check}


@pytest.mark.parametrize("std", ["auto", "tau"])
def test_map_at_a_group_std_of_zero_has_the_integrated_uncertainty(workspace, std):
    """The expected values are those of the eight schools in Gelman et al. (2013), chapter 5."""
    spec = {"data": SCHOOL_EFFECTS, "forward": "identity", "noise": make_gaussian(std=SCHOOL_STDS), "estimator": "MAP"}
    scales = {"tau": {}} if std == "tau" else {}
    spec["unknowns"] = {"f": {"shape": 8}, "mu": {}} | scales
    spec["prior"] = {"f": make_gaussian(mean="mu", std=std), "mu": "flat"} | dict.fromkeys(scales, "flat")
    result = workspace.solve(spec)
    assert result["f_MAP"] == pytest.approx(np.average(SCHOOL_EFFECTS, weights=SCHOOL_STDS**-2), abs=1e-3)
    assert result["f_MAP_std"][0] == pytest.approx(8.3, abs=0.1)
    assert not scales or result["tau_MAP_std"] == pytest.approx(5.6, abs=0.1)


def test_offset_does_not_change_the_evidence_in_a_reused_basis(workspace):
    """The noise and the prior of the mean share a scale group, and the basis diagonalises only their sum."""
    spec = {
        "unknowns": {"f": {"shape": 8}, "mu": {}},
        "forward": "identity",
        "noise": make_gaussian(std=SCHOOL_STDS / 2),
    }
    stds = build_log_midpoints(1e-2, 1e3, 400)
    covariances = [np.diag(SCHOOL_STDS**2 / 4 + std**2) + 30**2 for std in stds]
    log_evidences = [stats.multivariate_normal.logpdf(SCHOOL_EFFECTS, cov=covariance) for covariance in covariances]
    spec["prior"] = {"f": make_gaussian(mean="mu", std="auto"), "mu": make_gaussian(mean=3000, std=30)}
    result = workspace.solve(spec | {"data": SCHOOL_EFFECTS + 3000, "estimator": {"type": "MAP", "method": "dense"}})
    assert result.summary["log_evidence"] == pytest.approx(max(log_evidences), abs=1e-3)


@pytest.mark.parametrize("seed", range(2))
def test_kriging_of_ten_points_in_random_units(workspace, seed):
    rng = np.random.default_rng(seed)
    size = 20
    unit = 10 ** rng.uniform(-6, 6)
    indices = rng.choice(size, 10, replace=False)
    data = unit * (np.sin(indices / rng.uniform(1, 4)) + 0.2 * rng.normal(size=10))
    spec = {"data": data, "forward": {"type": "matrix", "matrix": np.eye(size)[indices]}, "noise": AUTO}
    spec |= {"prior": AUTO | {"kernel": {"type": "matern", "nu": 1.5, "length": "auto"}}, "estimator": "CM"}
    result = workspace.solve(spec)
    points = build_grid_points((size,))
    kernels = [build_kernel_matrix(points, "matern", length, 1.5) for length in build_log_midpoints(1, size, 12)]
    uncorrected = workspace.solve(spec | {"estimator": {"type": "MAP", "interval": "gaussian"}}, exit_code=None)
    noise_stds = build_log_midpoints(MIN_NOISE_FRACTION * uncorrected.summary["tuned"]["noise.std"], 5 * unit, 24)
    prior_stds = unit * build_log_midpoints(0.003, 100, 32)
    build_kernel_mixture(data, indices, kernels, noise_stds, prior_stds).assert_describes(result, "f_CM", 0.025)


@pytest.mark.parametrize("method", ["auto", "gauss_newton"])
def test_tuned_noise_attains_a_supremum_at_zero(workspace, method):
    size = 12
    data = np.sin(np.arange(size) / 3)
    covariance = build_kernel_matrix(build_grid_points((size,)), "exponential", 5)
    spec = {"data": data, "forward": "identity", "noise": AUTO}
    spec["prior"] = make_gaussian(std=1, kernel={"type": "exponential", "length": 5})
    result = workspace.solve(spec | {"estimator": {"type": "MAP", "method": method, "spread": False}})
    data_covariance = covariance + result.summary["tuned"]["noise.std"] ** 2 * np.eye(size)
    log_evidence = stats.multivariate_normal.logpdf(data, cov=data_covariance)
    assert log_evidence == pytest.approx(stats.multivariate_normal.logpdf(data, cov=covariance), abs=0.01)
    assert result["f_MAP"] == pytest.approx(covariance @ np.linalg.solve(data_covariance, data), abs=1e-5)
    assert "noise.std from 0" in result.notes
    if method == "auto":
        assert result.summary["log_evidence"] == pytest.approx(log_evidence)


@pytest.mark.parametrize("is_coarse", [False, True])
def test_tuned_length_is_the_global_maximum(workspace, monkeypatch, is_coarse):
    if is_coarse:
        monkeypatch.setattr(scans, "_MAX_FINE_SCAN_NS", 0)
    data = build_ripple(0.35, 0.04, 70)
    prior = make_gaussian(std=1, kernel={"type": "squared_exponential", "length": "auto"})
    spec = {"data": data, "forward": "identity", "noise": AUTO, "prior": prior}
    result = workspace.solve(spec | {"estimator": {"type": "MAP", "spread": False}})
    kernels = build_squared_exponentials(70, build_log_midpoints(1, 70, 30))
    mixture = build_kernel_mixture(data, np.arange(70), kernels, build_log_midpoints(0.01, 1, 30), [1.0])
    assert result.summary["log_evidence"] > mixture.log_weights.max() - 35 * np.log(2 * np.pi)
    assert result.summary["tuned"]["prior.kernel.length"] < 4


def test_separate_modes_of_an_unknown_length_are_weighed(workspace):
    size = 60
    data = build_ripple(0.15, 0.04, size)
    lengths = build_log_midpoints(1, 60, 110)
    field_prior = make_gaussian(std=1, kernel={"type": "squared_exponential", "length": "length"})
    spec = {"data": data, "unknowns": {"f": {"shape": size}, "length": {}}, "forward": "identity", "noise": AUTO}
    spec["prior"] = {"f": field_prior, "length": {"type": "lognormal", "log_mean": 2, "log_std": 1}}
    result = workspace.solve(spec | {"estimator": "CM"})
    kernels = build_squared_exponentials(size, lengths)
    mixture = build_kernel_mixture(data, np.arange(size), kernels, build_log_midpoints(0.01, 1, 50), [1.0])
    node_lengths = np.repeat(lengths, 50)
    mixture = mixture._replace(log_weights=mixture.log_weights - (np.log(node_lengths) - 2) ** 2 / 2)
    weights = special.softmax(mixture.log_weights)
    assert 0.1 < weights[node_lengths < 5].sum() < 0.9
    assert result["length_CM"] == pytest.approx(weights @ node_lengths, rel=0.02)
    mixture.assert_describes(result, "f_CM", 0.02)


def test_four_group_stds_are_integrated(workspace):
    """The groups are independent, so each has its own one-dimensional quadrature."""
    names = ["a", "b", "c", "d"]
    data = np.random.default_rng(0).normal(size=(4, 6)) * np.array([[0.7], [1], [2], [5]])
    spec = {"data": data.ravel(), "unknowns": {name: {"shape": 6} for name in names}, "noise": make_gaussian(std=1)}
    spec |= {"forward": make_formula_model("concatenate([a, b, c, d])"), "prior": dict.fromkeys(names, AUTO)}
    result = workspace.solve(spec | {"estimator": "CM"})
    for name, row in zip(names, data, strict=True):
        build_group_mixture(row).assert_describes(result, f"{name}_CM", 0.05)


@pytest.mark.parametrize(
    ("size", "jump", "method", "interval"),
    [(150, 0, "cg", "quadrature"), (4000, 0, "transform", "gaussian"), (4000, 150, "transform", "quadrature")],
    ids=["sigma points", "skipped", "only the mean is sensitive"],
)
def test_precise_scales_need_few_solves(workspace, size, jump, method, interval):
    rng = np.random.default_rng(0)
    truth = np.cumsum(rng.normal(size=size)) + jump * (np.arange(size) > size / 2)
    data = ndimage.gaussian_filter1d(truth, 1.5) + 0.3 * rng.normal(size=size)
    spec = {"data": data, "forward": {"type": "convolution", "psf": make_gaussian(std=1.5)}, "noise": AUTO}
    spec |= {
        "prior": {"type": "smoothness", "std": "auto"},
        "derived": {"middle": f"f[{size // 2 - 3}:{size // 2 + 3}]"},
    }
    result = workspace.solve(spec | {"estimator": {"type": "CM", "method": method, "covariance": False}})
    assert result.diagnostics["interval"] == interval

    # The cosine transform diagonalises the blur and the differences.
    impulse = np.arange(size) == 0
    gains = fft.dct(ndimage.gaussian_filter1d(1.0 * impulse, 1.5)) / fft.dct(1.0 * impulse)
    roughnesses = (2 * np.sin(np.pi * np.arange(size) / size / 2)) ** 2
    rows = fft.dct(1.0 * (np.arange(size) == size // 2 + np.arange(-3, 3)[:, None]), norm="ortho")
    factors = np.exp(np.linspace(-9, 9, 15) / np.sqrt(size))
    grids = np.meshgrid(*(factors * result.summary["tuned"][key] for key in ("noise.std", "prior.std")))
    noise_stds, step_stds = (grid.reshape(-1, 1) for grid in grids)
    precisions = gains**2 / noise_stds**2 + roughnesses / step_stds**2
    coefficients = fft.dct(data, norm="ortho")
    means = gains * coefficients / noise_stds**2 / precisions
    misfits = (coefficients - gains * means) ** 2 / noise_stds**2 + roughnesses * means**2 / step_stds**2
    log_normalisers = -size * np.log(noise_stds) - (size - 2) * np.log(step_stds)
    log_weights = log_normalisers[:, 0] - (misfits + np.log(precisions)).sum(axis=1) / 2
    Mixture(log_weights, means @ rows.T, 1 / precisions @ rows.T**2).assert_describes(result, "middle_CM", 0.01)
