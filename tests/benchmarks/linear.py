"""Benchmarks of linear-Gaussian imaging problems."""

import numpy as np
from scipy import ndimage, signal, sparse

from benchmarks.measure import (
    Comparison,
    ProcessCost,
    build_script_command,
    compute_peer_ess,
    estimate_cost_of_draws,
    load_estimates,
    load_peer_result,
    load_posterior_moments,
    make_blur,
    make_gaussian,
    measure_command,
    measure_commands,
    prepare_solve,
    save_arrays,
)

# The number of independent draws that gives a standard deviation with a relative error of 2%.
DRAW_COUNT = 1250


def build_phantom(row_count, column_count):
    """Return a piecewise smooth test image."""
    y, x = np.meshgrid(np.linspace(-1, 1, row_count), np.linspace(-1, 1, column_count), indexing="ij")
    return (x**2 / 0.7 + y**2 / 0.5 < 1) * (0.6 + 0.2 * np.sin(7 * x)) + 0.4 * (abs(x - 0.2) + abs(y + 0.1) < 0.25)


def build_smoothness_spec(forward, noise_std, prior_std, boundary="free"):
    """Return a spec for the CM estimate from g.npy under a smoothness prior."""
    return {
        "data": "g.npy",
        "forward": forward,
        "noise": make_gaussian(std=noise_std),
        "prior": {"type": "smoothness", "std": prior_std, "boundary": boundary},
        "estimator": "CM",
    }


def find_min_iterations(directory, build_command, is_accurate, max_iterations=1000):
    """Return the smallest iteration count, to within 20%, at which the peer is accurate. This search is not timed."""
    insufficient_count = 8
    sufficient_count = max_iterations
    while sufficient_count > 1.2 * insufficient_count:
        trial_count = round((insufficient_count * sufficient_count) ** 0.5)
        measure_command(directory, build_command(trial_count))
        if is_accurate(load_estimates(directory), load_peer_result(directory)):
            sufficient_count = trial_count
        else:
            insufficient_count = trial_count
    assert sufficient_count < max_iterations, "The peer does not converge to the result of bayescli."
    return sufficient_count


def is_mean_accurate(estimates, peer_result):
    """Return whether the peer's mean is within 1% of the posterior std of that of bayescli."""
    return np.all(abs(estimates["f_CM"].ravel() - peer_result["mean"]) < 0.01 * estimates["f_CM_std"].ravel())


def find_iterations_per_draw(directory, build_command):
    """Return the iteration count at which a draw has an rms error of 5% of the std, above that of bayescli."""
    measure_command(directory, build_command(1500))
    converged_draw = load_peer_result(directory)["draw"]

    def is_draw_accurate(estimates, peer_result):
        return np.mean(((peer_result["draw"] - converged_draw) / estimates["f_CM_std"].ravel()) ** 2) < 0.05**2

    return find_min_iterations(directory, build_command, is_draw_accurate)


def prepare_deblurring(directory, shape):
    """Write a Gaussian deblurring problem of this `shape`, and return the command that solves it."""
    noise = 0.01 * np.random.default_rng(3).standard_normal(shape)
    save_arrays(directory, g=ndimage.gaussian_filter(build_phantom(*shape), 2.5) + noise)
    return prepare_solve(directory, build_smoothness_spec(make_blur(2.5), 0.01, 0.1))


def benchmark_deblurring(directory):
    """Compare Gaussian deblurring with conjugate gradients in PyLops."""

    def build_peer_command(iteration_count):
        return build_script_command("pylops_image", "blur", 0.01, 0.1, iteration_count, 0, 0, peer="pylops")

    command = prepare_deblurring(directory, (1003, 1097))
    measure_command(directory, command)
    iteration_count = find_min_iterations(directory, build_peer_command, is_mean_accurate, 100)
    costs = measure_commands(directory, command, build_peer_command(iteration_count), repeats=3)
    yield Comparison(
        "Gaussian deblurring, 1,003 x 1,097, mean and exact std",
        "PyLops, mean only",
        *costs,
        min_speedup=5,
        max_megabytes=400,
    )


def benchmark_large_deblurring(directory):
    """Compare the cost for 2**24 pixels with an n log n extrapolation from 2**20 pixels."""
    (small_cost,) = measure_commands(directory, prepare_deblurring(directory, (1024, 1024)), repeats=3)
    (cost,) = measure_commands(directory, prepare_deblurring(directory, (4096, 4096)), repeats=3)
    extrapolated = ProcessCost(small_cost.seconds * 16 * 24 / 20, 16 * small_cost.megabytes)
    yield Comparison(
        "Gaussian deblurring, 4,096², mean and exact std",
        "n log n from 1,024²",
        cost,
        extrapolated,
        min_speedup=1,
        max_megabytes=4000,
    )


def compare_with_perturbed_solves(directory, problem, peer_operator, forward, noise_std, prior_std):
    """Return the comparison with PyLops, which estimates the std from solves with perturbed right-hand sides."""

    def build_peer_command(mean_iterations, draw_iterations, draw_count):
        counts = (mean_iterations, draw_iterations, draw_count)
        return build_script_command("pylops_image", peer_operator, noise_std, prior_std, *counts, peer="pylops")

    command = prepare_solve(directory, build_smoothness_spec(forward, noise_std, prior_std))
    (cost,) = measure_commands(directory, command, repeats=1)
    mean_iterations = find_min_iterations(directory, lambda count: build_peer_command(count, 0, 0), is_mean_accurate)
    draw_iterations = find_iterations_per_draw(directory, lambda count: build_peer_command(1, count, 1))
    peer_cost = estimate_cost_of_draws(
        directory, lambda count: build_peer_command(mean_iterations, draw_iterations, count), (0, 10), DRAW_COUNT
    )
    note = f"{draw_iterations} iterations per draw"
    return Comparison(
        problem, "PyLops, perturbed solves", cost, peer_cost, min_speedup=2, max_megabytes=1000, note=note
    )


def benchmark_motion_blur(directory):
    """Compare deblurring with a non-separable point spread function with PyLops."""
    rng = np.random.default_rng(4)
    path = np.cumsum(np.cumsum(rng.normal(size=(300, 2)), axis=0), axis=0)
    pixels = np.rint(14 * (path - path.min(axis=0)) / np.ptp(path, axis=0)).astype(int)
    psf = np.zeros((15, 15))
    np.add.at(psf, tuple(pixels.T), 1 / 300)
    blurred = signal.fftconvolve(build_phantom(512, 512), psf, "valid")
    save_arrays(directory, psf=psf, g=blurred + 0.01 * rng.standard_normal(blurred.shape))
    forward = {"type": "convolution", "psf": "psf.npy", "boundary": "valid"}
    problem = "motion deblurring, `valid` boundary, 512², mean and std"
    yield compare_with_perturbed_solves(directory, problem, "motion_blur", forward, 0.01, 0.1)


def benchmark_inpainting(directory):
    """Compare inpainting with PyLops."""
    rng = np.random.default_rng(5)
    image = build_phantom(512, 512) + 0.05 * rng.standard_normal((512, 512))
    save_arrays(directory, g=np.where(rng.random(image.shape) < 0.2, image, np.nan))
    problem = "inpainting from 20% of 512² pixels, mean and std"
    yield compare_with_perturbed_solves(directory, problem, "inpainting", "identity", 0.05, 0.15)


def benchmark_tomography(directory):
    """Compare sparse-angle CT with the LinearRTO sampler of CUQIpy."""
    from bayescli.forward.radon import build_projection

    angles = np.arange(30) * 6.0
    with np.errstate(all="ignore"):
        matrix = build_projection((128, 128), np.ones(2), angles, 182, 1.0).to_sparse()
    sparse.save_npz(directory / "K.npz", matrix, compressed=False)
    sinogram = matrix @ build_phantom(128, 128).ravel() + 0.3 * np.random.default_rng(6).normal(size=matrix.shape[0])
    save_arrays(directory, g=sinogram.reshape(angles.size, -1))
    spec = build_smoothness_spec({"type": "radon", "angles": angles.tolist()}, 0.3, 0.1, "zero")
    spec["unknowns"] = {"f": {"shape": [128, 128]}}
    (cost,) = measure_commands(directory, prepare_solve(directory, spec), repeats=3)

    def build_peer_command(iteration_count, draw_count=3):
        return build_script_command("cuqipy_rto", 0.3, 0.1, iteration_count, draw_count, peer="cuqipy")

    iteration_count = find_iterations_per_draw(directory, build_peer_command)
    peer_cost = estimate_cost_of_draws(
        directory, lambda count: build_peer_command(iteration_count, count), (1, 31), DRAW_COUNT
    )
    mean, std = load_posterior_moments(directory, ["f"])
    assert 0.8 < 31 * np.mean(((load_peer_result(directory)["mean"] - mean) / std) ** 2) < 1.25
    note = f"{iteration_count} iterations per draw"
    yield Comparison(
        "CT, 128², 30 angles, mean and std",
        "CUQIpy, LinearRTO",
        cost,
        peer_cost,
        min_speedup=10,
        max_megabytes=2000,
        note=note,
    )


def benchmark_hyperparameters(directory):
    """Compare sampling of a signal and two precisions with the Gibbs sampler of CUQIpy."""
    target_ess = 2000
    pilot_draw_count = 4000
    matrix = ndimage.gaussian_filter1d(np.eye(128), 3, axis=0)
    data = matrix @ build_phantom(3, 128)[1] + 0.02 * np.random.default_rng(7).normal(size=128)
    save_arrays(directory, K=matrix, g=data)
    hyperprior = {"type": "gamma", "shape": 1, "rate": 1e-4}
    spec = {
        "unknowns": {"f": {"shape": 128}, "prior_precision": {}, "noise_precision": {}},
        "data": "g.npy",
        "forward": {"type": "matrix", "matrix": "K.npy"},
        "noise": make_gaussian(std={"formula": "noise_precision**-0.5"}),
        "prior": {
            "f": {"type": "smoothness", "std": {"formula": "prior_precision**-0.5"}, "boundary": "zero"},
            "prior_precision": hyperprior,
            "noise_precision": hyperprior,
        },
        "estimator": {"type": "MCMC", "ess": target_ess},
    }
    (cost,) = measure_commands(directory, prepare_solve(directory, spec))

    def build_peer_command(draw_count):
        return build_script_command("cuqipy_gibbs", 20, draw_count, peer="cuqipy")

    measure_command(directory, build_peer_command(pilot_draw_count))
    pilot_ess = compute_peer_ess(directory).min()
    mean, std = load_posterior_moments(directory, spec["unknowns"])
    assert np.all(abs(load_peer_result(directory)["draws"][0].mean(axis=0) - mean) < 5 * std / pilot_ess**0.5)
    required_count = pilot_draw_count * target_ess / pilot_ess
    peer_cost = estimate_cost_of_draws(directory, build_peer_command, (1, 1000), required_count)
    yield Comparison(
        "unknown noise and prior scales, 128 elements, ESS 2,000", "CUQIpy, Gibbs", cost, peer_cost, min_speedup=30
    )


BENCHMARKS = {
    "blur": benchmark_deblurring,
    "large_blur": benchmark_large_deblurring,
    "tomography": benchmark_tomography,
    "hyperparameters": benchmark_hyperparameters,
    "motion_blur": benchmark_motion_blur,
    "inpainting": benchmark_inpainting,
}
