"""The exit codes of the command, and the code and message for each type of exception."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from bayescli.core.errors import ModelError, SpecError

EXIT_FAILURE = 1
EXIT_INVALID_INPUT = 2
# The results were written, but at least one check failed.
EXIT_UNTRUSTED = 3
# The shell's convention is 128 plus the number of SIGINT.
EXIT_INTERRUPTED = 130

_CODES_BY_DECREASING_SEVERITY = (EXIT_INVALID_INPUT, EXIT_FAILURE, EXIT_UNTRUSTED)


def select_most_severe_code(codes: Iterable[int]) -> int:
    """Return the exit code of a batch whose runs have `codes`."""
    distinct_codes = set(codes)
    return next((code for code in _CODES_BY_DECREASING_SEVERITY if code in distinct_codes), 0)


@contextmanager
def attach_file_name(path: object) -> Iterator[None]:
    """Set `path` as the file name of any `OSError` from the block that has none, such as that of a failed write."""
    try:
        yield
    except OSError as error:
        if not error.filename:
            error.filename = str(path)
        raise


def explain_error(error: BaseException) -> tuple[int, str]:
    """Return the exit code and the message for `error`. If BAYES_DEBUG is set, an unexpected error is re-raised."""
    match error:
        case KeyboardInterrupt():
            return EXIT_INTERRUPTED, (
                "the run was interrupted. Use --resume to continue from the finished results and any MCMC checkpoint."
            )
        case SpecError():
            return EXIT_INVALID_INPUT, str(error)
        case ModelError():
            return EXIT_FAILURE, str(error)
        case MemoryError():
            return EXIT_FAILURE, "the process ran out of memory. `bayes check` estimates how much a spec needs."
        case OSError():
            description = str(error.strerror or error)
            return EXIT_FAILURE, f"{description}: {error.filename}" if error.filename else description
    if os.environ.get("BAYES_DEBUG"):
        raise error
    return EXIT_FAILURE, f"this is a fault in bayescli ({error!r}). Set BAYES_DEBUG=1 to print the traceback."
