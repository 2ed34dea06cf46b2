"""The work of `bayes calibrate`: simulation-based calibration (Talts et al., 2018) of a spec's intervals.

Each trial draws a truth from the prior and data from the likelihood, solves the problem, and records whether the
intervals cover the truth and what its rank in the posterior is.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr

from bayescli.core.arrays import Array, create_random_stream
from bayescli.core.errors import ModelError, SpecError
from bayescli.core.progress import ProgressCallback
from bayescli.diagnostics.calibration import CalibrationScore, compute_randomised_ranks, summarise_calibration
from bayescli.files import FileStore
from bayescli.inference.summaries.uncertainty import compute_critical_value
from bayescli.inference.task import UnknownValues
from bayescli.output.summary import to_json_value
from bayescli.parallel.file_bundle import FileBundle
from bayescli.parallel.pool_factory import open_worker_pool
from bayescli.result import Estimate
from bayescli.spec.document import Document
from bayescli.workflows.in_memory import receive_files, send_files, solve_in_memory
from bayescli.workflows.run import ProblemRun
from bayescli.workflows.simulate import Simulation

# The probability that correct intervals fail, over all unknowns and estimates jointly (by Bonferroni's correction).
FALSE_ALARM_RATE = 0.01
# The calibration stops once more trials have failed than succeeded, and more than this many.
_MAX_INITIAL_ERRORS = 4
# An interval is taken to be Gaussian if its half-width matches the std to this relative tolerance.
_GAUSSIAN_INTERVAL_TOLERANCE = 1e-3

# One entry of the summary's `quantities`.
type QuantityRow = dict[str, Any]


@dataclass
class CalibrationTrial:
    """The outcome of solving one simulated problem."""

    # The key is the name of the estimate and the name of the unknown.
    scores: dict[tuple[str, str], CalibrationScore]
    methods: set[str]
    # The names of the estimates that failed a check.
    untrusted_estimates: set[str]


def calibrate(document: Document, run_count: int, cluster: str | None, progress: ProgressCallback) -> dict[str, Any]:
    """Solve `run_count` simulations of `document`, and return the summary that `bayes calibrate --json` prints."""
    files = FileStore(document.path.parent, document.in_memory_arrays)
    simulation = Simulation.from_document(document, files, run_count, keep_truth=False, progress=progress)
    trials, errors = _run_trials(simulation, files, run_count, cluster, progress)
    rows, notes = _test_coverage(simulation, trials)
    if not rows:
        raise SpecError("no estimate has intervals to test. Ask for CM.", "estimator", location=str(document.path))
    for row in rows:
        row["passed"] = row["p"] * len(rows) >= FALSE_ALARM_RATE
        if row["passed"]:
            row["fault"] = None
    untrusted_count = sum(bool(trial.untrusted_estimates) for trial in trials)
    if untrusted_count:
        notes.append(f"{untrusted_count:,} runs failed a check of their own. They are counted with the rest.")
    if errors:
        notes.append(f"{len(errors):,} runs could not be solved, and are left out. The first error was: {errors[0]}")
    # The intervals may fail exactly where the runs do, so the solved runs are no evidence for the unsolved ones.
    has_passed = not errors and all(row["passed"] for row in rows)
    return to_json_value(
        {
            "status": "ok" if has_passed else "untrusted",
            "runs": run_count,
            "untrusted_runs": untrusted_count,
            "unsolved_runs": len(errors),
            "auto_values": simulation.auto_values,
            "methods": sorted({method for trial in trials for method in trial.methods}),
            "quantities": rows,
            "notes": simulation.notes + notes,
        }
    )


def run_trial(
    document: Document, truth: UnknownValues, files_argument: FileStore | FileBundle | None
) -> CalibrationTrial:
    """Solve `document`, whose data were simulated from `truth`, and score the interval of each unknown."""
    run = ProblemRun(document, receive_files(document, files_argument))
    result = solve_in_memory(run, with_metadata=False)
    rng = create_random_stream(run.spec.seed, "ranks")
    scores = {}
    for estimate_name, estimate in result.estimates.items():
        for name, unknown in run.problem.unknowns.items():
            marginal = estimate.marginals[name]
            free_mask = unknown.lower < unknown.upper
            if marginal.lower is None or marginal.upper is None or not free_mask.any():
                continue
            covered_mask = np.ravel((marginal.lower <= truth[name]) & (truth[name] <= marginal.upper))
            ranks = _compute_ranks(estimate, name, truth[name], rng)
            free_ranks = None if ranks is None else ranks.ravel()[free_mask]
            scores[estimate_name, name] = CalibrationScore.from_simulation(covered_mask[free_mask], free_ranks, rng)
    untrusted_estimates = {name for name, check in result.checks if not check.passed}
    methods = {estimate.diagnostics["method"] for estimate in result.estimates.values()}
    return CalibrationTrial(scores, methods, untrusted_estimates)


def _run_trials(
    simulation: Simulation, files: FileStore, run_count: int, cluster: str | None, progress: ProgressCallback
) -> tuple[list[CalibrationTrial], list[Exception]]:
    """Return the trials that were solved, in the order of their simulation, and the errors of the others."""
    document = simulation.document
    template = document.without_keys("truth", "derived", "predict")
    trials: dict[int, CalibrationTrial] = {}
    errors: list[Exception] = []
    with open_worker_pool(cluster, run_count) as pool:
        files_argument = send_files(pool, document, files)
        tasks = (
            (template.with_changes(data_by_key | {"seed": simulation.spec.seed + index}), truth, files_argument)
            for index, (truth, data_by_key) in enumerate(simulation.iter_cases())
        )
        for index, future in pool.iter_completed(run_trial, tasks):
            try:
                trials[index] = future.result()
            except (SpecError, ModelError) as error:
                errors.append(error)
            if len(errors) > max(len(trials), _MAX_INITIAL_ERRORS):
                raise errors[0]
            progress(f"solving simulation {len(trials):,} of {run_count:,}", len(trials) / run_count)
    return [trials[index] for index in sorted(trials)], errors


def _test_coverage(simulation: Simulation, trials: list[CalibrationTrial]) -> tuple[list[QuantityRow], list[str]]:
    """Return the test statistics for each estimate of each unknown, and a note wherever intervals were missing."""
    rows = []
    notes = []
    for _, options in simulation.spec.keyed_estimators:
        estimate_name = options.result_name
        for name in simulation.truths:
            key = (estimate_name, name)
            scored_trials = [trial for trial in trials if key in trial.scores]
            omitted_count = len(trials) - len(scored_trials)
            if omitted_count:
                notes.append(f"{estimate_name} gave no interval for {name} in {omitted_count:,} runs.")
            if not scored_trials:
                continue
            row: QuantityRow = {"estimate": estimate_name, "name": name}
            row |= summarise_calibration([trial.scores[key] for trial in scored_trials], options.level)
            row["omitted_runs"] = omitted_count
            row["untrusted_runs"] = sum(estimate_name in trial.untrusted_estimates for trial in trials)
            rows.append(row)
    return rows, notes


def _compute_ranks(estimate: Estimate, name: str, truth: Array, rng: np.random.Generator) -> Array | None:
    """Return the posterior probability below each element of `truth`, from the draws or from a Gaussian.

    Return None if there are no draws and the interval is not that of a Gaussian.
    """
    marginal = estimate.marginals[name]
    if marginal.mcse is not None:
        return compute_randomised_ranks(estimate.draws[name].reshape(-1, *truth.shape), truth, rng)
    if marginal.std is None:
        return None
    assert marginal.lower is not None
    assert marginal.upper is not None
    half_widths = [marginal.value - marginal.lower, marginal.upper - marginal.value]
    gaussian_half_width = compute_critical_value(estimate.diagnostics["level"], None) * marginal.std
    if not np.allclose(half_widths, gaussian_half_width, rtol=_GAUSSIAN_INTERVAL_TOLERANCE, atol=0):
        return None
    return np.asarray(ndtr((truth - marginal.value) / np.where(marginal.std > 0, marginal.std, np.inf)))
