"""Decoding of the attributes with which NetCDF and HDF5 variables pack values and mark missing ones.

They are defined in the NetCDF User's Guide, appendix A, and in the CF Conventions, sections 2.5.1 and 8.1.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError, quote_value
from bayescli.files.conversion import convert_array

ATTRIBUTE_NAMES = (
    "scale_factor",
    "add_offset",
    "_FillValue",
    "missing_value",
    "valid_range",
    "valid_min",
    "valid_max",
    "_Unsigned",
)
_PACKING_ATTRIBUTES = ("scale_factor", "add_offset")
# The value that NetCDF stores in an element that was never written, by the type's kind and size in bytes.
# One-byte types have no default, since every value of a byte may be data.
_DEFAULT_FILL_VALUES = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
# xarray stores NumPy's NaT as this integer, without an attribute that marks it as missing.
_NOT_A_TIME = -(2**63)


def decode_variable(stored: Array, attributes: Mapping[str, Any], is_netcdf: bool) -> Array:
    """Return `stored * scale_factor + add_offset`, with NaN wherever `attributes` mark a value as missing."""
    numeric_attributes = {
        name: _parse_attribute(name, value) for name, value in attributes.items() if name != "_Unsigned"
    }
    if is_netcdf:
        numeric_attributes = _get_default_attributes(stored.dtype) | numeric_attributes
    if stored.dtype.kind == "i" and _decode_attribute_text(attributes.get("_Unsigned", "")).lower() == "true":
        numeric_attributes |= {
            name: _cast_to_unsigned(value.astype(stored.dtype))
            for name, value in numeric_attributes.items()
            if name not in _PACKING_ATTRIBUTES and value.dtype.kind == "i" and value.min() < 0
        }
        stored = _cast_to_unsigned(stored)
    values = convert_array(stored)
    is_packed = any(name in numeric_attributes for name in _PACKING_ATTRIBUTES)
    if is_packed:
        offset = float(numeric_attributes.get("add_offset", [0])[0])
        values = values * _get_scale_factor(numeric_attributes) + offset
    missing_masks = [find_sentinel(stored, sentinel) for sentinel in _list_sentinels(numeric_attributes)]
    missing_masks += _find_outside_range(stored, values if is_packed else None, numeric_attributes)
    for missing_mask in missing_masks:
        if missing_mask.any():
            values = np.where(missing_mask, np.nan, values)
    return values


def find_sentinel(stored: Array, sentinel: Any) -> Array:
    """Return a mask of the elements of `stored` that equal `sentinel`, which may have a different precision."""
    return stored == _round_to_stored_precision(sentinel, stored)


def _get_default_attributes(dtype: np.dtype[Any]) -> dict[str, Array]:
    """Return the sentinels that apply to a NetCDF variable of `dtype` unless its attributes override them."""
    type_code = dtype.str[1:]
    defaults = {}
    if type_code in _DEFAULT_FILL_VALUES:
        defaults["_FillValue"] = np.array([_DEFAULT_FILL_VALUES[type_code]], dtype)
    if type_code == "i8":
        defaults["missing_value"] = np.array([_NOT_A_TIME])
    return defaults


def _get_scale_factor(attributes: Mapping[str, Array]) -> float:
    return float(attributes.get("scale_factor", [1])[0])


def _list_sentinels(attributes: Mapping[str, Array]) -> list[Any]:
    return [*attributes.get("_FillValue", ()), *attributes.get("missing_value", ())]


def _round_to_stored_precision(number: Any, stored: Array) -> Any:
    return stored.dtype.type(number) if stored.dtype.kind == "f" else number


def _find_outside_range(stored: Array, unpacked: Array | None, attributes: Mapping[str, Array]) -> list[Array]:
    """Return, for each bound of the valid range, a mask of the elements that violate it.

    The bounds apply to the `stored` numbers, but some programs write floating-point bounds for the `unpacked` values.
    """
    bounds = [*zip((np.less, np.greater), attributes.get("valid_range", ()), strict=False)]
    bounds += [(np.less, bound) for bound in attributes.get("valid_min", ())]
    bounds += [(np.greater, bound) for bound in attributes.get("valid_max", ())]
    masks = [violates(stored, _round_to_stored_precision(bound, stored)) for violates, bound in bounds]
    if unpacked is None or stored.dtype.kind == "f" or not any(bound.dtype.kind == "f" for _, bound in bounds):
        return masks
    # Packing moves a value that lies on a bound by up to half a quantisation step.
    half_step = abs(_get_scale_factor(attributes)) / 2
    unpacked_masks = [violates(unpacked, bound) & (abs(unpacked - bound) > half_step) for violates, bound in bounds]
    if not all(float(bound).is_integer() for _, bound in bounds):
        return unpacked_masks
    is_ambiguous = np.any(masks, axis=0) != np.any(unpacked_masks, axis=0)
    if (is_ambiguous & ~np.isin(stored, _list_sentinels(attributes))).any():
        raise SpecError(
            "the valid range has a floating-point type, so it may apply before or after scale_factor and add_offset. "
            "Store it in the integer type of the array, or remove it."
        )
    return masks


def _cast_to_unsigned(array: Array) -> Array:
    return array.view(array.dtype.str.replace("i", "u"))


def _decode_attribute_text(value: Any) -> str:
    text = np.ravel(value)[0]
    return text.decode("latin-1") if isinstance(text, bytes) else str(text)


def _parse_attribute(name: str, value: Any) -> Array:
    """Return the numbers of an attribute as a vector. Some programs write them as text."""
    numbers = np.ravel(value)
    expected_size = 2 if name == "valid_range" else 1
    try:
        if numbers.dtype.kind not in "biufc":
            numbers = numbers.astype(float)
        if name == "missing_value" or numbers.size == expected_size:
            return numbers
    except TypeError, ValueError:
        pass
    expected = "two numbers" if name == "valid_range" else "a number"
    raise SpecError(
        f"the attribute {name} is {quote_value(np.asarray(value).tolist())}. Set it to {expected}, or remove it."
    )
