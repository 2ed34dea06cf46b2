"""Errors in a table. Each message gives the line number, and the settings that resolve the error."""

from bayescli.core.errors import SpecError, quote_value
from bayescli.files.tables.cells import PLACEHOLDER_HINTS, is_number
from bayescli.files.tables.layout import SAMPLE_LINE_COUNT, TableLayout


class AmbiguousTableError(SpecError):
    """The table has several plausible interpretations, and the user must select one with a setting."""


class RowError(SpecError):
    """The row with the index `row` cannot be parsed. `detail` is the text that follows "line N" in the message."""

    def __init__(self, layout: TableLayout, row: int, detail: str) -> None:
        line_number = layout.lines.get_line_number(layout.row_lines[row])
        super().__init__(f"line {line_number}{detail}{suggest_bounds(layout, row, row + 1)}")
        self.row = row


def build_cell_error(layout: TableLayout, row: int, cell: str) -> RowError:
    """Return the error for a requested `cell` of `row` that is not a number."""
    qualifier = " with the decimal mark of the other cells" if is_number(cell) else ""
    hint = PLACEHOLDER_HINTS.get(cell.split(" in ")[0], "Correct it, or write NA for a missing value.")
    return RowError(layout, row, f": {quote_value(cell)} is not a number{qualifier}. {hint}")


def describe_line(layout: TableLayout, index: int) -> str:
    """Return the line number and the quoted text of the line at `index`, to begin a message."""
    return f"line {layout.lines.get_line_number(index)}: {quote_value(layout.lines[index].strip().expandtabs(1))}"


def suggest_bounds(layout: TableLayout, row_count: int, next_row: int) -> str:
    """Return hints for reading only the first `row_count` rows, and for reading only from `next_row` on.

    Each hint that applies is a sentence with a leading space.
    """
    hint = ""
    row_lines = layout.row_lines
    if row_count:
        hint = f" To read the rows above it, set `rows: {row_count}`."
        # The last row is not a table by itself.
        row_lines = row_lines[:-1]
    for index in row_lines[next_row : next_row + SAMPLE_LINE_COUNT].tolist():
        # A line with an empty key may be the header of the next table.
        if layout.has_number(index) and layout.get_key(index):
            line_number = layout.lines.get_line_number(index)
            return f"{hint} If the table begins further down, set `first_line: {line_number}`."
    return hint
