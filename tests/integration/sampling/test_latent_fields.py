"""The sweep for a latent Gaussian field with unknown hyperparameters, against independent references."""

import numpy as np
from scipy import special, stats
from support import make_formula_model, make_gaussian

POINTS = np.linspace(0, 10, 8)
SQUARED_DISTANCES = (POINTS[:, None] - POINTS) ** 2
FIELD_SPEC = {
    "unknowns": {"f": {"shape": POINTS.size}, "length": {}, "std": {}},
    "prior": {
        "f": make_gaussian(std="std", kernel={"type": "squared_exponential", "length": "length", "points": POINTS}),
        "length": {"type": "lognormal", "log_mean": 1.5, "log_std": 0.4},
        "std": {"type": "lognormal", "log_mean": 0, "log_std": 0.4},
    },
    "estimator": "CM",
}


def build_covariances(lengths, stds):
    return stds[:, None, None] ** 2 * np.exp(-SQUARED_DISTANCES / (2 * lengths[:, None, None] ** 2))


def assert_means_match(result, log_weights, values):
    """Compare the CM of each name in `values` with its weighted mean, whose own error must be negligible."""
    weights = special.softmax(log_weights)
    assert result.diagnostics["method"] == "gibbs"
    for name, value in values.items():
        assert np.all(abs(result[f"{name}_CM"] - weights @ value) < 5 * result[f"{name}_CM_mcse"]), name


def test_few_counts_match_importance_sampling_from_the_prior(workspace, rng):
    counts = np.array([0, 0, 1, 0, 2, 3, 1, 0])
    result = workspace.solve(FIELD_SPEC | {"data": counts, "forward": make_formula_model("exp(f)"), "noise": "poisson"})
    lengths, stds = np.exp(rng.normal([1.5, 0], 0.4, (100_000, 2))).T
    factors = np.linalg.cholesky(build_covariances(lengths, stds) + 1e-10 * np.eye(POINTS.size))
    fields = np.matvec(factors, rng.standard_normal((len(stds), POINTS.size)))
    log_likelihoods = fields @ counts - np.exp(fields).sum(axis=1)
    assert_means_match(result, log_likelihoods, {"f": fields, "length": lengths, "std": stds})


def test_precise_data_match_quadrature(workspace):
    """Student's t noise with so many degrees of freedom is Gaussian, but has no closed form in the program."""
    data = np.sin(POINTS / 3)
    noise_std = 1e-3
    unit = 1e-6
    spec = FIELD_SPEC | {
        "data": unit * data,
        "forward": make_formula_model("f"),
        "noise": {"type": "student_t", "dof": 1e6, "scale": unit * noise_std},
        "prior": FIELD_SPEC["prior"] | {"std": {"type": "lognormal", "log_mean": np.log(unit), "log_std": 0.4}},
    }
    result = workspace.solve(spec)
    log_lengths, log_stds = np.mgrid[0:3:150j, -2:2:60j].reshape(2, -1)
    covariances = build_covariances(np.exp(log_lengths), np.exp(log_stds)) + noise_std**2 * np.eye(POINTS.size)
    log_weights = -(np.linalg.slogdet(covariances)[1] + np.linalg.inv(covariances) @ data @ data) / 2
    log_weights += stats.norm(1.5, 0.4).logpdf(log_lengths) + stats.norm(0, 0.4).logpdf(log_stds)
    assert_means_match(result, log_weights, {"length": np.exp(log_lengths), "std": unit * np.exp(log_stds)})
