"""The run of one problem: validation, loading, planning and solution by each estimator."""

import hashlib
import json
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bayescli.checkpoint import Checkpoint
from bayescli.core.arrays import Array
from bayescli.core.deadline import DeadlineExceeded, enforce_deadline
from bayescli.core.errors import ModelError, SpecError
from bayescli.core.hashing import hash_arrays
from bayescli.core.limits import MAX_PLOT_ELEMENTS, format_bytes
from bayescli.core.progress import ProgressCallback, ignore_progress
from bayescli.files import FileStore
from bayescli.inference.planner import Plan, create_plan
from bayescli.inference.summaries.autocorrelation import list_autocorrelation_notes
from bayescli.inference.summaries.black_box import add_failure_check, check_linearity
from bayescli.inference.summaries.checks import check_finiteness, check_nuggets, compare_with_truth
from bayescli.inference.summaries.timeout import create_timeout_check, create_unfinished_estimate
from bayescli.output.views import build_data_views
from bayescli.result import Estimate, Result
from bayescli.spec.build import build_problem
from bayescli.spec.document import Document
from bayescli.spec.schema import Spec, dump_with_defaults, validate_spec
from bayescli.spec.scope import Scope
from bayescli.spec.tasks import build_tasks

# Building and planning a problem count toward `max_time` only beyond this time, which an ordinary spec stays within.
LOADING_SECONDS = 1.0
# The decimal places of the times in the summary.
SECONDS_DECIMALS = 4
# The options of a sampler that may change when a run resumes, because the draws so far do not depend on them.
_RESUMABLE_OPTIONS = ("ess", "draws", "max_time", "level")

# Draws for plots are generated up to this total cost in nanoseconds, and up to this count.
_PLOT_DRAWS_COST_NS = 3e6
_MAX_PLOT_DRAWS = 400
# The minimum count is generated even if it costs more: up to this cost, or this fraction of the method's cost.
_MIN_PLOT_DRAWS = 3
_MIN_PLOT_DRAWS_COST_NS = 3e7
_MIN_PLOT_DRAWS_COST_FRACTION = 0.03


class LoadingTimeout(ModelError):
    """`max_time` ran out before the problem was built and planned."""


def create_empty_result(spec: Spec) -> Result:
    """Return the untrusted result, without any estimate, of a spec whose loading `max_time` ended."""
    estimates = {}
    for _, options in spec.keyed_estimators:
        diagnostics = {"method": "none", "reason": "max_time ran out", "seconds": 0.0, "level": options.level}
        check = create_timeout_check(options.max_time, "building the problem")
        estimates[options.result_name] = Estimate({}, diagnostics=diagnostics, checks=[check])
    return Result(
        title=spec.title,
        estimates=estimates,
        truth={},
        simulated_data=[],
        has_numbered_observations=bool(spec.observations),
        sizes={"unknowns": 0, "observations": 0, "missing": 0},
        named_arrays={},
        complex_keys=set(),
        provenance={"spec": dump_with_defaults(spec), "files": {}, "data_digest": None},
    )


def list_time_limits(spec: Spec) -> list[float]:
    """Return the `max_time` of every estimator, or an empty list if one of them has none."""
    limits = [options.max_time for _, options in spec.keyed_estimators if options.max_time]
    return limits if len(limits) == len(spec.keyed_estimators) else []


class ProblemRun:
    """A spec that has been validated, loaded and planned, and is ready to be solved.

    `spec` is the validated spec, `problem` the problem that it describes, and `plans` has a plan for each estimator.
    """

    def __init__(self, document: Document, files: FileStore | None = None) -> None:
        """Load `document`. Pass the `files` of other runs to reuse the arrays that they have read."""
        self._document = document
        if files is None:
            self._files = FileStore(document.path.parent, document.in_memory_arrays)
        else:
            self._files = files.with_arrays(document.in_memory_arrays)
        with self._configure_errors():
            self.spec = validate_spec(document.values)
            self._scope = Scope(self._files, self.spec.flatten)
            # The time of the steps that all estimators share, which counts toward the `max_time` of each.
            self._shared_seconds = -LOADING_SECONDS
            try:
                with self._enforce_shared_deadline():
                    self.problem = build_problem(self.spec, self._scope)
                    self.plans = self._create_plans()
            except DeadlineExceeded:
                raise LoadingTimeout("max_time ran out while the problem was being built. Raise max_time.") from None
            self._shared_seconds = max(self._shared_seconds, 0.0)

    @property
    def sizes(self) -> dict[str, int]:
        """The numbers of elements of the unknowns, of observed data and of missing data."""
        problem = self.problem
        missing_count = sum(observation.data.size for observation in problem.observations) - problem.data_count
        return {"unknowns": problem.size, "observations": problem.data_count, "missing": missing_count}

    def create_checkpoint(self, output_directory: Path) -> Checkpoint:
        """Return the checkpoint of this run in `output_directory`."""
        # The digests are computed on demand, because most runs never save a checkpoint.
        return Checkpoint(
            output_directory, lambda: self._files.get_digests() | self._key_digests, self._files.hash_entry
        )

    def check_disk_space(self, checkpoint: Checkpoint) -> None:
        """Raise `SpecError` if the disk of `checkpoint` cannot hold the draws, unless `max_time` may end them first."""
        for plan in self.plans:
            required_bytes = plan.cost.disk_bytes
            if not required_bytes or plan.task.estimator.max_time:
                continue
            free_bytes = checkpoint.get_free_bytes()
            if required_bytes > free_bytes:
                with self._document.locate_errors():
                    raise SpecError(
                        f"the draws need {format_bytes(required_bytes)} of disk space, half of it for the checkpoint, "
                        f"and {format_bytes(free_bytes)} is free. Lower `draws`, `ess` or `chains`, "
                        "or use CM, which keeps no draws.",
                        *plan.task.key,
                    )

    def solve(self, checkpoint: Checkpoint, progress: ProgressCallback = ignore_progress) -> Result:
        """Run every estimator, and return a result without provenance or arrays for plots."""
        self.check_disk_space(checkpoint)
        with self._configure_errors():
            if any(observation.approximation for observation in self.problem.observations):
                return self.create_result(self._solve_with_approximation(checkpoint, progress))
            return self.create_result(self._solve_estimators(checkpoint, progress))

    def solve_with_metadata(self, checkpoint: Checkpoint, progress: ProgressCallback) -> Result:
        """Run every estimator, and return a result with everything that a result directory stores."""
        observations = self.problem.observations
        with ThreadPoolExecutor(1) as pool:
            # Adding 0.0 converts -0.0 to 0.0, so that equal data have equal digests.
            data_digest = pool.submit(hash_arrays, *(observation.data.ravel() + 0.0 for observation in observations))
            result = self.solve(checkpoint, progress)
        with self._configure_errors():
            for estimate, plan in zip(result.estimates.values(), self.plans, strict=True):
                _add_plot_draws(estimate, plan)
        result.provenance = {
            "spec": dump_with_defaults(self.spec) | {"flatten": self.problem.order},
            "files": self._files.get_digests(),
            "data_digest": data_digest.result(),
        }
        all_data = [observation.join_complex_parts(observation.data) for observation in observations]
        result.views = build_data_views(all_data, self.plot_axes) | self._collect_prior_arrays()
        return result

    def create_unfinished_estimates(self, activity: str, seconds: float) -> dict[str, Estimate]:
        """Return the estimates of a run that `max_time` ended during `activity`, before any estimator had a result."""
        estimates = {}
        for plan in self.plans:
            options = plan.task.estimator
            estimate = create_unfinished_estimate(plan.task)
            estimate.checks.append(create_timeout_check(options.max_time, activity))
            _add_method_diagnostics(estimate, plan, seconds)
            estimates[options.result_name] = estimate
        return estimates

    def create_result(self, estimates: dict[str, Estimate]) -> Result:
        """Return the result of this problem with `estimates`."""
        problem = self.problem
        observations = problem.observations
        complex_keys: set[str | int] = {name for name, quantity in problem.derived.items() if quantity.is_complex}
        complex_keys |= {index for index, observation in enumerate(observations) if observation.prediction.is_complex}
        return Result(
            title=self.spec.title,
            estimates=estimates,
            truth=problem.truth,
            simulated_data=[observation.data if observation.is_simulated else None for observation in observations],
            has_numbered_observations=bool(self.spec.observations),
            sizes=self.sizes,
            named_arrays=problem.coordinate_arrays,
            complex_keys=complex_keys,
        )

    @cached_property
    def plot_axes(self) -> dict[str, Array]:
        """The vector inputs that the data may be plotted against, first those that a forward model names."""
        blocks = [self._document.values, *self._document.values.get("observations", [])]
        model_words = re.findall(r"\w+", repr([block.get("forward") for block in blocks]))
        data_words = re.findall(r"\w+", repr([block.get("data") for block in blocks]))
        vectors = self._scope.get_vector_inputs()
        candidates = [*model_words, *self._document.find_required_inputs(model_words)]
        return {name: vectors[name] for name in candidates if name in vectors and name not in data_words}

    @contextmanager
    def _configure_errors(self) -> Iterator[None]:
        """Add source locations to spec errors, and silence floating-point warnings."""
        # Overflow and NaN are expected wherever a search strays. They mean zero density, and the results are checked.
        with self._document.locate_errors(), np.errstate(all="ignore"):
            yield

    @contextmanager
    def _enforce_shared_deadline(self) -> Iterator[None]:
        """Limit a step that all estimators need to the longest of their remaining times."""
        limits = list_time_limits(self.spec)
        start_time = time.monotonic()
        with enforce_deadline(max(limits) - self._shared_seconds if limits else None) as deadline:
            yield
        self._shared_seconds += time.monotonic() - start_time - deadline.paused_seconds
        if deadline.has_stopped_solver:
            raise DeadlineExceeded

    @cached_property
    def _key_digests(self) -> dict[str, str]:
        """The digest of each key that determines the draws, as a checkpoint stores it.

        A run may resume with another length, level or title, and with other estimators in addition.
        """
        values = {
            key: value for key, value in dump_with_defaults(self.spec).items() if key not in ("title", "estimator")
        }
        for _, options in self.spec.keyed_estimators:
            if options.result_name == "CM":
                for key, value in dump_with_defaults(options).items():
                    if key not in _RESUMABLE_OPTIONS:
                        values[f"estimator.{key}"] = value
        # Storing digests instead of values avoids rewriting a spec's inline arrays every few seconds.
        return {f"`{key}`": hashlib.sha256(json.dumps(value).encode()).hexdigest() for key, value in values.items()}

    def _create_plans(self) -> list[Plan]:
        return [create_plan(task) for task in build_tasks(self.spec, self.problem, self._scope)]

    def _solve_with_approximation(self, checkpoint: Checkpoint, progress: ProgressCallback) -> dict[str, Estimate]:
        """Add the approximation errors to the noise, plan again for the new noise, and run every estimator."""
        from bayescli.inference.approximation_error import add_approximation_errors

        start_time = time.perf_counter()
        try:
            with self._enforce_shared_deadline():
                checks = add_approximation_errors(self.problem, self.spec.seed, progress, checkpoint.partial_work)
                self.plans = self._create_plans()
        except DeadlineExceeded:
            return self.create_unfinished_estimates("comparing the models", time.perf_counter() - start_time)
        comparison_seconds = time.perf_counter() - start_time
        estimates = self._solve_estimators(checkpoint, progress)
        for estimate in estimates.values():
            estimate.checks += checks
            diagnostics = estimate.diagnostics
            diagnostics["seconds"] = round(diagnostics["seconds"] + comparison_seconds, SECONDS_DECIMALS)
        return estimates

    def _solve_estimators(self, checkpoint: Checkpoint, progress: ProgressCallback) -> dict[str, Estimate]:
        estimates: dict[str, Estimate] = {}
        for index in _order_plans(self.plans):
            # Estimators share a cache, whose entries may be unfinished after a timeout, so the next gets a new task.
            if self.create_result(estimates).has_timed_out:
                self.plans[index] = create_plan(build_tasks(self.spec, self.problem, self._scope)[index])
            plan = self.plans[index]
            options = plan.task.estimator
            timeout = options.max_time - self._shared_seconds if options.max_time else None
            estimate = _run_plan(plan, progress, checkpoint, timeout)
            # The residuals of an estimate that failed a check say nothing about the model.
            if all(check.passed for check in estimate.checks):
                estimate.notes += list_autocorrelation_notes(self.problem, estimate, lambda: self.plot_axes)
            estimates[options.result_name] = estimate
        names = [plan.task.estimator.result_name for plan in self.plans]
        return {name: estimates[name] for name in names}

    def _collect_prior_arrays(self) -> dict[str, Array]:
        """Return the small arrays from files that the prior uses, so that a report can draw from the prior."""
        blocks = [self._document.values.get(key) for key in ("prior", "unknowns")]
        blocks_text = repr([blocks, self._document.find_required_inputs(blocks)])
        in_memory_arrays = {json.dumps({"file": name}): array for name, array in self._files.in_memory_arrays.items()}
        arrays = {
            entry: array
            for entry, array in (self._files.cached_arrays | in_memory_arrays).items()
            if repr(json.loads(entry)["file"]) in blocks_text
            and isinstance(array, np.ndarray)
            and array.size <= MAX_PLOT_ELEMENTS
        }
        views = {f"file_{index}": array for index, array in enumerate(arrays.values())}
        if arrays:
            views["files"] = np.array(list(arrays))
        return views


def _order_plans(plans: list[Plan]) -> list[int]:
    """Return the indices of `plans` in the order to run them: a MAP that may need the draws of CM comes last."""

    def may_need_draws(index: int) -> bool:
        estimator = plans[index].task.estimator
        return estimator.type == "MAP" and estimator.corrects_intervals and plans[index].method.is_general

    return sorted(range(len(plans)), key=may_need_draws)


def _run_plan(plan: Plan, progress: ProgressCallback, checkpoint: Checkpoint, timeout: float | None) -> Estimate:
    """Run the planned method for at most `timeout` seconds, and add the checks that apply to every estimate."""
    task = plan.task
    start_time = time.perf_counter()
    latest_activity = "starting"

    def report_progress(activity: str, fraction: float | None) -> None:
        nonlocal latest_activity
        latest_activity = activity
        progress(f"{task.estimator.type}: {activity}", fraction)

    estimate = None
    has_timed_out = True
    with suppress(DeadlineExceeded), enforce_deadline(timeout) as deadline:
        task.context.begin(report_progress, checkpoint, np.inf if timeout is None else deadline.stop_time)
        estimate = plan.run()
        estimate.checks.append(check_finiteness(task, estimate))
        estimate.checks += check_nuggets(task, estimate.before_omission or estimate)
        estimate.checks += check_linearity(task, estimate.before_omission or estimate)
        add_failure_check(task, estimate)
        estimate.before_omission = None
        compare_with_truth(task, estimate)
        has_timed_out = deadline.has_stopped_solver
    if estimate is None:
        estimate = create_unfinished_estimate(task)
    if has_timed_out:
        estimate.checks.insert(0, create_timeout_check(task.estimator.max_time, latest_activity))
    estimate.tuned = task.context.tuned_values
    estimate.notes += task.posterior.problem.notes
    _add_method_diagnostics(estimate, plan, time.perf_counter() - start_time)
    return estimate


def _add_method_diagnostics(estimate: Estimate, plan: Plan, seconds: float) -> None:
    """Put the method, the reason for it, its duration and the level first in the diagnostics of `estimate`."""
    diagnostics: dict[str, Any] = {
        "method": plan.method.name,
        "reason": plan.cost.reason + estimate.diagnostics.pop("reason", ""),
        "seconds": round(seconds, SECONDS_DECIMALS),
        "level": plan.task.estimator.level,
    }
    estimate.diagnostics = diagnostics | estimate.diagnostics


def _add_plot_draws(estimate: Estimate, plan: Plan) -> None:
    """Generate draws for plots, if `estimate` has none and they add little to the cost of the solve."""
    if estimate.lazy_draws and not estimate.draws:
        draw_cost_ns, draw = estimate.lazy_draws
        count = min(
            int(_PLOT_DRAWS_COST_NS / draw_cost_ns), MAX_PLOT_ELEMENTS // plan.task.posterior.size, _MAX_PLOT_DRAWS
        )
        max_cost_ns = max(_MIN_PLOT_DRAWS_COST_NS, _MIN_PLOT_DRAWS_COST_FRACTION * plan.cost.cost_ns)
        if count >= _MIN_PLOT_DRAWS or _MIN_PLOT_DRAWS * draw_cost_ns < max_cost_ns:
            estimate.draws = draw(max(count, _MIN_PLOT_DRAWS))
    estimate.lazy_draws = None
