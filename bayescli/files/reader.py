"""The registry of array formats, and the dispatch from a file's extension to its reader.

Each reader is imported on first use, so that a run loads only the libraries of the formats that it reads.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.settings import FileArray

if TYPE_CHECKING:
    from bayescli.files.tables.table import Table


@dataclass(frozen=True)
class ArrayFormat:
    """A file format other than a table.

    `read_array(path, source)` applies the `key`, `rows` and `column` of `source`, checks the declared shape before it
    allocates, and returns a float64, complex128 or Boolean array, or a sparse float64 matrix. It may raise any
    exception for a damaged file: `ArrayReader` converts that to a SpecError which names the file.
    """

    read_array: Callable[[Path, FileArray], Array]
    # Whether a part of the file can be read without reading the rest.
    has_random_access: bool


def _read_npy(path: Path, source: FileArray) -> Array:
    from bayescli.files.arrays.npy import read_npy

    return read_npy(path, source)


def _read_npz(path: Path, source: FileArray) -> Array:
    from bayescli.files.arrays.npy import read_npz

    return read_npz(path, source)


def _read_json(path: Path, source: FileArray) -> Array:
    from bayescli.files.arrays.json_lists import read_json

    return read_json(path, source)


def _read_matrix_market(path: Path, source: FileArray) -> Array:
    from bayescli.files.arrays.matrix_market import read_matrix_market

    return read_matrix_market(path, source)


def _read_mat(path: Path, source: FileArray) -> Array:
    from bayescli.files.arrays.matlab import read_mat

    return read_mat(path, source)


def _read_hdf5(path: Path, source: FileArray) -> Array:
    from bayescli.files.arrays.hdf5 import read_hdf5

    return read_hdf5(path, source)


def _read_netcdf(path: Path, source: FileArray) -> Array:
    from bayescli.files.arrays.netcdf import read_netcdf

    return read_netcdf(path, source)


def _read_png(path: Path, source: FileArray) -> Array:
    from bayescli.files.images.png import read_png

    return read_png(path, source)


def _read_tiff(path: Path, source: FileArray) -> Array:
    from bayescli.files.images.tiff import read_tiff

    return read_tiff(path, source)


# A file whose suffix is in none of the following three collections is read as a text table.
ARRAY_FORMATS = {
    ".npy": ArrayFormat(_read_npy, has_random_access=True),
    ".npz": ArrayFormat(_read_npz, has_random_access=True),
    ".json": ArrayFormat(_read_json, has_random_access=False),
    ".mtx": ArrayFormat(_read_matrix_market, has_random_access=False),
    ".mat": ArrayFormat(_read_mat, has_random_access=True),
    ".h5": ArrayFormat(_read_hdf5, has_random_access=True),
    ".hdf5": ArrayFormat(_read_hdf5, has_random_access=True),
    ".nc": ArrayFormat(_read_netcdf, has_random_access=True),
    ".nc4": ArrayFormat(_read_netcdf, has_random_access=True),
    ".png": ArrayFormat(_read_png, has_random_access=False),
    ".tif": ArrayFormat(_read_tiff, has_random_access=False),
    ".tiff": ArrayFormat(_read_tiff, has_random_access=False),
}
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# Reading one of these formats as a text table would give an obscure error.
_UNSUPPORTED_FORMAT_HINTS = {
    **dict.fromkeys((".xls", ".xlsb", ".ods"), "Save it as .xlsx or .csv."),
    **dict.fromkeys((".jpg", ".jpeg", ".bmp", ".gif"), "Save it as .png or .tif."),
    **dict.fromkeys((".gz", ".zip"), "Decompress it first."),
    ".pkl": "Save the array as .npy, .mat or .csv.",
}
_TABLE_SETTINGS = ("skip", "first_line", "comment", "empty_rows", "separator", "decimal")
# A library's error message is truncated to this many characters.
_MAX_CAUSE_LENGTH = 150


def can_read_part(path: Path, source: FileArray) -> bool:
    """Return whether `source` selects a part of the file, in a format that can skip the rest."""
    array_format = ARRAY_FORMATS.get(path.suffix.lower())
    is_partial = any(setting is not None for setting in (source.key, source.rows, source.column))
    return array_format is not None and array_format.has_random_access and is_partial


class ArrayReader:
    """A reader for every format. It caches tables, so that reading several columns parses the file once."""

    def __init__(self) -> None:
        self._tables: dict[FileArray, Table] = {}

    def read_array(self, path: Path, source: FileArray) -> Array:
        """Return the array that `source` selects from `path`, or raise a SpecError that names the file."""
        suffix = path.suffix.lower()
        with _convert_errors(source.file):
            if suffix in _UNSUPPORTED_FORMAT_HINTS:
                raise SpecError(f"the format {suffix} is not supported. {_UNSUPPORTED_FORMAT_HINTS[suffix]}")
            if suffix not in WORKBOOK_SUFFIXES:
                _reject_setting(source, "sheet", "only a workbook (.xlsx) has sheets. Remove sheet.")
            if suffix not in ARRAY_FORMATS:
                return self._get_table(path, replace(source, column=None)).read_columns(source.column)
            for key in _TABLE_SETTINGS:
                _reject_setting(source, key, f"{key} applies only to a table or a workbook. Remove it.")
            return ARRAY_FORMATS[suffix].read_array(path, source)

    def _get_table(self, path: Path, source: FileArray) -> Table:
        if source not in self._tables:
            self._tables[source] = _read_table(path, source)
        return self._tables[source]


def _read_table(path: Path, source: FileArray) -> Table:
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        from bayescli.files.tables.workbook import read_worksheet

        _reject_setting(source, "key", "a workbook has no keys. Use sheet and column instead.")
        _reject_setting(source, "separator", "a workbook's cells need no separator. Remove it.")
        return read_worksheet(path, source)
    from bayescli.files.tables.table import read_text_table

    _reject_setting(source, "key", "a text table has no keys. Use column instead.")
    return read_text_table(path, source)


def _reject_setting(source: FileArray, key: str, message: str) -> None:
    """Raise SpecError with `message` if `source` sets `key`."""
    if getattr(source, key) is not None:
        raise SpecError(message, key)


@contextmanager
def _convert_errors(file_name: str) -> Iterator[None]:
    """Suppress warnings, and convert every exception to a SpecError that names the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except SpecError as error:
        error.message = f"in {file_name}, {error.message}"
        raise
    except MemoryError:
        raise SpecError(
            f"{file_name} does not fit in memory, or is damaged. Save a part of it, or save it again."
        ) from None
    # The libraries raise exceptions of many types for a damaged file.
    except Exception as error:
        hint = "Check that its extension matches its format, or save it again."
        raise SpecError(f"cannot read {file_name}: {_summarise_error(error)}. {hint}") from None


def _summarise_error(error: Exception) -> str:
    """Return the first sentence of the error's message, or the name of its type if it has none."""
    cause = getattr(error, "strerror", None)
    if not cause:
        cause = str(error).split(". ")[0].split("\n")[0]
    if not cause:
        cause = type(error).__name__
    return cause[:_MAX_CAUSE_LENGTH].rstrip(".")
