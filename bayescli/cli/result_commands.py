"""`bayes report` and `bayes export`, which convert a stored result."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bayescli.cli.terminal import print_failure, print_line, print_note
from bayescli.core.errors import SpecError, format_list

if TYPE_CHECKING:
    from bayescli.output.stored_result import Results

_directory_argument = click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))


@click.command()
@_directory_argument
@click.option(
    "--figures",
    "figure_directory",
    type=click.Path(path_type=Path),
    metavar="FIGURE_DIR",
    help="Also save each figure in this directory.",
)
@click.option(
    "--format",
    "figure_format",
    type=click.Choice(["png", "pdf"], case_sensitive=False),
    help="The format of the saved figures. Default: png.",
)
@click.option("--force", is_flag=True, help="Overwrite a report or figure that bayescli did not write.")
def report(directory: Path, figure_directory: Path | None, figure_format: str | None, force: bool) -> None:
    """Write DIR/report.html, a self-contained report of the result in DIR."""
    if figure_format and not figure_directory:
        raise SpecError("--format applies to saved figures. Specify their directory with --figures.")
    from bayescli.output.directory import ResultDirectory
    from bayescli.output.stored_result import load_estimates
    from bayescli.report.page import Report

    results = load_estimates(directory, ("estimates", "views"))
    page = Report(results)
    result_directory = ResultDirectory(directory, directory, force)
    written_files = str(result_directory.add_report(page.render_html(), results.summary["outputs"]))
    if figure_directory:
        figure_paths = page.save_figures(figure_directory, figure_format or "png", force)
        written_files += f", and {len(figure_paths)} figures in {figure_directory}"
    _print_status(results, written_files)


@click.command()
@_directory_argument
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--force", is_flag=True, help="Overwrite a FILE that bayescli did not write.")
def export(directory: Path, file: Path, force: bool) -> None:
    """Write the result in DIR to FILE, whose extension is .mat, .csv, or .nc for ArviZ."""
    from bayescli.output.export import export_results, get_required_archives
    from bayescli.output.stored_result import load_estimates

    results = load_estimates(directory, get_required_archives(file))
    notes = export_results(results, file, force)
    _print_status(results, str(file), notes)


def _print_status(results: Results, written_files: str, notes: Sequence[str] = ()) -> None:
    """Print `notes`, a warning if the result is untrusted, and the description `written_files` to standard error."""
    for message in notes:
        print_note(message)
    if not results.trusted:
        failed_names = dict.fromkeys(check["name"] for check in results.summary["checks"] if not check["passed"])
        print_failure(
            f"UNTRUSTED: the result in {results.folder} failed a check ({format_list(failed_names)}).", bold=True
        )
    print_line(f"Wrote {written_files}", to_stderr=True)
