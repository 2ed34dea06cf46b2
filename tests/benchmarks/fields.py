"""The calibration of the test of the Laplace approximation for fields, against long Markov chains.

Run `python -m benchmarks.fields [CACHE_DIRECTORY [LABEL_PREFIX]]` in tests/. The chains take about half an hour, and
are reused from the directory if one is given. The exit code is 1 if a written interval or std is wrong, or if a
Laplace approximation with accurate marginals is rejected.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from support.field_reference import draw_reference_chains

import bayescli
from bayescli.diagnostics.convergence import compute_ess

# The number of draws in each of the 4 chains, for a PDE and for a blur.
PDE_DRAW_COUNT = 600
BLUR_DRAW_COUNT = 5000
# The largest errors of the mass of a 95% interval and of the log of a std that are right.
MASS_TOLERANCE = 0.03
STD_TOLERANCE = 0.1
# The largest of many elements' errors counts only by its excess over this many Monte Carlo errors.
MONTE_CARLO_MARGIN = 2


def build_groundwater(noise_std, prior_std, size=16):
    """Return specs/groundwater.yaml on a coarser grid."""
    centres = (np.arange(size) + 0.5) * 1000 / size
    stations = np.linspace(125, 875, 7)
    return {
        "unknowns": {"f": {"shape": [size, size], "extent": [0, 1000]}},
        "truth": {"f": 4 + prior_std / 0.6 * np.sin(centres[:, None] / 170) * np.cos(centres / 220)},
        "forward": {
            "type": "diffusion",
            "coefficient": "exp(f)",
            "boundary": [[10, 0], ["insulated", "insulated"]],
            "wells": {"points": [[560, 440]], "rates": -300},
            "points": np.dstack(np.meshgrid(stations, stations)).reshape(-1, 2),
        },
        "noise": {"type": "gaussian", "std": noise_std},
        "prior": build_matern_prior(4, prior_std, 300),
    }


def build_diffusion(noise_std, prior_std, size=16):
    """Return the diffusion problem of `make bench` on a coarser grid."""
    centres = (np.arange(size) + 0.5) / size
    stations = np.arange(1, 14) / 14
    points = np.dstack(np.meshgrid(stations, stations)).reshape(-1, 2)
    return {
        "unknowns": {"f": {"shape": [size, size], "extent": [0, 1]}},
        "truth": {"f": prior_std * (np.sin(5 * centres[:, None]) * np.cos(4 * centres) + np.outer(centres, centres))},
        "forward": {"type": "diffusion", "coefficient": "exp(f)", "source": 10, "points": points},
        "noise": {"type": "gaussian", "std": noise_std},
        "prior": build_matern_prior(0, prior_std, 0.2),
    }


def build_tomography(noise_std, prior_std, size=10):
    """Return specs/impedance_tomography.yaml with 8 electrodes, and a coarser image and mesh."""
    x = (np.arange(size) + 0.5) * 28 / size - 14
    y = -x[:, None]
    pairs = np.eye(8) - np.roll(np.eye(8), 1, axis=0)
    inclusions = 2.4 * (np.hypot(x - 6, y - 2) < 3) - 3 * (np.hypot(x + 3, y + 6) < 3.5)
    return {
        "unknowns": {"f": {"shape": [size, size]}},
        "truth": {"f": prior_std * inclusions},
        "forward": {
            "type": "eit",
            "radius": 14,
            "electrodes": {"count": 8, "width": 5, "first": 90, "direction": "clockwise"},
            "element_size": 7,
            "conductivity": "1.33 * exp(f)",
            "contact_impedance": 0.05,
            "currents": pairs,
            "measurements": pairs,
        },
        "noise": {"type": "gaussian", "std": noise_std},
        "prior": build_matern_prior(0, prior_std, 3),
    }


def build_blur(noise, level, prior_std, width, size=100):
    """Return a Gaussian blur of `level * exp(f)`, whose `width` is in elements."""
    indices = np.arange(size)
    matrix = np.exp(-(((indices[:, None] - indices) / width) ** 2) / 2)
    return {
        "inputs": {"A": level * matrix / matrix.sum(axis=1, keepdims=True)},
        "unknowns": {"f": {"shape": size}},
        "truth": {"f": prior_std * (np.sin(indices / 5) + np.cos(indices / 2.3) / 2)},
        "forward": {"type": "formula", "formula": "A @ exp(f)"},
        "noise": noise,
        "prior": build_matern_prior(0, prior_std, 4),
    }


def build_matern_prior(mean, std, length):
    return {"type": "gaussian", "mean": mean, "std": std, "kernel": {"type": "matern", "nu": 1.5, "length": length}}


def list_problems():
    """Return each problem's spec without an estimator, by its label."""
    problems = {}
    for noise_std, prior_std in (0.05, 0.6), (0.2, 0.3), (0.3, 1.2):
        problems[f"groundwater, noise {noise_std}, prior {prior_std}"] = build_groundwater(noise_std, prior_std)
    for noise_std, prior_std in (0.002, 0.5), (0.03, 1), (0.05, 2):
        problems[f"tomography, noise {noise_std}, prior {prior_std}"] = build_tomography(noise_std, prior_std)
    for noise_std, prior_std in (0.005, 1), (0.05, 1):
        problems[f"diffusion, noise {noise_std}, prior {prior_std}"] = build_diffusion(noise_std, prior_std)
    for noise_std, prior_std, width in (0.02, 0.3, 3), (0.05, 0.6, 3), (0.1, 1, 3), (0.1, 0.5, 0.3), (0.3, 1, 0.3):
        noise = {"type": "gaussian", "std": noise_std}
        problems[f"blur {width}, noise {noise_std}, prior {prior_std}"] = build_blur(noise, 1, prior_std, width)
    for level, prior_std, width in (100, 0.5, 3), (10, 1, 3), (20, 0.7, 0.3), (2, 1, 0.3), (0.5, 2, 1):
        problems[f"blur {width}, {level} counts, prior {prior_std}"] = build_blur("poisson", level, prior_std, width)
    return {label: spec | {"data": "simulated"} for label, spec in problems.items()}


def solve_mode(spec, **options):
    """Return the MAP result of `spec`, in which a rejected approximation is omitted rather than replaced by chains."""
    with patch("bayescli.inference.corrections.chains.predict_chain_cost", return_value=np.inf):
        return bayescli.solve(spec | {"estimator": {"type": "MAP", "method": "gauss_newton_cg", **options}})


def load_draws(path, spec, mode):
    """Return the draws of the chains, shaped (chain, draw, element), and store them in `path` unless it has them."""
    if not path.exists():
        draw_count = BLUR_DRAW_COUNT if spec["forward"]["type"] == "formula" else PDE_DRAW_COUNT
        np.save(path, draw_reference_chains(spec, mode.ravel(), draw_count))
    return np.load(path)


def compare_marginals(result, draws, ess):
    """Return a description of the errors of `result`, and the largest one relative to its tolerance."""
    masses = np.mean((result["f_MAP_lower"].ravel() < draws) & (draws < result["f_MAP_upper"].ravel()), axis=(0, 1))
    ratios = result["f_MAP_std"].ravel() / draws.std(axis=(0, 1))
    mass_error = abs(masses - 0.95).max() - MONTE_CARLO_MARGIN * np.sqrt(0.95 * 0.05 / ess)
    std_error = abs(np.log(ratios)).max() - MONTE_CARLO_MARGIN / np.sqrt(2 * ess)
    description = f"{masses.min():.1%} to {masses.max():.1%} | {ratios.min():.2f} to {ratios.max():.2f}"
    return description, max(mass_error / MASS_TOLERANCE, std_error / STD_TOLERANCE)


def compare_with_chains(directory, prefix):
    """Print a row for each problem whose label starts with `prefix`, and return the number of faults."""
    print("| problem | ESS | Laplace: mass | std ratio | `interval` | written: mass | std ratio |")
    print("|---|---|---|---|---|---|---|")
    fault_count = 0
    for label, spec in list_problems().items():
        if not label.startswith(prefix):
            continue
        laplace = solve_mode(spec, interval="gaussian")
        draws = load_draws(directory / f"{label}.npy", spec, laplace["f_MAP"])
        # Intervals and stds depend on the squared deviations, which mix more slowly than the draws.
        ess = np.median(compute_ess(np.moveaxis((draws - draws.mean(axis=(0, 1))) ** 2, 2, 0)))
        laplace_description, laplace_error = compare_marginals(laplace, draws, ess)
        result = solve_mode(spec)
        if "f_MAP_std" in result:
            description, error = compare_marginals(result, draws, ess)
            is_fault = error > 1
        else:
            description = " | "
            # Nearer to the limits, the test may decide either way.
            is_fault = laplace_error < 0.5
        fault_count += is_fault
        method = result.summary["estimates"]["MAP"]["interval"] + (" (FAULT)" if is_fault else "")
        print(f"| {label} | {ess:,.0f} | {laplace_description} | {method} | {description} |", flush=True)
    return fault_count


def main(cache_directory=None, prefix=""):
    with TemporaryDirectory() as temporary_directory:
        return int(compare_with_chains(Path(cache_directory or temporary_directory), prefix) > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
