"""Options and process set-up that several commands share."""

import signal
from pathlib import Path

import click

_MAX_JOBS = 1024  # Threads or processes. A larger `--jobs` is taken to be a typo.

spec = click.argument("spec", type=click.Path(path_type=Path))
overrides = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override one key, as in noise.std=0.1. Repeatable."
)
jobs = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, _MAX_JOBS),
    metavar="N",
    help="The number of threads or processes. Default: the available cores.",
)
cluster = click.option(
    "--cluster", metavar="ADDRESS", help="Use the Dask scheduler at ADDRESS, as in tcp://node1:8786."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print only the summary, as JSON, to standard output.")


def configure_process(core_count: int | None) -> None:
    """Prepare for a computation on `core_count` cores (all available ones if None), which SIGTERM interrupts."""
    from bayescli.core.lazy_modules import defer_import
    from bayescli.parallel.threads import set_core_count

    set_core_count(core_count)
    # SciPy imports every NumPy subpackage, including these slow and unused ones.
    defer_import("numpy.f2py")
    defer_import("numpy.testing")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
