"""The `bayes` command. Each subcommand imports what it needs in its body, so that `--help` loads nothing numerical."""

import atexit
import gc
import os
import sys
from pathlib import Path
from typing import Any, override

import click

from bayescli import __version__
from bayescli.cli import options, result_commands, solve_command, study_commands
from bayescli.cli.terminal import open_closed_streams, print_failure, write_output
from bayescli.core.errors import SpecError
from bayescli.core.exit_codes import explain_error
from bayescli.core.lazy_modules import defer_import
from bayescli.core.resources import limit_blas_threads

# Idle OpenBLAS threads spin for 2 to this power of CPU cycles. NumPy and SciPy each bundle an OpenBLAS, and with a long
# timeout the idle threads of one occupy the cores that the other needs.
_BLAS_SPIN_EXPONENT = 18
# Net allocations between garbage collections. A small solve creates up to about 120,000 objects and almost no garbage,
# so a collection would only delay it.
_GC_ALLOCATION_THRESHOLD = 150_000


class _ErrorHandlingGroup(click.Group):
    """A command group that turns every exception into one message and its exit code."""

    @override
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException, click.exceptions.Exit:
            raise
        except (Exception, KeyboardInterrupt) as error:
            exit_code, message = explain_error(error)
        print_failure(f"error: {message}")
        sys.exit(exit_code)


@click.group(cls=_ErrorHandlingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="bayescli")
def main() -> None:
    """Solve Bayesian inverse problems that are specified in YAML.

    \b
    To get started:
      bayes new deconvolution -o first.yaml
      bayes solve first.yaml
    """
    open_closed_streams()
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", str(_BLAS_SPIN_EXPONENT))
    limit_blas_threads()
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    # Freezing the heap skips the final garbage collection.
    atexit.register(gc.freeze)
    # Beautiful Soup, which decodes text files, imports these modules, and they would take a fifth of the start-up time.
    defer_import("soupsieve")
    defer_import("charset_normalizer")


main.add_command(solve_command.solve)
main.add_command(result_commands.report)
main.add_command(result_commands.export)
main.add_command(study_commands.simulate)
main.add_command(study_commands.calibrate)
main.add_command(study_commands.compare)


@main.command()
@options.spec
@options.overrides
def check(spec: Path, overrides: tuple[str, ...]) -> None:
    """Validate SPEC and print the plan, without solving. For a sweep or `each`, the plan is the first problem's."""
    from bayescli.cli.display import print_plan
    from bayescli.spec.document import Document
    from bayescli.workflows.check import check_spec

    run, batch_sizes = check_spec(Document.read(spec, overrides))
    print_plan(run, batch_sizes)


@main.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for use in an editor."""
    import json

    from bayescli.spec.json_schema import build_json_schema

    write_output(json.dumps(build_json_schema(), indent=1) + "\n")


@main.command()
@click.argument("name", required=False)
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Default: standard output.")
@click.option("--force", is_flag=True, help="Overwrite FILE.")
def new(name: str | None, output: Path | None, force: bool) -> None:
    """Write the example spec NAME, or list the examples."""
    from bayescli.cli import examples

    if name is not None:
        examples.write_example(name, output, force)
    elif output:
        raise SpecError("-o requires the name of an example. `bayes new` lists them.")
    else:
        examples.print_examples()
