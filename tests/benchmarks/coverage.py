"""The coverage of credible intervals, by `bayes calibrate` on a problem for each method. `make calibrate` runs it."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from benchmarks.measure import BAYES, make_blur, make_gaussian

# With `auto`, the coverage may differ from the level by the guarantee's tolerance plus this many standard errors.
COVERAGE_TOLERANCE = 0.03
STANDARD_ERROR_COUNT = 2


@dataclass
class CoverageCase:
    """A problem to calibrate. `method` is specified where `auto` would select another one at this size."""

    spec: dict
    estimator: str
    run_count: int
    method: str = "auto"


def build_field_spec(shape, forward, prior, noise=0.05, **unknown_settings):
    """Return a spec with one unknown array f and simulated data. `noise` is a block or a Gaussian std."""
    return {
        "unknowns": {"f": {"shape": shape} | unknown_settings},
        "data": "simulated",
        "forward": forward,
        "prior": prior,
        "noise": make_gaussian(std=noise) if isinstance(noise, float) else noise,
    }


BLUR = make_blur(1.5)
EXP_BLUR = make_blur(1.5, then="exp(h)")
RADON = {"type": "radon", "angles": [0, 60, 120], "detectors": 20}
MATERN = make_gaussian(std=0.5, kernel={"type": "matern", "nu": 1.5, "length": 6})
SMOOTHNESS = {"type": "smoothness", "std": 0.2}
TOTAL_VARIATION = {"type": "total_variation", "scale": 0.2}
LAPLACE = {"type": "laplace", "scale": 0.2}
STUDENT_T = {"type": "student_t", "dof": 4, "scale": 0.05}
POISSON = {"type": "poisson"}

DECAY_SPEC = {
    "inputs": {"t": {"formula": "linspace(0, 4, 30)"}},
    "unknowns": {"a": {}, "k": {}},
    "data": "simulated",
    "forward": {"type": "formula", "formula": "a * exp(-k * t)"},
    "noise": make_gaussian(std=0.1),
    "prior": {"a": make_gaussian(mean=3, std=0.5), "k": {"type": "lognormal", "log_std": 0.3}},
}
NOISY_DECAY_SPEC = DECAY_SPEC | {
    "noise": make_gaussian(std=0.8),
    "prior": DECAY_SPEC["prior"] | {"k": {"type": "lognormal", "log_std": 1}},
}
UNKNOWN_SCALES_SPEC = build_field_spec(40, BLUR, None, make_gaussian(std="sigma")) | {
    "unknowns": {"f": {"shape": 40}, "s": {}, "sigma": {}},
    "prior": {
        "f": {"type": "smoothness", "std": "s", "boundary": "zero"},
        "s, sigma": {"type": "lognormal", "log_mean": [-1, -3], "log_std": 0.5},
    },
}
SCHOOLS_SPEC = build_field_spec(8, "identity", None, 10.0) | {
    "unknowns": {"f": {"shape": 8}, "mu": {}, "tau": {}},
    "prior": {"f": make_gaussian(mean="mu", std="tau"), "mu": make_gaussian(std=5), "tau": make_gaussian(std=5)},
}
BIMODAL_SPEC = build_field_spec([], {"type": "formula", "formula": "f**2 + 0.1 * f"}, make_gaussian(std=2), 0.3)
NONLINEAR_SPEC = build_field_spec(40, EXP_BLUR, MATERN, 0.2)
COUNTS_SPEC = build_field_spec(24, BLUR, {"type": "gamma", "shape": 2, "rate": 0.1}, POISSON)

LINE_SPEC = {
    "inputs": {"t": [0, 1, 2, 3, 4]},
    "unknowns": ["a", "b"],
    "data": "simulated",
    "forward": {"type": "formula", "formula": "a + b * t"},
    "noise": make_gaussian(std="auto"),
    "prior": make_gaussian(std=100),
    "truth": {"noise.std": 0.3},
}
GROUPS_SPEC = build_field_spec(8, "identity", make_gaussian(std="auto"), 1.0) | {"truth": {"prior.std": 1}}
KRIGING_PRIOR = make_gaussian(std="auto", kernel={"type": "matern", "nu": 1.5, "length": "auto"})
KRIGING_SPEC = build_field_spec(28, {"type": "formula", "formula": "f[::3]"}, KRIGING_PRIOR, 0.1) | {
    "truth": {"prior.std": 1, "prior.kernel.length": 6}
}

# One run of an array gives many intervals, so it needs fewer runs than a scalar for the same standard error.
CASES = {
    "denoising, 200 elements": CoverageCase(build_field_spec(200, "identity", make_gaussian(std=0.1)), "CM", 100),
    "blur, 48², smoothness": CoverageCase(build_field_spec([48, 48], BLUR, SMOOTHNESS), "CM", 40, "transform"),
    "blur with a `valid` boundary, 60 elements": CoverageCase(
        build_field_spec(60, BLUR | {"boundary": "valid"}, SMOOTHNESS), "CM", 200, "dense"
    ),
    "CT, 16², kernel": CoverageCase(build_field_spec([16, 16], RADON, MATERN), "CM", 200, "data_space"),
    "denoising, 24², second order": CoverageCase(
        build_field_spec([24, 24], "identity", SMOOTHNESS | {"order": 2}), "CM", 40, "sparse"
    ),
    "blur with a `zero` boundary, 16²": CoverageCase(
        build_field_spec([16, 16], BLUR | {"boundary": "zero"}, SMOOTHNESS), "CM", 30, "cg"
    ),
    "blur with two unknown scales": CoverageCase(UNKNOWN_SCALES_SPEC, "CM", 100),
    "line through five points, `auto` noise": CoverageCase(LINE_SPEC, "MAP", 400),
    "eight groups, `auto` prior std": CoverageCase(GROUPS_SPEC, "CM", 200),
    "kriging of ten points, `auto` std and length": CoverageCase(KRIGING_SPEC, "CM", 60),
    "decay curve": CoverageCase(DECAY_SPEC, "MAP", 200),
    "decay curve by chains": CoverageCase(DECAY_SPEC, "CM", 200),
    "decay curve at high noise": CoverageCase(NOISY_DECAY_SPEC, "MAP", 200),
    "two modes": CoverageCase(BIMODAL_SPEC, "MAP", 200),
    "two modes by tempering": CoverageCase(BIMODAL_SPEC, "CM", 100, "tempering"),
    "eight schools": CoverageCase(SCHOOLS_SPEC, "CM", 60, "nuts"),
    "total variation, 32 elements": CoverageCase(build_field_spec(32, BLUR, TOTAL_VARIATION), "CM", 50),
    "non-negative spikes, 32 elements": CoverageCase(build_field_spec(32, BLUR, LAPLACE, lower=0), "CM", 50),
    "total variation with outliers": CoverageCase(build_field_spec(32, BLUR, TOTAL_VARIATION, STUDENT_T), "CM", 50),
    "sparse values, 12 elements": CoverageCase(build_field_spec(12, BLUR, LAPLACE, 0.2), "CM", 40, "leapfrog"),
    "blur through `exp`, 40 elements, by pCN": CoverageCase(NONLINEAR_SPEC, "CM", 30, "pcn"),
    "blur through `exp`, 40 elements, by HMC": CoverageCase(NONLINEAR_SPEC, "CM", 30, "hmc"),
    "blur through `exp`, 24²": CoverageCase(build_field_spec([24, 24], EXP_BLUR, MATERN), "MAP", 20, "gauss_newton_cg"),
    "blur through `exp` at high noise, 16²": CoverageCase(
        build_field_spec([16, 16], BLUR | {"then": "exp(2 * h)"}, MATERN, 1.5), "MAP", 20, "gauss_newton_cg"
    ),
    "counts, 24 elements": CoverageCase(COUNTS_SPEC, "MAP", 30),
    "counts, 24 elements, by chains": CoverageCase(COUNTS_SPEC, "CM", 30),
    "counts of a smooth field": CoverageCase(
        build_field_spec(24, BLUR, MATERN | {"mean": 3, "std": 3}, POISSON, lower=0), "CM", 30, "billiards"
    ),
}


def run_calibration(case):
    """Return the JSON report of `bayes calibrate` for `case`, or None if that command fails."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "spec.yaml")
        estimator = {"type": case.estimator, "method": case.method}
        # An omitted interval would leave its run out of the coverage.
        if case.estimator == "MAP":
            estimator["spread"] = True
        path.write_text(yaml.safe_dump(case.spec | {"estimator": estimator}, sort_keys=False))
        command = [BAYES, "calibrate", path, "-n", str(case.run_count), "--json"]
        process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode not in (0, 3):
        print(process.stderr, file=sys.stderr)
        return None
    return json.loads(process.stdout)


def is_calibrated(report):
    """Return whether every run has its intervals, and they are calibrated.

    An `auto` value is fixed in the simulations and not drawn from its prior, so even exact intervals need not have
    uniform ranks or exactly the nominal coverage. They must then be compatible with the range of the guarantee.
    """
    quantities = report["quantities"]
    if report["unsolved_runs"] or any(quantity["omitted_runs"] for quantity in quantities):
        return False
    if not report["auto_values"]:
        return report["status"] == "ok"
    return all(
        abs(quantity["coverage"] - quantity["level"])
        <= COVERAGE_TOLERANCE + STANDARD_ERROR_COUNT * quantity["coverage_error"]
        for quantity in quantities
    )


def format_result_cells(case, report):
    """Return the method, the number of runs, the coverage of each unknown, and the number of runs with exit code 3."""
    if report is None:
        return ["", str(case.run_count), "(FAILED)", ""]
    coverage = ", ".join(f"{row['coverage']:.1%} ± {row['coverage_error']:.1%}" for row in report["quantities"])
    if not is_calibrated(report):
        coverage += " (FAILED)"
    methods = ", ".join(f"`{method}`" for method in report["methods"])
    return [methods, str(case.run_count), coverage, str(report["untrusted_runs"])]


def main(name_filters):
    """Print the manual's row for each case whose name has one of `name_filters`, or for all. Return 1 if any fails."""
    print("| problem | estimator | method | runs | coverage | runs with exit code 3 |\n|---|---|---|---|---|---|")
    exit_code = 0
    for name, case in CASES.items():
        if name_filters and not any(text in name for text in name_filters):
            continue
        report = run_calibration(case)
        print(f"| {' | '.join([name, case.estimator, *format_result_cells(case, report)])} |", flush=True)
        if report is None or not is_calibrated(report):
            exit_code = 1
    return exit_code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
