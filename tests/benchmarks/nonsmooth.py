"""Benchmarks of total variation, non-negativity and Poisson noise."""

import numpy as np
from scipy import ndimage

from benchmarks.measure import (
    Comparison,
    build_script_command,
    estimate_cost_of_ess,
    load_diagnostics,
    load_peer_result,
    make_blur,
    make_gaussian,
    measure_command,
    measure_commands,
    prepare_solve,
    save_arrays,
)

# The standard deviation of the point spread function in pixels. The peer scripts use the same value.
BLUR_STD = 2


def build_phantom(row_count, column_count):
    """Return a piecewise constant test image."""
    y, x = np.mgrid[-1 : 1 : row_count * 1j, -1 : 1 : column_count * 1j]
    large_disc = x**2 + y**2 < 0.7
    small_disc = (x + 0.3) ** 2 + (y - 0.1) ** 2 < 0.05
    rectangle = (abs(x - 0.35) < 0.15) & (abs(y + 0.1) < 0.4)
    return 0.5 * large_disc + 0.5 * small_disc - 0.3 * rectangle


def build_deblurring_spec(noise, prior, estimator, **unknown_settings):
    """Return a spec that deblurs g.npy."""
    spec = {"data": "g.npy", "forward": make_blur(BLUR_STD), "noise": noise, "prior": prior, "estimator": estimator}
    if unknown_settings:
        spec["unknowns"] = {"f": unknown_settings}
    return spec


def make_total_variation(scale):
    """Return the block of a total variation prior."""
    return {"type": "total_variation", "scale": scale}


def compare_with_primal_dual(directory, noise_type, shapes, prepare_problem):
    """Return the costs of bayescli and PyProximal for the last of two `shapes`.

    Without being timed, the peer tunes its step sizes on the first shape and its iteration count on the second.
    """

    def build_peer_command(*arguments):
        return build_script_command("pyproximal_variation", noise_type, *arguments, peer="pylops")

    peer_settings = []
    for shape in shapes:
        command = prepare_solve(directory, prepare_problem(shape))
        measure_command(directory, command)
        diagnostics = load_diagnostics(directory)
        target_objective = diagnostics["objective"] * (1 - diagnostics["gap"]) * (1 + 1e-4)
        measure_command(directory, build_peer_command("tune", target_objective, *peer_settings[:2]))
        peer_settings = load_peer_result(directory)["best"].tolist()
    (cost,) = measure_commands(directory, command, repeats=3)
    return cost, measure_command(directory, build_peer_command("run", 0, *peer_settings))


def benchmark_total_variation_map(directory):
    """Compare total variation deblurring with PyProximal."""

    def prepare_problem(shape):
        blurred = ndimage.gaussian_filter(build_phantom(*shape), BLUR_STD)
        save_arrays(directory, g=blurred + 0.01 * np.random.default_rng(1).normal(size=shape))
        return build_deblurring_spec(make_gaussian(std=0.01), make_total_variation(0.05), "MAP")

    costs = compare_with_primal_dual(directory, "gaussian", [(100, 104), (500, 520)], prepare_problem)
    yield Comparison(
        "total variation deblurring, 500 x 520, MAP", "PyProximal", *costs, min_speedup=4, max_megabytes=400
    )


def benchmark_poisson_map(directory):
    """Compare non-negative total variation deblurring of counts with PyProximal."""

    def prepare_problem(shape):
        rates = ndimage.gaussian_filter(30 * build_phantom(*shape), BLUR_STD) + 0.5
        save_arrays(directory, g=np.random.default_rng(2).poisson(rates).astype(float))
        noise = {"type": "poisson", "background": 0.5}
        return build_deblurring_spec(noise, make_total_variation(10), "MAP", shape=list(shape), lower=0)

    costs = compare_with_primal_dual(directory, "poisson", [(64, 64), (256, 256)], prepare_problem)
    yield Comparison("total variation deblurring of Poisson counts, 256², MAP", "PyProximal", *costs, min_speedup=2)


def save_blurred_signal(directory, signal, noise_std):
    """Save a blur matrix as K.npy, and its noisy product with `signal` as g.npy."""
    matrix = ndimage.gaussian_filter1d(np.eye(len(signal)), BLUR_STD, axis=0)
    save_arrays(directory, K=matrix, g=matrix @ signal + noise_std * np.random.default_rng(4).normal(size=len(signal)))


def benchmark_total_variation_signal(directory):
    """Compare sampling of a signal under a total variation prior with nutpie."""

    def build_peer_command(draw_count):
        return build_script_command("nutpie_models", "total_variation", draw_count, "f", peer="pymc")

    save_blurred_signal(directory, build_phantom(128, 128)[70], 0.01)
    spec = build_deblurring_spec(make_gaussian(std=0.01), make_total_variation(0.03), {"type": "CM", "ess": 5000})
    (cost,) = measure_commands(directory, prepare_solve(directory, spec), repeats=3)
    # This run fills the peer's compilation cache.
    measure_command(directory, build_peer_command(10))
    peer_cost = estimate_cost_of_ess(directory, build_peer_command, (100, 2500), 5000, ["f"])
    yield Comparison("total variation, 128 elements, CM to ESS 5,000", "nutpie", cost, peer_cost, min_speedup=4)


def benchmark_total_variation_image(directory):
    """Compare sampling of an image under a total variation prior with NumPyro."""

    def build_peer_command(draw_count):
        return build_script_command("numpyro_models", "image", draw_count, "f", peer="numpyro")

    matrix = ndimage.gaussian_filter1d(np.eye(64), BLUR_STD, axis=0)
    data = matrix @ build_phantom(64, 64) @ matrix.T + 0.02 * np.random.default_rng(5).normal(size=(64, 64))
    save_arrays(directory, K=matrix, g=data)
    spec = build_deblurring_spec(make_gaussian(std=0.02), make_total_variation(0.1), {"type": "CM", "ess": 1000})
    cost = measure_command(directory, prepare_solve(directory, spec))
    peer_cost = estimate_cost_of_ess(directory, build_peer_command, (10, 250), 1000, ["f"])
    yield Comparison(
        "total variation, 64², CM to ESS 1,000", "NumPyro", cost, peer_cost, min_speedup=5, max_megabytes=500
    )


def benchmark_sparse_signal(directory):
    """Compare sampling of a non-negative sparse signal with NumPyro."""

    def build_peer_command(draw_count):
        return build_script_command("numpyro_models", "sparse_signal", draw_count, "f", peer="numpyro")

    rng = np.random.default_rng(6)
    save_blurred_signal(directory, (rng.random(128) < 0.08) * rng.uniform(0.5, 2, 128), 0.01)
    prior = {"type": "laplace", "scale": 0.2}
    spec = build_deblurring_spec(make_gaussian(std=0.01), prior, {"type": "CM", "ess": 10_000}, shape=128, lower=0)
    (cost,) = measure_commands(directory, prepare_solve(directory, spec), repeats=3)
    peer_cost = estimate_cost_of_ess(directory, build_peer_command, (50, 1000), 10_000, ["f"])
    yield Comparison(
        "non-negative sparse signal, 128 elements, CM to ESS 10,000", "NumPyro", cost, peer_cost, min_speedup=10
    )


BENCHMARKS = {
    "total_variation_map": benchmark_total_variation_map,
    "poisson_map": benchmark_poisson_map,
    "total_variation_signal": benchmark_total_variation_signal,
    "total_variation_image": benchmark_total_variation_image,
    "sparse_signal": benchmark_sparse_signal,
}
