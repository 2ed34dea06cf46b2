"""Formatting of an estimate to the precision that its standard deviation justifies."""

import math

# An estimate is shown up to this significant digit of its standard deviation.
_STD_SIGNIFICANT_DIGITS = 3
# The range of decimal exponents that are shown in fixed-point notation.
_MIN_FIXED_POINT_EXPONENT = -5
_MAX_FIXED_POINT_EXPONENT = 6
# A float64 has about this many reliable decimals after its leading digit.
_MAX_DECIMALS = 15


def select_resolution(std: float | None, lower: float | None, upper: float | None) -> float:
    """Return the smaller of `std` and the width of the interval, for `format_to_std_precision`, or inf without both.

    Under heavy tails the std may be infinite, or so large that it would round both bounds to the same number.
    """
    width = None if lower is None or upper is None else upper - lower
    return min((scale for scale in (std, width) if scale is not None and scale > 0), default=math.inf)


def format_to_std_precision(value: float, std: float) -> str:
    """Return `value` rounded to the third significant digit of `std`, or to six digits if `std` is 0 or not finite."""
    if not (math.isfinite(value) and 0 < std < math.inf):
        return f"{value:.6g}"
    last_exponent = math.floor(math.log10(std)) - (_STD_SIGNIFICANT_DIGITS - 1)
    leading_exponent = math.floor(math.log10(max(abs(value), std)))
    if _MIN_FIXED_POINT_EXPONENT <= leading_exponent <= _MAX_FIXED_POINT_EXPONENT and -last_exponent <= _MAX_DECIMALS:
        return f"{value:z.{max(-last_exponent, 0)}f}"
    return f"{value:.{min(leading_exponent - last_exponent, _MAX_DECIMALS)}e}"
