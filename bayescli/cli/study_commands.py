"""`bayes simulate`, `bayes calibrate` and `bayes compare`."""

import sys
from pathlib import Path
from typing import Any

import click

from bayescli.cli import options
from bayescli.cli.terminal import print_failure, print_json, print_line, print_note, print_success
from bayescli.core.exit_codes import EXIT_UNTRUSTED

_MAX_SIMULATION_COUNT = 1_000_000
# With fewer runs, a 95% interval is not expected to miss even once.
_MIN_CALIBRATION_RUNS = 20
_DEFAULT_CALIBRATION_RUNS = 200
_MAX_CALIBRATION_RUNS = 100_000


@click.command()
@options.spec
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="FILE.npz", help="Default: <name>-simulated.npz."
)
@click.option(
    "-n",
    "--count",
    type=click.IntRange(1, _MAX_SIMULATION_COUNT),
    metavar="N",
    help="Make N draws, along a first axis.",
)
@click.option("--keep-truth", is_flag=True, help="Use the spec's truth, and draw only the noise.")
@options.overrides
@click.option("--force", is_flag=True, help="Overwrite a file that is not a simulation.")
def simulate(
    spec: Path, output: Path | None, count: int | None, keep_truth: bool, overrides: tuple[str, ...], force: bool
) -> None:
    """Draw true values from the prior of SPEC, and data from its likelihood."""
    from bayescli.cli.progress import show_progress
    from bayescli.core.arrays import describe_shape
    from bayescli.files import FileStore
    from bayescli.spec.document import Document
    from bayescli.workflows.simulate import Simulation, check_output_path, write_simulation

    options.configure_process(None)
    output_path = output or Path(f"{spec.stem}-simulated.npz")
    check_output_path(output_path, force)
    with show_progress() as report_progress:
        document = Document.read(spec, overrides)
        simulation = Simulation.from_document(document, FileStore(spec.parent), count or 1, keep_truth, report_progress)
        arrays = simulation.build_arrays(stacked=count is not None)
        write_simulation(output_path, arrays)
    # The last array only marks the file as a simulation.
    for key, values in list(arrays.items())[:-1]:
        print_line(f"  {key}: {describe_shape(values.shape)}")
    for message in simulation.notes:
        print_note(message)
    print_success(f"The draws are in {output_path}")


@click.command()
@options.spec
@click.option(
    "-n",
    "--runs",
    "run_count",
    type=click.IntRange(_MIN_CALIBRATION_RUNS, _MAX_CALIBRATION_RUNS),
    default=_DEFAULT_CALIBRATION_RUNS,
    metavar="N",
    help=f"The number of simulations. Default: {_DEFAULT_CALIBRATION_RUNS}.",
)
@options.overrides
@options.jobs
@options.cluster
@options.as_json
def calibrate(
    spec: Path, run_count: int, overrides: tuple[str, ...], jobs: int | None, cluster: str | None, as_json: bool
) -> None:
    """Solve N simulations of SPEC, and test whether its intervals have their nominal coverage.

    The exit code is 3 if they do not, or if a simulation cannot be solved.
    """
    from bayescli.cli import tables
    from bayescli.cli.progress import show_progress
    from bayescli.spec.document import Document
    from bayescli.workflows.calibrate import calibrate

    options.configure_process(jobs)
    with show_progress() as report_progress:
        summary = calibrate(Document.read(spec, overrides), run_count, cluster, report_progress)
    if as_json:
        print_json(summary)
    else:
        tables.print_calibration_table(summary)
    for message in summary["notes"]:
        print_note(message)
    _print_calibration_failures(summary, run_count)
    if summary["status"] != "ok":
        sys.exit(EXIT_UNTRUSTED)
    print_success(f"The intervals are calibrated, to the precision of {run_count:,} runs.")


def _print_calibration_failures(summary: dict[str, Any], run_count: int) -> None:
    for quantity in summary["quantities"]:
        if not quantity["passed"]:
            print_failure(
                f"FAILED: the {quantity['estimate']} intervals of {quantity['name']} are {quantity['fault']}."
            )
    unsolved_count = summary["unsolved_runs"]
    if unsolved_count:
        print_failure(
            f"FAILED: {unsolved_count:,} of {run_count:,} runs were not solved, so the statistics may be biased."
        )


@click.command()
@click.argument("directories", nargs=-1, required=True, metavar="DIR...", type=click.Path(path_type=Path))
@options.as_json
def compare(directories: tuple[Path, ...], as_json: bool) -> None:
    """Compare the results in each DIR. The DIR of a sweep stands for all of its runs."""
    from bayescli.cli import tables
    from bayescli.output.stored_result import list_result_directories, load_estimates
    from bayescli.workflows.compare import compare_results

    result_directories = [path for directory in directories for path in list_result_directories(directory)]
    summary = compare_results([load_estimates(path, ["estimates"]) for path in result_directories])
    if as_json:
        print_json(summary)
    else:
        tables.print_comparison_table(summary["results"])
