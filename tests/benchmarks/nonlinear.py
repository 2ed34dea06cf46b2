"""Benchmarks of an ODE model and of the coefficient of a PDE."""

import numpy as np
from scipy.integrate import odeint

from benchmarks.measure import (
    Comparison,
    ProcessCost,
    build_script_command,
    estimate_cost_of_ess,
    load_diagnostics,
    load_peer_result,
    make_gaussian,
    measure_command,
    measure_commands,
    prepare_solve,
    save_arrays,
    select_median,
)


def benchmark_predator_prey(directory):
    """Compare with emcee on Stan's Lotka-Volterra model of lynx and hare, with data simulated at its estimates."""

    def compute_rates(populations, time):
        hare, lynx = populations
        return [(0.55 - 0.028 * lynx) * hare, (0.024 * hare - 0.8) * lynx]

    def build_peer_command(step_count):
        return build_script_command("emcee_predator_prey", step_count, peer="emcee")

    times = np.arange(21.0)
    trajectory = odeint(compute_rates, [34, 5.9], times)
    save_arrays(directory, times=times, g=trajectory * np.random.default_rng(3).lognormal(0, 0.25, trajectory.shape))
    states = {
        "hare": {"rate": "(theta[0] - theta[1] * lynx) * hare", "initial": "z[0]"},
        "lynx": {"rate": "(theta[3] * hare - theta[2]) * lynx", "initial": "z[1]"},
    }
    spec = {
        "unknowns": {
            "theta": {"shape": 4, "lower": 0, "start": [0.6, 0.03, 0.8, 0.03]},
            "z": {"shape": 2, "start": [30, 4]},
            "sigma": {"shape": 2},
        },
        "data": "g.npy",
        "forward": {"type": "ode", "states": states, "times": "times.npy", "observe": ["hare", "lynx"]},
        "noise": {"type": "lognormal", "log_std": "sigma"},
        "prior": {
            "theta": make_gaussian(mean=[1, 0.05, 1, 0.05], std=[0.5, 0.05, 0.5, 0.05]),
            "z": {"type": "lognormal", "log_mean": 2.302585, "log_std": 1},
            "sigma": {"type": "lognormal", "log_mean": -1, "log_std": 1},
        },
        "estimator": {"type": "MCMC", "ess": 4000},
    }
    # The first run warms the caches.
    costs = [measure_command(directory, prepare_solve(directory, spec | {"seed": seed})) for seed in range(6)][1:]
    peer_cost = estimate_cost_of_ess(directory, build_peer_command, (100, 3000), 4000, spec["unknowns"])
    yield Comparison(
        "predator-prey ODE, 8 unknowns, ESS 4,000", "emcee", select_median(costs), peer_cost, min_speedup=15
    )


def benchmark_diffusion(directory):
    """Compare the estimation of a diffusion coefficient with forward solves, on two meshes."""
    coordinates = np.arange(1, 14) / 14
    points = np.dstack(np.meshgrid(coordinates, coordinates)).reshape(-1, 2)
    product_counts = []
    for size in (64, 128):
        centres = (np.arange(size) + 0.5) / size
        truth = np.sin(5 * centres[:, None]) * np.cos(4 * centres) + np.outer(centres, centres)
        save_arrays(directory, truth=truth, points=points)
        spec = {
            "unknowns": {"f": {"shape": [size, size], "extent": [0, 1]}},
            "truth": {"f": "truth.npy"},
            "data": "simulated",
            "forward": {"type": "diffusion", "coefficient": "exp(f)", "source": 10, "points": "points.npy"},
            "noise": make_gaussian(std=0.005),
            "prior": make_gaussian(std=1, kernel={"type": "matern", "nu": 1.5, "length": 0.2}),
            "estimator": {"type": "MAP", "spread": True},
        }
        (cost,) = measure_commands(directory, prepare_solve(directory, spec), repeats=3 if size == 64 else 1)
        diagnostics = load_diagnostics(directory)
        product_counts.append(diagnostics["inner_iterations"])
        megabytes = measure_command(directory, build_script_command("forward_solves")).megabytes
        yield Comparison(
            f"diffusion coefficient, {size}², MAP and std",
            "1,000 forward solves",
            cost,
            ProcessCost(float(load_peer_result(directory)["seconds"]), megabytes),
            min_speedup=1,
            max_megabytes=1000,
            note=f"{diagnostics['iterations']} steps, {product_counts[-1]} inner iterations",
        )
    # The iteration count must be almost independent of the mesh.
    assert product_counts[1] < 1.2 * product_counts[0]


BENCHMARKS = {"predator_prey": benchmark_predator_prey, "diffusion": benchmark_diffusion}
