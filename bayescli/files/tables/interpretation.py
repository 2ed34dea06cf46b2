"""Reading of a table's columns under one layout, with the checks that no line is misclassified."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.core.limits import check_shape
from bayescli.files.tables.columns import ColumnParser
from bayescli.files.tables.errors import AmbiguousTableError, RowError, describe_line, suggest_bounds
from bayescli.files.tables.header import TableHeader
from bayescli.files.tables.layout import TableLayout
from bayescli.files.tables.skipped_lines import check_comments, check_empty_rows, check_single_column, find_empty_rows
from bayescli.files.tables.table_end import find_boundary
from bayescli.files.tables.table_start import check_first_rows, check_lines_above
from bayescli.settings import FileArray


@dataclass(frozen=True)
class SheetInfo:
    """The properties of a worksheet that its formatted lines omit. Its rows and columns are numbered from 1."""

    # The worksheet column of each cell of a line.
    columns: list[int]
    # The (row, column) of each TRUE or FALSE cell.
    boolean_cells: set[tuple[int, int]]


class TableInterpretation:
    """A table as read under one layout."""

    def __init__(self, layout: TableLayout, settings: FileArray, sheet: SheetInfo | None) -> None:
        self.layout = layout
        self._settings = settings
        self._header = TableHeader(layout)
        self._parser = ColumnParser(layout, settings.decimal)
        self._sheet = sheet
        # The column number in the file of each cell of a line.
        self._file_columns: Sequence[int] = range(layout.width) if sheet is None else sheet.columns

    def read_columns(self, requested: list[str | int]) -> Array:
        """Return an array of shape (rows, len(requested)), or all data columns if `requested` is empty."""
        columns = []
        header_index = None
        for name_or_number in requested:
            if isinstance(name_or_number, str):
                header_index, column = self._header.find_column(name_or_number)
            else:
                column = self._find_numbered_column(name_or_number)
            columns.append(column)
        self._check_skipped_lines(header_index)
        if not requested:
            columns = list(self._data_columns)
        try:
            values = self._parser.parse_columns(columns)
        except RowError as error:
            # If the table may end above the invalid row, that is the more useful message.
            self._check_end(None, error.row)
            raise
        self._check_end(values, len(values))
        values = self._apply_empty_rows(values)
        if len(values) == len(self.layout.row_lines) and self._are_boolean(columns):
            return values.astype(bool)
        return values if requested else self._restore_empty_columns(values)

    def _find_numbered_column(self, number: int) -> int:
        """Return the cell index for the column `number`. On a worksheet, the table's first column is number 0."""
        first_column = self._file_columns[self._data_columns.start] if self._sheet else 0
        column_count = self._file_columns[-1] - first_column + 1
        if number >= column_count:
            raise SpecError(
                f"there is no column {number}. Columns are numbered from 0 to {column_count - 1}.", "column"
            )
        if first_column + number not in self._file_columns:
            raise SpecError(f"column {number} contains no numbers. Columns are numbered from 0.", "column")
        return self._file_columns.index(first_column + number)

    @cached_property
    def _data_columns(self) -> range:
        """The columns without the empty margins, and without any notes beyond an empty column on the right."""
        nonempty_columns = set(self._parser.nonempty_columns)
        used_columns = nonempty_columns | {column for column, name in enumerate(self._header.list_names()) if name}
        if not used_columns:
            used_columns = {0}
        stop = max(self.layout.numeric_columns, default=min(used_columns)) + 1
        while stop in used_columns:
            stop += 1
        # A column that is empty in the sample but not below it may contain numbers, so it is not treated as a note.
        late_columns = nonempty_columns - set(self.layout.nonempty_columns)
        return range(min(used_columns), max([stop, *(column + 1 for column in late_columns)]))

    def _check_skipped_lines(self, header_index: int | None) -> None:
        """Check the start of the table, and the comments and blank lines within it."""
        layout = self.layout
        is_start_specified = self._settings.first_line is not None
        first_index = layout.start_index
        if not is_start_specified:
            check_lines_above(layout, header_index)
            first_index = int(layout.list_content_lines(0, layout.start_index).max(initial=-1)) + 1
        last_index = int(layout.row_lines[-1]) if self._settings.rows else len(layout.lines)
        check_comments(layout, first_index, last_index)
        if not is_start_specified and header_index is None:
            check_first_rows(layout, self._header)
        if len(layout.nonempty_columns) == 1 and not self._settings.empty_rows:
            check_single_column(layout, self._header, is_start_specified)

    def _check_end(self, values: Array | None, readable_row_count: int) -> None:
        """Raise if one of the first `readable_row_count` rows may lie outside the table, unless `rows` is set."""
        if self._settings.rows:
            return
        layout = self.layout
        boundary = find_boundary(layout, self._header, not self._parser.is_regular, values)
        if boundary is None or boundary.row >= readable_row_count:
            return
        hint = suggest_bounds(layout, boundary.row, max(boundary.row, 1))
        if values is not None:
            hint += f" To read every row, set `rows: {len(values)}`."
        line_description = describe_line(layout, int(layout.row_lines[boundary.row]))
        raise AmbiguousTableError(f"{line_description} {boundary.reason}.{hint}")

    def _apply_empty_rows(self, values: Array) -> Array:
        """Insert NaN for each row of empty cells under `empty_rows: missing`, or check such rows if it is not set."""
        layout = self.layout
        settings = self._settings
        if settings.empty_rows == "skip":
            return values
        first_index = layout.start_index
        if settings.first_line:
            first_index = layout.lines.get_index(settings.first_line)
        elif self._header.nearest_line:
            first_index = self._header.nearest_line.line_index + 1
        # Trailing empty rows shift no other row, and spreadsheet programs add them as padding.
        includes_trailing_rows = settings.empty_rows == "missing" and not settings.rows
        stop_index = len(layout.lines) if includes_trailing_rows else int(layout.row_lines[-1]) + 1
        if stop_index - first_index == len(values):
            return values
        empty_lines = find_empty_rows(layout, first_index, stop_index, self._sheet is not None)
        if settings.empty_rows == "missing":
            return np.insert(values, np.searchsorted(layout.row_lines, empty_lines), np.nan, axis=0)
        check_empty_rows(layout, empty_lines)
        return values

    def _are_boolean(self, columns: list[int]) -> bool:
        """Return whether every cell of `columns` is a worksheet's TRUE or FALSE, so that they form a mask."""
        return self._sheet is not None and all(
            (index + 1, self._file_columns[column]) in self._sheet.boolean_cells
            for index in self.layout.row_lines.tolist()
            for column in columns
        )

    def _restore_empty_columns(self, values: Array) -> Array:
        """Insert NaN for the empty worksheet columns that the formatted lines omit."""
        if not self._sheet:
            return values
        file_columns = np.array(self._file_columns[self._data_columns.start : self._data_columns.stop])
        offsets = file_columns - file_columns[0]
        shape = (len(values), int(offsets[-1]) + 1)
        check_shape(shape)
        restored = np.full(shape, np.nan, values.dtype)
        restored[:, offsets] = values
        return restored
