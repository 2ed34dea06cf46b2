"""`bayes solve`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bayescli.cli import options
from bayescli.cli.terminal import format_note_count, print_failure, print_json, print_note, print_success
from bayescli.core.errors import format_list
from bayescli.core.exit_codes import EXIT_UNTRUSTED, select_most_severe_code

if TYPE_CHECKING:
    from bayescli.workflows.batch import RunOutcome
    from bayescli.workflows.single import SolveRequest

_DEFAULT_OUTPUT_DIRECTORY = Path("results")


@click.command()
@click.argument("specs", nargs=-1, required=True, metavar="SPEC...", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="DIR", help="Default: results/<spec's name>.")
@options.overrides
@options.jobs
@options.cluster
@click.option("--resume", is_flag=True, help="Skip runs that are finished and unchanged, and continue the others.")
@click.option("--force", is_flag=True, help="Replace the result of another spec, or discard an unfinished run.")
@click.option(
    "--depfile", type=click.Path(path_type=Path), metavar="FILE.d", help="Write a make rule that lists the input files."
)
@options.as_json
@click.option("-q", "--quiet", is_flag=True, help="Print only errors and failed checks.")
def solve(
    specs: tuple[Path, ...],
    output: Path | None,
    overrides: tuple[str, ...],
    jobs: int | None,
    cluster: str | None,
    resume: bool,
    force: bool,
    depfile: Path | None,
    as_json: bool,
    quiet: bool,
) -> None:
    """Solve each SPEC and write the results.

    With several specs, each result is in DIR/<spec's name>, and the exit code is the most severe one.

    \b
    Exit codes:
      0    solved, and every check passed
      1    the run failed
      2    the spec, a file or the command line is invalid
      3    the results were written, but a check failed
      130  interrupted
    """
    from bayescli.spec.document import Document
    from bayescli.workflows import batch, make_rule
    from bayescli.workflows.single import SolveRequest

    options.configure_process(jobs)
    if depfile:
        make_rule.check_output_path(depfile, force)
    if len(specs) > 1:
        output_directory = output or _DEFAULT_OUTPUT_DIRECTORY
        runs = batch.list_spec_runs(specs, overrides, output_directory, resume, force)
    else:
        output_directory = output or _DEFAULT_OUTPUT_DIRECTORY / specs[0].stem
        request = SolveRequest(Document.read(specs[0], overrides), output_directory, resume, force)
        runs = batch.list_sweep_runs(request)

    show_tables = not (quiet or as_json)
    # Only a single spec without a sweep gives a run that has no name.
    if runs[0].request and not runs[0].name:
        summary = _solve_single(runs[0].request, cluster, show_tables, quiet)
        runs[0].record_summary(summary)
    else:
        summary = _solve_batch(runs, output_directory, cluster, force, show_tables, quiet)
    if depfile:
        make_rule.write_rule(depfile, [*specs, *(path for run in runs for path in run.source_paths)])
    if as_json:
        print_json(summary)
    sys.exit(select_most_severe_code(run.exit_code for run in runs))


def _solve_single(request: SolveRequest, cluster: str | None, show_tables: bool, quiet: bool) -> dict[str, Any]:
    """Solve `request` unless its result is up to date, print the outcome, and return the summary."""
    from bayescli.cli import display
    from bayescli.cli.progress import show_progress

    stored_summary = request.find_trusted_summary()
    if stored_summary:
        if not quiet:
            note_count = format_note_count(len(stored_summary["notes"]))
            print_success(f"Nothing has changed. The results are in {request.output_directory}{note_count}")
        return stored_summary
    with show_progress(enabled=not quiet) as report_progress:
        result, summary = request.solve(report_progress, cluster)
    if show_tables:
        display.print_estimates(result)
    display.print_status(result, request.output_directory, quiet)
    return summary


def _solve_batch(
    runs: list[RunOutcome], output_directory: Path, cluster: str | None, force: bool, show_tables: bool, quiet: bool
) -> dict[str, Any]:
    """Solve `runs`, write and print the table of their outcomes, and return the summary of the batch."""
    from bayescli.cli import tables
    from bayescli.cli.progress import show_progress
    from bayescli.output.directory import SUMMARY_FILE_NAME
    from bayescli.workflows import batch, outcomes

    outcomes.check_output_path(output_directory, force)
    with show_progress(enabled=not quiet) as report_progress:
        pending_names = {run.name for run in runs}

        def record_completion(run: RunOutcome) -> None:
            pending_names.discard(run.name)
            finished_count = len(runs) - len(pending_names)
            report_progress(f"{finished_count:,} of {len(runs):,} runs have finished", finished_count / len(runs))

        report_progress(f"solving {len(runs):,} runs", 0)
        batch.solve_runs(runs, cluster, record_completion)

    # The table is written before anything is printed, since printing can fail.
    table_path = outcomes.write_table(runs, output_directory)
    if show_tables:
        tables.print_batch_table(runs)
    _print_batch_failures(runs)
    if not quiet:
        if (output_directory / SUMMARY_FILE_NAME).exists():
            print_note(
                f"the result in {output_directory} itself is from an earlier run, and is not part of this batch."
            )
        passed_count = sum(run.exit_code == 0 for run in runs)
        print_status = print_success if passed_count == len(runs) else print_failure
        note_count = format_note_count(sum(len(run.summary["notes"]) for run in runs if run.summary))
        print_status(
            f"{passed_count:,} of {len(runs):,} runs passed every check{note_count}. The table is in {table_path}"
        )
    return outcomes.summarise_outcomes(runs)


def _print_batch_failures(runs: list[RunOutcome]) -> None:
    """Print each distinct failure once, with the names of the runs that it affects."""
    names_by_failure: dict[tuple[int, str], list[str]] = {}
    for run in runs:
        if run.exit_code:
            names_by_failure.setdefault((run.exit_code, run.message), []).append(run.name)
    for (exit_code, message), names in names_by_failure.items():
        prefix = "FAILED" if exit_code == EXIT_UNTRUSTED else "error:"
        print_failure(f"{prefix} {format_list(names, 2)}: {message}")
