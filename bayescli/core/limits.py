"""The documented limits on input sizes, and the memory budget of a task."""

import math

from bayescli.core import resources
from bayescli.core.errors import SpecError

# The limits on input, which docs/limits.md lists. They turn an oversized input into an error before it is processed.
MAX_SPEC_BYTES = 4_000_000
MAX_SPEC_DEPTH = 32
MAX_SPEC_VALUES = 1_000_000
MAX_SWEEP_RUNS = 10_000
MAX_EACH_PROBLEMS = 10_000_000
MAX_FORMULA_LENGTH = 20_000
MAX_ARRAY_ELEMENTS = 500_000_000
MAX_ARRAY_AXES = 8
# The number of scale hyperparameters whose marginal posterior mode can be searched for.
MAX_MARGINAL_MODE_SCALES = 12
# The number of prior draws from which the approximation error of a reduced model is estimated.
MAX_APPROXIMATION_ERROR_DRAWS = 10_000

# The size of a float64.
BYTES_PER_ELEMENT = 8
# Every method allocates about this many arrays with the size of the unknowns.
WORK_VECTOR_COUNT = 16
# The number of elements stored for plots, for the data and for the draws of one estimate.
MAX_PLOT_ELEMENTS = 2**18

# MCMC draws are retained in memory up to this total number of elements.
MAX_RETAINED_ELEMENTS = 2**23
# Credible intervals and R-hat need this many draws in total, and R-hat this many of each chain, at any draw size.
MIN_RETAINED_DRAWS = 2000
_MIN_RETAINED_DRAWS_PER_CHAIN = 400
# The diagnostics of one element need memory in proportion to its number of draws, so that number is capped too.
_MAX_RETAINED_DRAWS = 2**20
# Thinning halves the retained draws, so this many are retained for each effective draw that the intervals need, unless
# that exceeds these numbers of draws or of elements.
_RETAINED_DRAWS_PER_INTERVAL_ESS = 2.2
_MAX_INTERVAL_DRAWS = 2**21
_MAX_INTERVAL_ELEMENTS = 2**28
# If the retained draws have more elements than this, they are stored in single precision.
MAX_DOUBLE_PRECISION_ELEMENTS = 2**25

# A smaller allocation is not checked, so that a small task never reads the limits of the machine.
_MIN_CHECKED_BYTES = 100e6
# The fraction of the memory limit that a task may budget. The remainder allows for errors in its estimate.
_USABLE_MEMORY_FRACTION = 0.8

_BYTE_UNITS = ("bytes", "kB", "MB", "GB", "TB", "PB")
_BYTE_UNIT_RATIO = 1000


def check_shape(shape: tuple[int, ...]) -> None:
    """Raise `SpecError` if a float64 array of `shape` would exceed a limit or the available memory."""
    if len(shape) > MAX_ARRAY_AXES:
        raise SpecError(f"an array with {len(shape)} axes exceeds the limit of {MAX_ARRAY_AXES}. Use fewer axes.")
    element_count = math.prod(shape)
    byte_count = BYTES_PER_ELEMENT * element_count
    if element_count > MAX_ARRAY_ELEMENTS:
        violation = f"exceeds the limit of {MAX_ARRAY_ELEMENTS:,} elements"
    elif not fits_in_memory(byte_count):
        violation = f"needs {describe_memory_shortage(byte_count)}"
    else:
        return
    dimensions = " x ".join(f"{length:.9g}" for length in shape)
    raise SpecError(f"an array of {dimensions} {violation}. Check the sizes.")


def fits_in_memory(byte_count: float) -> bool:
    """Return whether `byte_count` bytes can be allocated in addition to what this process already uses."""
    return byte_count < _MIN_CHECKED_BYTES or byte_count < _get_free_memory()


def describe_memory_shortage(byte_count: float) -> str:
    """Return the text that follows "needs" in the message that rejects an allocation of `byte_count` bytes."""
    return (
        f"about {format_bytes(byte_count)}, but only {format_bytes(_get_free_memory())} of the "
        f"{format_bytes(resources.get_memory_limit())} of memory that this process may use is available"
    )


def _get_free_memory() -> float:
    return max(_USABLE_MEMORY_FRACTION * resources.get_memory_limit() - resources.get_resident_memory(), 0)


def count_retained_draws(chain_count: int, draw_size: int, interval_ess: float) -> int:
    """Return the maximum number of draws of each chain that stay in memory, for draws of `draw_size` elements.

    `interval_ess` is the effective sample size that the credible intervals need.
    """
    total_count = max(min(MAX_RETAINED_ELEMENTS // draw_size, _MAX_RETAINED_DRAWS), MIN_RETAINED_DRAWS)
    max_interval_count = max(min(_MAX_INTERVAL_ELEMENTS // draw_size, _MAX_INTERVAL_DRAWS), MIN_RETAINED_DRAWS)
    if interval_ess <= max_interval_count:
        total_count = max(total_count, min(int(_RETAINED_DRAWS_PER_INTERVAL_ESS * interval_ess), max_interval_count))
    return max(total_count // chain_count, _MIN_RETAINED_DRAWS_PER_CHAIN)


def uses_single_precision(chain_count: int, draw_size: int, interval_ess: float) -> bool:
    """Return whether even the minimum number of draws is so large that they are retained in single precision."""
    draw_count = count_retained_draws(chain_count, draw_size, interval_ess) * chain_count
    return draw_count * draw_size > MAX_DOUBLE_PRECISION_ELEMENTS


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` with three significant digits and a decimal unit, such as "1.5 GB"."""
    power = min(int(math.log(max(byte_count, 1), _BYTE_UNIT_RATIO)), len(_BYTE_UNITS) - 1)
    return f"{byte_count / _BYTE_UNIT_RATIO**power:.3g} {_BYTE_UNITS[power]}"
