"""The fast path for regular tables: `numpy.loadtxt`, after rewriting the notations that it cannot parse."""

import re
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.files.conversion import MISSING_VALUE_TEXTS
from bayescli.files.tables.layout import TableLayout

# Commas and points are swapped instead of replaced, so that a stray point among decimal commas fails to parse.
_SWAP_DECIMAL_MARKS = bytes.maketrans(b",.", b".,")
# The patterns of the non-empty missing values that NumPy does not parse.
_MISSING_VALUE_PATTERNS = [*map(re.escape, sorted(MISSING_VALUE_TEXTS - {"", "nan", "-nan"})), '""']
# The rows are parsed in blocks of about this many cells, so that only the blocks with missing values are rewritten.
_BLOCK_CELL_COUNT = 2**14


class BulkColumns(NamedTuple):
    """The parsed numeric columns of a table."""

    # Shape (rows, len(layout.numeric_columns)).
    values: Array
    # Shape (layout.width,). A numeric column always counts as non-empty.
    is_nonempty: Array


def parse_in_bulk(layout: TableLayout, decimal_mark: str) -> BulkColumns:
    """Parse all numeric columns of `layout`, or raise ValueError if the table must be parsed cell by cell."""
    row_lines = layout.row_lines
    is_numeric = np.isin(np.arange(layout.width), layout.numeric_columns)
    # Adjacent columns of the same type form one field, so that a wide table has few fields.
    fields = {
        f"field{index}": list(columns)
        for index, (_, columns) in enumerate(groupby(range(layout.width), is_numeric.__getitem__))
    }
    numeric_fields = [name for name, columns in fields.items() if is_numeric[columns[0]]]
    text_fields = [name for name, columns in fields.items() if not is_numeric[columns[0]]]
    # Text is truncated to one character, which is enough to tell whether a cell is empty.
    record_type = np.dtype(
        [(name, float if is_numeric[columns[0]] else "U1", (len(columns),)) for name, columns in fields.items()]
    )
    separator = _decode_with_decimal_points(layout.separator.encode(), decimal_mark)
    delimiter = None if separator == " " else separator

    def parse_records(text: str) -> Array:
        if layout.width == len(layout.numeric_columns) == 1:
            # NumPy parses one long line faster than many short ones.
            line = text.replace("\r", "").strip("\n").replace("\n", separator)
            return np.loadtxt([line], comments=None, delimiter=delimiter, ndmin=1).view(record_type)
        return np.loadtxt(text.split("\n"), record_type, comments=None, delimiter=delimiter, quotechar='"', ndmin=1)

    values = np.empty((len(row_lines), len(layout.numeric_columns)))
    is_nonempty = is_numeric.copy()
    for rows in iter_blocks(len(row_lines), layout.width, _BLOCK_CELL_COUNT):
        content = layout.lines.join_lines(row_lines[rows])
        if not text_fields and separator != " ":
            content = _fill_empty_cells(content, layout.separator)
        text = _decode_with_decimal_points(content, decimal_mark)
        try:
            records = parse_records(text)
        except ValueError:
            records = parse_records(_normalise_notation(text, separator))
        # This raises ValueError if a stray quote has joined several lines into one record.
        records = records.reshape(row_lines[rows].shape)
        values[rows] = np.hstack([records[name] for name in numeric_fields])
        for name in text_fields:
            is_nonempty[fields[name]] |= (records[name] != "").any(axis=0)
    return BulkColumns(values, is_nonempty)


def _fill_empty_cells(content: bytes, separator: str) -> bytes:
    """Write `nan` in each empty cell. This is the most common missing value, and is faster to find than the others."""
    codes = np.frombuffer(b"\n" + content, np.uint8)
    is_separator = codes == ord(separator)
    precedes_cell = is_separator | (codes == ord("\n"))
    follows_cell = precedes_cell | (codes == ord("\r"))
    is_empty_cell = precedes_cell[:-1] & follows_cell[1:] & (is_separator[:-1] | is_separator[1:])
    offsets = [0, *np.flatnonzero(is_empty_cell).tolist(), len(content)]
    return b"nan".join([content[start:stop] for start, stop in pairwise(offsets)])


def _decode_with_decimal_points(content: bytes, decimal_mark: str) -> str:
    if decimal_mark == ",":
        content = content.translate(_SWAP_DECIMAL_MARKS)
    return content.decode()


def _normalise_notation(text: str, separator: str) -> str:
    """Replace each missing value by `nan`, Fortran's exponent letter by `e`, and the Unicode minus sign by `-`."""
    text = "\n" + text.lower().replace("d", "e").replace("\N{MINUS SIGN}", "-")
    missing_value = "|".join(_MISSING_VALUE_PATTERNS if separator == " " else [*_MISSING_VALUE_PATTERNS, ""])
    padding = "" if separator == " " else " *+"
    # A pattern that begins with a literal character is searched many times faster, hence the two passes.
    for prefix in (separator, "\n"):
        pattern = rf"{re.escape(prefix)}(?![-\d]){padding}(?:{missing_value}){padding}(?=[{re.escape(separator)}\r\n])"
        text = re.sub(pattern, f"{prefix}nan", text)
    return text
