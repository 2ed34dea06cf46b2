"""Benchmarks of MCMC to a specified effective sample size (ESS), with default settings."""

import numpy as np

from benchmarks.measure import (
    Comparison,
    build_script_command,
    compute_peer_ess,
    extrapolate_cost,
    load_peer_result,
    load_posterior_moments,
    make_gaussian,
    measure_command,
    measure_commands,
    prepare_solve,
    save_arrays,
)

PILOT_DRAW_COUNT = 2000
LOW_ESS = 4000
HIGH_ESS = 100_000
# The cost of a peer at HIGH_ESS is extrapolated from runs to LOW_ESS and to this ESS.
INTERMEDIATE_ESS = 36_000
# The virtual environment of each peer library.
PEER_ENVIRONMENTS = {"nutpie": "pymc", "NumPyro": "numpyro"}
SLOW_MODEL_SOURCE = """\
import time

def predict(f):
    end_time = time.process_time() + 0.01
    while time.process_time() < end_time:
        pass
    return f + f**3 / 10
"""


def measure_peer(directory, model_name, library, unknown_names):
    """Return the costs of `library` by ESS, and assert that its mean agrees with that of bayescli."""

    def build_command(draw_count):
        script_name = f"{library.lower()}_models"
        return build_script_command(
            script_name, model_name, draw_count, *unknown_names, peer=PEER_ENVIRONMENTS[library]
        )

    measure_command(directory, build_command(PILOT_DRAW_COUNT))
    pilot_ess = compute_peer_ess(directory).min()
    mean, std = load_posterior_moments(directory, unknown_names)
    assert np.all(abs(load_peer_result(directory)["draws"].mean(axis=(0, 1)) - mean) < 6 * std / pilot_ess**0.5)
    ess_values = (LOW_ESS, INTERMEDIATE_ESS)
    costs = [measure_command(directory, build_command(int(PILOT_DRAW_COUNT * ess / pilot_ess))) for ess in ess_values]
    return {LOW_ESS: costs[0], HIGH_ESS: extrapolate_cost(costs, ess_values, HIGH_ESS)}


def compare_with_fastest_peer(directory, model_name, problem, spec):
    """Yield the comparison with the faster of nutpie and NumPyro, at `LOW_ESS` and at `HIGH_ESS`."""
    costs = {}
    for ess, repeats in ((LOW_ESS, 3), (HIGH_ESS, 1)):
        command = prepare_solve(directory, spec | {"data": "g.npy", "estimator": {"type": "MCMC", "ess": ess}})
        (costs[ess],) = measure_commands(directory, command, repeats=repeats)
    peer_costs = {
        library: measure_peer(directory, model_name, library, spec["unknowns"]) for library in PEER_ENVIRONMENTS
    }
    for ess, min_speedup in ((LOW_ESS, 5), (HIGH_ESS, 2)):
        _, library = min((costs_by_ess[ess].seconds, library) for library, costs_by_ess in peer_costs.items())
        yield Comparison(f"{problem}, ESS {ess:,}", library, costs[ess], peer_costs[library][ess], min_speedup)


def benchmark_eight_schools(directory):
    """Compare a hierarchical model on the data of Rubin (1981)."""
    effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    save_arrays(directory, g=effects, errors=np.array([15.0, 10, 16, 11, 9, 11, 10, 18]))
    spec = {
        "unknowns": {"theta": {"shape": 8}, "mu": {}, "tau": {}},
        "forward": {"type": "identity", "acts_on": "theta"},
        "noise": make_gaussian(std="errors.npy"),
        "prior": {
            "theta": make_gaussian(mean="mu", std="tau"),
            "mu": make_gaussian(std=5),
            "tau": {"type": "cauchy", "scale": 5},
        },
    }
    yield from compare_with_fastest_peer(directory, "schools", "eight schools hierarchical model", spec)


def benchmark_regression(directory):
    """Compare a linear regression with correlated predictors and an unknown noise level."""
    rng = np.random.default_rng(8)
    design_matrix = rng.normal(size=(300, 20)) + rng.normal(size=(300, 1))
    save_arrays(directory, X=design_matrix, g=design_matrix @ rng.normal(size=20) + 0.7 * rng.normal(size=300))
    spec = {
        "unknowns": {"b": {"shape": 20}, "sigma": {}},
        "forward": {"type": "matrix", "matrix": "X.npy"},
        "noise": make_gaussian(std="sigma"),
        "prior": {"b": make_gaussian(std=5), "sigma": make_gaussian(std=2)},
    }
    yield from compare_with_fastest_peer(
        directory, "regression", "regression, 20 coefficients and the noise level", spec
    )


def benchmark_log_gaussian_field(directory):
    """Compare a Matérn field that is observed through exp."""
    rng = np.random.default_rng(9)
    scaled_lags = 3**0.5 * abs(np.arange(100)[:, None] - np.arange(100)) / 10
    covariance = (1 + scaled_lags) * np.exp(-scaled_lags)
    data = np.exp(np.linalg.cholesky(covariance) @ rng.normal(size=100)) + 0.3 * rng.normal(size=100)
    save_arrays(directory, prior=covariance, g=data)
    spec = {
        "unknowns": {"f": {"shape": 100}},
        "forward": {"type": "formula", "formula": "exp(f)"},
        "noise": make_gaussian(std=0.3),
        "prior": make_gaussian(covariance="prior.npy"),
    }
    yield from compare_with_fastest_peer(directory, "field", "log-Gaussian field, 100 elements", spec)


def benchmark_workers(directory):
    """Compare two workers with one, on an expensive Python model."""
    (directory / "model.py").write_text(SLOW_MODEL_SOURCE)
    spec = {
        "unknowns": {"f": {"shape": 2}},
        "data": [1, 0.5],
        "forward": {"type": "python", "function": "model.py:predict"},
        "noise": make_gaussian(std=0.3),
        "prior": make_gaussian(std=1),
        "estimator": "CM",
    }
    command = prepare_solve(directory, spec)
    costs = [measure_command(directory, [*command, "--jobs", worker_count]) for worker_count in (2, 1)]
    yield Comparison("CM for a model of 10 ms per call, `--jobs 2`", "`--jobs 1`", *costs, min_speedup=1.8)


BENCHMARKS = {
    "schools": benchmark_eight_schools,
    "regression": benchmark_regression,
    "field": benchmark_log_gaussian_field,
    "workers": benchmark_workers,
}
