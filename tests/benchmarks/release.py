"""The cost of testing and correcting intervals, against the last release that did neither."""

import io
import subprocess
import sys
import tarfile

import numpy as np
from scipy import ndimage

from benchmarks.batches import prepare_curve_fits
from benchmarks.core import prepare_small_deconvolution
from benchmarks.measure import (
    BENCHMARK_DIRECTORY,
    Comparison,
    load_diagnostics,
    load_estimates,
    make_blur,
    make_gaussian,
    measure_commands,
    prepare_solve,
    save_arrays,
)

RELEASE_COMMIT = "3470369"
REPOSITORY_DIRECTORY = BENCHMARK_DIRECTORY.parents[1]
# The target for "no slower". The median of alternating runs of the same code varies by about this much.
MIN_EQUAL_SPEEDUP = 0.97
DECAY_PRIOR = {"a": make_gaussian(std=10), "k": {"type": "lognormal", "log_std": 1}, "c": make_gaussian(std=10)}


def extract_release(directory):
    """Extract the package of `RELEASE_COMMIT` from the repository into `directory`, unless it is there."""
    if not directory.exists():
        command = ["git", "archive", RELEASE_COMMIT, "bayescli"]
        process = subprocess.run(command, cwd=REPOSITORY_DIRECTORY, stdout=subprocess.PIPE, check=True)
        with tarfile.open(fileobj=io.BytesIO(process.stdout)) as archive:
            archive.extractall(directory)


def compare_with_release(directory, problem, spec, key, min_speedup, repeats):
    """Return the `Comparison` of both versions on `spec`, and assert that they agree on the estimate `key`."""
    release_directory = directory / "release"
    extract_release(release_directory)
    commands = []
    for source_directory, output_name in ((REPOSITORY_DIRECTORY, "out"), (release_directory, "released")):
        _, *arguments = prepare_solve(directory, spec, output_name)
        commands.append(["env", f"PYTHONPATH={source_directory}", sys.executable, "-m", "bayescli", *arguments])
    costs = measure_commands(directory, *commands, repeats=repeats)
    released = np.load(directory / "released" / "estimates.npz")
    assert np.all(abs(load_estimates(directory)[key] - released[key]) < 0.01 * released[f"{key}_std"])
    note = f"`interval` is {load_diagnostics(directory).get('interval')}"
    return Comparison(problem, f"release {RELEASE_COMMIT}", *costs, min_speedup=min_speedup, note=note)


def benchmark_linear_problems(directory):
    """Compare linear-Gaussian problems with specified scales, which need no correction."""
    spec = prepare_small_deconvolution(directory)
    yield compare_with_release(directory, "linear MAP, 128 unknowns", spec, "f_MAP", MIN_EQUAL_SPEEDUP, 21)
    rng = np.random.default_rng(0)
    save_arrays(directory, image=rng.normal(ndimage.gaussian_filter(rng.normal(size=(1024, 1024)), 4), 0.02))
    spec = {
        "data": "image.npy",
        "forward": make_blur(2),
        "noise": make_gaussian(std=0.02),
        "prior": {"type": "smoothness", "std": 0.05},
        "estimator": "CM",
    }
    yield compare_with_release(directory, "Gaussian blur, 1,024², CM", spec, "f_CM", MIN_EQUAL_SPEEDUP, 11)


def benchmark_nonlinear_map(directory):
    """Compare one decay curve whose Laplace approximation is accurate, and one whose intervals need a correction."""
    for label, data_count, noise_std in (("nearly Gaussian", 50, 0.05), ("skewed", 12, 0.3)):
        times = np.linspace(0, 5, data_count)
        spec = {
            "inputs": {"t": times.tolist()},
            "unknowns": {"a": {"start": 1}, "k": {"start": 1}, "c": {"start": 1}},
            "data": np.random.default_rng(0).normal(3 * np.exp(-times) + 0.2, noise_std).tolist(),
            "forward": {"type": "formula", "formula": "a * exp(-k * t) + c"},
            "noise": make_gaussian(std=noise_std),
            "prior": DECAY_PRIOR,
            "estimator": "MAP",
        }
        yield compare_with_release(directory, f"nonlinear MAP of 3 unknowns, {label}", spec, "k_MAP", 1 / 1.5, 11)


def benchmark_curve_fits(directory):
    """Compare 10,000 fits under `each`, by ML and by MAP."""
    spec = prepare_curve_fits(directory)
    for estimator, changes in (("ML", {}), ("MAP", {"prior": make_gaussian(std=10), "estimator": "MAP"})):
        problem = f"10,000 curve fits under `each`, {estimator}"
        yield compare_with_release(directory, problem, spec | changes, f"k_{estimator}", 1 / 2, 5)


BENCHMARKS = {
    "release_linear": benchmark_linear_problems,
    "release_nonlinear": benchmark_nonlinear_map,
    "release_each": benchmark_curve_fits,
}
