"""Conversion of the Python objects that `bayescli.solve` accepts to the plain values that YAML would give."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import KeyPath, SpecError, attach_key, format_key_path
from bayescli.core.limits import MAX_SPEC_DEPTH
from bayescli.files.conversion import convert_array


def to_plain_value(value: Any, key: KeyPath, arrays: dict[str, Array]) -> Any:
    """Return `value`, which is located at `key`, as numbers, strings, lists and dictionaries.

    Each NumPy, SciPy or pandas array is copied into `arrays`, and is replaced by `{"file": name}`.
    """
    if len(key) > MAX_SPEC_DEPTH:
        raise SpecError(f"the nesting exceeds the limit of {MAX_SPEC_DEPTH} levels. Flatten it.", key[0])
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(name): to_plain_value(item, (*key, str(name)), arrays) for name, item in value.items()}
    if isinstance(value, list | tuple | range) or (key[0] == "sweep" and len(key) == 2 and np.ndim(value)):
        if key[0] == "sweep" or key[-1] == "observations" or not any(map(_is_array, value)):
            return [to_plain_value(item, (*key, index), arrays) for index, item in enumerate(value)]
        if len({np.shape(row) for row in value}) > 1:
            raise SpecError("the rows have different lengths. Pad them with NaN to equal lengths.", *key)
        value = np.array(value)
    if hasattr(value, "columns") and key in (("inputs",), ("truth",)):
        return to_plain_value(dict(value), key, arrays)
    value = _convert_nullable_frame(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic | complex) or getattr(value, "shape", None) == ():
        return f"{value.real}{value.imag:+}j" if np.iscomplexobj(value) else np.asarray(value).item()
    if not hasattr(value, "shape"):
        message = f"the value is a {type(value).__name__}. Give a number, string, list, dict or array."
        raise SpecError(message, *key)
    return {"file": _store_array(value, key, arrays)}


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "shape", ()))


def _convert_nullable_frame(value: Any) -> Any:
    """Convert a pandas object with nullable columns to floats, with NaN for NA. Return any other value unchanged."""
    if hasattr(value, "to_numpy") and getattr(np.asarray(value).dtype, "kind", "") == "O":
        with suppress(TypeError, ValueError):
            return value.astype("Float64").to_numpy(float, na_value=np.nan)
    return value


def _store_array(value: Any, key: KeyPath, arrays: dict[str, Array]) -> str:
    """Add a copy of `value` to `arrays`, with NaN for masked elements, and return its name."""
    if np.ma.isMA(value) and value.mask.any():
        value = np.ma.filled(value * 1.0, np.nan)
    # The suffix marks the array as being in NumPy's row-major order.
    name = f"<{format_key_path(key)}>.npy"
    with attach_key(*key):
        array = convert_array(value)
    arrays[name] = array.copy()
    return name
