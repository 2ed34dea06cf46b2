"""Compare the memory that `bayes check` estimates with the peak resident size of `bayes solve`, for every method."""

import re
import subprocess
import tempfile
from pathlib import Path

from benchmarks.measure import BAYES, measure_command

# The estimate must be within this factor of the peak, in both directions.
TOLERANCE_FACTOR = 2


def build_image_spec(side, forward, prior, estimator, unknown="", noise_std=0.05):
    """Return a spec whose unknown is a `side` x `side` image."""
    return f"""
inputs: {{x: {{formula: "linspace(0, 9, {side})"}}}}
unknowns: {{f: {{shape: [{side}, {side}], {unknown}}}}}
data: {{formula: "outer(sin(x), cos(x)) + 0.05 * sin(outer(1000 * x, x))"}}
forward: {forward}
noise: {{type: gaussian, std: {noise_std}}}
prior: {prior}
estimator: {estimator}
"""


def build_matrix_spec(row_count, shape, prior, estimator, unknown="", formula="K @ ravel(f)"):
    """Return a spec whose forward model is a dense matrix with `row_count` rows."""
    size = " * ".join(map(str, shape))
    return f"""
inputs: {{K: {{formula: "1 / (1 + abs(linspace(0, {size}, {row_count})[:, None] - arange({size})))"}}}}
unknowns: {{f: {{shape: {shape}, {unknown}}}}}
flatten: C
data: {{formula: "3 + 4 * sin(linspace(0, 20, {row_count}))"}}
forward: {{type: formula, formula: "{formula}"}}
noise: {{type: gaussian, std: 0.3}}
prior: {prior}
estimator: {estimator}
"""


def build_curve_spec(point_count, estimator):
    """Return a spec that fits a decay curve to `point_count` data."""
    return f"""
inputs: {{t: {{formula: "linspace(0, 5, {point_count})"}}}}
unknowns: {{a: {{start: 1}}, k: {{start: 1}}, c: {{start: 0}}}}
data: {{formula: "2 * exp(-0.7 * t) + 0.1 * sin(1e5 * t)"}}
forward: {{type: formula, formula: "a * exp(-k * t) + c"}}
noise: {{type: gaussian, std: 0.07}}
prior: {{type: gaussian, std: 10}}
estimator: {estimator}
"""


def build_sampler_spec(size, method, chains, draws, unknown="", prior="{type: gaussian, std: 1}", kind="CM"):
    """Return a spec that runs the sampler `method` for a fixed number of draws."""
    return f"""
unknowns: {{f: {{shape: {size}, {unknown}}}}}
data: {{formula: "sin(arange({size}))"}}
forward: {{type: formula, formula: "{"f" if method in ("gibbs", "billiards") else "f + 0.1 * tanh(f)"}"}}
noise: {{type: gaussian, std: 1}}
prior: {prior}
estimator: {{type: {kind}, method: {method}, chains: {chains}, draws: {draws}, warmup: {min(draws, 100)}}}
"""


def build_each_spec(problem_count):
    """Return a spec with `problem_count` straight-line fits under `each`."""
    return f"""
inputs: {{t: {{formula: "linspace(0, 5, 50)"}}}}
unknowns: [a, b]
each: [data]
data: {{formula: "outer(linspace(1, 2, {problem_count}), t) + 0.1 * sin(1e3 * t)"}}
forward: {{type: formula, formula: "a + b * t"}}
noise: {{type: gaussian, std: 0.07}}
estimator: ML
"""


WHITE = "{type: gaussian, std: 1}"
SMOOTHNESS = "{type: smoothness, std: 0.1}"
VARIATION = "{type: total_variation, scale: 0.1}"
MATERN = "{type: gaussian, std: 1, kernel: {type: matern, nu: 1.5, length: 3}}"
UNEVEN_MATERN = '{type: gaussian, std: {formula: "linspace(1, 2, 10)"}, kernel: {type: matern, nu: 1.5, length: 2}}'
BLUR = "{type: convolution, psf: {type: gaussian, std: 1}, boundary: %s}"
NONLINEAR = '{type: formula, formula: "sinh(f)"}'


def build_cases(scale=1.0):
    """Return the specs by name. Each has about `scale` times the element count of the full benchmark."""

    def scale_side(length):
        return round(length * scale**0.5)

    def scale_count(length):
        return round(length * scale)

    return {
        "diagonal": build_image_spec(scale_side(2000), "identity", WHITE, "CM"),
        "diagonal, MCMC": build_image_spec(scale_side(200), "identity", WHITE, "MCMC"),
        "transform": build_image_spec(scale_side(2000), BLUR % "periodic", WHITE, "CM"),
        "dense": build_matrix_spec(scale_side(4000), [scale_side(3000)], WHITE, "{type: CM, method: dense}"),
        "dense, kernel": build_matrix_spec(scale_side(1000), [scale_side(3500)], MATERN, "{type: CM, method: dense}"),
        "dense, auto": build_matrix_spec(scale_side(3000), [scale_side(2000)], "{type: smoothness, std: auto}", "CM"),
        "data_space": build_matrix_spec(scale_side(2000), [scale_side(6000)], MATERN, "{type: CM, method: data_space}"),
        "data_space, covariance": build_image_spec(
            round(60 * scale**0.25), "identity", MATERN, "{type: CM, method: data_space, covariance: true}"
        ),
        "sparse": build_image_spec(scale_side(400), "identity", SMOOTHNESS, "{type: CM, method: sparse}"),
        "cg": build_image_spec(scale_side(1000), BLUR % "zero", SMOOTHNESS, "{type: MAP, method: cg}"),
        "cg, std": build_image_spec(
            scale_side(400), BLUR % "zero", SMOOTHNESS, "{type: CM, method: cg, std_error: 0.1}"
        ),
        "cg, kernel": build_image_spec(scale_side(700), BLUR % "zero", MATERN, "{type: MAP, method: cg}", noise_std=2),
        "splitting": build_image_spec(scale_side(900), "identity", VARIATION, "MAP"),
        "splitting, kernel": build_image_spec(scale_side(600), "identity", MATERN, "MAP", "lower: 0"),
        "gauss_newton_cg, bounded kernel": build_matrix_spec(
            scale_side(300), [scale_side(400), 10], UNEVEN_MATERN, "MAP", "lower: 0"
        ),
        "gauss_newton_cg": build_image_spec(scale_side(600), NONLINEAR, SMOOTHNESS, "MAP"),
        "gauss_newton_cg, std": build_image_spec(scale_side(300), NONLINEAR, SMOOTHNESS, "{type: MAP, spread: true}"),
        "gauss_newton_cg, kernel": build_image_spec(scale_side(700), NONLINEAR, MATERN, "MAP", noise_std=3),
        "gauss_newton, many data": build_curve_spec(scale_count(2_000_000), "MAP"),
        "gauss_newton, many unknowns": build_matrix_spec(
            scale_side(6000), [scale_side(900)], WHITE, "{type: MAP, method: gauss_newton}", formula="K @ sinh(f)"
        ),
        "metropolis": build_sampler_spec(10, "metropolis", 64, scale_count(20_000)),
        "metropolis, MCMC": build_sampler_spec(50, "metropolis", 64, scale_count(10_000), kind="MCMC"),
        "pcn": build_sampler_spec(scale_count(20_000), "pcn", 4, 600),
        "hmc": build_sampler_spec(scale_count(20_000), "hmc", 4, 20),
        "nuts": build_sampler_spec(scale_count(20_000), "nuts", 4, 10),
        "nuts, kernel": build_sampler_spec(scale_side(3000), "nuts", 4, 8, prior=MATERN),
        "leapfrog": build_sampler_spec(scale_count(20_000), "leapfrog", 4, 100, "lower: 0"),
        "gibbs": build_sampler_spec(scale_count(20_000), "gibbs", 4, 300, prior=VARIATION),
        "billiards": build_sampler_spec(20, "billiards", 200, scale_count(1500), "lower: -3"),
        "tempering": build_sampler_spec(10, "tempering", 64, scale_count(8000)),
        "each": build_each_spec(scale_count(200_000)),
    }


def estimate_megabytes(directory):
    """Return the memory that `bayes check` estimates for spec.yaml in `directory`."""
    plan = subprocess.run([BAYES, "check", "spec.yaml"], cwd=directory, capture_output=True, text=True, check=True)
    number, unit = re.search(r"up to about ([\d.e+]+) (MB|GB)", plan.stdout).groups()
    return float(number) * (1000 if unit == "GB" else 1)


def measure_megabytes(directory):
    """Return the peak memory of the solve. Exit code 3 is accepted, because the chains are too short for the checks."""
    return measure_command(directory, ["sh", "-c", '"$0" solve spec.yaml -o out || test $? = 3', BAYES]).megabytes


def print_table():
    """Print the estimate and the peak of each case, and return whether all are within `TOLERANCE_FACTOR`."""
    ratios = []
    print("| method | estimate, MB | peak, MB | estimate / peak |\n|---|---|---|---|")
    for name, spec in build_cases().items():
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "spec.yaml").write_text(spec)
            estimate = estimate_megabytes(directory)
            peak = measure_megabytes(directory)
        ratios.append(estimate / peak)
        print(f"| {name} | {estimate:,.0f} | {peak:,.0f} | {ratios[-1]:.2f} |", flush=True)
    return all(1 / TOLERANCE_FACTOR < ratio < TOLERANCE_FACTOR for ratio in ratios)
