"""Random problems, solved with default settings: `python -m benchmarks.grid SEED COUNT [OUTPUT_DIRECTORY]`.

Each problem has a random operator, prior, noise model, estimator, size and unit, so that no setting can have been tuned
to it. The specs and results are stored in OUTPUT_DIRECTORY if that is specified.
"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from scipy import ndimage

import bayescli
from bayescli.spec.document import Document
from bayescli.workflows.run import ProblemRun
from benchmarks.measure import BAYES, make_blur, make_gaussian, measure_command

SMALL_SHAPES = [(53,), (211,), (17, 23), (5, 61)]
LARGE_SHAPES = [(10_007,), (127, 211), (7, 1009)]
OPERATORS = ["identity", "inpainting", "matrix", "reflect", "zero", "periodic", "valid", "heat", "radon", "nonlinear"]
POINTWISE_OPERATORS = ["identity", "inpainting"]
GAUSSIAN_PRIORS = ["white", "smoothness", "second-order smoothness", "matern"]
PRIORS = [*GAUSSIAN_PRIORS, "total variation", "laplace", "non-negative"]
NOISE_MODELS = ["gaussian", "gaussian", "auto", "poisson", "laplace", "student_t"]
SLOW_SECONDS = 10
TIMEOUT_SECONDS = 30
# The other commands that are timed on a solved problem, with their arguments.
OTHER_COMMANDS = {"check": ["spec.yaml"], "report": ["out"], "export": ["out", "out.nc"]}


@dataclass
class SolveOutcome:
    """The time of one solve, whether it passed all checks, and its method or the cause of its failure."""

    seconds: float
    has_passed: bool
    description: str


def choose(rng, options):
    """Return a random element of the list `options`."""
    return options[rng.integers(len(options))]


def draw_truth_and_prior(rng, prior_name, shape):
    """Return a true array with values between 0 and about 3, and the block of a prior that is appropriate for it."""
    smooth = ndimage.gaussian_filter(rng.normal(size=shape), 4)
    smooth = (smooth - smooth.min()) / np.ptp(smooth) * 2 + 0.2
    piecewise_constant = np.floor(1.5 * smooth) * 0.7 + 0.3
    sparse = (rng.random(shape) < 0.1) * rng.uniform(1, 3, shape)
    white = rng.uniform(0.2, 2.2, shape)
    smoothness = {"type": "smoothness", "std": np.diff(smooth).std()}
    variation_scale = abs(np.diff(piecewise_constant)).mean() * len(shape)
    return {
        "white": (white, make_gaussian(mean=1.2, std=0.6)),
        "smoothness": (smooth, smoothness),
        "second-order smoothness": (smooth, {"type": "smoothness", "order": 2, "std": 1.5 * np.diff(smooth, 2).std()}),
        "matern": (smooth, make_gaussian(mean=1.2, std=0.5, kernel={"type": "matern", "nu": 1.5, "length": 9})),
        "total variation": (piecewise_constant, {"type": "total_variation", "scale": variation_scale}),
        "laplace": (sparse, {"type": "laplace", "scale": 0.2}),
        "non-negative": (np.maximum(smooth - 1, 0), smoothness),
    }[prior_name]


def draw_forward_model(rng, operator, shape, unit):
    """Return the block of a forward model of the kind `operator`."""
    if operator == "matrix":
        size = int(np.prod(shape))
        return {"type": "matrix", "matrix": rng.random((int(size * choose(rng, [0.6, 1.5])), size)) ** 8 * 9 / size}
    if operator == "radon":
        return {"type": "radon", "angles": np.linspace(0, 180, 19, endpoint=False), "detectors": max(shape) + 2}
    if operator == "heat":
        return {"type": "heat", "times": [0.5, 4]}
    blur = make_blur(choose(rng, [0.8, 1.5]))
    if operator == "nonlinear":
        return blur | {"then": f"h + 0.3 * h**2 / {unit}"}
    return {"type": "identity"} if operator in POINTWISE_OPERATORS else blur | {"boundary": operator}


def draw_noisy_data(rng, noise_name, prediction, scale):
    """Return the block of the noise model `noise_name`, and data drawn from it around `prediction`."""
    if noise_name == "poisson":
        return {"type": "poisson", "background": 0.5}, rng.poisson(abs(prediction) + 0.5).astype(float)
    if noise_name == "laplace":
        return {"type": "laplace", "scale": scale}, rng.laplace(prediction, scale)
    if noise_name == "student_t":
        return {"type": "student_t", "dof": 4, "scale": scale}, prediction + scale * rng.standard_t(4, prediction.shape)
    return make_gaussian(std="auto" if noise_name == "auto" else scale), rng.normal(prediction, scale)


def compute_prediction(spec, truth, unit):
    """Return the output of the forward model of `spec` for `truth`, as simulated data with negligible noise."""
    simulation = spec | {
        "noise": make_gaussian(std=1e-9 * unit),
        "prior": make_gaussian(std=unit),
        "truth": {"f": truth},
        "data": "simulated",
        "estimator": "MAP",
    }
    return ProblemRun(Document.from_mapping(simulation)).problem.observations[0].data


def draw_problem(rng):
    """Return a description and a spec, or None if the random choices are incompatible."""
    operator = choose(rng, OPERATORS)
    prior_name = choose(rng, PRIORS)
    noise_name = choose(rng, NOISE_MODELS)
    estimator = choose(rng, ["MAP", "CM"])
    unit = choose(rng, [1, 1e-7, 1e6])
    noise_level = choose(rng, [0.005, 0.1])
    is_linear_gaussian = (
        noise_name in ("gaussian", "auto") and prior_name in GAUSSIAN_PRIORS and operator != "nonlinear"
    )
    can_be_large = operator != "matrix" and (estimator == "MAP" or is_linear_gaussian)
    shape = choose(rng, SMALL_SHAPES + LARGE_SHAPES if can_be_large else SMALL_SHAPES)
    has_auto_scale = rng.random() < 0.3
    # Pointwise data cannot distinguish white noise from a white prior.
    is_unidentifiable = noise_name == "auto" and prior_name in ("white", "laplace") and operator in POINTWISE_OPERATORS
    if is_unidentifiable or (operator == "radon" and len(shape) < 2) or (operator == "valid" and min(shape) < 17):
        return None

    truth, prior = draw_truth_and_prior(rng, prior_name, shape)
    if noise_name == "poisson":
        unit = 0.1 / noise_level**2
    scale_key = "std" if "std" in prior else "scale"
    prior |= {key: float(prior[key] * unit) for key in ("mean", scale_key) if key in prior}
    if has_auto_scale:
        prior[scale_key] = "auto"
    unknown = {"shape": list(shape)}
    if prior_name == "non-negative" or noise_name == "poisson":
        unknown["lower"] = 0
    spec = {"unknowns": {"f": unknown}, "forward": draw_forward_model(rng, operator, shape, unit), "flatten": "C"}
    prediction = compute_prediction(spec, truth * unit, unit)
    noise, data = draw_noisy_data(rng, noise_name, prediction, float(noise_level * prediction.std()))
    if operator == "inpainting":
        data[rng.random(shape) < 0.4] = np.nan
    prior_label = f"{prior_name} prior with `auto`" if has_auto_scale else f"{prior_name} prior"
    description = f"{operator}, {prior_label}, {noise_name} noise {noise_level}, {shape}, unit {unit:g}, {estimator}"
    return description, spec | {"data": data, "noise": noise, "prior": prior, "estimator": estimator}


def replace_arrays_by_files(value, directory, name=""):
    """Return `value` with each array saved in `directory` and replaced by its file name."""
    if isinstance(value, dict):
        return {key: replace_arrays_by_files(item, directory, key) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        np.save(directory / f"{name}.npy", value)
        return f"{name}.npy"
    return value


def solve_problem(directory, spec):
    """Solve `spec` in `directory`, within `TIMEOUT_SECONDS`."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "spec.yaml").write_text(yaml.safe_dump(replace_arrays_by_files(spec, directory)))
    command = [BAYES, "solve", "spec.yaml", "-o", "out", "--force", "--json"]
    start_time = time.perf_counter()
    try:
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return SolveOutcome(TIMEOUT_SECONDS, False, "timed out")
    seconds = time.perf_counter() - start_time
    if process.returncode not in (0, 3):
        return SolveOutcome(seconds, False, process.stderr.strip()[-200:])
    summary = json.loads(process.stdout)
    (diagnostics,) = summary["estimates"].values()
    failures = [f"{check['name']} failed" for check in summary["checks"] if not check["passed"]]
    return SolveOutcome(seconds, not failures, ", ".join([diagnostics["method"], *failures]))


def measure_python_api(directories):
    """Return the seconds that `bayescli.solve` takes for the specs in all `directories`."""
    start_time = time.perf_counter()
    for directory in directories:
        bayescli.solve(directory / "spec.yaml")
    return time.perf_counter() - start_time


def measure_batch(directories):
    """Return the seconds that one `bayes solve` command takes for the specs in all `directories`."""
    paths = [(directory / "spec.yaml").copy(directory / f"{directory.name}.yaml") for directory in directories]
    return measure_command(directories[0], [BAYES, "solve", *paths, "-o", "batch"]).seconds


def print_interface_times(solve_seconds):
    """Time the other interfaces and commands on the solved directories, which are the keys of `solve_seconds`."""
    directories = list(solve_seconds)
    python_seconds = measure_python_api(directories)
    batch_seconds = measure_batch(directories)
    print(
        f"{len(directories)} problems took {sum(solve_seconds.values()):.0f} s as separate commands, "
        f"{python_seconds:.0f} s from Python and {batch_seconds:.0f} s as one batch."
    )
    for name, arguments in OTHER_COMMANDS.items():
        seconds = [measure_command(directory, [BAYES, name, *arguments]).seconds for directory in directories]
        print(f"{name}: median {np.median(seconds):.2f} s, maximum {max(seconds):.2f} s.")


def main(seed, problem_count, output_directory=None):
    """Solve `problem_count` random problems and print their times. Return 1 if any fails or times out."""
    outcomes = []
    # The solve time of every fourth problem, if it is fast and passes, by its directory.
    selected_seconds = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory if output_directory is None else output_directory).resolve()
        for index in range(int(problem_count)):
            rng = np.random.default_rng([int(seed), index])
            problem = None
            while problem is None:
                problem = draw_problem(rng)
            description, spec = problem
            outcome = solve_problem(root / str(index), spec)
            print(f"| {index} | {description} | {outcome.seconds:.1f} s | {outcome.description} |", flush=True)
            outcomes.append(outcome)
            if outcome.has_passed and outcome.seconds < SLOW_SECONDS and index % 4 == 0:
                selected_seconds[root / str(index)] = outcome.seconds
        seconds = np.array([outcome.seconds for outcome in outcomes])
        failure_count = sum(not outcome.has_passed for outcome in outcomes)
        print(
            f"\nMedian: {np.median(seconds):.2f} s. Over {SLOW_SECONDS} s: {np.sum(seconds > SLOW_SECONDS)} of "
            f"{problem_count}. Failed or timed out: {failure_count}."
        )
        if selected_seconds:
            print_interface_times(selected_seconds)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
