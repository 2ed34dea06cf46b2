"""Measurement of the wall time and peak memory of processes, and helpers that the benchmarks share.

A benchmark is a generator function that takes a temporary directory and yields a `Comparison` for each table row.
bayescli writes its result to `out` in that directory, and a peer script writes `peer.npz`.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
BAYES = str(Path(sys.executable).with_name("bayes"))
# The kernel initialises the peak memory of a child to that of its parent, so a small process launches the command.
LAUNCHER = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
process = subprocess.run(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(process.returncode)
"""
# The unit of ru_maxrss in bytes.
RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclass
class ProcessCost:
    """The wall time and the peak resident set size of a process."""

    seconds: float
    megabytes: float


@dataclass
class Comparison:
    """The costs of bayescli and of a peer for one problem, with the targets for bayescli."""

    problem: str
    peer: str
    cost: ProcessCost
    peer_cost: ProcessCost
    min_speedup: float
    max_megabytes: float = np.inf
    note: str = ""

    @property
    def speedup(self):
        """The time of the peer divided by that of bayescli."""
        return self.peer_cost.seconds / self.cost.seconds

    @property
    def is_target_met(self):
        """Whether bayescli meets both the speed and the memory target."""
        return self.speedup >= self.min_speedup and self.cost.megabytes < self.max_megabytes


def measure_command(directory, command):
    """Run `command` in `directory` and return its cost. Exit if it fails."""
    # Every program may cache its bytecode, as it would for a user.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    arguments = [sys.executable, "-S", "-c", LAUNCHER, *map(str, command)]
    process = subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{command} exited with {process.returncode}:\n{process.stderr[-2000:]}")
    seconds, peak_rss = map(float, process.stdout.split())
    return ProcessCost(seconds, peak_rss / 1e6 * RSS_UNIT_BYTES)


def measure_commands(directory, *commands, repeats=5):
    """Return the median time and the largest memory of each command. They alternate, after one warm-up round."""
    rounds = [[measure_command(directory, command) for command in commands] for _ in range(repeats + 1)][1:]
    return [
        ProcessCost(np.median([cost.seconds for cost in costs]), max(cost.megabytes for cost in costs))
        for costs in zip(*rounds, strict=True)
    ]


def select_median(costs):
    """Return the cost with the median time, from an odd number of `costs`."""
    return sorted(costs, key=lambda cost: cost.seconds)[len(costs) // 2]


def prepare_solve(directory, spec, output_directory="out"):
    """Write `spec` to spec.yaml in `directory`, and return the command that solves it."""
    (directory / "spec.yaml").write_text(yaml.safe_dump(spec))
    return [BAYES, "solve", "spec.yaml", "-o", output_directory]


def build_script_command(name, *arguments, peer=None):
    """Return the command that runs scripts/`name`.py, in the virtual environment of `peer` if that is specified."""
    python = BENCHMARK_DIRECTORY.parents[1] / ".peers" / peer / "bin" / "python" if peer else sys.executable
    return [python, BENCHMARK_DIRECTORY / "scripts" / f"{name}.py", *arguments]


def save_arrays(directory, **arrays):
    """Save each array as NAME.npy."""
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", array)


def load_estimates(directory):
    """Return the arrays that bayescli has written."""
    return np.load(directory / "out" / "estimates.npz")


def load_peer_result(directory):
    """Return the arrays that the peer has written."""
    return np.load(directory / "peer.npz")


def load_diagnostics(directory):
    """Return the diagnostics of the first estimate in summary.json."""
    return next(iter(json.loads((directory / "out" / "summary.json").read_text())["estimates"].values()))


def load_posterior_moments(directory, names):
    """Return the CM estimates of the unknowns `names` as one vector, and their standard deviations."""
    estimates = load_estimates(directory)
    mean = np.hstack([estimates[f"{name}_CM"].ravel() for name in names])
    std = np.hstack([estimates[f"{name}_CM_std"].ravel() for name in names])
    return mean, std


def compute_peer_ess(directory):
    """Return the ESS of each element of the peer's draws."""
    from bayescli.diagnostics.summary import diagnose_chains

    return diagnose_chains(load_peer_result(directory)["draws"]).ess


def extrapolate_cost(costs, counts, target_count):
    """Return the cost at `target_count` draws, on the line through the two `costs` at the two `counts`."""
    short_cost, long_cost = costs
    short_count, long_count = counts
    seconds_per_draw = (long_cost.seconds - short_cost.seconds) / (long_count - short_count)
    return ProcessCost(short_cost.seconds + seconds_per_draw * (target_count - short_count), long_cost.megabytes)


def estimate_cost_of_draws(directory, build_command, draw_counts, target_count):
    """Measure `build_command(count)` for both `draw_counts`, and extrapolate to `target_count` draws."""
    costs = measure_commands(directory, *map(build_command, draw_counts), repeats=1)
    return extrapolate_cost(costs, draw_counts, target_count)


def estimate_cost_of_ess(directory, build_command, draw_counts, target_ess, names):
    """Extrapolate the cost for a peer to reach `target_ess`, and assert that it agrees with the result of bayescli.

    Among many elements, the smallest ESS of a short run is low by chance, so the 5% quantile is used instead.
    """
    costs = [measure_command(directory, build_command(count)) for count in draw_counts]
    mean, std = load_posterior_moments(directory, names)
    peer_mean = load_peer_result(directory)["draws"].mean(axis=(0, 1))
    peer_ess = compute_peer_ess(directory)
    assert np.quantile(abs(peer_mean - mean) / std / np.sqrt(1 / peer_ess + 1 / target_ess), 0.99) < 5
    required_count = draw_counts[1] * target_ess / np.quantile(peer_ess, 0.05, method="lower")
    return extrapolate_cost(costs, draw_counts, required_count)


def make_gaussian(**settings):
    """Return the block of a Gaussian distribution or point spread function."""
    return {"type": "gaussian"} | settings


def make_blur(std, **settings):
    """Return the block of a convolution with a Gaussian point spread function."""
    return {"type": "convolution", "psf": make_gaussian(std=std)} | settings
