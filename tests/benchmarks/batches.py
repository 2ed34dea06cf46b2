"""Benchmarks of sweeps, `each` and worker processes."""

import numpy as np

from benchmarks.measure import (
    Comparison,
    ProcessCost,
    build_script_command,
    load_estimates,
    load_peer_result,
    make_blur,
    make_gaussian,
    measure_commands,
    prepare_solve,
    save_arrays,
)


def benchmark_sweep(directory):
    """Compare one sweep with a separate command for each of its problems."""
    save_arrays(directory, g=np.sin(6 * np.linspace(0, 1, 64)) + np.random.default_rng(0).normal(0, 0.05, 64))
    spec = {
        "data": "g.npy",
        "forward": make_blur(2),
        "noise": make_gaussian(std=0.05),
        "prior": {"type": "smoothness", "std": 0.1},
        "estimator": "MAP",
    }
    (single_cost,) = measure_commands(directory, prepare_solve(directory, spec, "single"))
    sweep = {
        "noise.std": np.linspace(0.03, 0.12, 10).round(2).tolist(),
        "prior.std": [step / 20 for step in range(1, 21)],
    }
    (cost,) = measure_commands(directory, prepare_solve(directory, spec | {"sweep": sweep}), repeats=3)
    np.testing.assert_array_equal(
        np.load(directory / "out/noise.std=0.05,prior.std=0.1/estimates.npz")["f_MAP"],
        np.load(directory / "single/estimates.npz")["f_MAP"],
    )
    peer_cost = ProcessCost(200 * single_cost.seconds, single_cost.megabytes)
    yield Comparison("sweep of 200 small problems", "200 separate commands", cost, peer_cost, min_speedup=20)


def prepare_curve_fits(directory):
    """Save the data of 10,000 decay curves, and return the spec that fits them by ML."""
    rng = np.random.default_rng(0)
    times = np.linspace(0, 5, 50)
    amplitudes, rates, offsets = rng.uniform([1, 0.5, -0.5], [5, 2, 0.5], (10_000, 3)).T[..., None]
    save_arrays(directory, t=times, g=rng.normal(amplitudes * np.exp(-rates * times) + offsets, 0.05))
    return {
        "inputs": {"t": "t.npy"},
        "unknowns": {"a": {"start": 1}, "k": {"start": 1}, "c": {"start": 1}},
        "data": "g.npy",
        "each": ["data"],
        "forward": {"type": "formula", "formula": "a * exp(-k * t) + c"},
        "noise": make_gaussian(std=0.05),
        "estimator": "ML",
    }


def benchmark_curve_fits(directory):
    """Compare many fits under `each` with a loop over SciPy's curve_fit."""
    command = prepare_solve(directory, prepare_curve_fits(directory))
    costs = measure_commands(directory, command, build_script_command("curve_fits"), repeats=3)
    estimates = load_estimates(directory)
    peer_result = load_peer_result(directory)
    assert np.all(abs(estimates["k_ML"] - peer_result["means"][:, 1]) < 0.01 * estimates["k_ML_std"])
    np.testing.assert_allclose(estimates["k_ML_std"], peer_result["stds"][:, 1], rtol=0.01)
    yield Comparison("10,000 curve fits of 3 unknowns, with `each`", "a loop over curve_fit", *costs, min_speedup=5)


def benchmark_parallel_runs(directory):
    """Compare two workers with one, on a sweep of four MCMC runs."""
    save_arrays(directory, g=(np.linspace(0, 1, 128) > 0.4) + np.random.default_rng(0).normal(0, 0.05, 128))
    spec = {
        "data": "g.npy",
        "forward": "identity",
        "noise": make_gaussian(std=0.05),
        "prior": {"type": "total_variation", "scale": 0.05},
        "estimator": {"type": "CM", "chains": 4, "draws": 60_000},
        "sweep": {"seed": [1, 2, 3, 4]},
    }
    commands = [[*prepare_solve(directory, spec, f"out{count}"), "--jobs", count] for count in (2, 1)]
    costs = measure_commands(directory, *commands, repeats=1)
    means = [np.load(directory / f"out{count}/seed=3/estimates.npz")["f_CM"] for count in (1, 2)]
    np.testing.assert_array_equal(*means)
    yield Comparison("sweep of four long MCMC runs, `--jobs 2`", "`--jobs 1`", *costs, min_speedup=1.8)


BENCHMARKS = {"sweep": benchmark_sweep, "fits": benchmark_curve_fits, "parallel_runs": benchmark_parallel_runs}
