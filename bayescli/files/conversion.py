"""Conversion of nested lists and stored arrays to float64, complex128 or, for a mask, bool."""

import re
from typing import Any

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError, quote_value
from bayescli.core.limits import check_shape
from bayescli.linalg.operators import SparseArray

# The texts, in lower case, that denote a missing value.
MISSING_VALUE_TEXTS = frozenset({"", "na", "nan", "-nan", "n/a", "#n/a", "null", "none"})
_UNSIGNED_NUMBER = r"(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan)"
_COMPLEX_NUMBER = re.compile(
    rf"\(?([-+]?{_UNSIGNED_NUMBER}) ?(?:\+(?=-))?([-+]) ?({_UNSIGNED_NUMBER})[ij]\)?", re.IGNORECASE
)
_RAGGED_MESSAGE = "the rows have different lengths. Give every row the same number of elements."


def parse_complex(text: str) -> complex | None:
    """Parse a complex number with both parts, such as NumPy's `(1+2j)` or MATLAB's `1 - 2i`, or return None."""
    match = _COMPLEX_NUMBER.fullmatch(text.strip())
    if match is None:
        return None
    real_part, imaginary_sign, imaginary_part = match.groups()
    return complex(float(real_part), float(imaginary_sign + imaginary_part))


def convert_nested_lists(nested_lists: Any) -> Array:
    """Convert nested lists from YAML or JSON to an array, with NaN for None and for texts such as NA."""
    try:
        objects = np.array(nested_lists, dtype=object)
    except ValueError:
        raise SpecError(_RAGGED_MESSAGE) from None
    check_shape(objects.shape)
    elements = objects.reshape(-1)
    if elements.size and all(type(element) is bool for element in elements):
        return objects.astype(bool)
    dtype: type = float
    for index, element in enumerate(elements):
        if type(element) in (int, float):
            continue
        value = _parse_element(element)
        elements[index] = value
        if isinstance(value, complex):
            dtype = complex
    try:
        return objects.astype(dtype)
    except OverflowError:
        raise SpecError("a number is too large for floating point. Use a larger unit.") from None


def _parse_element(element: Any) -> complex:
    """Return the complex number or the NaN that a non-numeric list element denotes, or raise SpecError."""
    if isinstance(element, list):
        raise SpecError(_RAGGED_MESSAGE)
    if element is None:
        return np.nan
    if isinstance(element, str):
        value = parse_complex(element)
        if value is not None:
            return value
        if element.lower() in MISSING_VALUE_TEXTS:
            return np.nan
    if isinstance(element, dict):
        hint = "Give a list of numbers, not of records."
    elif isinstance(element, bool):
        hint = "In a mask, every element must be true or false. Elsewhere, write 1 or 0."
    else:
        hint = "Put commas between numbers, without quotes, and write arithmetic as {formula: ...}."
    raise SpecError(f"{quote_value(element)} is not a number. {hint}")


def convert_array(value: Any) -> Array | SparseArray:
    """Convert a NumPy array of any numeric type to float64, complex128 or bool, and a sparse matrix to CSR float64."""
    if hasattr(value, "tocsr"):
        return _convert_sparse(value)
    check_shape(np.shape(value))
    array = np.asarray(value)
    check_numeric(array.dtype)
    if array.dtype == bool:
        return array
    return array.astype(complex if array.dtype.kind == "c" else float, copy=False)


def check_numeric(dtype: np.dtype[Any]) -> None:
    """Raise SpecError unless `dtype` is Boolean, integer, floating-point or complex."""
    if dtype.kind not in "biufc":
        raise SpecError("the array contains text, records or objects. Save a numeric array.")


def _convert_sparse(value: SparseArray) -> SparseArray:
    from scipy import sparse

    check_shape((max(value.shape),))
    if hasattr(value, "check_format"):
        # SciPy does not validate the indices that it loads from a file, and would read out of bounds.
        value.check_format(full_check=True)
    matrix = sparse.csr_array(value)
    if matrix.dtype.kind == "c" or not np.isfinite(matrix.data).all():
        raise SpecError("the sparse matrix contains a NaN, an infinite or a complex value. Save finite real numbers.")
    return matrix.astype(float)
