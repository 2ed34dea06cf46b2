"""Inference of a table's layout from a sample of lines: its first row, its width and the type of each column.

Throughout this package, an `index` refers to a line of the text and a `row` to a row of the table. Metadata are
name-value lines such as `Gain,2`, which instruments write above or below a table.
"""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.files.tables.cells import (
    CellType,
    classify_cell,
    extract_pattern,
    is_number,
    is_text,
    parse_real,
    split_cells,
)
from bayescli.files.tables.lines import TextLines

# The layout is inferred from this many lines. The text above a table rarely has half as many.
SAMPLE_LINE_COUNT = 400
# A sample of long lines ends after this many characters, provided that it has the following number of lines.
_SAMPLE_CHARACTER_COUNT = 200_000
_MIN_SAMPLE_LINE_COUNT = 5
# Fewer rows than this below lines such as `A,1` may be a summary of those lines, instead of a table below metadata.
_MIN_TABLE_ROW_COUNT = 3
# Text that is more likely a corrupt or censored number than a name, such as 2.5x or <0.1. The unit 1/s does not match.
MALFORMED_NUMBER = re.compile(r"(?!1/)[-+<>~=#']*\s*[.,]?\d|#(?!\s|$)|[<>]|(?i:n\.?d\.?|b\.?d\.?l\.?|b?lo[dq])$")
# With exactly this capitalisation, these cells mean nanoampere and sodium, not a missing value.
_NAMES_RESEMBLING_NA = frozenset({"nA", "Na"})


def sample_lines(lines: TextLines, start_index: int = 0) -> list[int]:
    """Return the indices of the first lines, from `start_index` on, that contain a digit and are not comments."""
    sample: list[int] = []
    character_count = 0
    for index in start_index + np.flatnonzero(lines.find_content(" \t,;")[start_index:]):
        line = lines[int(index)]
        if re.search(r"\d", line):
            sample.append(int(index))
            character_count += len(line)
        has_enough_text = character_count > _SAMPLE_CHARACTER_COUNT and len(sample) >= _MIN_SAMPLE_LINE_COUNT
        if has_enough_text or len(sample) == SAMPLE_LINE_COUNT:
            break
    return sample


class TableLayout:
    """The structure of a table under one separator, inferred from the lines whose indices are in `sample`.

    The line index of the first row, `start_index`, is inferred if it is None. If `row_count` is None, the rows continue
    to the end of the text.
    """

    # The number of cells in a row.
    width: int
    # The cells of the sampled rows that have this width.
    sample_rows: list[list[str]]
    # The columns that have at least as many numbers as text cells.
    numeric_columns: list[int]
    # The numeric columns that are mostly filled, unlike those of a side calculation in a spreadsheet.
    dense_columns: list[int]
    # The columns that have any content in the sample. Spreadsheet programs pad a table with empty columns.
    nonempty_columns: list[int]
    # The text columns to the left of the numbers, which name the rows.
    label_columns: list[int]
    # The column that identifies a row: the first label column or, if there is none, the first dense column.
    key_column: int

    def __init__(
        self,
        lines: TextLines,
        sample: list[int],
        separator: str,
        start_index: int | None = None,
        row_count: int | None = None,
    ) -> None:
        self.lines = lines
        self.separator = separator
        self._row_count = row_count
        self._sample_cells = {index: split_cells(lines[index], separator) for index in sample}
        numeric_lines = {index: cells for index, cells in self._sample_cells.items() if any(map(is_number, cells))}
        self._metadata_end = self._find_metadata_end(numeric_lines) if start_index is None else 0
        candidate_rows = {index: cells for index, cells in numeric_lines.items() if index >= self._metadata_end}
        if not candidate_rows:
            candidate_rows = {sample[0]: self._sample_cells[sample[0]]}
        self.width = _infer_width([len(cells) for cells in candidate_rows.values()], start_index is not None)
        padding = f" \t\f{separator}"
        # In a table of one column, a line with "" is a missing value instead of a blank line.
        if self.width > 1:
            padding += '"'
        self._has_content = lines.find_content(padding)
        rows = {index: cells for index, cells in candidate_rows.items() if len(cells) == self.width}
        self._classify_columns(rows.values())
        self.start_index = self._find_start(sample) if start_index is None else start_index
        # The numbers in metadata above the table must not affect the column types.
        if min(rows) < self.start_index <= max(rows):
            self._classify_columns(cells for index, cells in rows.items() if index >= self.start_index)

    @cached_property
    def row_lines(self) -> Array:
        """The line index of each row."""
        indices = self.list_content_lines(self.start_index)[: self._row_count]
        if self._row_count and len(indices) < self._row_count:
            raise SpecError(f"there are only {len(indices)} rows. Reduce rows.", "rows")
        return indices

    @property
    def key_type(self) -> CellType:
        """The most common cell type in the key column."""
        if not self.label_columns:
            return CellType.NUMBER
        return Counter(classify_cell(cells[self.key_column]) for cells in self.sample_rows).most_common(1)[0][0]

    def split_line(self, index: int) -> list[str]:
        """Return the cells of the line at `index`. The list may be cached, so the caller must not modify it."""
        cells = self._sample_cells.get(index)
        return split_cells(self.lines[index], self.separator) if cells is None else cells

    def get_cell(self, index: int, column: int) -> str:
        """Return the cell in `column` of the line at `index`, or an empty string if the line is too short."""
        cells = self.split_line(index)
        return cells[column] if column < len(cells) else ""

    def get_key(self, index: int) -> str:
        """Return the cell in the key column of the line at `index`."""
        return self.get_cell(index, self.key_column)

    def list_content_lines(self, start_index: int, stop_index: int | None = None) -> Array:
        """Return the indices in the half-open range of the lines that are neither blank nor comments."""
        indices = np.flatnonzero(self._has_content[start_index:stop_index])
        indices += start_index
        return indices

    def has_number(self, index: int) -> bool:
        """Return whether any cell of the line at `index` is a number."""
        return any(map(is_number, self.split_line(index)))

    def has_row_types(self, cells: list[str]) -> bool:
        """Return whether `cells` has the width of the table, and no text in a dense column."""
        return len(cells) == self.width and not any(is_text(cells[column]) for column in self.dense_columns)

    def is_valid_row(self, cells: list[str]) -> bool:
        """Return whether `cells` has the types of a row, with a number in at least one dense column."""
        return self.has_row_types(cells) and any(is_number(cells[column]) for column in self.dense_columns)

    def has_row_key(self, cells: list[str]) -> bool:
        """Return whether the key in `cells` is a number, a date or an identifier that resembles the rows' keys."""
        key = cells[self.key_column]
        key_type = classify_cell(key)
        if key_type is CellType.IDENTIFIER:
            patterns = Counter(extract_pattern(row[self.key_column]) for row in self.sample_rows)
            return extract_pattern(key) == patterns.most_common(1)[0][0]
        return key_type is self.key_type and key_type in (CellType.NUMBER, CellType.DATE)

    def find_key_order(self, indices: Iterable[int]) -> int:
        """Return 1 if the numeric keys of the lines at `indices` are ascending, -1 if descending, and otherwise 0.

        Ties are allowed, but constant keys give 0.
        """
        keys = np.array([parse_real(self.get_key(index)) for index in indices])
        signs = np.sign(np.diff(keys[np.isfinite(keys)]))
        return int(signs.max(initial=0) + signs.min(initial=0))

    def find_earlier_blocks(self, sample: list[int]) -> list[list[int]]:
        """Return each run of two or more adjacent numeric lines of equal width in `sample` that precedes the rows."""
        runs: list[list[int]] = []
        for index in sample:
            width = len(self.split_line(index))
            if index >= self.start_index and width == self.width:
                break
            if not self.has_number(index):
                continue
            if runs and runs[-1][-1] == index - 1 and len(self.split_line(index - 1)) == width:
                runs[-1].append(index)
            else:
                runs.append([index])
        return [run for run in runs if len(run) > 1]

    def _find_metadata_end(self, numeric_lines: dict[int, list[str]]) -> int:
        """Return the index after the leading metadata lines, or 0 if those lines may be the table itself.

        They are metadata if they have no header, and other lines separate them from rows with several numbers.
        """
        indices = list(numeric_lines)
        metadata_count = len(list(takewhile(_is_name_value_pair, numeric_lines.values())))
        following_lines = indices[metadata_count : metadata_count + _MIN_TABLE_ROW_COUNT]
        if not metadata_count or len(following_lines) < _MIN_TABLE_ROW_COUNT:
            return 0
        cells_above = split_cells(self.lines[indices[0] - 1], self.separator) if indices[0] else []
        has_header = sum(map(is_text, cells_above)) == sum(map(bool, numeric_lines[indices[0]]))
        end = indices[metadata_count - 1] + 1
        is_followed_by_table = all(sum(map(is_number, numeric_lines[index])) > 1 for index in following_lines)
        return end if is_followed_by_table and following_lines[0] > end and not has_header else 0

    def _classify_columns(self, rows: Iterable[list[str]]) -> None:
        self.sample_rows = list(rows)
        columns = list(zip(*self.sample_rows, strict=True))
        number_counts = [sum(map(is_number, cells)) for cells in columns]
        text_counts = [
            0 if number_count == len(cells) else sum(map(is_text, cells))
            for number_count, cells in zip(number_counts, columns, strict=True)
        ]
        self.numeric_columns = [
            column for column, number_count in enumerate(number_counts) if number_count >= max(text_counts[column], 1)
        ]
        max_number_count = max((number_counts[column] for column in self.numeric_columns), default=0)
        self.dense_columns = [column for column in self.numeric_columns if 2 * number_counts[column] > max_number_count]
        self.nonempty_columns = [column for column, cells in enumerate(columns) if any(cells)]
        first_dense_column = min(self.dense_columns, default=0)
        self.label_columns = [
            column
            for column in range(first_dense_column)
            if text_counts[column] and 2 * (text_counts[column] + number_counts[column]) > max_number_count
        ]
        self.key_column = min(self.label_columns, default=first_dense_column)

    def _find_start(self, sample: list[int]) -> int:
        """Return the index of the first valid row, or of malformed rows above it, which must not pass as titles."""
        valid_rows = (
            index for index in sample if index >= self._metadata_end and self.is_valid_row(self.split_line(index))
        )
        start_index = next(valid_rows, sample[0])
        for index in self.list_content_lines(self._metadata_end, start_index)[::-1]:
            if not self._is_malformed_row(self.split_line(index)):
                break
            start_index = int(index)
        return start_index

    def _is_malformed_row(self, cells: list[str]) -> bool:
        """Return whether a line above the first valid row is more likely a row than a title or a header."""
        if self.dense_columns and len(cells) > self.width:
            has_numbers = all(is_number(cells[column]) for column in self.dense_columns)
            if has_numbers and (not self.label_columns or classify_cell(cells[self.key_column]) is self.key_type):
                # This is a row with a trailing note or comment.
                return True
        if self.dense_columns and len(cells) == self.width:
            if any(cells) and not any(cells[column] for column in self.nonempty_columns):
                return False
            # A header may have a name such as CO2 above identifiers, so only a number or a date counts here.
            if self.has_row_key(cells) and self.key_type is not CellType.IDENTIFIER:
                return True
            cells = [cells[column] for column in self.dense_columns]
        if not _NAMES_RESEMBLING_NA.isdisjoint(cells):
            return False
        return all(MALFORMED_NUMBER.match(cell) for cell in cells if is_text(cell))


def _infer_width(widths: list[int], is_start_specified: bool) -> int:
    """Return the most common of `widths`, or that of the first two lines if they agree and are known to be rows."""
    if is_start_specified and widths[1:2] == widths[:1]:
        return widths[0]
    # Titles precede the table, so a tie is resolved in favour of the later lines.
    return Counter(reversed(widths)).most_common(1)[0][0]


def _is_name_value_pair(cells: list[str]) -> bool:
    nonempty_cells = [cell for cell in cells if cell]
    has_name = classify_cell(nonempty_cells[0]) in (CellType.WORD, CellType.IDENTIFIER)
    return has_name and sum(map(is_number, nonempty_cells)) == 1
