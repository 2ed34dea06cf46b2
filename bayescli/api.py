"""The Python API. It runs the same code as the command line, and therefore gives the same numbers."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bayescli.core.errors import ModelError, SpecError
from bayescli.core.exit_codes import EXIT_INVALID_INPUT, EXIT_UNTRUSTED
from bayescli.output.stored_result import Results, load_results
from bayescli.parallel.threads import override_core_count
from bayescli.spec.document import Document
from bayescli.workflows import batch, outcomes
from bayescli.workflows.single import SolveRequest

__all__ = ["Results", "UntrustedWarning", "load", "solve"]


class UntrustedWarning(UserWarning):
    """A result failed a check."""


def load(folder: str | os.PathLike[str]) -> Results:  # naming: allow
    """Read the result in the directory `folder`.

    The result is a mapping of the arrays in estimates.npz, with the attributes `summary`, `samples` and `trusted`.
    If it failed a check, an `UntrustedWarning` is issued.
    """
    results = load_results(Path(folder))
    _warn_if_untrusted(results)
    return results


def solve(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    output: str | os.PathLike[str] | None = None,
    *,
    changes: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
    resume: bool = False,
    force: bool = False,
) -> Any:
    """Solve `spec`: the path of a spec file, or a mapping of its keys that may hold NumPy, SciPy or pandas arrays.

    The result is written to the directory `output`; without it, no file is kept. `changes` maps dotted keys to new
    values, like `--set`. `jobs`, `cluster`, `resume` and `force` act like the options of `bayes solve`.

    Return what `load` returns, or for a sweep a dictionary of such results by run name. Raise `SpecError` for invalid
    input, and `ModelError` if a forward model fails.
    """
    document = Document.from_mapping(spec) if isinstance(spec, Mapping) else Document.read(Path(spec))
    document = document.with_changes(changes or {}, "the change to")
    is_sweep = "sweep" in document.values
    with TemporaryDirectory(prefix="bayescli-") as temporary_directory, override_core_count(jobs):
        request = SolveRequest(document, Path(output or temporary_directory), resume, force)
        directories = _solve_sweep(request, cluster) if is_sweep else _solve_single(request, cluster)
        results_by_name = {name: load_results(directory) for name, directory in directories.items()}
    for name, results in results_by_name.items():
        _warn_if_untrusted(results)
        if not output:
            results_by_name[name] = replace(results, folder=None)
    return results_by_name if is_sweep else results_by_name[""]


def _solve_single(request: SolveRequest, cluster: str | None) -> dict[str, Path]:
    """Solve a spec without a sweep, and return its result directory under an empty run name."""
    if not request.find_trusted_summary():
        request.solve(cluster=cluster)
    return {"": request.output_directory}


def _solve_sweep(request: SolveRequest, cluster: str | None) -> dict[str, Path]:
    """Solve every run of a sweep, and return the result directories by run name."""
    outcomes.check_output_path(request.output_directory, request.force)
    runs = batch.list_sweep_runs(request)
    batch.solve_runs(runs, cluster, lambda outcome: None)
    outcomes.write_table(runs, request.output_directory)
    for run in runs:
        if run.exit_code not in (0, EXIT_UNTRUSTED):
            error_type = SpecError if run.exit_code == EXIT_INVALID_INPUT else ModelError
            raise error_type(f"{run.name}: {run.message}")
    return {run.name: request.output_directory / run.name for run in runs}


def _warn_if_untrusted(results: Results) -> None:
    failures = [f"{check['name']}: {check['message']}" for check in results.summary["checks"] if not check["passed"]]
    if failures:
        warnings.warn(f"the result failed a check. {' '.join(failures)}", UntrustedWarning, stacklevel=3)
