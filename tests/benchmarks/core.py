"""Benchmarks of start-up, dense linear algebra and sampling in two dimensions."""

import subprocess
import sys

import numpy as np
from scipy import ndimage

from benchmarks.measure import (
    BAYES,
    Comparison,
    build_script_command,
    compute_peer_ess,
    load_diagnostics,
    load_estimates,
    load_peer_result,
    make_gaussian,
    measure_commands,
    prepare_solve,
    save_arrays,
)


def build_linear_spec(noise_std):
    """Return a linear-Gaussian spec that reads K.npy, g.npy and prior.npy."""
    return {
        "data": "g.npy",
        "forward": {"type": "matrix", "matrix": "K.npy"},
        "noise": make_gaussian(std=noise_std),
        "prior": make_gaussian(mean=0.2, covariance="prior.npy"),
        "estimator": "MAP",
    }


def build_exponential_covariance(size, length):
    """Return the covariance matrix of an exponential kernel on a line."""
    return 0.7 * np.exp(-abs(np.arange(size)[:, None] - np.arange(size)) / length)


def assert_map_estimates_agree(directory):
    """Assert that bayescli and the peer have the same MAP estimate and std."""
    estimates = load_estimates(directory)
    peer_result = load_peer_result(directory)
    np.testing.assert_allclose(estimates["f_MAP"], peer_result["mean"], atol=1e-6 * peer_result["std"].min(), rtol=0)
    np.testing.assert_allclose(estimates["f_MAP_std"], peer_result["std"], rtol=1e-6)


def benchmark_startup(directory):
    """Compare `bayes --help` with the import of the two main dependencies, which it must avoid."""
    process = subprocess.run([sys.executable, "-X", "importtime", BAYES, "--help"], capture_output=True, text=True)
    assert "click" in process.stderr
    assert "numpy" not in process.stderr
    assert "pydantic" not in process.stderr
    costs = measure_commands(directory, [BAYES, "--help"], [sys.executable, "-c", "import numpy, pydantic"], repeats=9)
    yield Comparison("`bayes --help`", "importing NumPy and Pydantic", *costs, min_speedup=1, note="imports neither")


def prepare_small_deconvolution(directory):
    """Save the arrays of a deconvolution of 128 elements, and return its spec."""
    matrix = ndimage.gaussian_filter1d(np.eye(128), 3, axis=0)
    data = matrix @ np.sin(np.arange(128) / 9) + 0.02 * np.random.default_rng(1).normal(size=128)
    save_arrays(directory, K=matrix, g=data, prior=build_exponential_covariance(128, 15))
    return build_linear_spec(0.02)


def benchmark_small_map(directory):
    """Compare a small deconvolution with CUQIpy."""
    command = prepare_solve(directory, prepare_small_deconvolution(directory))
    costs = measure_commands(directory, command, build_script_command("cuqipy_map", 0.02, peer="cuqipy"), repeats=9)
    assert_map_estimates_agree(directory)
    yield Comparison("MAP with the std, 128 unknowns", "CUQIpy", *costs, min_speedup=3)


def benchmark_dense_map(directory):
    """Compare a large dense problem with direct calls of LAPACK."""
    rng = np.random.default_rng(2)
    matrix = rng.normal(size=(6000, 4000))
    covariance = build_exponential_covariance(4000, 50)
    data = matrix @ np.sin(np.arange(4000) / 90) + 0.5 * rng.normal(size=6000)
    save_arrays(directory, K=matrix, g=data, prior=covariance)
    command = prepare_solve(directory, build_linear_spec(0.5))
    costs = measure_commands(directory, command, build_script_command("lapack", 0.5))
    assert_map_estimates_agree(directory)
    yield Comparison(
        "MAP with the std, dense 6,000 x 4,000 matrix, full prior covariance",
        "direct LAPACK calls",
        *costs,
        min_speedup=1 / 1.3,
        max_megabytes=3 * (matrix.nbytes + covariance.nbytes) / 1e6,
    )


def benchmark_two_dimensional(directory):
    """Compare sampling of a curved two-dimensional density with nutpie."""
    target_ess = 200_000
    pilot_draw_count = 50_000
    spec = {
        "unknowns": {"f": {"shape": 2}},
        "prior": {"type": "energy", "energy": "10 * (f[0]**2 - f[1])**2 + (f[1] - 1/4)**4"},
        "estimator": {"type": "CM", "ess": target_ess},
    }

    def build_peer_command(draw_count):
        return build_script_command("nutpie_two_dimensional", draw_count, peer="pymc")

    # Neither the pilot run that determines the peer's draw count nor the computation of its ESS is timed.
    measure_commands(directory, build_peer_command(pilot_draw_count), repeats=1)
    draw_count = int(pilot_draw_count * target_ess / compute_peer_ess(directory).min())
    costs = measure_commands(directory, prepare_solve(directory, spec), build_peer_command(draw_count), repeats=3)
    expected_mean = np.array([0, 0.38582])
    expected_std = np.array([0.637, 0.40738])
    for mean in (load_estimates(directory)["f_CM"], load_peer_result(directory)["draws"].mean(axis=(0, 1))):
        assert np.all(abs(mean - expected_mean) < 5 * expected_std / target_ess**0.5)
    note = f"ESS {load_diagnostics(directory)['ess_min']:,.0f} and {compute_peer_ess(directory).min():,.0f}"
    yield Comparison("CM of a two-dimensional density, ESS 200,000", "nutpie", *costs, min_speedup=10, note=note)


BENCHMARKS = {
    "startup": benchmark_startup,
    "small": benchmark_small_map,
    "dense": benchmark_dense_map,
    "curved": benchmark_two_dimensional,
}
