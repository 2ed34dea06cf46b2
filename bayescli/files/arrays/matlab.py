"""The reader for MATLAB's MAT-files: SciPy reads versions 4 to 7, and version 7.3 is HDF5."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import matlab

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.core.limits import check_shape
from bayescli.files.arrays.matlab_validation import list_variables, validate_variable
from bayescli.files.conversion import convert_array
from bayescli.files.keys import check_unique, resolve_key, split_key
from bayescli.files.selection import select_part
from bayescli.settings import FileArray

# The major versions that `scipy.io.matlab.matfile_version` returns for MATLAB 5 to 7, and for MATLAB 7.3.
_LEVEL_5_VERSION = 1
_HDF5_VERSION = 2


def read_mat(path: Path, source: FileArray) -> Array:
    """Return the array that `source` selects, in the shape that it has in MATLAB."""
    version = matlab.matfile_version(str(path))[0]
    if version == _HDF5_VERSION:
        from bayescli.files.arrays.hdf5 import read_hdf5

        return read_hdf5(path, source, is_matlab=True)
    if version == _LEVEL_5_VERSION:
        name, has_logical = _select_level_5_variable(path, source.key)
    else:
        name = _select_level_4_variable(path, source.key)
        has_logical = False
    with warnings.catch_warnings():
        # SciPy only warns about VAX and Cray numbers in version 4, and then reads them as IEEE numbers.
        warnings.filterwarnings("error", "We do not support byte ordering")
        value = _load_array(path, name, source.key, mat_dtype=False)
    # SciPy distinguishes a logical array from uint8 only with `mat_dtype`, which also discards imaginary parts.
    if has_logical and isinstance(value, np.ndarray) and value.dtype == np.uint8:
        value = _load_array(path, name, source.key, mat_dtype=True)
    return select_part(source, convert_array(value))


def _load_array(path: Path, name: str, key: str | None, mat_dtype: bool) -> Any:
    variables = matlab.loadmat(str(path), variable_names=[name], spmatrix=False, mat_dtype=mat_dtype)
    return resolve_key({name: variables[name]}, key, _get_struct_fields)


def _select_variable(names: list[str], key: str | None) -> str:
    """Return the variable that `key` begins with. Of two with one name, SciPy reads the first and Octave the last."""
    name, _ = split_key(dict.fromkeys(names), key)
    check_unique(name, names)
    return name


def _select_level_4_variable(path: Path, key: str | None) -> str:
    """Return the name of the variable that `key` selects, after checking its declared shape."""
    variables = matlab.whosmat(str(path))
    names = [name for name, _, _ in variables]
    name = _select_variable(names, key)
    _, shape, matlab_class = variables[names.index(name)]
    check_shape(shape[:1] if matlab_class == "sparse" else shape)
    return name


def _select_level_5_variable(path: Path, key: str | None) -> tuple[str, bool]:
    """Validate the variable that `key` selects, and return its name and whether it contains a logical array."""
    variables = list_variables(path)
    # The variable without a name stores the contents of objects.
    name = _select_variable([name for name, _ in variables if name and not name.startswith("__")], key)
    has_logical = validate_variable(path, dict(variables)[name])
    return name, has_logical


def _get_struct_fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, matlab.MatlabOpaque):
        raise SpecError("the variable is an object, such as a string, a table or a date. Save a numeric array.")
    if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
        return {name: value[name].item() for name in value.dtype.names}
    return value if isinstance(value, dict) else None
