"""Parallel solution of several specs and sweeps. A run that fails does not stop the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bayescli.core.errors import SpecError
from bayescli.core.exit_codes import EXIT_UNTRUSTED, explain_error
from bayescli.core.redaction import redact_settings
from bayescli.files import FileStore, parse_entry
from bayescli.parallel.pool_factory import open_worker_pool
from bayescli.parallel.workers import WorkerPool
from bayescli.result import NoteCode
from bayescli.spec.document import Document
from bayescli.workflows.single import SolveRequest, solve_on_worker
from bayescli.workflows.sweep import apply_combination, list_combinations


@dataclass
class RunOutcome:
    """One run of a batch: its request, and its exit code and summary once it has ended."""

    # The result directory, relative to that of the batch. It is empty for a single spec without a sweep.
    name: str
    # None once the run has ended with an error.
    request: SolveRequest | None = None
    # The values of the swept keys, with credentials redacted.
    settings: dict[str, Any] = field(default_factory=dict)
    exit_code: int = 0
    # The error, or the failed checks.
    message: str = ""
    summary: dict[str, Any] | None = None
    # Whether `--resume` found a current result, so that nothing was solved.
    was_skipped: bool = False

    @property
    def source_paths(self) -> list[Path]:
        """The files that the run read."""
        if not (self.request and self.summary):
            return []
        files = FileStore(self.request.document.path.parent)
        return [files.resolve_path(parse_entry(entry).file) for entry in self.summary["files"]]

    @property
    def note_labels(self) -> str:
        """The labels of the result's notes, for one cell of a table."""
        if not (self.summary and self.summary["notes"]):
            return ""
        if "note_details" not in self.summary:
            # The result was written before notes had codes.
            return "see `notes` in summary.json"
        labels = {code.value: code.label for code in NoteCode}
        codes = dict.fromkeys(detail["code"] for detail in self.summary["note_details"])
        return "; ".join(labels.get(code, code) for code in codes)

    def record_error(self, error: Exception) -> None:
        """End the run with the exit code and message of `error`."""
        self.request = None
        self.exit_code, self.message = explain_error(error)

    def record_summary(self, summary: dict[str, Any]) -> None:
        """End the run with the `summary` of its result."""
        failed_checks = [check for check in summary["checks"] if not check["passed"]]
        self.summary = summary
        self.exit_code = EXIT_UNTRUSTED if failed_checks else 0
        self.message = " ".join(f"{check['name']}: {check['estimate']}: {check['message']}" for check in failed_checks)


def list_sweep_runs(request: SolveRequest, parent_name: str = "") -> list[RunOutcome]:
    """Return a pending run for each combination of the sweep in `request`, or a single run if it has no sweep."""
    if "sweep" not in request.document.values:
        return [RunOutcome(parent_name, request)]
    runs = []
    for name, settings in list_combinations(request.document).items():
        document = apply_combination(request.document, settings)
        run_request = replace(request, document=document, output_directory=request.output_directory / name)
        run_name = f"{parent_name}/{name}" if parent_name else name
        runs.append(RunOutcome(run_name, run_request, redact_settings(settings)))
    return runs


def list_spec_runs(
    paths: Sequence[Path], overrides: Sequence[str], output_directory: Path, resume: bool, force: bool
) -> list[RunOutcome]:
    """Return the runs of the spec files `paths`. A spec that cannot be read gives a run that has already failed."""
    runs = []
    paths_by_stem: dict[str, Path] = {}
    distinct_paths = {path.resolve(): path for path in paths}.values()
    for path in distinct_paths:
        directory = output_directory / path.stem
        first_path = paths_by_stem.setdefault(path.stem.casefold(), path)
        if first_path != path:
            raise SpecError(f"{first_path} and {path} would share {directory}. Rename one, or solve them separately.")
        try:
            runs += list_sweep_runs(SolveRequest(Document.read(path, overrides), directory, resume, force), path.stem)
        except SpecError as error:
            failed_run = RunOutcome(path.stem)
            failed_run.record_error(error)
            runs.append(failed_run)
    return runs


def solve_runs(runs: list[RunOutcome], cluster: str | None, on_end: Callable[[RunOutcome], None]) -> None:
    """Solve `runs` in parallel, record the outcome in each, and call `on_end` with each run as it ends."""
    pending: list[tuple[RunOutcome, SolveRequest]] = []
    for run in runs:
        request = _prepare_run(run, cluster)
        if request:
            pending.append((run, request))
        else:
            on_end(run)
    with open_worker_pool(cluster if pending else None, len(pending)) as pool:
        function: Callable[..., Any] = solve_on_worker if pool.is_remote else _solve_locally
        for index, future in pool.iter_completed(function, _list_arguments([request for _, request in pending], pool)):
            run, request = pending[index]
            try:
                # A remote worker returns the result, and a local one writes it and returns the summary.
                run.record_summary(request.write_result(future.result()) if pool.is_remote else future.result())
            except Exception as error:
                run.record_error(error)
            on_end(run)


def _prepare_run(run: RunOutcome, cluster: str | None) -> SolveRequest | None:
    """Return the request of `run` if it must be solved. Otherwise record why it need not or cannot be."""
    if not run.request:
        return None
    try:
        summary = run.request.find_current_summary()
        if summary:
            run.record_summary(summary)
            run.was_skipped = True
            return None
        if cluster:
            run.request.check_writable()
    except Exception as error:
        run.record_error(error)
    return run.request


def _list_arguments(requests: list[SolveRequest], pool: WorkerPool) -> list[tuple[Any, ...]]:
    """Return the arguments of the worker function for each request. The runs of a sweep share one file bundle."""
    values_by_path: dict[Path, list[Any]] = {}
    for request in requests:
        values_by_path.setdefault(request.document.path, []).append(request.document.values)
    bundles = {path: pool.send_files(path.parent, values) for path, values in values_by_path.items()}
    if pool.is_remote:
        return [(request.document, bundles[request.document.path]) for request in requests]
    return [(request,) for request in requests]


def _solve_locally(request: SolveRequest) -> dict[str, Any]:
    _, summary = request.solve()
    return summary
