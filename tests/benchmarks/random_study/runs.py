"""Solve one case with default settings, and compare the result with the exact posterior."""

import time
import warnings
from dataclasses import dataclass, field

import numpy as np

import bayescli
from benchmarks.random_study.oracle import build_case

ESTIMATORS = ("MAP", "CM")
# The posterior mass that the guarantee allows for a 95% interval.
MIN_MASS = 0.92
MAX_MASS = 0.98
# Larger errors are listed: of a std as a fraction of the exact one, and of a CM in exact stds.
MAX_STD_ERROR = 0.15
MAX_MEAN_ERROR = 0.15


@dataclass
class ElementComparison:
    """The comparison of one element of a quantity with its exact posterior. A value that is not available is NaN."""

    name: str
    closed_mass: float
    open_mass: float
    std_error: float
    mean_error: float

    @property
    def is_interval_wrong(self):
        """Whether the interval holds too little of the posterior, or too much even without its endpoints."""
        return self.closed_mass < MIN_MASS or self.open_mass > MAX_MASS

    @property
    def is_moment_inaccurate(self):
        """Whether the error of the std or of the CM exceeds its limit."""
        return abs(self.std_error) > MAX_STD_ERROR or abs(self.mean_error) > MAX_MEAN_ERROR


@dataclass
class Run:
    """The outcome of one estimator on one case."""

    estimator: str
    cpu_seconds: float = 0.0
    method: str = ""
    interval_method: str = ""
    # The message of each failed check by its code. Any entry means exit code 3.
    failed_checks: dict[str, str] = field(default_factory=dict)
    # The exception that ended the run, if any.
    error: str = ""
    note_codes: list[str] = field(default_factory=list)
    omitted_names: list[str] = field(default_factory=list)
    elements: list[ElementComparison] = field(default_factory=list)

    @property
    def is_trusted(self):
        """Whether the exit code would be 0."""
        return not self.failed_checks and not self.error

    @property
    def is_wrong(self):
        """Whether the run violates the guarantee: it has exit code 0 and a wrong interval."""
        return self.is_trusted and any(element.is_interval_wrong for element in self.elements)

    @property
    def is_inaccurate(self):
        """Whether the run has exit code 0 and an inaccurate std or CM."""
        return self.is_trusted and any(element.is_moment_inaccurate for element in self.elements)


@dataclass
class CaseReport:
    """The runs on one case, with the cost of its quadrature."""

    index: int
    description: str
    redraw_count: int
    oracle_cpu_seconds: float
    runs: list[Run]


def compare_quantity(results, name, estimator, marginal):
    """Return an `ElementComparison` for each element of the quantity `name`."""
    key = f"{name}_{estimator}"
    mean, std = marginal.compute_moments()
    unavailable = np.full(mean.size, np.nan)
    masses = (unavailable, unavailable)
    if f"{key}_lower" in results:
        masses = marginal.compute_interval_masses(np.ravel(results[f"{key}_lower"]), np.ravel(results[f"{key}_upper"]))
        # An interval with a NaN bound holds no mass.
        masses = np.nan_to_num(masses)
    std_errors = np.ravel(results.get(f"{key}_std", unavailable)) / std - 1
    mean_errors = (np.ravel(results[key]) - mean) / std if estimator == "CM" else unavailable
    rows = np.column_stack([*masses, std_errors, mean_errors]).tolist()
    return [ElementComparison(f"{name}[{index}]" if len(rows) > 1 else name, *row) for index, row in enumerate(rows)]


def run_estimator(case, estimator, options):
    """Return the `Run` of `estimator` with the additional settings `options`."""
    start_time = time.process_time()
    try:
        with warnings.catch_warnings(action="ignore", category=bayescli.UntrustedWarning):
            results = bayescli.solve(case.problem.spec | {"estimator": {"type": estimator} | options}, jobs=1)
    except Exception as error:
        return Run(estimator, time.process_time() - start_time, error=f"{type(error).__name__}: {error}")
    summary = results.summary
    diagnostics = summary["estimates"][estimator]
    run = Run(estimator, time.process_time() - start_time, diagnostics["method"], diagnostics.get("interval", ""))
    run.failed_checks = {check["code"]: check["message"] for check in summary["checks"] if not check["passed"]}
    run.note_codes = [note["code"] for note in summary["note_details"]]
    for name, marginal in case.marginals.items():
        if f"{name}_{estimator}_lower" not in results:
            run.omitted_names.append(name)
        if f"{name}_{estimator}" in results:
            run.elements += compare_quantity(results, name, estimator, marginal)
    return run


def run_case(seed, index, estimators=ESTIMATORS, options=None):
    """Return the `CaseReport` of the case that `seed` and `index` select."""
    start_time = time.process_time()
    case = build_case(seed, index)
    oracle_cpu_seconds = time.process_time() - start_time
    runs = [run_estimator(case, estimator, options or {}) for estimator in estimators]
    return CaseReport(index, ", ".join(case.problem.features), case.redraw_count, oracle_cpu_seconds, runs)
