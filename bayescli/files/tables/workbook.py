"""The reader for Excel workbooks. It formats one worksheet as tab-separated text, which is then read as any table."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from copy import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from openpyxl.formula.translate import Translator
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import get_column_letter
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.xml.constants import MAX_ROW

from bayescli.core.errors import SpecError, format_list, suggest_name
from bayescli.files.tables.cells import MERGED_CELL_PREFIX, TOTAL_PREFIX, UNSAVED_FORMULA_PREFIX, is_number
from bayescli.files.tables.interpretation import SheetInfo
from bayescli.files.tables.lines import TextLines
from bayescli.files.tables.sheet_totals import find_totals, may_summarise_rows
from bayescli.files.tables.table import Table
from bayescli.settings import FileArray

# The non-empty values of a worksheet, keyed by row and then by column. Both are numbered from 1.
type _SheetCells = dict[int, dict[int, Any]]
# Text is truncated to this many characters, since a workbook stores a text only once, however many cells repeat it.
_MAX_CELL_LENGTH = 500
# The maximum number of text columns that are retained to the right of all numbers. None of them can be read.
_MAX_NOTE_COLUMN_COUNT = 16
# The maximum number of empty cells within the used rows and columns. They take memory, but no space in the file.
_MAX_EMPTY_CELL_COUNT = 50_000_000


def read_worksheet(path: Path, settings: FileArray) -> Table:
    """Return the table in the worksheet that `settings` select from the workbook at `path`."""
    reader = ExcelReader(path, read_only=True, keep_links=False)
    with closing(reader.archive):
        reader.read()
        # A program that cannot evaluate formulas saves 0 for each, and sets fullCalcOnLoad. The XML is searched
        # directly, because openpyxl's attribute of that name is true by default.
        workbook_xml = reader.archive.read(reader.parser.workbook_part_name)
        is_stale = re.search(rb'fullCalcOnLoad="(1|true)"', workbook_xml) is not None
        if settings.sheet is None:
            sheet = _select_default_sheet(reader.wb.worksheets, is_stale)
        else:
            sheet = _find_sheet(reader.wb.worksheets, settings.sheet)
        cells = _read_cells(sheet, is_stale)
    columns = _select_columns(cells)
    lines = TextLines(_format_sheet(cells, columns, settings.decimal).encode())
    boolean_cells = {(row, column) for row in cells for column, value in cells[row].items() if isinstance(value, bool)}
    return Table(lines, replace(settings, separator="tab"), SheetInfo(columns, boolean_cells))


def _select_default_sheet(sheets: list[Any], is_stale: bool) -> Any:
    """Return the only visible sheet that contains numbers, or the first visible sheet if none does."""
    candidates = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    if not candidates:
        candidates = sheets
    if len(candidates) == 1:
        return candidates[0]
    numeric_sheets = [sheet for sheet in candidates if _has_numbers(sheet, is_stale)]
    if len(numeric_sheets) > 1:
        titles = format_list(sheet.title for sheet in numeric_sheets)
        raise SpecError(f"{len(numeric_sheets)} sheets contain numbers ({titles}). Select one with sheet.")
    return numeric_sheets[0] if numeric_sheets else candidates[0]


def _find_sheet(sheets: list[Any], selector: str | int) -> Any:
    """Return the sheet whose title, in any case, or whose zero-based index is `selector`."""
    title_matches = [sheet for sheet in sheets if sheet.title == selector]
    if not title_matches:
        folded_title = str(selector).strip().casefold()
        title_matches = [sheet for sheet in sheets if sheet.title.strip().casefold() == folded_title]
    index_matches = sheets[selector : selector + 1] if isinstance(selector, int) else []
    if title_matches and index_matches and title_matches != index_matches:
        hint = f'Write "{selector}" in quotes for the first, or "{index_matches[0].title}" for the second.'
        raise SpecError(f"{selector} is both the name of one sheet and the number of another. {hint}", "sheet")
    if title_matches:
        return title_matches[0]
    if index_matches:
        return index_matches[0]
    if isinstance(selector, int):
        hint = f"Sheets are numbered from 0 to {len(sheets) - 1}."
    else:
        hint = suggest_name(selector, [sheet.title for sheet in sheets])
    raise SpecError(f"there is no sheet {selector!r}. {hint}", "sheet")


class _SheetParser(WorkSheetParser):  # type: ignore[misc]
    """A streaming parser that also reports merged cells and formulas, which openpyxl's public interface hides.

    A formula without a saved value becomes a placeholder. If `is_stale`, a saved value of 0 counts as unsaved.
    """

    def __init__(self, sheet: Any, is_stale: bool) -> None:
        workbook = sheet.parent
        super().__init__(
            sheet._get_source(),
            sheet._shared_strings,
            data_only=True,
            epoch=workbook.epoch,
            date_formats=workbook._date_formats,
            timedelta_formats=workbook._timedelta_formats,
        )
        self._is_stale = is_stale
        self._shared_formulas: dict[str, Any] = {}
        # The formulas that may be totals, keyed by (row, column).
        self.formulas: dict[tuple[int, int], str] = {}

    def parse_cell(self, element: Any) -> dict[str, Any]:
        """Extend openpyxl's method to record the cell's formula, and to mark an unsaved value."""
        cell = super().parse_cell(element)
        formula = element.find(FORMULA_TAG)
        if formula is None:
            return cell
        self._record_formula(formula, cell["row"], cell["column"])
        # A formula whose result is "" has no value either, but has the type str.
        has_no_value = cell["value"] is None and cell["data_type"] != "str"
        if has_no_value or (self._is_stale and cell["value"] == 0):
            cell["value"] = _format_placeholder(UNSAVED_FORMULA_PREFIX, cell["row"], cell["column"])
        return cell

    def iterate_values(self) -> Iterator[tuple[int, int, Any]]:
        """Yield the row, the column and the value of each non-empty cell."""
        with self.source:
            for _, row in self.parse():
                yield from ((cell["row"], cell["column"], cell["value"]) for cell in row if cell["value"] is not None)

    def _record_formula(self, formula: Any, row: int, column: int) -> None:
        # Only the first cell of a shared formula contains its text (ECMA-376 part 1, 18.3.1.40).
        coordinate = f"{get_column_letter(column)}{row}"
        shared_index = formula.get("si")
        if formula.text and may_summarise_rows(formula.text):
            self.formulas[row, column] = f"={formula.text}"
            if shared_index is not None:
                self._shared_formulas[shared_index] = Translator(f"={formula.text}", coordinate)
        elif not formula.text and shared_index in self._shared_formulas:
            self.formulas[row, column] = self._shared_formulas[shared_index].translate_formula(coordinate)


def _format_placeholder(prefix: str, row: int, column: int) -> str:
    return f"{prefix} in {get_column_letter(column)}{row}>"


def _is_numeric(value: Any) -> bool:
    """Return whether `value` is a number, a number stored as text, or a formula without a saved value."""
    if isinstance(value, str):
        return is_number(value) or value.startswith(UNSAVED_FORMULA_PREFIX)
    return isinstance(value, int | float)


def _has_numbers(sheet: Any, is_stale: bool) -> bool:
    return any(_is_numeric(value) for _, _, value in _SheetParser(sheet, is_stale).iterate_values())


def _read_cells(sheet: Any, is_stale: bool) -> _SheetCells:
    """Return the values of `sheet`, with placeholders for unsaved formulas, totals and merged numbers."""
    parser = _SheetParser(sheet, is_stale)
    cells: _SheetCells = defaultdict(dict)
    for row, column, value in parser.iterate_values():
        cells[row][column] = value
    for row, column in find_totals(parser.formulas):
        if _is_numeric(cells.get(row, {}).get(column)):
            cells[row][column] = _format_placeholder(TOTAL_PREFIX, row, column)
    if parser.merged_cells:
        _mark_merged_cells(cells, parser.merged_cells.mergeCell)
    if max(cells, default=0) > MAX_ROW:
        raise ValueError(f"it has a row {max(cells)}, which exceeds the size of a worksheet")
    return cells


def _list_used_columns(cells: _SheetCells) -> list[int]:
    return sorted({column for row_cells in cells.values() for column in row_cells})


def _mark_merged_cells(cells: _SheetCells, merged_ranges: list[Any]) -> None:
    """Put placeholders in the top row and left column of each merged number, so that reading it fails.

    A merged number may represent one measurement or several.
    """
    used_rows = sorted(cells)
    used_columns = _list_used_columns(cells)
    for merged_range in merged_ranges:
        top_row = merged_range.min_row
        left_column = merged_range.min_col
        if not _is_numeric(cells.get(top_row, {}).get(left_column)):
            continue
        for row in _list_covered_indices(used_rows, top_row, merged_range.max_row):
            cells[row][left_column] = _format_placeholder(MERGED_CELL_PREFIX, row, left_column)
        for column in _list_covered_indices(used_columns, left_column, merged_range.max_col):
            cells[top_row][column] = _format_placeholder(MERGED_CELL_PREFIX, top_row, column)


def _list_covered_indices(used_indices: list[int], first: int, last: int) -> list[int]:
    """Return `first + 1` and the later elements of the sorted `used_indices`, up to and including `last`."""
    if last <= first:
        return []
    return [first + 1, *used_indices[bisect_right(used_indices, first + 1) : bisect_right(used_indices, last)]]


def _select_columns(cells: _SheetCells) -> list[int]:
    """Return the columns to format: those in use, and the first of each run of empty columns between them."""
    used_columns = _list_used_columns(cells) if cells else [1]
    last_numeric_column = max(
        (column for row_cells in cells.values() for column, value in row_cells.items() if _is_numeric(value)), default=0
    )
    used_columns = used_columns[: bisect_right(used_columns, last_numeric_column) + _MAX_NOTE_COLUMN_COUNT]
    columns = sorted({*used_columns, *(column + 1 for column in used_columns[:-1])})
    if len(cells) * len(columns) - sum(map(len, cells.values())) > _MAX_EMPTY_CELL_COUNT:
        raise SpecError(
            f"the {len(cells):,} rows and {len(used_columns):,} columns in use exceed the limit of "
            f"{_MAX_EMPTY_CELL_COUNT:,} empty cells. Copy the table to a separate sheet."
        )
    return columns


def _format_sheet(cells: _SheetCells, columns: list[int], decimal_mark: str | None) -> str:
    """Return one line of tab-separated `columns` for each row of the worksheet."""
    texts = (value for row_cells in cells.values() for value in row_cells.values() if isinstance(value, str))
    has_commas = decimal_mark == "," or any("," in text and is_number(text.strip()) for text in texts)
    lines = [""] * max(cells, default=0)
    for row, row_cells in cells.items():
        # Text is quoted in a row with numbers, so that a label such as #A does not begin a comment.
        has_numbers = any(isinstance(value, int | float) for value in row_cells.values())
        lines[row - 1] = "\t".join(
            _format_cell(row_cells[column], has_commas, has_numbers) if column in row_cells else ""
            for column in columns
        )
    return "\n".join(lines)


def _format_cell(value: Any, should_omit_decimal_mark: bool, should_quote_text: bool) -> str:
    if isinstance(value, float) and should_omit_decimal_mark:
        # A form such as 125e-2 is valid with whichever decimal mark the numbers that are stored as text use.
        is_negative, digits, exponent = Decimal(repr(value)).as_tuple()
        sign = "-" if is_negative else ""
        return f"{sign}{''.join(map(str, digits))}e{exponent}"
    if isinstance(value, int | float):
        # The addition converts a Boolean to 0 or 1.
        return repr(value + 0)
    text = str(value)
    if len(text) > _MAX_CELL_LENGTH:
        text = f"{text[:_MAX_CELL_LENGTH]}..."
    text = re.sub(r"[\t\r\n]", " ", text).strip()
    if text and (should_quote_text or '"' in text):
        return '"' + text.replace('"', '""') + '"'
    return text
