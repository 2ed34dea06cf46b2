"""The `each` workflow: many problems that differ only in their data or inputs.

One problem, the pilot, is solved individually first. The others are solved as a batch where that is possible, and the
batch is accepted only if it agrees with individual solutions of a sample. The rest are solved individually.
"""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from bayescli.checkpoint import Checkpoint
from bayescli.core.arrays import Array
from bayescli.core.deadline import DeadlineExceeded, defer_interrupt, enforce_deadline
from bayescli.core.errors import ModelError, SpecError, format_key_path
from bayescli.core.hashing import hash_arrays
from bayescli.core.limits import BYTES_PER_ELEMENT, MAX_ARRAY_ELEMENTS, WORK_VECTOR_COUNT, fits_in_memory, format_bytes
from bayescli.core.progress import ProgressCallback
from bayescli.files import FileStore
from bayescli.graph.black_box_op import has_black_box
from bayescli.inference.batched import linear, nonlinear
from bayescli.inference.batched.base import BatchSolution, evaluate_rows
from bayescli.inference.summaries.black_box import list_linear_functions
from bayescli.inference.summaries.timeout import create_timeout_check
from bayescli.output.views import build_data_views
from bayescli.parallel.file_bundle import FileBundle
from bayescli.parallel.pool_factory import open_worker_pool
from bayescli.parallel.workers import WorkerPool
from bayescli.problem import ProblemStack
from bayescli.result import TIMEOUT_CHECK, Check, Result
from bayescli.settings import FileArray
from bayescli.spec.batched_problem import build_batched_problem
from bayescli.spec.document import Document
from bayescli.spec.schema import dump_with_defaults, validate_spec
from bayescli.workflows.aggregation import ALL_ESTIMATES, ResultAggregator, ResultChunk
from bayescli.workflows.in_memory import receive_files, send_files, solve_in_memory
from bayescli.workflows.problem_set import ProblemSet
from bayescli.workflows.run import SECONDS_DECIMALS, ProblemRun, list_time_limits

# The total time of the individual solves above which starting worker processes pays off.
MIN_PARALLEL_SECONDS = 1.5
# The target duration of one task of a worker, which solves several problems.
CHUNK_SECONDS = 0.5
# By default, covariances are written only if those of all problems have at most this many elements (64 MiB).
_MAX_COVARIANCE_ELEMENTS = 2**23
# The number of problems that are tried as the pilot before the spec is rejected.
_MAX_PILOT_ATTEMPTS = 20
# The number of arrays as large as all data: the predictions of a chunk and of the full result, and the residuals.
_DATA_COPY_COUNT = 3
# Fewer problems than this are not solved as a batch.
_MIN_BATCH_SIZE = 3
# If very many problems are suspect, as when the model fits none, about this many of them are solved individually.
_SUSPECT_AUDIT_COUNT = 16
# The key of the finished problems in the partial work of a checkpoint.
_CHECKPOINT_KEY = "each"
_PILOT_ACTIVITY = "solving one of the problems"


@dataclass(frozen=True)
class Pilot:
    """The problem `index` of `problems`, which is loaded and planned as `run`."""

    problems: ProblemSet
    index: int
    run: ProblemRun


def load_pilot(document: Document, files: FileStore) -> Pilot:
    """Load the first problem that can be built, in increasing order of the number of missing values."""
    with document.locate_errors():
        problems = ProblemSet.from_spec(document, validate_spec(document.values), files)
    missing_counts = sum(np.isnan(table).reshape(len(problems), -1).sum(axis=1) for table in problems.tables.values())
    errors = []
    for index in np.argsort(missing_counts, kind="stable")[:_MAX_PILOT_ATTEMPTS].tolist():
        try:
            run = ProblemRun(problems.build_document(index, index), files)
        except SpecError as error:
            error.message += f" This is for problem {index} of `each`, which slices its arrays along the first axis."
            errors.append(error)
            continue
        with document.locate_errors():
            _check_memory(len(problems), run)
        sizes = [run.problem.size, *(quantity.node.size for quantity in run.problem.derived.values())]
        if len(problems) * np.sum(np.square(sizes)) > _MAX_COVARIANCE_ELEMENTS:
            changes = {
                format_key_path((*key, "covariance")): False
                for key, options in run.spec.keyed_estimators
                if options.covariance is None
            }
            problems = replace(problems, document=problems.document.with_changes(changes))
            run = ProblemRun(problems.build_document(index, index), files)
        return Pilot(problems, index, run)
    raise errors[0]


def estimate_each_bytes(problem_count: int, run: ProblemRun) -> float:
    """Return the memory for the results of `problem_count` problems like `run`, and for solving them as a batch."""
    element_count = WORK_VECTOR_COUNT * run.plans[0].task.reported_size + _DATA_COPY_COUNT * run.problem.data_count
    return BYTES_PER_ELEMENT * problem_count * len(run.plans) * element_count


def solve_each(
    document: Document,
    files: FileStore,
    progress: ProgressCallback,
    cluster: str | None,
    checkpoint: Checkpoint | None = None,
) -> Result:
    """Solve all problems within the sum of the estimators' `max_time`. `checkpoint` keeps those that are finished."""
    start_time = time.perf_counter()
    pilot = load_pilot(document, files)
    run = pilot.run
    aggregator = ResultAggregator(len(pilot.problems))
    partial_work = checkpoint.partial_work if checkpoint else {}
    if _CHECKPOINT_KEY in partial_work:
        aggregator.restore(partial_work[_CHECKPOINT_KEY])

    time_limits = list_time_limits(run.spec)
    pilot_result = None
    with suppress(DeadlineExceeded), enforce_deadline(sum(time_limits) if time_limits else None) as deadline:
        progress(_PILOT_ACTIVITY, None)
        pilot_result = solve_in_memory(run, with_metadata=False)
        solver = _EachSolver(pilot, pilot_result, time.perf_counter() - start_time, files)
        with closing(solver.iter_chunks(aggregator.list_unfinished(), progress, cluster)) as chunks:
            for chunk in chunks:
                is_finished = _is_finished(chunk, is_past_deadline=time.monotonic() > deadline.stop_time)
                with defer_interrupt():
                    aggregator.add(chunk, is_finished)
    if pilot_result is None:
        pilot_result = run.create_result(run.create_unfinished_estimates(_PILOT_ACTIVITY, 0))
    if aggregator.list_unfinished().size:
        partial_work[_CHECKPOINT_KEY] = aggregator.to_tree()
        aggregator.add_timeout(pilot_result, create_timeout_check(sum(time_limits), "solving the problems of `each`"))

    with document.locate_errors():
        result = aggregator.build_result(pilot_result, round(time.perf_counter() - start_time, SECONDS_DECIMALS))
    result.provenance = {
        "spec": dump_with_defaults(validate_spec(document.values)) | {"flatten": run.problem.order},
        "files": files.with_arrays(document.in_memory_arrays).get_digests(),
        "data_digest": hash_arrays(*pilot.problems.tables.values()),
    }
    result.views = _build_views(pilot, result)
    return result


def try_build_batch(pilot: Pilot, files: FileStore) -> ProblemStack | None:
    """Return all problems as one, or None if they must be solved individually."""
    problems = pilot.problems
    problem = pilot.run.problem
    if len(problems) < _MIN_BATCH_SIZE or has_black_box(*(node for term in problem.terms for node in term.nodes)):
        return None
    if any(observation.is_simulated or observation.approximation for observation in problem.observations):
        return None
    return build_batched_problem(pilot.run.spec, files.with_arrays(problems.document.in_memory_arrays), problems.tables)


def solve_individually(problems: ProblemSet, local_index: int, problem_index: int, files: FileStore) -> ResultChunk:
    """Solve the problem at `local_index` of `problems`. An error becomes a failure of the check `solved`."""
    try:
        run = ProblemRun(problems.build_document(local_index, problem_index), files)
        return ResultChunk.from_individual(problem_index, solve_in_memory(run, with_metadata=False))
    except (SpecError, ModelError) as error:
        return ResultChunk(np.array([problem_index]), checks=[(ALL_ESTIMATES, Check("solved", False, str(error)))])


class _EachSolver:
    """Solves the problems of `each`, given the result of the pilot and the time that it took."""

    def __init__(self, pilot: Pilot, pilot_result: Result, pilot_seconds: float, files: FileStore) -> None:
        self._pilot = pilot
        self._problems = pilot.problems
        self._pilot_result = pilot_result
        self._pilot_chunk = ResultChunk.from_individual(pilot.index, pilot_result)
        self._pilot_seconds = pilot_seconds
        self._files = files

    def iter_chunks(self, indices: Array, progress: ProgressCallback, cluster: str | None) -> Generator[ResultChunk]:
        """Yield the results of the problems `indices`, first those of batches and then the individual ones."""
        batch_chunks: list[ResultChunk] = []
        # The problems that remain in a resumed run are those that must be solved individually.
        if len(indices) == len(self._problems) and not self._pilot_result.has_timed_out:
            progress(f"solving {len(indices):,} problems as a batch", None)
            with np.errstate(all="ignore"):
                batch_chunks = self._solve_batches()
        for chunk in batch_chunks:
            yield chunk
            indices = _remove_indices(indices, chunk.indices)
        if self._pilot.index in indices:
            yield self._pilot_chunk
        elif batch_chunks:
            # A batch has no checks of its own, so the pilot's are reported.
            yield replace(self._pilot_chunk, arrays={}, methods={}, interval_methods={}, notes=[])
        indices = indices[indices != self._pilot.index]
        task_count = len(indices) if len(indices) * self._pilot_seconds > MIN_PARALLEL_SECONDS else 0
        with open_worker_pool(cluster if indices.size else None, task_count) as pool:
            for solved_count, chunk in enumerate(self._iter_individual_chunks(indices, pool)):
                yield chunk
                progress(f"solving problem {solved_count + 1:,} of {len(indices):,}", solved_count / len(indices))

    def _solve_batches(self) -> list[ResultChunk]:
        """Return a chunk for each batched method that applies to every estimator and passes the audits."""
        stack = try_build_batch(self._pilot, self._files)
        if stack is None:
            return []
        indices = np.arange(len(self._problems))
        chunks = []
        for solve_batch in (linear.solve_batch, nonlinear.solve_batch):
            solutions = self._solve_estimators(solve_batch, stack, indices)
            if not solutions:
                continue
            solved_indices = next(reversed(solutions.values())).rows
            truth = _evaluate_truth(stack, solved_indices, self._pilot_result)
            chunk = ResultChunk.from_batch(solutions, truth, self._pilot_result)
            audit_count = max(solution.audit_count for solution in solutions.values())
            if solve_batch is nonlinear.solve_batch and self._pilot.index in chunk.indices:
                # The comparison with the pilot below counts as one audit. It does not for a linear batch, which
                # steps from the pilot's solution and therefore agrees with it trivially.
                audit_count -= 1
            suspicion_scores = np.zeros(len(self._problems))
            suspicion_scores[solved_indices] = sum(solution.suspicion_scores for solution in solutions.values())
            chunk = self._audit(chunk, suspicion_scores, audit_count)
            if (
                chunk.indices.size
                and chunk.agrees_with(self._pilot_chunk)
                and _is_linear_at_extremes(self._pilot.run, chunk)
            ):
                chunks.append(chunk)
                indices = _remove_indices(indices, chunk.indices)
        return chunks

    def _solve_estimators(
        self, solve_batch: Callable[..., BatchSolution | None], stack: ProblemStack, indices: Array
    ) -> dict[str, BatchSolution]:
        """Return the batched solution for each estimator, or nothing unless `solve_batch` applies to all of them."""
        if not indices.size:
            return {}
        solutions = {}
        for plan, (name, estimate) in zip(self._pilot.run.plans, self._pilot_result.estimates.items(), strict=True):
            solution = solve_batch(stack, indices, plan, self._pilot.index, estimate)
            if solution is None:
                return {}
            solutions[name] = solution
        return solutions

    def _audit(self, chunk: ResultChunk, suspicion_scores: Array, audit_count: int) -> ResultChunk:
        """Return the part of a batched `chunk` that individual solutions confirm.

        Nothing is confirmed unless `audit_count` unsuspicious problems agree. A problem with a positive suspicion score
        may have a better mode, and is removed, unless there are many and a sample that includes the worst agrees too.
        """
        ranked_indices = chunk.indices[np.argsort(-suspicion_scores[chunk.indices], kind="stable")]
        suspect_indices = ranked_indices[suspicion_scores[ranked_indices] > 0]
        regular_indices = ranked_indices[suspicion_scores[ranked_indices] == 0]
        regular_stride = max(len(regular_indices) // max(audit_count, 1), 1)
        if not self._agrees_individually(chunk, regular_indices[::-regular_stride][:audit_count]):
            return chunk.without(chunk.indices)
        if len(suspect_indices) > 2 * _SUSPECT_AUDIT_COUNT:
            worst_count = _SUSPECT_AUDIT_COUNT // 2
            suspect_stride = 2 * len(suspect_indices) // _SUSPECT_AUDIT_COUNT
            sample = np.append(suspect_indices[:worst_count], suspect_indices[worst_count::suspect_stride])
            if self._agrees_individually(chunk, sample):
                return chunk
        return chunk.without(suspect_indices)

    def _agrees_individually(self, chunk: ResultChunk, indices: Array) -> bool:
        """Return whether `chunk` agrees with the individual solution of each of the problems `indices`."""
        for index in indices.tolist():
            if index == self._pilot.index:
                reference = self._pilot_chunk
            else:
                reference = solve_individually(self._problems, index, index, self._files)
            if not chunk.agrees_with(reference):
                return False
        return True

    def _iter_individual_chunks(self, indices: Array, pool: WorkerPool) -> Iterator[ResultChunk]:
        """Solve the problems `indices` on `pool`, and yield the result of each as its task completes."""
        if not indices.size:
            return
        problems_per_worker = math.ceil(len(indices) / pool.worker_count)
        task_size = int(np.clip(CHUNK_SECONDS / self._pilot_seconds, 1, problems_per_worker))
        files_argument = send_files(pool, self._problems.document, self._files)
        tasks = [
            (self._problems.select(task_indices), task_indices, files_argument)
            for task_indices in np.split(indices, range(task_size, len(indices), task_size))
        ]
        for _, future in pool.iter_completed(_solve_subset, tasks):
            for chunk in future.result():
                # A Python model may have read other files in a worker than in this process.
                for entry in sorted(set(chunk.file_entries) - set(self._files.list_entries())):
                    self._files.hash_entry(entry)
                yield chunk


def _solve_subset(
    problems: ProblemSet, indices: Array, files_argument: FileStore | FileBundle | None
) -> list[ResultChunk]:
    """Solve each of `problems` individually on a worker. `indices` are their indices in the full set."""
    files = receive_files(problems.document, files_argument)
    chunks = [
        solve_individually(problems, local_index, problem_index, files)
        for local_index, problem_index in enumerate(indices.tolist())
    ]
    chunks[0].file_entries = files.list_entries()
    return chunks


def _remove_indices(indices: Array, removed_indices: Array) -> Array:
    return indices[~np.isin(indices, removed_indices, kind="table")]


def _is_finished(chunk: ResultChunk, is_past_deadline: bool) -> bool:
    """Return whether a resumed run need not solve the problems of `chunk` again."""
    failed_names = {check.name for _, check in chunk.checks if not check.passed}
    if is_past_deadline:
        # More time may correct any check that fails after the deadline, such as a sampler's.
        return not failed_names
    return TIMEOUT_CHECK not in failed_names


def _check_memory(problem_count: int, run: ProblemRun) -> None:
    required_bytes = estimate_each_bytes(problem_count, run)
    element_count = problem_count * len(run.plans) * (run.plans[0].task.reported_size + run.problem.data_count)
    if element_count > MAX_ARRAY_ELEMENTS or not fits_in_memory(required_bytes):
        raise SpecError(f"the results need about {format_bytes(required_bytes)}. Solve the problems in parts.", "each")


def _is_linear_at_extremes(run: ProblemRun, chunk: ResultChunk) -> bool:
    """Test each function that is declared linear on the problems with the minimum and maximum of each unknown."""
    functions = list_linear_functions(run.problem)
    if not functions:
        return True
    for estimate_name in chunk.methods:
        estimates = {name: chunk.arrays[f"{name}_{estimate_name}"] for name in run.problem.unknowns}
        extreme_positions = [
            np.unravel_index(flat_index, estimate.shape)[0]
            for estimate in estimates.values()
            for flat_index in (estimate.argmin(), estimate.argmax())
        ]
        values = {name: estimate[np.unique(extreme_positions)] for name, estimate in estimates.items()}
        if not all(function.is_linear_at(values) for function in functions):
            return False
    return True


def _evaluate_truth(stack: ProblemStack, indices: Array, pilot_result: Result) -> dict[str, Array]:
    """Return the true values for the problems `indices`, of each quantity that has a truth in `pilot_result`."""
    truth = dict(zip(stack.truth, evaluate_rows(stack, list(stack.truth.values()), indices), strict=True))
    true_unknowns = {name: values for name, values in truth.items() if name in stack.problem.unknowns}
    derived_names = [name for name in pilot_result.truth if name not in truth]
    derived_nodes = [stack.problem.derived[name].node for name in derived_names]
    return truth | dict(zip(derived_names, evaluate_rows(stack, derived_nodes, indices, true_unknowns), strict=True))


def _build_views(pilot: Pilot, result: Result) -> dict[str, Array]:
    """Return the data for plots, if those of every observation are either a sliced table or simulated."""
    run = pilot.run
    all_data = []
    for index, (_, settings) in enumerate(run.spec.keyed_observations):
        source = run.spec.inputs.get(settings.data) if isinstance(settings.data, str) else None
        data = pilot.problems.tables.get(source.file) if isinstance(source, FileArray) else None
        if data is None:
            data = result.named_arrays.get(f"data_{index}" if result.has_numbered_observations else "data")
        if data is None:
            return {}
        observation = run.problem.observations[index]
        shape = observation.data.shape[1:] if observation.prediction.is_complex else observation.data.shape
        all_data.append(data.reshape(len(pilot.problems), *shape))
    return build_data_views(all_data, run.plot_axes, problem_axis_count=1)
