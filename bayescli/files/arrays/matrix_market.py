"""The reader for the Matrix Market exchange format.

SciPy's reader is not used, because it ignores the unparsable remainder of a line and crashes on some files.
"""

import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.core.errors import SpecError, quote_value
from bayescli.core.limits import check_shape
from bayescli.files.conversion import convert_array
from bayescli.files.keys import check_no_key
from bayescli.files.selection import select_part
from bayescli.settings import FileArray

# The banner line, any comments, and the size line.
_HEADER = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*%%?MatrixMarket\s+matrix\s+(?P<layout>coordinate|array)\s+"
    rb"(?P<field>real|double|integer|unsigned-integer|complex|pattern)\s+"
    rb"(?P<symmetry>general|symmetric|skew-symmetric|hermitian)(?:\s|%.*+)++"
    rb"(?P<row_count>\d+)[ \t]+(?P<column_count>\d+)(?:[ \t]+(?P<entry_count>\d+))?[ \t\r]*(?:\n|\Z)",
    re.IGNORECASE,
)
# Every other field has one number for each value.
_NUMBERS_PER_VALUE = {"complex": 2, "pattern": 0}
_FORTRAN_EXPONENT_LETTERS = bytes.maketrans(b"dD", b"ee")
# Fortran omits the letter before a three-digit exponent: 0.5-100 means 0.5e-100.
_BARE_EXPONENT_SIGN = re.compile(rb"[-+](?<=[\d.].)(?=\d{3}(?!\S))")
# The groups are the digits after the decimal point, and the digits of the exponent.
_NUMBER_DIGITS = re.compile(rb"[-+]?\d*\.?(\d*)[eEdD]?[-+]?(\d*)")
# To detect truncation, the last value is compared with the values in this many bytes at the end of the file.
_TAIL_BYTE_COUNT = 2000
# The comparison needs at least this many other values, each with at least this many decimals.
_MIN_COMPARED_VALUE_COUNT = 3
_MIN_DECIMAL_COUNT = 3
# If the values differ in length, the last one may have this many fewer decimals than the shortest of the others.
_MAX_DROPPED_ZERO_COUNT = 3


def read_matrix_market(path: Path, source: FileArray) -> Array:
    """Return a sparse matrix for the coordinate layout, and a dense matrix for the array layout."""
    content = path.read_bytes()
    header = _HEADER.match(content)
    if not header:
        raise ValueError("it does not begin with '%%MatrixMarket matrix coordinate real general' or a similar header")
    layout, field, symmetry = (word.decode().lower() for word in header.group("layout", "field", "symmetry"))
    shape = (int(header["row_count"]), int(header["column_count"]))
    is_sparse = layout == "coordinate"
    if is_sparse != bool(header["entry_count"]) or (field == "pattern" and not is_sparse):
        raise ValueError(f"its size line and its field '{field}' do not match the layout '{layout}'")
    if symmetry != "general" and shape[0] != shape[1]:
        raise ValueError(f"it is {symmetry}, but not square")
    check_shape((max(*shape, int(header["entry_count"])),) if is_sparse else shape)
    index_column_count = 2 if is_sparse else 0
    entries = _Entries(content, header.end(), index_column_count + _NUMBERS_PER_VALUE.get(field, 1))
    values = _extract_values(entries.table, field)
    if is_sparse:
        entries.check_count(int(header["entry_count"]))
        matrix = convert_array(_build_sparse(entries, values, shape, symmetry))
    else:
        matrix = convert_array(_build_dense(entries, values, shape, symmetry))
    check_no_key(source.key)
    return select_part(source, matrix)


class _Entries:
    """The lines of `content` from the byte offset `start`, parsed into `table`, of shape (entries, width)."""

    def __init__(self, content: bytes, start: int, width: int) -> None:
        self._content = content
        self._start = start
        try:
            self.table = _parse_numbers(content[start:], width)
        except ValueError:
            expected = "1 number" if width == 1 else f"{width} numbers"
            raise self._create_error(
                self._find_invalid_row(width),
                f"does not consist of {expected}. Write one entry on each line, with numbers such as 1.5e-3.",
            ) from None

    def check_rows(self, is_invalid: Array, predicate: str) -> None:
        """Raise SpecError for the first row that `is_invalid` marks. `predicate` completes a sentence about it."""
        if is_invalid.any():
            raise self._create_error(int(is_invalid.argmax()), predicate)

    def check_count(self, expected_count: int) -> None:
        """Raise unless there are exactly `expected_count` entries, and the last one is complete."""
        if len(self.table) < expected_count:
            raise EOFError(f"it is truncated after {len(self.table):,} of {expected_count:,} entries")
        if len(self.table) > expected_count:
            raise self._create_error(
                expected_count, f"follows the {expected_count:,} entries that the size line declares."
            )
        tail_start = max(self._start, len(self._content) - _TAIL_BYTE_COUNT)
        if _is_last_value_truncated(self._content[tail_start:]):
            raise self._create_error(
                expected_count - 1,
                "has fewer digits than the lines above it and no line break, so the file may be truncated. "
                "Copy the file again or, if the value is complete, add a line break.",
            )

    def _iterate_lines(self) -> Iterator[tuple[int, bytes]]:
        """Yield the line number and the text of each line that is neither blank nor a comment."""
        first_line_number = self._content.count(b"\n", 0, self._start) + 1
        for line_number, line in enumerate(self._content[self._start :].split(b"\n"), first_line_number):
            if line.partition(b"%")[0].strip():
                yield line_number, line

    def _find_invalid_row(self, width: int) -> int:
        """Return the index of the first row that cannot be parsed, by bisection."""
        lines = [line for _, line in self._iterate_lines()]
        lower = 0
        upper = len(lines)
        while upper - lower > 1:
            middle = (lower + upper) // 2
            try:
                _parse_numbers(b"\n".join(lines[lower:middle]), width)
                lower = middle
            except ValueError:
                upper = middle
        return lower

    def _create_error(self, row: int, predicate: str) -> SpecError:
        line_number, line = next(islice(self._iterate_lines(), row, None))
        return SpecError(f"line {line_number}, {quote_value(line.strip().decode('latin-1'))}, {predicate}")


def _is_last_value_truncated(tail: bytes) -> bool:
    """Return whether `tail` ends within a number that has fewer digits than all the numbers above it."""
    if not tail[-1:].strip():
        return False
    matches = [_NUMBER_DIGITS.fullmatch(line.split()[-1]) for line in tail.splitlines() if line.strip()]
    digit_counts = np.array([[len(digits) for digits in match.groups()] for match in matches if match])
    if len(digit_counts) <= _MIN_COMPARED_VALUE_COUNT:
        return False
    # The first line of `tail` may be incomplete, so it is skipped.
    decimal_counts, exponent_lengths = digit_counts[1:].T
    min_decimal_count = decimal_counts[:-1].min()
    tolerance = _MAX_DROPPED_ZERO_COUNT if np.ptp(decimal_counts[:-1]) else 0
    has_short_fraction = decimal_counts[-1] < min_decimal_count - tolerance and not exponent_lengths[-1]
    has_short_exponent = exponent_lengths[-1] < exponent_lengths[:-1].min()
    return bool(min_decimal_count >= _MIN_DECIMAL_COUNT and (has_short_fraction or has_short_exponent))


def _parse_numbers(text: bytes, width: int) -> Array:
    """Return an array of shape (lines, width), or raise ValueError."""
    load_table = partial(np.loadtxt, comments="%", ndmin=2, encoding="latin-1")
    try:
        table = load_table(io.BytesIO(text))
    except ValueError:
        # Rewriting Fortran's exponents takes half as long as parsing, so it is done only after a failure.
        rewritten_text = _BARE_EXPONENT_SIGN.sub(rb"e\g<0>", text.translate(_FORTRAN_EXPONENT_LETTERS))
        table = load_table(io.BytesIO(rewritten_text))
    if table.size and table.shape[1] != width:
        raise ValueError(f"expected {width} columns")
    return table.reshape(-1, width)


def _extract_values(table: Array, field: str) -> Array:
    if field == "pattern":
        return np.ones(len(table))
    if field == "complex":
        return np.ascontiguousarray(table[:, -2:]).view(complex)[:, 0]
    return table[:, -1]


def _mirror_values(values: Array, symmetry: str) -> Array:
    """Return the entries that `symmetry` implies at the transposed positions of `values`."""
    if symmetry == "skew-symmetric":
        return -values
    return values.conj() if symmetry == "hermitian" else values


def _build_dense(entries: _Entries, values: Array, shape: Shape, symmetry: str) -> Array:
    """Return the matrix that `values` lists in column-major order, in full or as its lower triangle."""
    if symmetry == "general":
        entries.check_count(shape[0] * shape[1])
        return np.ascontiguousarray(values.reshape(shape, order="F"))
    diagonal_offset = 1 if symmetry == "skew-symmetric" else 0
    triangle_side = shape[0] - diagonal_offset
    entries.check_count(triangle_side * (triangle_side + 1) // 2)
    columns, rows = np.triu_indices(shape[0], diagonal_offset)
    matrix = np.zeros(shape, values.dtype)
    matrix[columns, rows] = _mirror_values(values, symmetry)
    matrix[rows, columns] = values
    return matrix


def _build_sparse(entries: _Entries, values: Array, shape: Shape, symmetry: str) -> Any:
    """Return a COO matrix, in which repeated entries are summed."""
    from scipy import sparse

    indices = entries.table[:, :2]
    is_valid = (indices >= 1) & (indices <= shape) & (indices == np.floor(indices))
    entries.check_rows(
        ~is_valid.all(axis=1), f"is outside the {shape[0]} x {shape[1]} matrix. Number rows and columns from 1."
    )
    rows, columns = indices.T.astype(np.int32) - 1
    if symmetry == "general":
        return sparse.coo_array((values, (rows, columns)), shape)
    if symmetry == "skew-symmetric":
        entries.check_rows((rows == columns) & (values != 0), "is on the diagonal of a skew-symmetric matrix.")
    is_upper = rows < columns
    is_lower = rows > columns
    if is_upper.any() and is_lower.any():
        pair_ids = np.maximum(rows, columns).astype(np.int64) * shape[0] + np.minimum(rows, columns)
        entries.check_rows(
            is_upper & np.isin(pair_ids, pair_ids[is_lower]),
            f"occurs in both triangles of a {symmetry} matrix. Keep one triangle, or write general in the header.",
        )
    is_mirrored = is_upper | is_lower
    all_values = np.append(values, _mirror_values(values[is_mirrored], symmetry))
    all_indices = (np.append(rows, columns[is_mirrored]), np.append(columns, rows[is_mirrored]))
    return sparse.coo_array((all_values, all_indices), shape)
