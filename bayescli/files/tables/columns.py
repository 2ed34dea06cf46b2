"""Conversion of a table's columns to numbers, in bulk if possible and otherwise cell by cell."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError, quote_value
from bayescli.files.tables.bulk import BulkColumns, parse_in_bulk
from bayescli.files.tables.cells import parse_number
from bayescli.files.tables.errors import AmbiguousTableError, RowError, build_cell_error
from bayescli.files.tables.layout import TableLayout

# The cells of each row, keyed by the index of its line.
type _CellsByLine = dict[int, list[str]]
# The decimal mark for bulk parsing is inferred from this many cells. A later cell with the other mark fails to parse.
_DECIMAL_SAMPLE_CELL_COUNT = 2000


class _PunctuatedCell(NamedTuple):
    """A cell that contains a comma or a point, and the decimal marks with which it parses as a number."""

    line_index: int
    column: int
    text: str
    valid_marks: list[str]


class ColumnParser:
    """A parser for the columns of `layout`. The decimal mark is inferred if `decimal_mark` is None."""

    def __init__(self, layout: TableLayout, decimal_mark: str | None) -> None:
        self._layout = layout
        self._decimal_mark = decimal_mark

    @property
    def is_regular(self) -> bool:
        """Whether every row is known to have the width of the table, and no text in a numeric column."""
        return self._bulk_columns is not None

    @cached_property
    def nonempty_columns(self) -> list[int]:
        """The columns that have content in any row, including the rows after the sample."""
        layout = self._layout
        bulk_columns = self._bulk_columns
        if bulk_columns is not None and np.flatnonzero(bulk_columns.is_nonempty).tolist() == layout.nonempty_columns:
            return layout.nonempty_columns
        rows = self._rows.values()
        return [
            column for column in range(layout.width) if any(column < len(cells) and cells[column] for cells in rows)
        ]

    def parse_columns(self, columns: list[int]) -> Array:
        """Return an array of shape (rows, len(columns)), or raise RowError for the first invalid row."""
        numeric_columns = self._layout.numeric_columns
        if self._bulk_columns is None or not set(columns) <= set(numeric_columns):
            return self._parse_cell_by_cell(columns)
        values = self._bulk_columns.values
        if columns == numeric_columns:
            return values
        return values.take(np.searchsorted(numeric_columns, columns), axis=1)

    @cached_property
    def _bulk_columns(self) -> BulkColumns | None:
        """The result of the fast path, or None if the decimal mark is ambiguous or a cell is irregular."""
        layout = self._layout
        try:
            sample_row_count = math.ceil(_DECIMAL_SAMPLE_CELL_COUNT / layout.width)
            first_rows = self._split_lines(layout.row_lines[:sample_row_count])
            return parse_in_bulk(layout, self._select_decimal_mark(first_rows, layout.numeric_columns))
        except SpecError, ValueError:
            return None

    @cached_property
    def _rows(self) -> _CellsByLine:
        return self._split_lines(self._layout.row_lines)

    def _split_lines(self, indices: Array) -> _CellsByLine:
        return {index: self._layout.split_line(index) for index in indices.tolist()}

    def _parse_cell_by_cell(self, columns: list[int]) -> Array:
        layout = self._layout
        decimal_mark = self._select_decimal_mark(self._rows, columns)
        min_cell_count = max(layout.numeric_columns, default=0) + 1
        values = []
        for row, (index, cells) in enumerate(self._rows.items()):
            if any(cells[layout.width :]) or len(cells) < min_cell_count:
                line = quote_value(layout.lines[index])
                cell_count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
                raise RowError(layout, row, f" has {cell_count} instead of {layout.width}: {line}. Correct it.")
            numbers = [
                parse_number(cells[column], decimal_mark) if column < len(cells) else math.nan for column in columns
            ]
            if None in numbers:
                raise build_cell_error(layout, row, cells[columns[numbers.index(None)]])
            values.append(numbers)
        return np.array(values)

    def _select_decimal_mark(self, rows: _CellsByLine, columns: list[int]) -> str:
        """Return the specified decimal mark, or else that of the first cell which parses with only one mark.

        The requested `columns` are searched first. A single typing error must not turn 1.234 into 1234, so thousands
        separators are accepted only if some cell unambiguously has one.
        """
        if self._decimal_mark:
            return self._decimal_mark
        cells = [
            _PunctuatedCell(index, column, row[column], _list_valid_marks(row[column]))
            for column in dict.fromkeys([*columns, *self._layout.numeric_columns])
            for index, row in rows.items()
            if column < len(row) and ("," in row[column] or "." in row[column])
        ]
        decimal_mark = next((cell.valid_marks[0] for cell in cells if len(cell.valid_marks) == 1), ".")
        thousands_mark = "," if decimal_mark == "." else "."
        grouped_cells = [cell for cell in cells if thousands_mark in cell.text]
        if any(cell.valid_marks == [decimal_mark] for cell in grouped_cells):
            return decimal_mark
        requested_columns = set(columns)
        for cell in grouped_cells:
            if cell.column in requested_columns and len(cell.valid_marks) == 2:
                line_number = self._layout.lines.get_line_number(cell.line_index)
                mark_name = "comma" if thousands_mark == "," else "point"
                raise AmbiguousTableError(
                    f"line {line_number}: the {mark_name} in {quote_value(cell.text)} could mark decimals or "
                    'thousands. Specify which with `decimal: ","` or `decimal: "."`.'
                )
        return decimal_mark


def _list_valid_marks(cell: str) -> list[str]:
    return [mark for mark in ".," if parse_number(cell, mark) is not None]
